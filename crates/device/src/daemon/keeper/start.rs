//! Starts up a keeper process, up to the point where it reports that it is ready.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, bail};
use denseram_linux::memory::{self, SharedMemory};
use denseram_linux::process::{self, has_ended, is_hung_up};
use denseram_linux::title;
use denseram_store::SharedRegion;
use denseram_swap::boost::Boost;
use denseram_swap::scheduling::SUPPORT_PRIORITY;
use denseram_swap::supplier::{self, SupplierOrder};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::own_memory::OwnMemory;
use super::signals::KeeperSignals;
use super::standby::Forked;
use super::state::Keeper;
use crate::daemon::commands::Commands;
use crate::daemon::record::{Record, SHUTDOWN_SIGNAL};
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::startup::READY;
use crate::daemon::swap_device::ProtectedDevice;

/// The keeper process's main function. `record` is JSON, and `role` holds the remaining arguments.
pub fn run(record: &str, role: &[&str]) -> anyhow::Result<()> {
    let record = Record::parse(record)?;
    let starter = role
        .get(1)
        .map(|fd| fd.parse())
        .transpose()?
        .filter(|&fd| fd >= 0);
    process::adopt_inherited(record.fds.all.iter().copied().chain(starter).collect())?;
    let starter = || process::inherited(starter.unwrap_or(-1))?.try_clone_to_owned();
    let mut keeper = Keeper::new(record)?;
    keeper.lock_in_ram()?;
    keeper.update_hibernation_ban();
    let worker = match role {
        ["first", ..] => {
            keeper.state.set(StateField::KeeperPid, keeper.own_pid);
            // The device has served before, so all its processes were killed, and its cgroup may be gone.
            if keeper.state.is_set(StateField::WorkersServed) {
                keeper.commands.want_recovery();
            }
            keeper.fork_worker(None)?
        }
        ["replace", ..] => {
            keeper.state.set(StateField::KeeperPid, keeper.own_pid);
            starter()?
        }
        ["succeed", ..] => {
            (keeper.is_successor, keeper.predecessor) = (true, keeper.watch(StateField::KeeperPid));
            starter()?
        }
        _ => bail!("this denseram does not know the role {role:?}"),
    };
    keeper.fill_ballast(&worker);
    if !keeper.is_successor
        && !has_ended(&worker)
        && let Some(Forked::Standby) = keeper.restart_helpers()
    {
        let worker = keeper.watch(StateField::WorkerPid);
        keeper.keep(worker);
        return Ok(());
    }
    // If nobody reads this, the worker that started us has died, and the main loop will replace it.
    let _ = rustix::io::write(rustix::stdio::stdout(), READY.as_bytes());
    rustix::stdio::dup2_stdout(rustix::stdio::stdin())?;
    keeper.keep(Some(worker));
    Ok(())
}

impl Keeper {
    fn new(record: Record) -> anyhow::Result<Self> {
        let state = SharedState(SharedRegion::attach(record.region)?);
        let journal = record.route.frontend().hold_journal(record.fds.front);
        let journal = journal.context("cannot attach the journal")?;
        std::env::set_current_dir("/")?;
        process::ignore_signals(&[
            libc::SIGINT,
            libc::SIGTERM,
            libc::SIGHUP,
            libc::SIGCHLD,
            SHUTDOWN_SIGNAL,
        ]);
        memory::fix_heap_size(0);
        // Killing a device's processes frees none of its data, so exempt them from the OOM killer. The
        // `IO_FLUSHER` flag keeps their allocations from waiting for I/O, which may be I/O to this device.
        // Both are required for swap, and optional otherwise.
        let protected = process::set_oom_score(-1000).and(process::set_io_flusher(true));
        if record.is_swap() {
            protected.context(
                "swap needs CAP_SYS_RESOURCE, to be safe from reclaim and the OOM killer",
            )?;
            process::set_real_time(SUPPORT_PRIORITY);
        }
        let plan = record.plan(&state.0);
        let scratch = || -> io::Result<_> {
            let segment = SharedMemory::create(plan.scratch as usize)?;
            segment.pin()?;
            supplier::populate_gently(&segment).map(|()| Arc::new(segment))
        };
        let scratch = record.is_swap().then(scratch).transpose();
        Ok(Self {
            scratch: scratch.context("cannot make the scratch memory")?,
            own_pid: getpid().as_raw_pid() as u64,
            own_pidfd: pidfd_open(getpid(), PidfdFlags::empty())
                .context("denseram needs Linux 5.10 or later")?,
            own_memory: OwnMemory::open(),
            command_line: title::command_line()?,
            signals: KeeperSignals::catch(&record)?,
            commands: Commands::new(&record)?,
            standby: None,
            swap_device: record
                .is_swap()
                .then(|| Arc::new(ProtectedDevice::new(&record, &state))),
            supplier: None,
            boost: record.is_swap().then(Boost::open).and_then(Result::ok),
            journal: journal.map(Arc::new),
            plan,
            hibernation_ban: None,
            is_successor: false,
            predecessor: None,
            has_taken_over: false,
            record,
            state,
        })
    }

    /// On swap, locks this process in RAM, because otherwise it could wait for its own swapped-out pages. A
    /// forked child does not inherit the lock, and must call this again.
    pub(super) fn lock_in_ram(&self) -> anyhow::Result<()> {
        if self.swap_device.is_none() {
            return Ok(());
        }
        // Leave out the shared segments. They are pinned already, and only workers need page tables for
        // them.
        let segments = self.journal.iter().chain(&self.scratch).map(Arc::as_ref);
        memory::lock_process(segments.chain([self.state.0.segment()]))
            .context("cannot lock the keeper in RAM; swap needs CAP_IPC_LOCK")
    }

    /// Waits until the supplier holds enough ballast for the next worker. It returns early if `worker`
    /// exits, or must exit because the driver has dropped its socket.
    fn fill_ballast(&mut self, worker: &OwnedFd) {
        let front = self.droppable_frontend_fd();
        self.restart_supplier();
        self.order_and_wait(SupplierOrder::Hold, || {
            has_ended(worker) || front.is_some_and(is_hung_up)
        });
    }
}
