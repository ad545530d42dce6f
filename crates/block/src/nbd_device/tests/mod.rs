//! Tests of the server against a fake NBD driver. The tests that run in a virtual machine use the real one.

mod kills;
mod threads;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use denseram_linux::journal::{self, NbdJournalEntry};
use denseram_linux::memory::SharedMemory;
use denseram_linux::process::is_hung_up;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use zerocopy::{FromBytes, IntoBytes};

use super::geometry::NbdGeometry;
use super::server;
use crate::Export;
use crate::nbd_wire::*;
use crate::test_export::{SIZE, TOO_LONG, empty_export, full_export, noise};

const ENTRIES: usize = 16;
const THREADS: usize = 4;
const USUAL: usize = 32 << 10;
const PIECE: usize = 3 << 10;
const WHOLE: usize = usize::MAX;

fn header(command: u16, cookie: u64, offset: u64, length: usize) -> RequestHeader {
    RequestHeader {
        magic: REQUEST_MAGIC.into(),
        flags: 0.into(),
        command: command.into(),
        cookie: cookie.into(),
        offset: offset.into(),
        length: (length as u32).into(),
    }
}

struct FakeDriver(UnixStream);

impl FakeDriver {
    fn send(&self, command: u16, cookie: u64, offset: u64, length: usize, payload: &[u8]) {
        let header = header(command, cookie, offset, length);
        // Send the header in two parts, so that a worker can be killed in the middle of a header.
        let (start, rest) = header.as_bytes().split_at(cookie as usize % 28);
        for part in [start, rest, payload] {
            (&self.0).write_all(part).unwrap();
        }
    }

    /// Sends a write of `noise(page, 4096)`, with the page's number as its cookie.
    fn write_page(&self, page: u64) {
        self.send(CMD_WRITE, page, page * 4096, 4096, &noise(page, 4096));
    }

    /// Reads a page. No other reply may be due.
    fn read_page(&self, page: u64) -> Vec<u8> {
        self.send(CMD_READ, u64::MAX, page * 4096, 4096, &[]);
        assert_eq!(self.reply(), (u64::MAX, 0));
        self.bytes(4096)
    }

    /// Reads `count` replies that have no payload.
    fn sorted_replies(&self, count: u64) -> Vec<(u64, u32)> {
        let mut replies = Vec::from_iter((0..count).map(|_| self.reply()));
        replies.sort_unstable();
        replies
    }

    /// Reads a reply's header, and returns its cookie and error number.
    fn reply(&self) -> (u64, u32) {
        let reply = SimpleReply::read_from_bytes(&self.bytes(16)).unwrap();
        assert_eq!(reply.magic, SIMPLE_REPLY_MAGIC, "the stream is out of step");
        (reply.cookie.get(), reply.error.get())
    }

    fn bytes(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }
}

fn connect() -> (FakeDriver, UnixStream) {
    let (driver, server) = UnixStream::pair().unwrap();
    driver.set_read_timeout(Some(TOO_LONG)).unwrap();
    (FakeDriver(driver), server)
}

#[allow(unsafe_code)]
fn entries_of(journal: SharedMemory) -> Vec<NbdJournalEntry> {
    // SAFETY: each test has one user at a time on its journal.
    unsafe { NbdJournalEntry::all_of(&Arc::new(journal)) }
}

fn empty_journal() -> Vec<NbdJournalEntry> {
    entries_of(journal::create(ENTRIES).unwrap())
}

/// Starts a server. The returned channel gets a message if the server reports the socket as lost.
fn serve(
    export: &Export,
    socket: impl AsFd,
    entries: Vec<NbdJournalEntry>,
    piece: usize,
    threads: usize,
) -> Receiver<()> {
    let geometry = NbdGeometry {
        depth: ENTRIES - 1,
        request_bytes: USUAL,
        threads,
    };
    let socket = socket.as_fd().try_clone_to_owned().unwrap();
    let (tell, lost) = channel();
    let when_lost = move || tell.send(()).unwrap_or_default();
    server::start(export, socket, entries, geometry, piece, &|| {}, when_lost).unwrap();
    lost
}

#[test]
fn a_write_that_waits_for_room_holds_up_no_read() {
    let ((export, gate), (driver, socket)) = (full_export(), connect());
    serve(&export, socket, empty_journal(), WHOLE, 1);
    driver.send(CMD_WRITE, 1, SIZE / 2, USUAL, &noise(1, USUAL));
    gate.await_write();
    driver.send(CMD_READ, 2, 7 * 4096, 4096, &[]);
    assert_eq!(
        (driver.reply(), driver.bytes(4096)),
        ((2, 0), noise(7, 4096))
    );
    gate.open(false);
    assert_eq!(driver.reply(), (1, ENOSPC));
    // A failed read has no payload.
    driver.send(CMD_READ, 3, SIZE, 4096, &[]);
    driver.send(CMD_TRIM, 4, 0, SIZE as usize, &[]);
    assert_eq!([driver.reply(), driver.reply()], [(3, EINVAL), (4, 0)]);
    driver.send(CMD_DISC, 5, 0, 0, &[]);
    assert_eq!((&driver.0).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_closed_socket_is_reported_as_lost_unless_the_driver_sent_disconnect() {
    for (command, patience) in [
        (CMD_WRITE, TOO_LONG),
        (CMD_DISC, Duration::from_millis(100)),
    ] {
        let (export, (driver, socket)) = (empty_export(), connect());
        let lost = serve(&export, &socket, empty_journal(), WHOLE, THREADS);
        driver.send(command, 1, 0, USUAL, &[]);
        assert!(command == CMD_DISC || !is_hung_up(socket.as_fd()));
        driver.0.shutdown(Shutdown::Both).unwrap();
        assert!(is_hung_up(socket.as_fd()));
        assert_eq!(lost.recv_timeout(patience).is_ok(), command == CMD_WRITE);
    }
}

#[test]
fn a_long_reply_goes_in_pieces() {
    // A SEQPACKET socket preserves message boundaries, so the test sees each piece.
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    let (driver, socket) = socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
    let (driver, (export, _gate)) = (FakeDriver(driver.into()), full_export());
    driver.0.set_read_timeout(Some(TOO_LONG)).unwrap();
    serve(&export, socket, empty_journal(), PIECE, 1);
    let request = header(CMD_READ, 1, 7 * 4096, 4096);
    (&driver.0).write_all(request.as_bytes()).unwrap();
    let mut reply = [0; USUAL];
    assert_eq!((&driver.0).read(&mut reply).unwrap(), PIECE);
    let rest = (&driver.0).read(&mut reply[PIECE..]).unwrap();
    assert!(reply[16..PIECE + rest] == noise(7, 4096));
}
