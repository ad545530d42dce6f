//! Measures the memory use of the device and of the machine, for the pressure policy and for `status`.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::WorkerState;
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::shared_state::StateField;
use crate::pressure::Machine;
use crate::pressure::tuning::MEASURE_EVERY;
use crate::store::Environment;
use crate::sys::Unpoisoned;
use crate::sys::machine::{self, ProcFile};

pub struct Monitor {
    meminfo: ProcFile,
    process: ProcFile,
    latest: Mutex<Option<(Instant, Machine)>>,
    /// Bytes of RAM outside the device's processes that count against the limit for a while, as during
    /// training.
    set_aside: AtomicU64,
    /// True if this worker has started a new keeper. That keeper holds a second scratch segment, beside the
    /// one that this worker uses.
    pub outlived_keeper: AtomicBool,
    /// The largest ballast size for which the keeper has been signalled, not counting the worker's own
    /// memory.
    ballast: AtomicU64,
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            meminfo: ProcFile::open("/proc/meminfo")?,
            process: ProcFile::open("/proc/self/status")?,
            latest: Mutex::default(),
            set_aside: 0.into(),
            outlived_keeper: false.into(),
            ballast: 0.into(),
        })
    }

    pub fn anonymous_bytes(&self) -> u64 {
        self.process.read(["RssAnon"])[0]
    }

    /// A recent reading of the machine's memory. It takes a new one if maintenance has not done so lately.
    pub fn machine(&self) -> Machine {
        let latest = *self.latest.lock().unpoisoned();
        let recent = latest.filter(|(taken, _)| taken.elapsed() < MEASURE_EVERY);
        recent.map_or_else(|| self.read_machine(), |(_, machine)| machine)
    }

    pub(super) fn set_aside(&self, device: &WorkerState, bytes: u64) {
        self.set_aside.store(bytes, Relaxed);
        self.update(device);
    }

    /// Takes new readings, and has the store update its watermarks. Returns all the RAM that the device
    /// costs, in bytes.
    pub(super) fn update(&self, device: &WorkerState) -> u64 {
        device.limit.follow_ram(device);
        let [anonymous, page_tables] = self.process.read(["RssAnon", "VmPTE"]);
        let probe = device
            .record
            .fds
            .probe
            .map_or(0, |_| MemoryPlan::probe_bytes(device.store.size()));
        let scratch = u64::from(self.outlived_keeper.load(Relaxed)) * device.plan.scratch;
        let processes = anonymous
            + page_tables
            + probe
            + scratch
            + device.plan.journal
            + [
                StateField::KeeperBytes,
                StateField::StandbyBytes,
                StateField::SupplierBytes,
            ]
            .map(|field| device.state.get(field))
            .iter()
            .sum::<u64>();
        let memory_bytes = processes + device.store.stats().memory_bytes;
        device.state.raise(StateField::PeakBytes, memory_bytes);
        // Buffers and ballast grow and shrink, so always leave room under the limit for the whole plan.
        let planned = device.plan.process_bytes() + page_tables + self.follow_growth(device);
        device.store.set_environment(Environment {
            overhead: processes.max(planned) + self.set_aside.load(Relaxed),
            machine: Some(self.read_machine()).filter(|machine| machine.total > 0),
        });
        memory_bytes
    }

    /// Asks for more ballast if the store has grown. Returns the bytes by which the ballast exceeds the
    /// plan.
    fn follow_growth(&self, device: &WorkerState) -> u64 {
        if !device.record.is_swap() {
            return 0;
        }
        let wanted = MemoryPlan::ballast_for(0, device.state.0.mapped_bytes());
        if self.ballast.fetch_max(wanted, Relaxed) < wanted {
            device.alert_keeper();
        }
        wanted - MemoryPlan::ballast_for(0, 0)
    }

    fn read_machine(&self) -> Machine {
        let [total, available, contiguous, active, inactive, free_swap] = self.meminfo.read([
            "MemTotal",
            "MemAvailable",
            "CmaFree",
            "Active(anon)",
            "Inactive(anon)",
            "SwapFree",
        ]);
        let machine = Machine {
            total,
            available: machine::available_ram([available, contiguous]),
            anonymous: active + inactive,
            free_swap,
        };
        *self.latest.lock().unpoisoned() = Some((Instant::now(), machine));
        machine
    }
}
