//! The two keepers' sides of an upgrade. The new keeper ends the old one once its worker serves. Until then
//! the old keeper is ready to resume.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use denseram_linux::process::{has_ended, is_readable, kill_and_wait};
use denseram_swap::supplier::{SupplierOrder, WhenExhausted};
use rustix::process::{Signal, pidfd_send_signal};

use super::state::Keeper;
use crate::daemon::shared_state::StateField;
use crate::daemon::startup::UPGRADE_TIMEOUT;

/// How often the keeper checks whether a worker that another keeper forked has begun to serve.
const SETTLE_POLL: Duration = Duration::from_millis(10);
/// The extra time that a new release's keeper gets to give up by itself, and again to exit once it is
/// killed.
const GRACE: Duration = Duration::from_secs(2);

impl Keeper {
    pub(super) fn complete_upgrade(&mut self) {
        // This tells the old keeper's standby to exit.
        self.state.set(StateField::StandbyPid, 0);
        self.predecessor.take().inspect(kill_and_wait);
        // Raise the format only now. Until this point the old release could have resumed, and it can read
        // only its own format.
        self.state.0.raise_format();
        self.commands.want_recovery();
    }

    /// In the old keeper: waits while an upgrade's new keeper starts its worker. If that succeeds, the new
    /// keeper kills this process. True if the upgrade left neither a keeper nor a worker, so that we must
    /// resume.
    pub(super) fn must_resume_after_upgrade(&mut self) -> bool {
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
    pub(super) fn wait_until_serving(&self, worker: &OwnedFd, patience: Duration) -> bool {
        let began = Instant::now();
        if !self.state.latest_worker_has_served() {
            self.order(SupplierOrder::Feed(WhenExhausted::Kill));
        }
        while !self.state.latest_worker_has_served() && !is_readable(worker, Some(SETTLE_POLL)) {
            if began.elapsed() >= patience {
                let _ = pidfd_send_signal(worker, Signal::KILL);
            }
        }
        !has_ended(worker)
    }
}
