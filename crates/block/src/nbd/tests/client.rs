//! An NBD client that sends exactly what a test tells it to. It shares no constants with the server, so a
//! wrong constant in the server fails a test.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tempfile::TempDir;

use crate::Export;
use crate::nbd::Endpoint;
use crate::nbd::endpoint::Listening;
use crate::nbd::handover::ClientSession;
use crate::nbd::server::NbdExportServer;
use crate::test_export::TOO_LONG;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISCONNECT: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const ZERO: u16 = 6;
pub const STATUS: u16 = 7;

pub const ACK: u32 = 1;
/// The data of OPT_GO or OPT_INFO for the default export.
pub const DEFAULT_EXPORT: &[u8] = &[0; 6];
/// The data of OPT_SET_META_CONTEXT for `base:allocation`.
pub const SELECT_ALLOCATION: &[u8] = b"\0\0\0\0\0\0\0\x01\0\0\0\x0fbase:allocation";

/// A listening socket that outlives its servers, like the one that the keeper holds.
pub struct Listener {
    export: Export,
    listening: Listening,
    _directory: TempDir,
}

impl Listener {
    pub fn new(export: Export) -> Self {
        let directory = TempDir::new().unwrap();
        let listening = Endpoint::Unix(directory.path().join("s")).listen().unwrap();
        Self {
            export,
            listening,
            _directory: directory,
        }
    }

    pub fn serve(&self, adopted: Vec<ClientSession>) -> NbdExportServer {
        let listener = self.listening.socket.try_clone().unwrap();
        NbdExportServer::start(self.export.clone(), "disk", listener, adopted).unwrap()
    }

    pub fn dial(&self) -> Client {
        Client::new(UnixStream::connect(self.listening.path.as_ref().unwrap()).unwrap())
    }

    pub fn connect(&self, structured: bool) -> Client {
        let mut client = self.dial();
        client.greet();
        client.go(structured);
        client
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct ReceivedReply {
    pub error: u32,
    pub data: Vec<u8>,
}

pub struct Client {
    pub socket: UnixStream,
    cookies: u64,
    /// For each unanswered cookie: the request's offset, the bytes of data in a simple reply, and the part of
    /// the reply that has arrived.
    open: HashMap<u64, (u64, usize, ReceivedReply)>,
}

pub fn header(flags: u16, command: u16, cookie: u64, offset: u64, length: u32) -> Vec<u8> {
    let start = 0x2560_9513 << 32 | u64::from(flags) << 16 | u64::from(command);
    let words = [start, cookie, offset].map(u64::to_be_bytes);
    [words.as_flattened(), &length.to_be_bytes()].concat()
}

pub fn option(number: u32, data: &[u8]) -> Vec<u8> {
    let words = [number, data.len() as u32].map(u32::to_be_bytes);
    [b"IHAVEOPT", words.as_flattened(), data].concat()
}

impl Client {
    pub fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(TOO_LONG)).unwrap();
        socket.set_write_timeout(Some(TOO_LONG)).unwrap();
        Self {
            socket,
            cookies: 0,
            open: HashMap::new(),
        }
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn number(&mut self, bytes: usize) -> u64 {
        self.bytes(bytes)
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }

    /// Returns all remaining bytes, and fails unless the server then disconnects.
    pub fn await_hang_up(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(error) = self.socket.read_to_end(&mut rest) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        rest
    }

    pub fn greet(&mut self) {
        assert_eq!(self.bytes(18), b"NBDMAGICIHAVEOPT\0\x03");
        self.send(&[0, 0, 0, 3]);
    }

    /// Sends an option, and returns the type and data of each reply, including the final one.
    pub fn option(&mut self, number: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send(&option(number, data));
        let mut replies = Vec::new();
        while replies
            .last()
            .is_none_or(|(kind, _)| (2..=4).contains(kind))
        {
            assert_eq!(self.number(8), 0x0003_e889_0455_65a9);
            assert_eq!(self.number(4), u64::from(number));
            let (kind, length) = (self.number(4), self.number(4));
            replies.push((kind as u32, self.bytes(length as usize)));
        }
        replies
    }

    pub fn verdict(&mut self, number: u32, data: &[u8]) -> u32 {
        self.option(number, data).pop().unwrap().0
    }

    pub fn go(&mut self, structured: bool) {
        if structured {
            assert_eq!(self.verdict(8, &[]), ACK);
            assert_eq!(self.verdict(10, SELECT_ALLOCATION), ACK);
        }
        assert_eq!(self.verdict(7, DEFAULT_EXPORT), ACK);
    }

    /// Registers a request, and returns its cookie and header. The caller sends the header.
    pub fn prepare(
        &mut self,
        flags: u16,
        command: u16,
        offset: u64,
        length: u32,
    ) -> (u64, Vec<u8>) {
        self.cookies += 1;
        let expected = if command == READ { length as usize } else { 0 };
        self.open
            .insert(self.cookies, (offset, expected, ReceivedReply::default()));
        (
            self.cookies,
            header(flags, command, self.cookies, offset, length),
        )
    }

    pub fn ask(&mut self, command: u16, offset: u64, length: u32) -> u64 {
        let (cookie, header) = self.prepare(0, command, offset, length);
        self.send(&header);
        cookie
    }

    pub fn ask_to_write(&mut self, offset: u64, data: &[u8]) -> u64 {
        let cookie = self.ask(WRITE, offset, data.len() as u32);
        self.send(data);
        cookie
    }

    /// Reads until one request has been answered in full, and returns its cookie and reply.
    pub fn reply(&mut self) -> (u64, ReceivedReply) {
        loop {
            let (magic, word, cookie) = (self.number(4), self.number(4), self.number(8));
            let (start, length, mut reply) = self.open.remove(&cookie).expect("an open cookie");
            if magic == 0x6744_6698 {
                let data = self.bytes(if word == 0 { length } else { 0 });
                return (
                    cookie,
                    ReceivedReply {
                        error: word as u32,
                        data,
                    },
                );
            }
            assert_eq!(magic, 0x668e_33ef);
            self.chunk(word as u16, start, &mut reply);
            if word >> 16 == 1 {
                return (cookie, reply);
            }
            self.open.insert(cookie, (start, length, reply));
        }
    }

    fn chunk(&mut self, kind: u16, start: u64, reply: &mut ReceivedReply) {
        let length = self.number(4) as usize;
        match kind {
            1 => {
                let at = (self.number(8) - start) as usize;
                let end = at + length - 8;
                reply.data.resize(end.max(reply.data.len()), 0xEE);
                reply.data[at..end].copy_from_slice(&self.bytes(length - 8));
            }
            5 => {
                assert_eq!(self.number(4), 1);
                reply.data = self.bytes(length - 4);
            }
            0x8001 => {
                reply.error = self.number(4) as u32;
                assert_eq!(self.number(2) as usize, length - 6);
                assert!(self.bytes(length - 6).is_ascii());
            }
            _ => panic!("a chunk of type {kind}"),
        }
    }

    /// Returns the data of the next reply, which must be a successful reply to `cookie`.
    pub fn success(&mut self, cookie: u64) -> Vec<u8> {
        let (answered, reply) = self.reply();
        assert_eq!((answered, reply.error), (cookie, 0));
        reply.data
    }

    pub fn call(&mut self, command: u16, offset: u64, length: u32) -> Vec<u8> {
        let cookie = self.ask(command, offset, length);
        self.success(cookie)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        let cookie = self.ask_to_write(offset, data);
        self.success(cookie);
    }
}
