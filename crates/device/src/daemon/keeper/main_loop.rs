//! The keeper's main loop, which sleeps until a process exits, a signal arrives or a command is due.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use denseram_linux::process::{has_ended, is_readable, kill_and_wait};
use denseram_linux::{cgroup, log};
use denseram_swap::supplier::{SupplierOrder, WhenExhausted};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::standby::Forked;
use super::state::{Keeper, RETRY_PAUSE};
use crate::daemon::shared_state::StateField;
use crate::daemon::startup::UPGRADE_TIMEOUT;

/// How many attempts to start a worker are made without a pause, before other programs can take the memory
/// that the dead worker has freed.
const PROMPT_TRIES: u32 = 8;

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
    pub(super) fn keep(&mut self, mut worker: Option<OwnedFd>) {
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

    /// Waits until the worker or a helper exits, or SIGTERM arrives. Meanwhile it handles other signals,
    /// and starts the commands that are due.
    fn wait(&mut self, worker: &OwnedFd) -> KeeperEvent {
        let mut front = self.droppable_frontend_fd();
        loop {
            if self.update_hibernation_ban() {
                // Should the command that ends a pause die, `recover` turns swap on in its place.
                self.commands.want_recovery();
            }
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
                self.order(SupplierOrder::Feed(WhenExhausted::Kill));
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
}
