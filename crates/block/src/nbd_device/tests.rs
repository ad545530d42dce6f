//! Tests of the server against a fake NBD driver. The tests that run in a virtual machine use the real one.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use denseram_linux::journal::{self, NbdJournalEntry};
use denseram_linux::memory::SharedMemory;
use denseram_linux::process::is_hung_up;
use denseram_store::{OpenOptions, Options, SharedRegion, Store};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use zerocopy::{FromBytes, IntoBytes};

use super::server;
use crate::Export;
use crate::nbd_wire::*;
use crate::test_export::{SIZE, TOO_LONG, empty_export, full_export, noise};

const ENTRIES: usize = 5;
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

/// Starts a server. The returned channel gets a message if the server reports the socket as lost.
#[allow(unsafe_code)]
fn serve(export: &Export, socket: impl AsFd, journal: SharedMemory, piece: usize) -> Receiver<()> {
    // SAFETY: each test has one server at a time on its journal.
    let entries = unsafe { NbdJournalEntry::all_of(&Arc::new(journal)) };
    let socket = socket.as_fd().try_clone_to_owned().unwrap();
    let (tell, lost) = channel();
    let when_lost = move || tell.send(()).unwrap_or_default();
    server::start(export, socket, entries, USUAL, piece, &|| {}, when_lost).unwrap();
    lost
}

#[test]
fn a_write_that_waits_for_room_holds_up_no_read() {
    let ((export, gate), (driver, socket)) = (full_export(), connect());
    serve(&export, socket, journal::create(ENTRIES).unwrap(), WHOLE);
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
        let lost = serve(&export, &socket, journal::create(ENTRIES).unwrap(), WHOLE);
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
    serve(&export, socket, journal::create(ENTRIES).unwrap(), PIECE);
    let request = header(CMD_READ, 1, 7 * 4096, 4096);
    (&driver.0).write_all(request.as_bytes()).unwrap();
    let mut reply = [0; USUAL];
    assert_eq!((&driver.0).read(&mut reply).unwrap(), PIECE);
    let rest = (&driver.0).read(&mut reply[PIECE..]).unwrap();
    assert!(reply[16..PIECE + rest] == noise(7, 4096));
}

const SEGMENTS: &str = "DENSERAM_TEST_SEGMENTS";
const PIECE_BYTES: &str = "DENSERAM_TEST_PIECE_BYTES";

fn start_worker(socket: &UnixStream, segments: &str, piece: usize) -> Child {
    let name = format!(
        "{}::every_request_is_answered_once_wherever_workers_are_killed",
        module_path!()
    );
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", name.split_once("::").unwrap().1])
        .env(SEGMENTS, segments)
        .env(PIECE_BYTES, piece.to_string())
        .stdin(socket.as_fd().try_clone_to_owned().unwrap())
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

fn be_the_worker(segments: &str) {
    let (region, journal) = segments.split_once(' ').unwrap();
    let region = SharedRegion::attach(region.parse().unwrap()).unwrap();
    let export = Export {
        store: Store::open(&region, OpenOptions::default()).unwrap(),
        ..empty_export()
    };
    serve(
        &export,
        std::io::stdin(),
        SharedMemory::attach(journal.parse().unwrap()).unwrap(),
        std::env::var(PIECE_BYTES).unwrap().parse().unwrap(),
    );
    std::thread::sleep(TOO_LONG);
}

#[test]
fn every_request_is_answered_once_wherever_workers_are_killed() {
    if let Ok(segments) = std::env::var(SEGMENTS) {
        return be_the_worker(&segments);
    }
    const KILLS: usize = 150;
    const AREA: usize = 256 << 10;
    let region = SharedRegion::create(&Options::new(SIZE), None).unwrap();
    let (journal, (driver, socket)) = (journal::create(ENTRIES).unwrap(), connect());
    // With small socket buffers, most kills happen while a message is partly sent.
    for end in [&driver.0, &socket] {
        set_socket_send_buffer_size(end, 4096).unwrap();
    }
    let (segments, is_done) = (
        format!("{} {}", region.segment().id(), journal.id()),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        let keeper = scope.spawn(|| {
            let (mut random, mut worker) = (
                fastrand::Rng::with_seed(1),
                start_worker(&socket, &segments, WHOLE),
            );
            for _ in 0..KILLS {
                std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
                worker.kill().and_then(|()| worker.wait()).unwrap();
                worker = start_worker(&socket, &segments, [WHOLE, PIECE][random.usize(..2)]);
            }
            is_done.store(true, SeqCst);
            worker
        });
        // Each request of a batch has its own range, because the kernel's requests in flight never overlap.
        let (mut random, mut model) = (fastrand::Rng::with_seed(2), vec![0; 4 * AREA]);
        while !is_done.load(SeqCst) {
            let (mut expected, mut batch) = (HashMap::new(), Vec::new());
            for start in (0..model.len()).step_by(AREA) {
                let (cookie, length) = (random.u64(..), 4096 * random.usize(1..=AREA / 4096));
                let (command, area) = (
                    [CMD_READ, CMD_WRITE, CMD_READ, CMD_WRITE, CMD_TRIM][random.usize(..5)],
                    &mut model[start..][..length],
                );
                match command {
                    CMD_WRITE => random.fill(area),
                    CMD_TRIM => area.fill(0),
                    _ => {}
                }
                let only_for = |wanted| {
                    if command == wanted {
                        area.to_vec()
                    } else {
                        Vec::new()
                    }
                };
                expected.insert(cookie, only_for(CMD_READ));
                batch.push((command, cookie, start as u64, length, only_for(CMD_WRITE)));
            }
            let driver = &driver;
            scope.spawn(move || {
                for (command, cookie, offset, length, payload) in batch {
                    driver.send(command, cookie, offset, length, &payload);
                }
            });
            while !expected.is_empty() {
                let (cookie, error) = driver.reply();
                let payload = expected.remove(&cookie).expect("a second reply");
                assert!(error == 0 && driver.bytes(payload.len()) == payload);
            }
        }
        let mut worker = keeper.join().unwrap();
        worker.kill().and_then(|()| worker.wait()).unwrap();
    });
}
