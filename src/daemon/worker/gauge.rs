//! Measuring the worker and the machine, to tell the store how far it may grow.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Device;
use crate::daemon::board::Note;
use crate::size::MIB;
use crate::store::Surroundings;
use crate::sys::machine::Gauges;

pub struct Gauge {
    machine: Gauges,
    process: Gauges,
    /// RAM set aside for a moment, for training.
    pub lent: AtomicU64,
}

impl Gauge {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            machine: Gauges::open("/proc/meminfo")?,
            process: Gauges::open("/proc/self/status")?,
            lent: 0.into(),
        })
    }

    pub fn anonymous_bytes(&self) -> u64 {
        self.process.read(["RssAnon"])[0]
    }

    /// Whether programs are stuck for want of memory.
    pub fn is_machine_exhausted(&self) -> bool {
        let [total, available] = self.machine.read(["MemTotal", "MemAvailable"]);
        available < total / 20
    }

    /// Measures, sets the store's bounds, and returns all the RAM that the device costs.
    pub(super) fn update(&self, device: &Device) -> u64 {
        device.limit.follow_ram(device);
        let [anonymous, page_tables] = self.process.read(["RssAnon", "VmPTE"]);
        let processes = anonymous + page_tables + device.board.get(Note::KeeperBytes);
        let memory_bytes = processes + device.store.stats().memory_bytes;
        device.board.raise(Note::PeakBytes, memory_bytes);

        let [total, available, active, inactive, free_swap] = self.machine.read([
            "MemTotal",
            "MemAvailable",
            "Active(anon)",
            "Inactive(anon)",
            "SwapFree",
        ]);
        // What is left for programs to run in. Swap that grew into all of it would only thrash.
        let swap = device.record.is_swap();
        let left =
            (available + (active + inactive).min(if swap { u64::MAX } else { free_swap })) as i64;
        let comfortable = total / if swap { 4 } else { 10 };
        let least = (total / 32).max(10 * MIB);
        device.store.set_surroundings(Surroundings {
            // Buffers come and go, so the limit always leaves room for all of them.
            overhead: processes.max(device.record.overhead_bytes + page_tables)
                + self.lent.load(Relaxed),
            until_short: (total > 0).then_some(left - comfortable as i64),
            until_full: (total > 0 && swap).then_some(left - least as i64),
        });
        memory_bytes
    }
}
