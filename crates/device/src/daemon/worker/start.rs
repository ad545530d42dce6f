//! Puts a worker together from its parts, and starts its threads.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use denseram_block::{Activity, Export, Startup};
use denseram_linux::memory::SharedMemory;
use denseram_linux::process;
use denseram_linux::waker::Waker;
use denseram_store::{Marks, OpenOptions, Store};
use denseram_swap::GuardParts;
use denseram_swap::probe::ProbeBitmap;
use denseram_swap::scheduling::{SUPPORT_PRIORITY, Scheduler};

use super::backlog::Backlog;
use super::control::{ControlServer, Worker};
use super::flash_io::FlashIo;
use super::jobs::Jobs;
use super::monitor::Monitor;
use super::mounted::MountedRole;
use super::role::{PlainRole, Role};
use super::state::WorkerState;
use super::swap_role::{self, SwapRole};
use super::{background, helper};
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::record::{Record, Usage};
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::swap_device::ProtectedDevice;

/// What a worker gets from its keeper.
pub struct WorkerInputs<'a> {
    pub record: &'a Record,
    pub state: &'a SharedState,
    /// Present only for swap.
    pub swap_device: Option<Arc<ProtectedDevice>>,
    pub journal: Option<&'a Arc<SharedMemory>>,
    pub plan: MemoryPlan,
    /// A pidfd of the keeper.
    pub keeper: OwnedFd,
    /// How many workers the device has started, this one included.
    pub number: u64,
}

/// Starts serving requests.
pub fn start(inputs: WorkerInputs) -> anyhow::Result<Worker> {
    let WorkerInputs {
        record,
        state,
        journal,
        number,
        ..
    } = inputs;
    let is_swap = inputs.swap_device.is_some();
    if is_swap {
        swap_role::lock_in_ram(
            journal
                .map(Arc::as_ref)
                .into_iter()
                .chain([state.0.segment()]),
        )?;
    }
    let lacks_reply_pages = is_swap && record.route.frontend().replies_allocate();
    let (flash_io, activity) = (FlashIo::new(), Arc::new(Activity::new()?));
    let device = Arc::new(assemble(inputs, &flash_io, &activity, lacks_reply_pages)?);
    // Set the quota before the first request, which may be a write that the file system has already
    // accepted.
    device.role.update_free_space();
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
    let control_server = ControlServer::new(&device)?;

    let export = Export {
        store: device.store.clone(),
        io_stats: device.io_stats.clone(),
        runtime: device.clone(),
        activity,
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
        before_serving: &|| device.role.before_serving(),
        restart: Box::new(move || restarted.restart()),
    })?;
    state.set(StateField::LastServed, number);
    state.count(StateField::WorkersServed);
    // Start refills only now, so that the reserve does not take the ballast that was freed for this start.
    background.begin();
    Ok(control_server.open(device, server))
}

/// Opens the store, and chooses the parts that depend on what the device is for.
fn assemble(
    inputs: WorkerInputs,
    flash_io: &Arc<FlashIo>,
    activity: &Arc<Activity>,
    lacks_reply_pages: bool,
) -> anyhow::Result<WorkerState> {
    let WorkerInputs {
        record,
        state,
        swap_device,
        plan,
        keeper,
        ..
    } = inputs;
    let marks = map_marks(record, state).context("cannot map the probe's arrays")?;
    let store = open_store(record, state, &plan, flash_io, marks.clone())
        .context("cannot open the store")?;
    let monitor = Monitor::new(record, state, &store, plan)?;
    let (monitor, scheduler) = match swap_device {
        Some(_) => (monitor.for_swap(), Scheduler::real_time()),
        None => (monitor, Scheduler::ordinary()),
    };
    let (monitor, scheduler, helper) = (
        Arc::new(monitor),
        Arc::new(scheduler),
        Arc::<Waker>::default(),
    );
    monitor.update();
    scheduler.set_priority(SUPPORT_PRIORITY);
    let role: Box<dyn Role> = match (swap_device, &record.usage) {
        (Some(device), _) => {
            let parts = GuardParts {
                device,
                store: store.clone(),
                scheduler: scheduler.clone(),
                memory: monitor.gauge(),
                helper: helper.clone(),
            };
            Box::new(SwapRole::start(
                record,
                parts,
                lacks_reply_pages,
                monitor.clone(),
                activity.clone(),
            )?)
        }
        (None, Usage::Mount(_)) => Box::new(MountedRole::new(
            state,
            &store,
            monitor.clone(),
            scheduler.clone(),
        )),
        (None, _) => Box::new(PlainRole),
    };
    Ok(WorkerState {
        record: record.clone(),
        state: state.clone(),
        keeper: Mutex::new(Arc::new(keeper)),
        store,
        io_stats: Arc::default(),
        scheduler,
        plan,
        monitor,
        role,
        jobs: Jobs::default(),
        helper,
        has_idle_cpu: false.into(),
        backlog: Backlog::new(),
        marks,
        refusals: 0.into(),
    })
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
    let marks = marks.map(|bitmap| bitmap as Arc<dyn Marks>);
    Store::open(
        &state.0,
        OpenOptions {
            reserve: record.reserve_bytes,
            backing: backing.transpose()?,
            executor: Some(flash_io.clone()),
            shares_compressor: plan.shares_compressor,
            marks,
        },
    )
}
