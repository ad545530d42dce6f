//! Counts requests, and times a sample of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use denseram_store::Error;
use serde::{Deserialize, Serialize};

use crate::request::BlockRequest;

const SHARDS: usize = 16;
/// One request in this many is timed. Reading the clock can cost as much as executing a small request.
const TIMED_EVERY: u32 = 17;

/// Totals for one kind of request since the worker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// Requests that succeeded.
    pub requests: u64,
    /// The bytes of the requests that succeeded.
    pub bytes: u64,
    /// Requests that failed.
    pub errors: u64,
    /// How many requests were timed.
    pub timed_requests: u64,
    /// The total time that the timed requests spent inside the store.
    pub timed_nanoseconds: u64,
}

#[derive(Default)]
#[repr(align(64))]
struct RequestCounters {
    requests: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    timed_requests: AtomicU64,
    timed_nanoseconds: AtomicU64,
}

/// The request counters of all threads. They are sharded, so that threads do not share cache lines.
#[derive(Default)]
pub struct IoStats {
    shards: [[RequestCounters; 3]; SHARDS],
    recorders: AtomicUsize,
}

impl IoStats {
    /// The totals for reads, writes and discards, in that order.
    pub fn totals(&self) -> [Traffic; 3] {
        let mut totals = [Traffic::default(); 3];
        for shard in &self.shards {
            for (total, counters) in totals.iter_mut().zip(shard) {
                total.requests += counters.requests.load(Relaxed);
                total.bytes += counters.bytes.load(Relaxed);
                total.errors += counters.errors.load(Relaxed);
                total.timed_requests += counters.timed_requests.load(Relaxed);
                total.timed_nanoseconds += counters.timed_nanoseconds.load(Relaxed);
            }
        }
        totals
    }
}

/// Records one thread's requests in that thread's shard of the counters.
pub(super) struct Recorder {
    io_stats: Arc<IoStats>,
    shard: usize,
    untimed: u32,
}

impl Recorder {
    pub fn new(io_stats: Arc<IoStats>) -> Self {
        let shard = io_stats.recorders.fetch_add(1, Relaxed) % SHARDS;
        Self {
            io_stats,
            shard,
            untimed: 0,
        }
    }

    pub fn start(&mut self) -> Option<Instant> {
        self.untimed = (self.untimed + 1) % TIMED_EVERY;
        (self.untimed == 1).then(Instant::now)
    }

    pub fn finish(
        &self,
        request: BlockRequest,
        started: Option<Instant>,
        result: Result<(), Error>,
    ) {
        let counters = &self.io_stats.shards[self.shard][request.operation as usize];
        if result.is_err() {
            counters.errors.fetch_add(1, Relaxed);
            return;
        }
        counters.requests.fetch_add(1, Relaxed);
        counters.bytes.fetch_add(request.length, Relaxed);
        if let Some(started) = started {
            let nanoseconds = started.elapsed().as_nanos() as u64;
            counters.timed_requests.fetch_add(1, Relaxed);
            counters.timed_nanoseconds.fetch_add(nanoseconds, Relaxed);
        }
    }
}
