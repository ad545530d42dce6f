//! Tests how writes are spread over the threads.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};
use std::thread::Thread;

use denseram_linux::counting;
use serde::Deserialize;
use serde::de::value::MapDeserializer;

use super::*;
use crate::nbd_device::compressors::WAITING_PER_THREAD;
use crate::{BlockOperation, RouteParameters, Runtime};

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
