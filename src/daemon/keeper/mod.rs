//! The keeper: holds the region and the descriptors, and forks a new worker whenever one ends.
//!
//! On a swap device that has to work when the machine has no memory and no swap. So the keeper is
//! locked in RAM, forks rather than execs, touches no file, and holds the worker's scratch memory.
//! Its [`supplier`] frees memory for the rest that a new worker needs. The keeper never opens the
//! ublk queues, since they must close with the worker.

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

use self::signals::Signals;
use self::standby::Forked;
pub use self::start::run;
use self::supplier::{Order, Supplier};
use super::boost::Boost;
use super::commands::Commands;
use super::log;
use super::memory_plan::MemoryPlan;
use super::record::Record;
use super::shared_state::{Field, SharedState};
use super::startup::UPGRADE_TIMEOUT;
use crate::sys::cgroup;
use crate::sys::machine::ProcFile;
use crate::sys::memory::SharedMemory;
use crate::sys::process::{self, has_ended, is_readable, kill_and_wait};

/// The first tries come at once, before others can take the memory that a dead worker leaves.
const PROMPT_TRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const SETTLE_POLL: Duration = Duration::from_millis(10);
/// A new release's keeper has this much longer to give up by itself, and again to end once killed.
const GRACE: Duration = Duration::from_secs(2);

struct Keeper {
    record: Record,
    state: SharedState,
    own_pid: u64,
    own_pidfd: OwnedFd,
    own_memory: OwnMemory,
    /// What a standby shows again once it is the keeper.
    command_line: Vec<u8>,
    signals: Signals,
    commands: Commands,
    /// A pidfd.
    standby: Option<OwnedFd>,
    /// Swap only.
    supplier: Option<Supplier>,
    /// Swap only.
    boost: Option<Boost>,
    /// Swap: the segment for a worker's buffers and codec contexts. The keeper never touches it.
    scratch: Option<Arc<SharedMemory>>,
    /// The route's, if it has one. The keeper never touches that either.
    journal: Option<Arc<SharedMemory>>,
    /// Workers follow the plan that the segment was sized by, even if settings have changed since.
    plan: MemoryPlan,
    /// Held while a bare device is swap. Any other swap has one among its descriptors.
    hibernation_ban: Option<OwnedFd>,
    /// Whether an upgrade has started it, and is not complete.
    is_successor: bool,
    /// An upgrade: a pidfd of the keeper that resumes if this one cannot start a worker.
    predecessor: Option<OwnedFd>,
    /// Whether it was a standby until just now.
    has_taken_over: bool,
}

/// Why a keeper has stopped waiting.
enum Event {
    WorkerEnded,
    /// The standby or the supplier has ended.
    HelperEnded,
    Terminated,
}

impl Keeper {
    /// Returns when this keeper is to end. `worker` is a pidfd, and `None` if the worker has ended.
    fn keep(&mut self, mut worker: Option<OwnedFd>) {
        loop {
            let Some(running) = &worker else {
                worker = self.replace_worker();
                match worker {
                    Some(_) => continue,
                    None => return,
                }
            };
            // Only a worker that serves can free the memory that the helpers take.
            if !self.is_successor
                && self.settles(running, Duration::MAX)
                && let Some(Forked::Standby) = self.mend_helpers()
            {
                worker = self.watch(Field::WorkerPid);
                continue;
            }
            match self.wait(running) {
                Event::WorkerEnded => worker = None,
                Event::HelperEnded => {}
                Event::Terminated => return self.end(running),
            }
        }
    }

    /// Starts a worker in place of one that has ended. `None` if another keeper is to do that.
    fn replace_worker(&mut self) -> Option<OwnedFd> {
        if self.state.get(Field::KeeperPid) != self.own_pid
            && (self.predecessor.is_some() || !self.outlasts_upgrade())
        {
            return None;
        }
        self.state.set(Field::KeeperPid, self.own_pid);
        let (began, mut tries) = (Instant::now(), 0);
        let worker = loop {
            match self.fork_worker(self.predecessor.as_ref().map(|_| UPGRADE_TIMEOUT)) {
                Ok(worker) => break worker,
                Err(error) => log(
                    &self.record.name,
                    format_args!("cannot start a worker: {error:#}"),
                ),
            }
            // An upgrade has failed, and the keeper before this one is waiting.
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
                self.state.get(Field::WorkerPid),
                began.elapsed().as_millis()
            ),
        );
        Some(worker)
    }

    fn complete_upgrade(&mut self) {
        // This dismisses the old keeper's standby.
        self.state.set(Field::StandbyPid, 0);
        self.predecessor.take().inspect(kill_and_wait);
        // Until now the old release could have resumed, and must have found its own format.
        self.state.0.raise_format();
        self.commands.want_recovery();
    }

    /// Waits for the worker's end, and meanwhile acts on signals and starts the commands that are due.
    fn wait(&mut self, worker: &OwnedFd) -> Event {
        let mut front = self.losable_fd();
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
                (self.signals.look.as_ref().map(AsFd::as_fd), PollFlags::IN),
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
                must_look,
                mounts_changed,
                swaps_changed,
                hung_up,
            ] = watched.map(|fd| !fd.revents().is_empty());
            self.commands.note_changes(mounts_changed, swaps_changed);
            if terminated {
                return Event::Terminated;
            }
            if worker_ended {
                return Event::WorkerEnded;
            }
            // There may be no free page at all, and the worker needs some even to end.
            if hung_up && front.take().is_some() {
                self.order(Order::Feed { may_kill: true });
                is_readable(worker, None);
                return Event::WorkerEnded;
            }
            if standby_ended || supplier_ended || lacks_helper {
                return Event::HelperEnded;
            }
            if shutting_down && self.signals.shut_down.take().is_some() {
                self.commands.start_removal(&self.record, "--once-unused");
            }
            if must_look {
                self.signals.clear_look();
                // The store may have grown, so that the next worker needs more page tables.
                self.order(Order::Hold);
                if self.state.is_set(Field::SwapHeaderIsNew) {
                    self.commands.want_recovery();
                }
            }
        }
    }

    /// Keeps the kernel from hibernating while a bare device is swap.
    fn follow_swap_use(&mut self) {
        let ban = self.hibernation_ban.take();
        if self.state.is_set(Field::IsSwappedOn) {
            self.hibernation_ban = ban.or_else(|| process::forbid_hibernation().ok());
        }
    }

    fn lacks_helper(&self) -> bool {
        self.standby.is_none() || self.record.is_swap() && self.supplier.is_none()
    }

    /// Replaces a standby or supplier that has ended, and has the ballast filled. A worker must be
    /// serving. `None` if no standby was forked.
    fn mend_helpers(&mut self) -> Option<Forked> {
        self.mend_supplier();
        self.order(Order::Hold);
        let mut forked = None;
        if self.standby.as_ref().is_none_or(has_ended) {
            self.standby = None;
            match self.fork_standby() {
                Ok(Forked::Keeper(standby)) => self.standby = Some(standby),
                Ok(standby) => forked = Some(standby),
                Err(error) => self.log_failed_fork("standby", &error),
            }
        }
        // Until it has a standby, it keeps the name that a `pkill denseram` misses.
        if forked.is_none() && self.standby.is_some() {
            self.finish_takeover();
        }
        self.note_own_memory();
        forked
    }

    fn mend_supplier(&mut self) {
        let has_supplier = (self.supplier.as_ref()).is_some_and(|it| !has_ended(&it.process));
        if has_supplier || !self.record.is_swap() {
            return;
        }
        // The standby knows only the old supplier.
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

    fn order(&self, order: Order) {
        self.supplier
            .iter()
            .for_each(|supplier| supplier.order(order));
    }

    fn order_and_wait(&self, order: Order, stop: impl Fn() -> bool) {
        self.order(order);
        self.supplier
            .iter()
            .for_each(|supplier| supplier.wait(&stop));
    }

    fn losable_fd(&self) -> Option<BorrowedFd<'static>> {
        let may_lose = self.record.route.frontend().may_lose_fd();
        process::inherited(self.record.fds.front)
            .ok()
            .filter(|_| may_lose)
    }

    /// Waits while an upgrade's keeper tries its worker; if that starts, this process is killed.
    /// True if the device is left with neither.
    fn outlasts_upgrade(&mut self) -> bool {
        let (began, patience) = (Instant::now(), UPGRADE_TIMEOUT + GRACE);
        // Opened now, since a dead worker's id may go to another process during the wait.
        let first = (
            self.state.get(Field::WorkerPid),
            self.watch(Field::WorkerPid),
        );
        if let Some(successor) = self.watch(Field::KeeperPid)
            && !is_readable(&successor, Some(patience))
        {
            // One that is stuck in the kernel may not end yet, but it will never run again.
            let _ = pidfd_send_signal(&successor, Signal::KILL);
            is_readable(&successor, Some(GRACE));
        }
        let worker = match first {
            (pid, worker) if pid == self.state.get(Field::WorkerPid) => worker,
            _ => self.watch(Field::WorkerPid),
        };
        // Only a worker that serves can start a keeper, so until then it has just this one.
        worker.is_none_or(|worker| !self.settles(&worker, patience.saturating_sub(began.elapsed())))
    }

    /// Waits until a worker that another keeper has forked serves, and feeds it meanwhile. It is
    /// killed if it takes longer than `patience`. False if it has ended.
    fn settles(&self, worker: &OwnedFd, patience: Duration) -> bool {
        let began = Instant::now();
        if !self.state.is_settled() {
            self.order(Order::Feed { may_kill: true });
        }
        while !self.state.is_settled() && !is_readable(worker, Some(SETTLE_POLL)) {
            if began.elapsed() >= patience {
                let _ = pidfd_send_signal(worker, Signal::KILL);
            }
        }
        !has_ended(worker)
    }

    fn watch(&self, process: Field) -> Option<OwnedFd> {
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
            .set(Field::KeeperBytes, self.own_memory.bytes() + scratch);
    }
}

/// The files that tell how much RAM this process alone holds. They are kept open, so that reading
/// them allocates nothing.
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
