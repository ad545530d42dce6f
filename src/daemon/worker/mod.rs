//! The worker process, which opens the store, serves I/O and runs maintenance.
//!
//! The kernel calls on a swap device just when it has no memory to give. So on swap, the worker sets
//! everything up before the first request, and then keeps these rules:
//!
//! - It is locked in RAM, exempt from the OOM killer and marked `IO_FLUSHER`. The region is locked with
//!   `SHM_LOCK`, which outlasts the process. Otherwise the worker would wait for its own swapped-out pages.
//! - Requests never allocate. They write only to a reserve of mapped frames, which another thread refills.
//!   A page fault would enter reclaim, and reclaim waits for this device.
//! - No thread calls `mmap` or `munmap`, grows the heap, or forks to start a program. A thread that waits
//!   in reclaim holds the address space's lock, and a change to the address space would queue all other
//!   threads behind it.

mod background;
mod control;
mod dirty_bound;
mod flash_io;
mod free_space;
mod helper;
mod jobs;
mod limit;
mod monitor;
mod pressure;
mod refill;
mod reply_pages;
mod report;
mod scheduling;
mod swap_header;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Context;
use rustix::process::Pid;

pub use self::control::Worker;
use self::flash_io::FlashIo;
use self::free_space::FreeSpace;
use self::helper::HelperHandle;
use self::jobs::Jobs;
use self::limit::LimitLock;
use self::monitor::Monitor;
use self::reply_pages::ReplyPages;
use self::scheduling::Scheduler;
pub use self::scheduling::{SERVING_PRIORITY, SUPPORT_PRIORITY, may_use_real_time};
use super::memory_plan::MemoryPlan;
use super::probe::ProbeBitmap;
use super::record::{Record, STATE_CHANGED_SIGNAL, Usage};
use super::shared_state::{SharedState, StateField};
use crate::serve::{Activity, Export, IoStats, Startup};
use crate::store::{Marks, OpenOptions, Store};
use crate::sys::memory::{self, SharedMemory};
use crate::sys::{Unpoisoned, process, throttle, watermarks};

/// The bytes of heap that a swap worker keeps for control messages and for starting processes.
const HEAP_BYTES: usize = 192 << 10;
/// The pause between two attempts to start a keeper, or two checks that there is one.
const KEEPER_RETRY: Duration = Duration::from_millis(200);

/// The state that all of the worker's threads share.
struct WorkerState {
    record: Record,
    state: SharedState,
    /// A pidfd of the current keeper.
    keeper: Mutex<Arc<OwnedFd>>,
    store: Store,
    io_stats: Arc<IoStats>,
    activity: Arc<Activity>,
    scheduler: Scheduler,
    limit: LimitLock,
    plan: MemoryPlan,
    monitor: Monitor,
    /// Present only for a device that was created to be mounted.
    free_space: Option<FreeSpace>,
    /// Present only for swap on an NBD device, on a machine with CMA.
    reply_pages: Option<ReplyPages>,
    jobs: Jobs,
    helper: HelperHandle,
    /// The maintenance thread's id. It is set only on swap with a backing store.
    spilling_thread: OnceLock<Pid>,
    marks: Option<Arc<ProbeBitmap>>,
    /// The number of writes that were refused for lack of room.
    refusals: AtomicU64,
}

impl WorkerState {
    fn refresh_free_space(&self) -> Option<Duration> {
        self.free_space.as_ref()?.refresh(self)
    }

    fn keeper(&self) -> Arc<OwnedFd> {
        self.keeper.lock().unpoisoned().clone()
    }

    /// Signals the keeper to read the shared state again.
    fn alert_keeper(&self) {
        process::signal(
            self.state.get(StateField::KeeperPid) as i32,
            STATE_CHANGED_SIGNAL,
        );
    }

    /// Exits this worker, but only once a keeper is alive to start the next one.
    fn restart(&self) -> ! {
        while process::has_ended(&self.keeper()) {
            std::thread::sleep(KEEPER_RETRY);
        }
        process::exit(0)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> anyhow::Result<()> {
        let device = self.clone();
        process::start_thread(name, move || work(&device))?;
        Ok(())
    }
}

/// Starts serving requests. `number` counts the device's workers, and `keeper` is a pidfd.
pub fn start(
    record: &Record,
    state: &SharedState,
    journal: Option<&Arc<SharedMemory>>,
    plan: MemoryPlan,
    keeper: OwnedFd,
    number: u64,
) -> anyhow::Result<Worker> {
    if record.is_swap() {
        // Allocate in small steps, and wait for the supplier between them. A worker that outran the
        // supplier would be put to sleep by the kernel for a second each time.
        throttle::wait();
        memory::lock_process(
            journal
                .map(Arc::as_ref)
                .into_iter()
                .chain([state.0.segment()]),
        )
        .context("cannot lock the worker in RAM")?;
        throttle::wait();
        memory::fix_heap_size(2 * HEAP_BYTES);
    }
    let flash_io = FlashIo::new();
    let marks = map_marks(record, state).context("cannot map the probe's arrays")?;
    let store = open_store(record, state, &plan, &flash_io, marks.clone())
        .context("cannot open the store")?;
    let lacks_reply_pages =
        record.is_swap() && record.route.frontend().replies_allocate() && watermarks::has_cma();
    let device = Arc::new(WorkerState {
        activity: Arc::new(Activity::new()?),
        scheduler: Scheduler::new(record.is_swap()),
        limit: LimitLock::default(),
        plan,
        monitor: Monitor::new()?,
        free_space: matches!(record.usage, Usage::Mount(_)).then(FreeSpace::new),
        reply_pages: lacks_reply_pages.then(ReplyPages::new).transpose()?,
        jobs: Jobs::default(),
        helper: HelperHandle::default(),
        spilling_thread: OnceLock::new(),
        refusals: 0.into(),
        marks,
        io_stats: Arc::default(),
        record: record.clone(),
        state: state.clone(),
        keeper: Mutex::new(Arc::new(keeper)),
        store,
    });
    device.monitor.update(&device);
    // Set the quota before the first request, which may be a write that the file system has already
    // accepted.
    device.refresh_free_space();
    device.scheduler.set_priority(SUPPORT_PRIORITY);
    scheduling::start(&device)?;
    if device.store.has_flash() {
        device.spawn("flash-io", move |device| {
            // Writing to flash makes the kernel allocate when memory is shortest, which needs real-time
            // priority.
            device.scheduler.set_priority(SUPPORT_PRIORITY);
            flash_io.serve()
        })?;
    }
    let background = background::start(&device)?;
    helper::start(&device)?;
    let control_server = control::ControlServer::new(&device)?;

    let export = Export {
        store: device.store.clone(),
        io_stats: device.io_stats.clone(),
        runtime: device.clone(),
        activity: device.activity.clone(),
    };
    let restarted = device.clone();
    let server = record.route.frontend().start(Startup {
        export,
        name: &record.name,
        fd: process::inherited(record.fds.front)?.try_clone_to_owned()?,
        mailbox: process::inherited(record.fds.mailbox[1])?,
        journal,
        resumed: state.get(StateField::WorkersServed) > state.get(StateField::ServedBeforeRoute),
        interrupted: state.get(StateField::LastServed) + 1 != number,
        lacks_reply_pages,
        before_serving: &|| {
            if record.is_swap() {
                throttle::end();
                memory::fix_heap_size(HEAP_BYTES);
                state.set(StateField::WorkerBytes, device.monitor.anonymous_bytes());
            }
        },
        restart: Box::new(move || restarted.restart()),
    })?;
    state.set(StateField::LastServed, number);
    state.count(StateField::WorkersServed);
    // Start refills only now, so that the reserve does not take the ballast that was freed for this start.
    background.begin();
    Ok(control_server.open(device, server))
}

fn map_marks(record: &Record, state: &SharedState) -> std::io::Result<Option<Arc<ProbeBitmap>>> {
    let Some([array, _]) = record.fds.probe else {
        return Ok(None);
    };
    let swept = record.fds.swept.map(process::inherited).transpose()?;
    ProbeBitmap::map(process::inherited(array)?, swept, state.0.size())
        .map(|bitmap| Some(Arc::new(bitmap)))
}

fn open_store(
    record: &Record,
    state: &SharedState,
    plan: &MemoryPlan,
    flash_io: &Arc<FlashIo>,
    marks: Option<Arc<ProbeBitmap>>,
) -> std::io::Result<Store> {
    let backing = record
        .fds
        .backing
        .map(|fd| process::inherited(fd)?.try_clone_to_owned().map(File::from));
    let marks = marks.map(|bitmap| Box::new(bitmap) as Box<dyn Marks>);
    Store::open(
        &state.0,
        OpenOptions {
            reserve: record.reserve_bytes,
            backing: backing.transpose()?,
            executor: Some(flash_io.clone()),
            kills: record.kills(),
            shares_compressor: plan.shares_compressor,
            marks,
        },
    )
}
