//! The keeper process: it holds the device's region and descriptors, and forks a new worker when one exits.
//!
//! On swap, a restart must work when the machine has no free memory and cannot swap. So the keeper is
//! locked in RAM, forks without an exec, opens no file for a restart, and holds the worker's scratch
//! memory. The [`supplier`] frees whatever other memory a new worker needs.
//!
//! The keeper never opens the ublk queues. They must close when the worker dies, or older kernels would
//! notice its death late, or never.

mod fork;
mod signals;
mod standby;
mod start;
mod supplier;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

use self::signals::KeeperSignals;
use self::standby::Forked;
pub use self::start::run;
use self::supplier::{Supplier, SupplierOrder};
use super::boost::Boost;
use super::commands::Commands;
use super::log;
use super::memory_plan::MemoryPlan;
use super::record::Record;
use super::shared_state::{SharedState, StateField};
use super::startup::UPGRADE_TIMEOUT;
use crate::sys::cgroup;
use crate::sys::machine::ProcFile;
use crate::sys::memory::SharedMemory;
use crate::sys::process::{self, has_ended, is_readable, kill_and_wait};

/// How many attempts to start a worker are made without a pause, before other programs can take the memory
/// that the dead worker has freed.
const PROMPT_TRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How often the keeper checks whether a worker that another keeper forked has begun to serve.
const SETTLE_POLL: Duration = Duration::from_millis(10);
/// The extra time that a new release's keeper gets to give up by itself, and again to exit once it is
/// killed.
const GRACE: Duration = Duration::from_secs(2);

struct Keeper {
    record: Record,
    state: SharedState,
    own_pid: u64,
    own_pidfd: OwnedFd,
    own_memory: OwnMemory,
    /// The keeper's command line, which a standby restores when it becomes the keeper.
    command_line: Vec<u8>,
    signals: KeeperSignals,
    commands: Commands,
    /// A pidfd of the standby process.
    standby: Option<OwnedFd>,
    /// Swap only.
    supplier: Option<Supplier>,
    /// Swap only.
    boost: Option<Boost>,
    /// Swap only: the shared memory for a worker's buffers and codec contexts, which the keeper never
    /// touches. It outlives each worker; otherwise the ballast would have to hold the same amount again.
    scratch: Option<Arc<SharedMemory>>,
    /// The front end's request journal, if it has one. The keeper holds it, but never touches it.
    journal: Option<Arc<SharedMemory>>,
    /// The plan from which `scratch` was sized. Workers must follow it, even if settings have changed
    /// since.
    plan: MemoryPlan,
    /// Prevents hibernation while a bare device is in use as swap. A device that was created as swap has
    /// such a descriptor in its record instead.
    hibernation_ban: Option<OwnedFd>,
    /// True if an upgrade started this keeper, and that upgrade is not yet complete.
    is_successor: bool,
    /// During an upgrade: a pidfd of the old keeper, which resumes if this keeper cannot start a worker.
    predecessor: Option<OwnedFd>,
    /// True if this process was the standby, and has not yet finished taking over.
    has_taken_over: bool,
}

/// The reason why [`Keeper::wait`] returned.
enum KeeperEvent {
    WorkerEnded,
    /// The standby or the supplier has ended.
    HelperEnded,
    Terminated,
}

impl Keeper {
    /// The keeper's main loop, which returns when this process should exit. `worker` is a pidfd of the
    /// current worker, or `None` if there is none.
    fn keep(&mut self, mut worker: Option<OwnedFd>) {
        loop {
            let Some(running) = &worker else {
                worker = self.replace_worker();
                match worker {
                    Some(_) => continue,
                    None => return,
                }
            };
            // Wait until the worker serves. The helper processes need memory, which only swap-outs can
            // free.
            if !self.is_successor
                && self.wait_until_serving(running, Duration::MAX)
                && let Some(Forked::Standby) = self.restart_helpers()
            {
                worker = self.watch(StateField::WorkerPid);
                continue;
            }
            match self.wait(running) {
                KeeperEvent::WorkerEnded => worker = None,
                KeeperEvent::HelperEnded => {}
                KeeperEvent::Terminated => return self.end(running),
            }
        }
    }

    /// Starts a new worker, and returns its pidfd. `None` if that is another keeper's job.
    fn replace_worker(&mut self) -> Option<OwnedFd> {
        if self.state.get(StateField::KeeperPid) != self.own_pid
            && (self.predecessor.is_some() || !self.must_resume_after_upgrade())
        {
            return None;
        }
        self.state.set(StateField::KeeperPid, self.own_pid);
        let (began, mut tries) = (Instant::now(), 0);
        let worker = loop {
            match self.fork_worker(self.predecessor.as_ref().map(|_| UPGRADE_TIMEOUT)) {
                Ok(worker) => break worker,
                Err(error) => log(
                    &self.record.name,
                    format_args!("cannot start a worker: {error:#}"),
                ),
            }
            // The upgrade has failed. Exit, so that the old keeper resumes.
            if self.predecessor.as_ref().is_some_and(|it| !has_ended(it)) {
                return None;
            }
            tries += 1;
            if tries >= PROMPT_TRIES {
                std::thread::sleep(RETRY_PAUSE);
            }
        };
        if std::mem::take(&mut self.is_successor) {
            self.complete_upgrade();
        }
        log(
            &self.record.name,
            format_args!(
                "worker {} has taken over after {} ms",
                self.state.get(StateField::WorkerPid),
                began.elapsed().as_millis()
            ),
        );
        Some(worker)
    }

    fn complete_upgrade(&mut self) {
        // This tells the old keeper's standby to exit.
        self.state.set(StateField::StandbyPid, 0);
        self.predecessor.take().inspect(kill_and_wait);
        // Raise the format only now. Until this point the old release could have resumed, and it can read
        // only its own format.
        self.state.0.raise_format();
        self.commands.want_recovery();
    }

    /// Waits until the worker or a helper exits, or SIGTERM arrives. Meanwhile it handles other signals,
    /// and starts the commands that are due.
    fn wait(&mut self, worker: &OwnedFd) -> KeeperEvent {
        let mut front = self.droppable_frontend_fd();
        loop {
            self.follow_swap_use();
            let timeout = self.commands.start_due(&self.record, &self.state);
            let lacks_helper = !self.is_successor && self.lacks_helper();
            let timeout = timeout
                .into_iter()
                .chain(lacks_helper.then_some(RETRY_PAUSE))
                .min();
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let supplier = self.supplier.as_ref().map(|it| it.process.as_fd());
            let [mounts, swaps] = self.commands.tables();
            let mut watched = [
                (Some(worker.as_fd()), PollFlags::IN),
                (self.standby.as_ref().map(AsFd::as_fd), PollFlags::IN),
                (supplier.filter(|_| !self.is_successor), PollFlags::IN),
                (
                    self.signals.terminate.as_ref().map(AsFd::as_fd),
                    PollFlags::IN,
                ),
                (
                    self.signals.shut_down.as_ref().map(AsFd::as_fd),
                    PollFlags::IN,
                ),
                (
                    self.signals.state_changed.as_ref().map(AsFd::as_fd),
                    PollFlags::IN,
                ),
                (mounts, PollFlags::PRI),
                (swaps, PollFlags::PRI),
                (front, PollFlags::HUP),
            ]
            .map(|(fd, events)| match fd {
                Some(fd) => PollFd::from_borrowed_fd(fd, events),
                None => PollFd::new(&self.own_pidfd, PollFlags::empty()),
            });
            if let Err(errno) = poll(&mut watched, timeout.as_ref()) {
                if errno != rustix::io::Errno::INTR {
                    std::thread::sleep(RETRY_PAUSE);
                }
                continue;
            }
            let [
                worker_ended,
                standby_ended,
                supplier_ended,
                terminated,
                shutting_down,
                has_state_changed,
                mounts_changed,
                swaps_changed,
                hung_up,
            ] = watched.map(|fd| !fd.revents().is_empty());
            self.commands.note_changes(mounts_changed, swaps_changed);
            if terminated {
                return KeeperEvent::Terminated;
            }
            if worker_ended {
                return KeeperEvent::WorkerEnded;
            }
            // The driver has dropped its socket, so the worker will exit. Even that takes memory, and there
            // may be no free page at all.
            if hung_up && front.take().is_some() {
                self.order(SupplierOrder::Feed { may_kill: true });
                is_readable(worker, None);
                return KeeperEvent::WorkerEnded;
            }
            if standby_ended || supplier_ended || lacks_helper {
                return KeeperEvent::HelperEnded;
            }
            if shutting_down && self.signals.shut_down.take().is_some() {
                self.commands.start_removal(&self.record, "--once-unused");
            }
            if has_state_changed {
                self.signals.clear_state_changed();
                // The store may have grown. The next worker then needs more ballast for its page tables.
                self.order(SupplierOrder::Hold);
                if self.state.is_set(StateField::SwapHeaderIsNew) {
                    self.commands.want_recovery();
                }
            }
        }
    }

    /// Prevents hibernation for as long as a bare device is in use as swap.
    fn follow_swap_use(&mut self) {
        let ban = self.hibernation_ban.take();
        if self.state.is_set(StateField::IsSwappedOn) {
            self.hibernation_ban = ban.or_else(|| process::forbid_hibernation().ok());
        }
    }

    fn lacks_helper(&self) -> bool {
        self.standby.is_none() || self.record.is_swap() && self.supplier.is_none()
    }

    /// Replaces a standby or supplier that has exited, and orders the ballast to be refilled. A worker must
    /// be serving.
    ///
    /// Returns `None` in the keeper. In a newly forked standby, it returns `Some` once that has taken over.
    fn restart_helpers(&mut self) -> Option<Forked> {
        self.restart_supplier();
        self.order(SupplierOrder::Hold);
        let mut forked = None;
        if self.standby.as_ref().is_none_or(has_ended) {
            self.standby = None;
            match self.fork_standby() {
                Ok(Forked::Keeper(standby)) => self.standby = Some(standby),
                Ok(standby) => forked = Some(standby),
                Err(error) => self.log_failed_fork("standby", &error),
            }
        }
        // A keeper that has just taken over keeps the name "dense-standby" until it has a standby of its
        // own, so that another `pkill denseram` misses it.
        if forked.is_none() && self.standby.is_some() {
            self.finish_takeover();
        }
        self.note_own_memory();
        forked
    }

    fn restart_supplier(&mut self) {
        let has_supplier = (self.supplier.as_ref()).is_some_and(|it| !has_ended(&it.process));
        if has_supplier || !self.record.is_swap() {
            return;
        }
        // The standby is connected only to the old supplier, so it must be replaced too.
        if let Some(standby) = self.standby.take() {
            let _ = pidfd_send_signal(standby, Signal::KILL);
        }
        self.supplier = None;
        match self.fork_supplier() {
            Ok(supplier) => self.supplier = Some(supplier),
            Err(error) => self.log_failed_fork("supplier", &error),
        }
    }

    fn log_failed_fork(&self, role: &str, error: &anyhow::Error) {
        log(
            &self.record.name,
            format_args!("cannot start a {role}: {error:#}"),
        );
        std::thread::sleep(RETRY_PAUSE);
    }

    fn order(&self, order: SupplierOrder) {
        self.supplier
            .iter()
            .for_each(|supplier| supplier.order(order));
    }

    fn order_and_wait(&self, order: SupplierOrder, stop: impl Fn() -> bool) {
        self.order(order);
        self.supplier
            .iter()
            .for_each(|supplier| supplier.wait(&stop));
    }

    /// The front end's descriptor, if it is of a kind that the kernel's driver may drop.
    fn droppable_frontend_fd(&self) -> Option<BorrowedFd<'static>> {
        let may_lose = self.record.route.frontend().may_lose_fd();
        process::inherited(self.record.fds.front)
            .ok()
            .filter(|_| may_lose)
    }

    /// In the old keeper: waits while an upgrade's new keeper starts its worker. If that succeeds, the new
    /// keeper kills this process. True if the upgrade left neither a keeper nor a worker, so that we must
    /// resume.
    fn must_resume_after_upgrade(&mut self) -> bool {
        let (began, patience) = (Instant::now(), UPGRADE_TIMEOUT + GRACE);
        // Open the pidfd now, because a dead worker's process id may be reused during the wait.
        let first = (
            self.state.get(StateField::WorkerPid),
            self.watch(StateField::WorkerPid),
        );
        if let Some(successor) = self.watch(StateField::KeeperPid)
            && !is_readable(&successor, Some(patience))
        {
            // A keeper that is stuck in the kernel may not exit yet, but it will never run our code again.
            let _ = pidfd_send_signal(&successor, Signal::KILL);
            is_readable(&successor, Some(GRACE));
        }
        let worker = match first {
            (pid, worker) if pid == self.state.get(StateField::WorkerPid) => worker,
            _ => self.watch(StateField::WorkerPid),
        };
        // A worker that serves can start a keeper for itself. Until it serves, it depends on this keeper.
        worker.is_none_or(|worker| {
            !self.wait_until_serving(&worker, patience.saturating_sub(began.elapsed()))
        })
    }

    /// Waits until a worker that another keeper has forked serves, and has ballast freed for it meanwhile.
    /// Kills the worker if it takes longer than `patience`. False if the worker has exited.
    fn wait_until_serving(&self, worker: &OwnedFd, patience: Duration) -> bool {
        let began = Instant::now();
        if !self.state.latest_worker_has_served() {
            self.order(SupplierOrder::Feed { may_kill: true });
        }
        while !self.state.latest_worker_has_served() && !is_readable(worker, Some(SETTLE_POLL)) {
            if began.elapsed() >= patience {
                let _ = pidfd_send_signal(worker, Signal::KILL);
            }
        }
        !has_ended(worker)
    }

    /// Opens a pidfd of the process whose id is in the field `process`.
    fn watch(&self, process: StateField) -> Option<OwnedFd> {
        process::watch(self.state.get(process))
    }

    fn end(&self, worker: &OwnedFd) {
        self.record.destroy_region();
        self.standby.iter().for_each(kill_and_wait);
        kill_and_wait(worker);
        self.record.route.frontend().unlink();
        self.record.entry().erase();
        if let Some(directory) = &self.record.cgroup {
            let _ = cgroup::leave_and_remove(directory);
        }
    }

    fn note_own_memory(&self) {
        let scratch = self.scratch.as_ref().map_or(0, |it| it.length() as u64);
        self.state
            .set(StateField::KeeperBytes, self.own_memory.bytes() + scratch);
    }
}

/// The `/proc` files that show how much RAM this process holds and does not share. They stay open, so that
/// reading them allocates nothing.
struct OwnMemory([Option<ProcFile>; 2]);

impl OwnMemory {
    fn open() -> Self {
        Self(["/proc/self/smaps_rollup", "/proc/self/status"].map(|path| ProcFile::open(path).ok()))
    }

    fn bytes(&self) -> u64 {
        let [Some(mappings), Some(status)] = &self.0 else {
            return 0;
        };
        let ([unshared], [anonymous, tables]) = (
            mappings.read(["Private_Dirty"]),
            status.read(["RssAnon", "VmPTE"]),
        );
        unshared.min(anonymous) + tables
    }
}
