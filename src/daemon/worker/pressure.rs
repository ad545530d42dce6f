//! Carries out the [policy](crate::pressure)'s decision for a write that found no room.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use super::{SERVING_PRIORITY, SUPPORT_PRIORITY, WorkerState};
use crate::daemon::{may_kill, start_oom_killer};
use crate::pressure::tuning::POLL_INTERVAL;
use crate::pressure::{Decision, KillScope};
use crate::serve::{BlockOperation, Runtime};

impl Runtime for WorkerState {
    fn prepare_thread(&self) {
        match self.free_space {
            Some(_) => self.scheduler.register(SERVING_PRIORITY),
            None => self.scheduler.set_priority(SERVING_PRIORITY),
        }
    }

    fn wait_for_room(&self) -> bool {
        loop {
            match self.store.decide(SystemTime::now(), self.monitor.machine()) {
                Decision::Retry => return true,
                Decision::Wait => sleep(POLL_INTERVAL),
                Decision::Reclaim => {
                    self.hurry_spill();
                    sleep(POLL_INTERVAL);
                }
                Decision::Kill(scope) => self.kill(scope),
                Decision::Refuse if self.free_space.iter().any(|it| it.relax_bound(self)) => {
                    sleep(POLL_INTERVAL);
                    return true;
                }
                Decision::Refuse => {
                    self.refusals.fetch_add(1, SeqCst);
                    return false;
                }
            }
        }
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        self.monitor.update(self);
        self.store.frames().room().free_bytes() >= bytes
    }

    fn note_change(&self, operation: BlockOperation, bytes: u64) {
        if let Some(free_space) = &self.free_space {
            free_space.note_change(self, operation, bytes);
        }
    }

    fn note_first_page(&self, has_swap_header: bool) {
        if self.record.may_become_swap() {
            self.follow_swap_header(has_swap_header);
        }
    }
}

impl WorkerState {
    /// Gives the maintenance thread real-time priority on behalf of a waiting write. That thread raises its
    /// own priority when it sees that room is low, but programs may keep it from running long enough to see
    /// that.
    fn hurry_spill(&self) {
        if let Some(&thread) = self.spilling_thread.get()
            && self.store.frames().room().is_low()
        {
            self.scheduler.raise(thread, SUPPORT_PRIORITY);
        }
    }

    /// Handles an NBD reply that has `waited` for the kernel to allocate: frees the pages that were held
    /// back for replies, and starts the OOM killer if the wait goes on. No swap-out can finish before this reply
    /// does, so nothing else could ever free memory.
    pub(super) fn note_slow_reply(&self, waited: Duration) {
        if let Some(pages) = &self.reply_pages {
            pages.release();
        }
        if self
            .store
            .kills_for_reply(SystemTime::now(), waited, self.monitor.machine())
        {
            self.kill(KillScope::Machine);
        }
    }

    fn kill(&self, scope: KillScope) {
        let is_started = match scope {
            KillScope::Cgroup => may_kill(&self.record, &self.state),
            KillScope::Machine => start_oom_killer(&self.record, &self.state),
        };
        if is_started {
            self.helper.note_kill(scope);
        }
    }
}
