//! Chooses the number of a ublk device's queues, their depth, and the longest request.

use denseram_linux::machine;
use serde::{Deserialize, Serialize};

use crate::footprint::{RouteFootprint, affordable_threads};
use crate::parameters::RouteParameters;

/// The queue depth on the smallest machine, and on a large one. Devices of format 1 always have the larger.
pub(super) const DEPTHS: (u16, u16) = (8, 32);
/// A disk's request buffers take about 1/512 of RAM.
const BUFFER_RAM_DIVISOR: u64 = 512;
/// Swap's request buffers take only about 1/4096 of RAM, because they stay locked in memory.
const SWAP_BUFFER_RAM_DIVISOR: u64 = 4096;
const MAX_QUEUES: u64 = 64;

/// How a device's queues are sized. The fields are saved in the device record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UblkGeometry {
    pub(super) queues: u16,
    pub(super) request_bytes: u32,
    #[serde(default = "deepest")]
    pub(super) depth: u16,
}

fn deepest() -> u16 {
    DEPTHS.1
}

impl UblkGeometry {
    /// Sizes the queues so that their buffers stay small compared with `ram` and `limit` (both in bytes),
    /// however many CPUs there are.
    pub fn new(processors: u64, ram: u64, is_swap: bool, limit: Option<u64>) -> Self {
        let queues = affordable_threads(processors, ram, limit).min(MAX_QUEUES);
        let limit = limit.unwrap_or(u64::MAX);
        let affordable = (limit / 16 / queues / u64::from(DEPTHS.0)).max(1);
        let request_bytes = (1 << affordable.ilog2())
            .min(if is_swap { 32 << 10 } else { 128 << 10 })
            .max(rustix::param::page_size() as u64);
        let share = ram
            / if is_swap {
                SWAP_BUFFER_RAM_DIVISOR
            } else {
                BUFFER_RAM_DIVISOR
            };
        let depth = share.min(limit / 16) / queues / request_bytes;
        Self {
            queues: queues as u16,
            request_bytes: request_bytes as u32,
            depth: depth.clamp(DEPTHS.0.into(), DEPTHS.1.into()) as u16,
        }
    }

    /// The geometry of a device that was created by an older release, which did not save it in the record.
    pub(super) fn unrecorded(wanted: RouteParameters) -> Self {
        Self {
            depth: DEPTHS.1,
            ..Self::on_this_machine(wanted)
        }
    }

    pub(super) fn on_this_machine(wanted: RouteParameters) -> Self {
        let processors = machine::processors() as u64;
        Self::new(
            processors,
            denseram_size::total_ram(),
            wanted.is_swap,
            wanted.limit,
        )
    }

    pub fn footprint(self) -> RouteFootprint {
        let threads = u64::from(self.queues);
        RouteFootprint {
            threads,
            buffer_bytes: threads * u64::from(self.depth) * u64::from(self.request_bytes),
        }
    }
}
