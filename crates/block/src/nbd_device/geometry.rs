//! Chooses an NBD device's queue depth, its longest request, and the number of its threads.

use denseram_linux::machine;
use rustix::param::page_size;
use serde::{Deserialize, Serialize};

use crate::footprint::affordable_threads;
use crate::parameters::RouteParameters;

/// The smallest and the largest queue depth. The kernel accepts no depth below 4.
const DEPTHS: (u64, u64) = (4, 32);
/// A disk's request buffers take at most 1/512 of RAM.
const BUFFER_RAM_DIVISOR: u64 = 512;
/// Any device's request buffers take at most 1/16 of its memory limit.
const BUFFER_LIMIT_DIVISOR: u64 = 16;
/// Swap-outs in the socket may take 1/16 of the pages that only real-time threads can get, so that some of
/// those pages are left for the replies. The smallest queue usually allows 128 KiB even if 1/16 is less.
const IN_FLIGHT_MARGIN_DIVISOR: u64 = 16;
/// One thread receives every request, and could not keep more threads than this busy.
const MOST_THREADS: u64 = 8;

/// How a device's queue is sized. The fields are saved in the device record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NbdGeometry {
    pub depth: usize,
    pub request_bytes: usize,
    /// The thread that receives requests, and those that compress for it. Older releases had one thread, and
    /// did not record this.
    #[serde(default = "one_thread")]
    pub threads: usize,
}

fn one_thread() -> usize {
    1
}

impl NbdGeometry {
    pub fn on_this_machine(wanted: RouteParameters) -> Self {
        Self::new(
            wanted,
            machine::processors() as u64,
            denseram_size::total_ram(),
        )
    }

    pub fn new(wanted: RouteParameters, processors: u64, ram: u64) -> Self {
        let (longest, bytes) = match wanted.is_swap {
            true => (
                32 << 10,
                (wanted.real_time_margin)() / IN_FLIGHT_MARGIN_DIVISOR,
            ),
            false => (128 << 10, ram / BUFFER_RAM_DIVISOR),
        };
        let affordable = wanted.limit.unwrap_or(u64::MAX) / BUFFER_LIMIT_DIVISOR;
        let request_bytes = (1 << (affordable / DEPTHS.0).max(1).ilog2())
            .min(longest)
            .max(page_size() as u64);
        let depth = (bytes.min(affordable) / request_bytes).clamp(DEPTHS.0, DEPTHS.1);
        let threads = affordable_threads(processors, ram, wanted.limit);
        Self {
            depth: depth as usize,
            threads: threads.min(depth).min(MOST_THREADS) as usize,
            request_bytes: request_bytes as usize,
        }
    }

    /// The number of journal entries: the queue depth, plus one that receives the next request.
    pub fn entries(self) -> usize {
        self.depth + 1
    }
}
