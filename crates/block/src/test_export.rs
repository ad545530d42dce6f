//! An export for the front ends' tests. The test controls how long a write waits for free memory.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use denseram_store::{Error, Options, Store};

use crate::context::{Export, Runtime};

pub(super) const SIZE: u64 = 64 << 20;
/// A timeout so long that only a hung test reaches it.
pub(super) const TOO_LONG: Duration = Duration::from_secs(60);

#[derive(Default)]
struct GateState {
    reached: bool,
    verdict: Option<bool>,
    allocations: Vec<u64>,
}

/// A runtime that blocks every write which finds the store full, until the test calls [`Gate::open`].
#[derive(Default)]
pub(super) struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
}

impl Gate {
    pub fn await_write(&self) {
        let state = self.state.lock().unwrap();
        let waited = self
            .changed
            .wait_timeout_while(state, TOO_LONG, |state| !state.reached);
        assert!(waited.unwrap().0.reached, "no write came to wait for room");
    }

    /// Releases the blocked writes. They are retried if `room` is true, and fail otherwise.
    pub fn open(&self, room: bool) {
        self.state.lock().unwrap().verdict = Some(room);
        self.changed.notify_all();
    }

    /// Checks that the blocking queue's thread allocated nothing between its first and last call to this
    /// gate.
    pub fn assert_blocking_queue_never_allocated(&self) {
        let counts = &self.state.lock().unwrap().allocations;
        assert!(counts.len() > 1, "the blocking queue was hardly used");
        assert_eq!(counts.first(), counts.last());
    }
}

impl Runtime for Gate {
    fn prepare_thread(&self) {}

    fn has_room_for(&self, _: u64) -> bool {
        true
    }

    fn wait_for_room(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        state.reached = true;
        if state.allocations.len() < state.allocations.capacity() {
            state
                .allocations
                .push(denseram_linux::counting::allocations());
        }
        self.changed.notify_all();
        let state = self
            .changed
            .wait_while(state, |state| state.verdict.is_none());
        state.unwrap().verdict == Some(true)
    }
}

pub(super) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn export_of(options: Options) -> (Export, Arc<Gate>) {
    let gate = Arc::new(Gate::default());
    gate.state.lock().unwrap().allocations.reserve(1024);
    let export = Export {
        store: Store::new(options).unwrap(),
        io_stats: Arc::default(),
        runtime: gate.clone(),
        activity: Arc::new(super::Activity::new().unwrap()),
    };
    (export, gate)
}

pub(super) fn empty_export() -> Export {
    export_of(Options::new(SIZE)).0
}

/// An export that is filled to its memory limit. Page N holds `noise(N, 4096)`, and the upper half of the
/// device is empty.
pub(super) fn full_export() -> (Export, Arc<Gate>) {
    let (export, gate) = export_of(Options::new(SIZE).limit(SIZE / 4));
    let mut handle = export.store.handle().unwrap();
    let filled = (0..).try_for_each(|page| handle.write(page * 4096, &noise(page, 4096)));
    assert_eq!(filled, Err(Error::NoSpace));
    (export, gate)
}
