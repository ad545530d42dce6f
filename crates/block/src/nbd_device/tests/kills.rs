//! Tests that a new worker resumes where a killed one stopped.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use denseram_store::{OpenOptions, Options, SharedRegion, Store};
use rustix::net::sockopt::set_socket_send_buffer_size;

use super::*;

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
