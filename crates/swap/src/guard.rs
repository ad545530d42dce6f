//! Puts together what protects a swap device's worker while it serves.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use denseram_linux::meminfo::{MachineMemory, MemoryGauge};
use denseram_linux::waker::Waker;
use denseram_linux::{Unpoisoned, log};
use denseram_store::Store;
use denseram_store::pressure::tuning::MEASURE_EVERY;
use denseram_store::pressure::{Decision, Verdict};
use rustix::process::Pid;

use crate::kill_policy::{KillPolicy, KillScope};
use crate::oom::{self, SwapDevice};
use crate::refill::Refill;
use crate::reply_pages::ReplyPages;
use crate::scheduling::{SUPPORT_PRIORITY, Scheduler};
use crate::tuning::VICTIM_EXITS_WITHIN;
use crate::watchdog::{self, Requests};

/// The parts of the worker that a [`Guard`] uses.
pub struct GuardParts {
    pub device: Arc<dyn SwapDevice>,
    pub store: Store,
    pub scheduler: Arc<Scheduler>,
    pub memory: Arc<MemoryGauge>,
    /// Wakes the thread that calls [`Guard::follow_up_kills`].
    pub helper: Arc<Waker>,
}

pub struct Guard {
    parts: GuardParts,
    /// The start of the kill policy's clock.
    began: Instant,
    kills: Mutex<KillPolicy>,
    /// When the last program that was killed should have exited, in milliseconds on that clock. Maintenance
    /// reads this without the lock, because a kill must not wait for a thread that may be starved.
    victim_exits_by: AtomicU64,
    /// Present only for swap on an NBD device.
    reply_pages: Option<ReplyPages>,
    maintenance_thread: OnceLock<Pid>,
    killed_in_machine: AtomicBool,
    cgroup_is_stuck: AtomicBool,
}

impl Guard {
    /// `holds_reply_pages` is for a route whose replies need kernel memory.
    pub fn new(parts: GuardParts, holds_reply_pages: bool) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            began: Instant::now(),
            kills: KillPolicy::new(parts.store.has_flash()).into(),
            victim_exits_by: 0.into(),
            reply_pages: holds_reply_pages.then(ReplyPages::new).transpose()?,
            maintenance_thread: OnceLock::new(),
            killed_in_machine: false.into(),
            cgroup_is_stuck: false.into(),
            parts,
        }))
    }

    /// Starts the threads that watch for starvation and for stuck replies.
    pub fn start_watchdog(self: &Arc<Self>, requests: impl Requests) -> io::Result<()> {
        let guard = self.clone();
        watchdog::start(self.parts.scheduler.clone(), requests, move |waited| {
            guard.note_slow_reply(waited)
        })
    }

    /// Opens what the refill thread needs, and returns that thread's main function.
    pub fn refill_thread(self: &Arc<Self>) -> impl FnOnce() + Send + use<> {
        let (guard, refill) = (self.clone(), Refill::new());
        move || {
            guard.parts.scheduler.set_priority(SUPPORT_PRIORITY);
            refill.run(&guard.parts.store, guard.reply_pages.as_ref())
        }
    }

    /// The maintenance thread calls this before each step. Returns true if the thread must then pause, so that
    /// programs get a share of the CPU.
    ///
    /// Swap-outs run in real time, so while a program grows they leave ordinary threads a twentieth of the CPU.
    /// Maintenance therefore runs in real time too while the swap-outs need it: to spill to flash, or to
    /// recompress the pages that were written before memory got short.
    pub fn before_maintenance_step(&self) -> bool {
        let GuardParts {
            store, scheduler, ..
        } = &self.parts;
        self.maintenance_thread.get_or_init(rustix::thread::gettid);
        // A killed program needs the CPU in order to exit, which frees far more than recompression would.
        let (spills, recompresses) = (
            self.must_spill(),
            store.has_hot_backlog() && !self.victim_is_dying(),
        );
        let priority = if spills || recompresses {
            SUPPORT_PRIORITY
        } else {
            0
        };
        scheduler.set_priority(priority);
        recompresses && !spills
    }

    /// Gives the calling assistant the maintenance thread's priority, because that thread waits for the task.
    pub fn before_assistant_task(&self) {
        let scheduler = &self.parts.scheduler;
        let priority = self
            .maintenance_thread
            .get()
            .map_or(0, |&thread| scheduler.priority_of(thread));
        scheduler.set_priority(priority);
    }

    /// True if a program was killed so recently that it may not have exited.
    pub fn victim_is_dying(&self) -> bool {
        (self.began.elapsed().as_millis() as u64) < self.victim_exits_by.load(SeqCst)
    }

    fn must_spill(&self) -> bool {
        self.parts.store.has_flash() && self.parts.store.frames().room().is_low()
    }

    /// Acts on the store's verdict for a write that found no room.
    pub fn note_verdict(&self, verdict: Verdict) {
        if verdict.is_stuck {
            let is_full = self.parts.store.frames().room().is_full();
            self.kill_if(|kills, now, memory| kills.note_stuck(now, memory, is_full));
        }
        // Maintenance raises its own priority when it sees that room is low, but programs may keep it from
        // running long enough to see that.
        if verdict.decision == Decision::Reclaim && self.must_spill() {
            self.hurry_maintenance();
        }
    }

    /// Makes the maintenance thread run in real time until it begins its next step.
    fn hurry_maintenance(&self) {
        if let Some(&thread) = self.maintenance_thread.get() {
            self.parts.scheduler.raise(thread, SUPPORT_PRIORITY);
        }
    }

    /// Logs a kill, and calls `relieve_cgroup` if a cgroup is stuck. Both may block, so they are left to a
    /// thread that no request waits for.
    pub fn follow_up_kills(&self, relieve_cgroup: impl FnOnce()) {
        if self.killed_in_machine.swap(false, SeqCst) {
            let why = "swap cannot free any more memory";
            log(
                self.parts.device.name(),
                format_args!("{why}; starting the OOM killer"),
            );
        }
        if self.cgroup_is_stuck.swap(false, SeqCst) {
            relieve_cgroup();
        }
    }

    /// Frees the pages that were held back for replies, and has a program killed if the wait goes on.
    fn note_slow_reply(&self, waited: Duration) {
        if let Some(pages) = &self.reply_pages {
            pages.release();
        }
        self.kill_if(|kills, now, memory| kills.note_slow_reply(now, waited, memory));
    }

    fn kill_if(
        &self,
        decide: impl FnOnce(&mut KillPolicy, Duration, MachineMemory) -> Option<KillScope>,
    ) {
        let GuardParts {
            device,
            memory,
            helper,
            ..
        } = &self.parts;
        let memory = memory.recent(MEASURE_EVERY);
        // The clock is read under the lock, so that the policy never sees it go backwards.
        let scope = decide(
            &mut self.kills.lock().unpoisoned(),
            self.began.elapsed(),
            memory,
        );
        let follow_up = match scope {
            Some(KillScope::Machine) if oom::start_killer(&**device) => {
                let exits_by = self.began.elapsed() + VICTIM_EXITS_WITHIN;
                self.victim_exits_by
                    .store(exits_by.as_millis() as u64, SeqCst);
                // The victim needs the room that maintenance grants before its next step. Until then the refused
                // writes leave an ordinary thread almost no CPU time.
                self.hurry_maintenance();
                &self.killed_in_machine
            }
            Some(KillScope::Cgroup) if device.may_kill() => &self.cgroup_is_stuck,
            _ => return,
        };
        follow_up.store(true, SeqCst);
        helper.wake();
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::{AsFd, BorrowedFd};

    use denseram_store::Options;

    use super::*;

    /// A device whose trigger for the OOM killer is an ordinary file.
    struct HarmlessDevice(File);

    impl SwapDevice for HarmlessDevice {
        fn name(&self) -> &str {
            "swap"
        }

        fn may_kill(&self) -> bool {
            true
        }

        fn sysrq_trigger(&self) -> Option<BorrowedFd<'_>> {
            Some(self.0.as_fd())
        }

        fn count_kill(&self) {}
    }

    #[test]
    fn a_kill_hurries_maintenance_until_its_next_step() {
        // A demoted scheduler records each priority, but keeps the test's thread ordinary.
        let scheduler = Arc::new(Scheduler::real_time());
        scheduler.demoted.store(true, SeqCst);
        let parts = GuardParts {
            device: Arc::new(HarmlessDevice(tempfile::tempfile().unwrap())),
            store: Store::new(Options::new(1 << 20)).unwrap(),
            scheduler: scheduler.clone(),
            memory: Arc::new(MemoryGauge::open().unwrap()),
            helper: Arc::default(),
        };
        let guard = Guard::new(parts, false).unwrap();
        let priority = || scheduler.priority_of(rustix::thread::gettid());

        guard.before_maintenance_step();
        guard.kill_if(|_, _, _| Some(KillScope::Cgroup));
        assert_eq!((priority(), guard.victim_is_dying()), (0, false));

        guard.kill_if(|_, _, _| Some(KillScope::Machine));
        assert_eq!(priority(), SUPPORT_PRIORITY);
        guard.before_maintenance_step();
        assert_eq!(priority(), 0);
    }
}
