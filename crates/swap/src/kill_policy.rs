//! Decides when a stuck swap device has a program killed, and where to look for that program.
//!
//! Failing a swap-out is not enough. The kernel retries failed swap-outs for ever, and kills nobody while it
//! sees free swap slots, so the machine would hang. [`KillPolicy`] is a state machine with no I/O or clock.
//! The store's [pressure policy](denseram_store::pressure) decides when swap counts as stuck.

use std::time::Duration;

use denseram_linux::meminfo::MachineMemory;

use crate::tuning::{
    BETWEEN_KILLS, EXHAUSTED_BELOW, KILL_AFTER, KILL_AFTER_WHEN_FULL, KILL_AFTER_WITH_FLASH,
    REPLY_STUCK_AFTER, STUCK_ENDS_AFTER,
};

/// Where to look for the program to kill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillScope {
    /// The whole machine is out of memory, so the kernel's OOM killer chooses.
    Machine,
    /// The machine has RAM left, so the swap-outs must come from a cgroup that is at its own limit.
    Cgroup,
}

/// A period in which swap is stuck: when the period began, and when swap was last seen to be stuck.
#[derive(Clone, Copy)]
struct StuckPeriod {
    since: Duration,
    latest: Duration,
    /// Since when the refusals have followed each other without a break.
    unbroken_since: Duration,
}

/// All times are on a clock that never goes backwards.
pub struct KillPolicy {
    has_flash: bool,
    stuck: Option<StuckPeriod>,
    killed_at: Option<Duration>,
}

impl KillPolicy {
    pub fn new(has_flash: bool) -> Self {
        Self {
            has_flash,
            stuck: None,
            killed_at: None,
        }
    }

    /// Records that swap is stuck. Returns where to kill a program, or `None` if no kill is due. `is_full`
    /// says that the store may not grow, as opposed to waiting for a refill that may yet come.
    pub fn note_stuck(
        &mut self,
        now: Duration,
        memory: MachineMemory,
        is_full: bool,
    ) -> Option<KillScope> {
        let is_exhausted = memory.available < memory.total / EXHAUSTED_BELOW;
        let ongoing = self
            .stuck
            .filter(|stuck| now - stuck.latest < STUCK_ENDS_AFTER);
        let since = ongoing.map_or(now, |stuck| stuck.since);
        let unbroken = ongoing.filter(|stuck| is_full && now - stuck.latest < KILL_AFTER_WHEN_FULL);
        let unbroken_since = unbroken.map_or(now, |stuck| stuck.unbroken_since);
        let has_lasted = match self.has_flash {
            true => now - since >= KILL_AFTER_WITH_FLASH,
            false => {
                now - since >= KILL_AFTER
                    || (is_exhausted && now - unbroken_since >= KILL_AFTER_WHEN_FULL)
            }
        };
        let is_due = has_lasted
            && self
                .killed_at
                .is_none_or(|then| now - then >= BETWEEN_KILLS);
        self.stuck = Some(StuckPeriod {
            since: if is_due { now } else { since },
            latest: now,
            unbroken_since,
        });
        if !is_due {
            return None;
        }
        if !is_exhausted {
            return Some(KillScope::Cgroup);
        }
        self.killed_at = Some(now);
        Some(KillScope::Machine)
    }

    /// Records that an NBD reply has `waited` for the kernel to allocate its buffer. No swap-out can complete
    /// until that reply is sent, so only a kill can free memory. No cgroup's limit can be the cause.
    pub fn note_slow_reply(
        &mut self,
        now: Duration,
        waited: Duration,
        memory: MachineMemory,
    ) -> Option<KillScope> {
        let scope = (waited >= REPLY_STUCK_AFTER).then(|| self.note_stuck(now, memory, false));
        scope.flatten().filter(|&scope| scope == KillScope::Machine)
    }
}
