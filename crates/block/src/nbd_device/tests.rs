//! Tests of the server against a fake NBD driver. The tests that run in a virtual machine use the real one.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::Thread;
use std::time::Duration;

use denseram_linux::counting;
use denseram_linux::journal::{self, NbdJournalEntry};
use denseram_linux::memory::SharedMemory;
use denseram_linux::process::is_hung_up;
use denseram_store::{OpenOptions, Options, SharedRegion, Store};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::Deserialize;
use serde::de::value::MapDeserializer;
use zerocopy::{FromBytes, IntoBytes};

use super::compressors::WAITING_PER_THREAD;
use super::geometry::NbdGeometry;
use super::server;
use crate::nbd_wire::*;
use crate::test_export::{SIZE, TOO_LONG, empty_export, full_export, noise};
use crate::{BlockOperation, Export, RouteParameters, Runtime};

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

#[test]
fn threads_are_bounded_by_cpus_ram_limit_and_depth() {
    const MIB: u64 = 1 << 20;
    let threads = |processors, ram, limit, real_time_margin: fn() -> u64| {
        let wanted = RouteParameters {
            name: "swap",
            size: SIZE,
            sector_bytes: 4096,
            limit,
            is_swap: true,
            has_real_time: true,
            real_time_margin,
        };
        NbdGeometry::new(wanted, processors, ram * MIB).threads
    };
    let counts = [
        threads(1, 8192, None, || 64 * MIB),
        threads(4, 1024, None, || 64 * MIB),
        threads(4, 256, None, || 64 * MIB),
        threads(64, 8192, Some(48 * MIB), || 64 * MIB),
        threads(64, 8192, None, || 0),
        threads(64, 8192, None, || 64 * MIB),
    ];
    assert_eq!(counts, [1, 4, 2, 3, 4, 8]);
}

#[test]
fn the_record_of_an_older_release_means_one_thread() {
    let fields = [("depth", 4_usize), ("request_bytes", USUAL)].into_iter();
    let record = MapDeserializer::<_, serde::de::value::Error>::new(fields);
    assert_eq!(NbdGeometry::deserialize(record).unwrap().threads, 1);
}

/// A runtime that notes each write or trim once it is done, and can stall the compressors before they reply.
#[derive(Default)]
struct Observer {
    state: Mutex<Observed>,
    changed: Condvar,
}

#[derive(Default)]
struct Observed {
    stalls: bool,
    /// For each change: its thread, and how often that thread had allocated.
    changes: Vec<(Thread, u64)>,
}

fn is_compressor(thread: &Thread) -> bool {
    thread.name() == Some("nbd-compress")
}

impl Observer {
    fn of(export: Export, stalls: bool) -> (Export, Arc<Self>) {
        let observer = Arc::new(Self::default());
        *observer.state.lock().unwrap() = Observed {
            stalls,
            changes: Vec::with_capacity(1024),
        };
        (
            Export {
                runtime: observer.clone(),
                ..export
            },
            observer,
        )
    }

    fn await_changes(&self, count: usize) -> Vec<(Thread, u64)> {
        let state = self.state.lock().unwrap();
        let waited = self
            .changed
            .wait_timeout_while(state, TOO_LONG, |state| state.changes.len() < count);
        let changes = waited.unwrap().0.changes.clone();
        assert_eq!(changes.len(), count);
        changes
    }

    fn end_stall(&self) {
        self.state.lock().unwrap().stalls = false;
        self.changed.notify_all();
    }
}

impl Runtime for Observer {
    fn prepare_thread(&self) {}

    fn wait_for_room(&self) -> bool {
        false
    }

    fn has_room_for(&self, _: u64) -> bool {
        true
    }

    fn note_change(&self, _: BlockOperation, _: u64) {
        let (thread, mut state) = (std::thread::current(), self.state.lock().unwrap());
        state
            .changes
            .push((thread.clone(), counting::allocations()));
        self.changed.notify_all();
        let is_stalled = |state: &mut Observed| state.stalls && is_compressor(&thread);
        drop(self.changed.wait_while(state, is_stalled));
    }
}

#[test]
fn writes_spread_over_all_threads_and_hold_up_no_read() {
    const COMPRESSORS: u64 = THREADS as u64 - 1;
    const HANDED_OVER: u64 = COMPRESSORS * (1 + WAITING_PER_THREAD as u64);
    let ((export, observer), (driver, socket)) = (Observer::of(empty_export(), true), connect());
    // The trim makes the receiving thread note its allocations before it hands anything over.
    driver.send(CMD_TRIM, 99, 0, 4096, &[]);
    (0..COMPRESSORS).for_each(|page| driver.write_page(page));
    serve(&export, socket, empty_journal(), WHOLE, THREADS);
    assert_eq!(driver.reply(), (99, 0));
    let changes = observer.await_changes(1 + COMPRESSORS as usize);
    assert!(changes[1..].iter().all(|(thread, _)| is_compressor(thread)));

    // The receiving thread executes the last write itself, because the compressors have enough waiting.
    (COMPRESSORS..=HANDED_OVER).for_each(|page| driver.write_page(page));
    assert_eq!(driver.reply(), (HANDED_OVER, 0));
    assert!(driver.read_page(HANDED_OVER) == noise(HANDED_OVER, 4096));
    // But it executes no write while a read waits in the socket.
    let (extra, read) = (HANDED_OVER + 1, header(CMD_READ, 99, 0, 4096));
    let write = header(CMD_WRITE, extra, extra * 4096, 4096);
    let both = [write.as_bytes(), &noise(extra, 4096), read.as_bytes()].concat();
    (&driver.0).write_all(&both).unwrap();
    assert_eq!(driver.reply(), (99, 0));
    assert!(driver.bytes(4096) == noise(0, 4096));
    // The watchdog must go on watching, however long the receiving thread has had nothing to do.
    std::thread::sleep(Duration::from_millis(100));
    assert!(export.activity.is_awake());

    observer.end_stall();
    assert_eq!(
        driver.sorted_replies(HANDED_OVER + 1),
        Vec::from_iter((0..HANDED_OVER).chain([extra]).map(|page| (page, 0)))
    );
    assert!((0..=extra).all(|page| driver.read_page(page) == noise(page, 4096)));
    let mut allocations = HashMap::new();
    for (thread, count) in observer.await_changes(extra as usize + 2) {
        assert_eq!(
            *allocations.entry(thread.id()).or_insert(count),
            count,
            "{thread:?} allocated"
        );
    }
}

#[test]
fn a_write_stays_on_the_receiving_thread_if_it_is_alone_or_there_is_one_cpu() {
    for (writes, threads) in [(1, THREADS), (8, 1)] {
        let ((export, observer), (driver, socket)) =
            (Observer::of(empty_export(), false), connect());
        (0..writes).for_each(|page| driver.write_page(page));
        serve(&export, socket, empty_journal(), WHOLE, threads);
        let changes = observer.await_changes(writes as usize);
        assert!(!changes.iter().any(|(thread, _)| is_compressor(thread)));
    }
}

#[test]
fn a_compressor_passes_on_a_write_that_must_wait_for_room() {
    let ((export, gate), (driver, socket)) = (full_export(), connect());
    for cookie in 0..4 {
        driver.send(
            CMD_WRITE,
            cookie,
            SIZE / 2 + cookie * USUAL as u64,
            USUAL,
            &noise(cookie, USUAL),
        );
    }
    serve(&export, socket, empty_journal(), WHOLE, THREADS);
    gate.await_write();
    assert!(driver.read_page(7) == noise(7, 4096));
    gate.open(false);
    assert_eq!(
        driver.sorted_replies(4),
        [0, 1, 2, 3].map(|cookie| (cookie, ENOSPC))
    );
    gate.assert_blocking_queue_never_allocated();
}

#[test]
fn a_new_worker_repeats_only_the_writes_that_have_no_reply() {
    let (export, (driver, socket), mut entries) = (empty_export(), connect(), empty_journal());
    // The last worker had received four writes. It died just after its reply to the one for page 3.
    for (page, entry) in (0..4).zip(&mut entries) {
        driver.write_page(page);
        entry.receive(socket.as_fd(), 4096).unwrap();
    }
    let reply = SimpleReply {
        magic: SIMPLE_REPLY_MAGIC.into(),
        error: 0.into(),
        cookie: 3.into(),
    };
    entries[3].set_reply(zerocopy::transmute!(reply));
    entries[3].send(socket.as_fd(), 0).unwrap();
    assert_eq!(driver.reply(), (3, 0));
    // So the driver was free to write that page again, and another thread had stored the newer data.
    export
        .store
        .handle()
        .unwrap()
        .write(3 * 4096, &noise(9, 4096))
        .unwrap();
    // With another request in the socket, the new worker hands over the writes that it repeats.
    driver.write_page(4);

    serve(&export, socket, entries, WHOLE, THREADS);
    assert_eq!(driver.sorted_replies(4), [0, 1, 2, 4].map(|page| (page, 0)));
    for (page, seed) in (0..).zip([0, 1, 2, 9, 4]) {
        assert!(driver.read_page(page) == noise(seed, 4096), "page {page}");
    }
}

const SEGMENTS: &str = "DENSERAM_TEST_SEGMENTS";
const PIECE_BYTES: &str = "DENSERAM_TEST_PIECE_BYTES";
const WORKER_THREADS: &str = "DENSERAM_TEST_WORKER_THREADS";

fn start_worker(socket: &UnixStream, segments: &str, piece: usize, threads: usize) -> Child {
    let name = format!(
        "{}::every_request_is_answered_once_wherever_workers_are_killed",
        module_path!()
    );
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", name.split_once("::").unwrap().1])
        .env(SEGMENTS, segments)
        .env(PIECE_BYTES, piece.to_string())
        .env(WORKER_THREADS, threads.to_string())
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
        entries_of(SharedMemory::attach(journal.parse().unwrap()).unwrap()),
        std::env::var(PIECE_BYTES).unwrap().parse().unwrap(),
        std::env::var(WORKER_THREADS).unwrap().parse().unwrap(),
    );
    std::thread::sleep(TOO_LONG);
}

#[test]
fn every_request_is_answered_once_wherever_workers_are_killed() {
    if let Ok(segments) = std::env::var(SEGMENTS) {
        return be_the_worker(&segments);
    }
    // With small socket buffers, most kills happen while a message is partly sent.
    kill_workers_under_load(4096, 4, 256 << 10);
}

#[test]
fn no_write_is_lost_when_workers_are_killed_with_every_thread_busy() {
    // With large socket buffers, most kills happen while several threads have a write. There are more requests
    // in flight than the journal has entries.
    kill_workers_under_load(1 << 20, 2 * ENTRIES, USUAL);
}

/// Sends batches of `depth` random requests of up to `longest` bytes, and checks each reply against a model.
/// Workers with one thread and with several take turns, as they do when the release changes.
fn kill_workers_under_load(socket_bytes: usize, depth: usize, longest: usize) {
    const KILLS: usize = 150;
    let region = SharedRegion::create(&Options::new(SIZE), None).unwrap();
    let (journal, (driver, socket)) = (journal::create(ENTRIES).unwrap(), connect());
    for end in [&driver.0, &socket] {
        set_socket_send_buffer_size(end, socket_bytes).unwrap();
    }
    let (segments, is_done) = (
        format!("{} {}", region.segment().id(), journal.id()),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        let keeper = scope.spawn(|| {
            let (mut random, mut worker) = (
                fastrand::Rng::with_seed(1),
                start_worker(&socket, &segments, WHOLE, THREADS),
            );
            for _ in 0..KILLS {
                std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
                worker.kill().and_then(|()| worker.wait()).unwrap();
                let threads = [1, 2, THREADS, THREADS][random.usize(..4)];
                worker = start_worker(
                    &socket,
                    &segments,
                    [WHOLE, PIECE][random.usize(..2)],
                    threads,
                );
            }
            is_done.store(true, SeqCst);
            worker
        });
        // Each request of a batch has its own range, because the kernel's requests in flight never overlap.
        let (mut random, mut model) = (fastrand::Rng::with_seed(2), vec![0; depth * longest]);
        while !is_done.load(SeqCst) {
            let (mut expected, mut batch) = (HashMap::new(), Vec::new());
            for start in (0..model.len()).step_by(longest) {
                let (cookie, length) = (random.u64(..), 4096 * random.usize(1..=longest / 4096));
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
