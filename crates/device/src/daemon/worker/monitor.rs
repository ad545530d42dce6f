//! Measures the memory use of the device and of the machine, and has the store's watermarks follow it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use denseram_linux::Unpoisoned;
use denseram_linux::meminfo::{MachineMemory, MemoryGauge, ProcFile};
use denseram_store::pressure::MachineRoom;
use denseram_store::{Environment, Store};
use denseram_swap::sizing;

use super::limit::Limit;
use super::quota::Quota;
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};

/// A disk starts to reclaim when programs have under 1/N of RAM left. That is later than swap does, because
/// programs are not waiting for a disk's data.
const DISK_RECLAIM_DIVISOR: u64 = 10;

/// How far a disk's store may grow. Programs' anonymous memory counts as left only while swap could take it.
fn disk_machine_room(memory: MachineMemory) -> MachineRoom {
    MachineRoom {
        left: memory.available + memory.anonymous.min(memory.free_swap),
        reclaim_below: memory.total / DISK_RECLAIM_DIVISOR,
        stop_below: None,
    }
}

/// What only a swap device's monitor follows.
#[derive(Default)]
struct SwapFigures {
    /// The largest ballast for which the keeper has been signalled, not counting the worker's own memory.
    ballast: AtomicU64,
    /// True while a program that we had killed may not have exited.
    victim_is_dying: AtomicBool,
}

pub struct Monitor {
    state: SharedState,
    store: Store,
    plan: MemoryPlan,
    pub limit: Limit,
    gauge: Arc<MemoryGauge>,
    process: ProcFile,
    /// The kernel memory that the probe's bitmaps take.
    probe_bytes: u64,
    /// Present once a file system on the device must be held to a quota.
    quota: Mutex<Option<Quota>>,
    swap: Option<SwapFigures>,
    /// Bytes of RAM outside the device's processes that count against the limit for a while, as during
    /// training.
    set_aside: AtomicU64,
    /// True if this worker has started a new keeper. That keeper holds a second scratch segment, beside the
    /// one that this worker uses.
    pub outlived_keeper: AtomicBool,
}

impl Monitor {
    pub fn new(
        record: &Record,
        state: &SharedState,
        store: &Store,
        plan: MemoryPlan,
    ) -> io::Result<Self> {
        Ok(Self {
            state: state.clone(),
            store: store.clone(),
            plan,
            limit: Limit::new(&record.name, state, store, plan.least_limit()),
            gauge: Arc::new(MemoryGauge::open()?),
            process: ProcFile::open("/proc/self/status")?,
            probe_bytes: record
                .fds
                .probe
                .map_or(0, |_| sizing::probe_bytes(store.size())),
            quota: Mutex::default(),
            swap: None,
            set_aside: 0.into(),
            outlived_keeper: false.into(),
        })
    }

    /// Makes the store leave programs what swap must, and makes the ballast grow with the store.
    pub fn for_swap(self) -> Self {
        Self {
            swap: Some(SwapFigures::default()),
            ..self
        }
    }

    pub fn gauge(&self) -> Arc<MemoryGauge> {
        self.gauge.clone()
    }

    /// Locks the file system's quota. A change to it takes effect at the next [`update`](Self::update).
    pub fn quota(&self) -> MutexGuard<'_, Option<Quota>> {
        self.quota.lock().unpoisoned()
    }

    /// Tells the supplier how much memory a worker needs to start.
    pub fn publish_worker_bytes(&self) {
        self.state
            .set(StateField::WorkerBytes, self.process.read(["RssAnon"])[0]);
    }

    pub fn set_aside(&self, bytes: u64) {
        self.set_aside.store(bytes, Relaxed);
        self.update();
    }

    pub fn set_victim_is_dying(&self, is_dying: bool) {
        if let Some(swap) = &self.swap
            && swap.victim_is_dying.swap(is_dying, Relaxed) != is_dying
        {
            self.update();
        }
    }

    /// All the RAM that the device costs, in bytes. This changes nothing.
    pub fn memory_bytes(&self) -> u64 {
        self.process_bytes().0 + self.store.stats().memory_bytes
    }

    /// Takes new readings, and has the store update its watermarks.
    pub fn update(&self) {
        self.limit.follow_ram();
        let (processes, page_tables) = self.process_bytes();
        self.state.raise(
            StateField::PeakBytes,
            processes + self.store.stats().memory_bytes,
        );
        // Buffers and ballast grow and shrink, so always leave room under the limit for the whole plan.
        let planned = self.plan.process_bytes() + page_tables + self.follow_growth();
        let memory = Some(self.gauge.read()).filter(|memory| memory.total > 0);
        let mut environment = Environment {
            overhead: processes.max(planned) + self.set_aside.load(Relaxed),
            machine: memory.map(match &self.swap {
                None => disk_machine_room,
                Some(swap) if swap.victim_is_dying.load(Relaxed) => {
                    sizing::machine_room_after_a_kill
                }
                Some(_) => sizing::machine_room,
            }),
            ..Environment::default()
        };
        // Held until the store has the result, so that an older result cannot replace a newer one.
        let mut quota = self.quota();
        if let Some(quota) = &mut *quota {
            quota.update(
                self.store.frames().room(),
                self.store.allowed_frames(environment.overhead),
                memory,
            );
            (environment.frame_cap, environment.may_exceed_limit) =
                (Some(quota.frame_cap()), quota.is_unbounded());
        }
        self.store.set_environment(environment);
    }

    /// The bytes that the device's processes hold outside the store, and how many of them are the worker's page
    /// tables.
    fn process_bytes(&self) -> (u64, u64) {
        let [anonymous, page_tables] = self.process.read(["RssAnon", "VmPTE"]);
        let scratch = u64::from(self.outlived_keeper.load(Relaxed)) * self.plan.scratch;
        let others = [
            StateField::KeeperBytes,
            StateField::StandbyBytes,
            StateField::SupplierBytes,
        ];
        let others: u64 = others.into_iter().map(|field| self.state.get(field)).sum();
        (
            anonymous + page_tables + self.probe_bytes + scratch + self.plan.journal + others,
            page_tables,
        )
    }

    /// Asks for more ballast if the store has grown. Returns the bytes by which the ballast exceeds the plan.
    fn follow_growth(&self) -> u64 {
        let Some(SwapFigures { ballast, .. }) = &self.swap else {
            return 0;
        };
        let wanted = sizing::ballast_for(0, self.state.0.mapped_bytes());
        if ballast.fetch_max(wanted, Relaxed) < wanted {
            self.state.alert_keeper();
        }
        wanted - sizing::ballast_for(0, 0)
    }
}
