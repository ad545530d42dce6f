//! The memory pressure policy: when to free memory, and when a write waits, fails, or causes a kill.
//!
//! [`Policy`] is a state machine with no I/O, clock or thread. Maintenance asks it which [`Remedy`] (way to
//! free memory) to run next. A write that found no room asks it for a [`Decision`]. Both callers pass in
//! the current memory readings and the time. All thresholds are in [`tuning`].
//!
//! ```text
//! flowing ──no room──▶ waiting for the reserve ──full, or slow──▶ waiting for reclaim
//!    ▲                        │ room                       room │       │ no remedy left,
//!    ├────────────────────────┴─────────────────────────────────┘       ▼ or a timeout
//!    └──────────room────────── refusing ◀───────────────────────────────┘
//!                                 │ on swap, for a second or more
//!                                 ▼
//!                               kill: in the machine if that is exhausted, else in a stuck cgroup
//! ```

mod quota;
mod readings;
mod reclaim;
mod refill;
#[cfg(test)]
mod tests;
pub mod tuning;

use std::time::Duration;

pub use self::quota::{Allowance, Quota};
pub use self::readings::{FlashAvailability, Machine, ReclaimInputs, Room, Watermarks};
use self::reclaim::RemedyChooser;
pub use self::reclaim::{Remedy, RemedyOutcome};
pub use self::refill::{RefillGate, ZoneMargin};
use self::tuning::*;

/// What a write that found no room does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// There is room now, so try the write again.
    Retry,
    /// Sleep for [`POLL_INTERVAL`], then ask again.
    Wait,
    /// Wake maintenance, sleep for [`POLL_INTERVAL`], then ask again.
    Reclaim,
    /// Fail the write.
    Refuse,
    /// Have a program killed, then ask again at once. Failing the write is not enough: the kernel retries
    /// failed swap-outs for ever, so the machine would hang.
    Kill(KillScope),
}

/// Where to look for the program to kill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillScope {
    /// The whole machine is out of memory, so the kernel's OOM killer chooses.
    Machine,
    /// The machine has RAM left, so the swap-outs must come from a cgroup that is at its own limit.
    Cgroup,
}

/// The state of the write that is waiting for room. There is only one: other writes queue behind it.
#[derive(Clone, Copy)]
struct Wait {
    /// When the write last asked for a decision.
    asked_at: Duration,
    /// The time since the write began to wait, or since reclaim last made progress for it.
    stalled: Duration,
    /// True once waiting for a refill of the reserve is not enough, and maintenance must free memory.
    needs_reclaim: bool,
    /// True if maintenance has looked for a remedy for this write, and found none.
    no_remedy: bool,
}

/// A period in which swap is stuck: when the period began, and when swap was last seen to be stuck.
#[derive(Clone, Copy)]
struct Stuck {
    since: Duration,
    latest: Duration,
}

#[derive(Default)]
pub struct Policy {
    /// How long swap must be stuck before a kill; `None` if this device never kills.
    kill_after: Option<Duration>,
    clock: Clock,
    reclaim: RemedyChooser,
    /// True while a write lacks room, so that maintenance must try even the most costly remedies.
    urgent: bool,
    wait: Option<Wait>,
    refused_at: Option<Duration>,
    /// True if the last refusal came only after a long wait.
    timed_out: bool,
    /// The total time that writes have waited for the reserve since it was last full, and the value of
    /// [`Room::refills`] when that total was last reset.
    reserve_wait: (Duration, u32),
    stuck: Option<Stuck>,
    killed_at: Option<Duration>,
}

impl Policy {
    pub fn new(kills: bool, has_flash: bool) -> Self {
        let kill_after = if has_flash {
            KILL_AFTER_WITH_FLASH
        } else {
            KILL_AFTER
        };
        Self {
            kill_after: kills.then_some(kill_after),
            ..Self::default()
        }
    }

    /// The remedy that maintenance should run next. `None` if there is enough room, or no remedy is left.
    pub fn next_remedy(
        &mut self,
        now: Duration,
        room: Room,
        contents: ReclaimInputs,
    ) -> Option<Remedy> {
        let now = self.clock.advance(now);
        self.urgent = (self.urgent || contents.write_failed) && !room.has_room();
        if !self.urgent && !room.is_low() {
            return None;
        }
        let remedy = self.reclaim.choose(now, room, contents, self.urgent);
        if let Some(wait) = self.wait.as_mut().filter(|_| self.urgent) {
            wait.no_remedy = remedy.is_none() && wait.needs_reclaim;
        }
        self.urgent &= remedy.is_some();
        remedy
    }

    /// Records the result of one step of `remedy`. Progress restarts the waiting write's timeout.
    pub fn report(&mut self, remedy: Remedy, outcome: RemedyOutcome) {
        self.reclaim.report(remedy, outcome);
        if let Some(wait) = self
            .wait
            .as_mut()
            .filter(|wait| wait.needs_reclaim && outcome == RemedyOutcome::Progress)
        {
            wait.stalled = Duration::ZERO;
        }
    }

    /// Decides what a write that found no room does next.
    pub fn decide(&mut self, now: Duration, room: Room, machine: Machine) -> Decision {
        let now = self.clock.advance(now);
        let Some(mut wait) = self.wait else {
            return self.begin_wait(now, room);
        };
        let interval = (now - wait.asked_at).min(MAX_COUNTED_INTERVAL);
        (wait.asked_at, wait.stalled) = (now, wait.stalled + interval);
        self.wait = Some(wait);
        self.note_reserve_wait(room, interval);

        let timeout = match (self.timed_out, room.is_swap()) {
            (true, _) => REPEAT_TIMEOUT,
            (false, true) => MAINTENANCE_TIMEOUT,
            (false, false) => DISK_MAINTENANCE_TIMEOUT,
        };
        let cannot_succeed = wait.no_remedy && (room.is_full() || wait.stalled >= RESERVE_TIMEOUT);
        let refuses = !room.has_room() && (cannot_succeed || wait.stalled >= timeout);
        if (refuses || (self.is_thrashing() && wait.no_remedy))
            && let Some(scope) = self.note_stuck(now, machine)
        {
            return Decision::Kill(scope);
        }
        if room.has_room() {
            (self.wait, self.timed_out) = (None, false);
            return Decision::Retry;
        }
        if refuses {
            // After a slow refusal, the writes behind it get a short timeout. A prompt refusal leaves their
            // timeout as it is.
            self.timed_out = wait.stalled >= timeout.min(RESERVE_TIMEOUT);
            (self.wait, self.refused_at) = (None, Some(now));
            return Decision::Refuse;
        }
        self.keep_waiting(wait, room)
    }

    /// True if the OOM killer should start because an NBD reply has `waited` too long for the kernel to
    /// allocate its buffer. No swap-out can complete until that reply is sent, so only a kill can free
    /// memory.
    pub fn kills_for_reply(&mut self, now: Duration, waited: Duration, machine: Machine) -> bool {
        let now = self.clock.advance(now);
        waited >= REPLY_STUCK_AFTER && self.note_stuck(now, machine) == Some(KillScope::Machine)
    }

    fn begin_wait(&mut self, now: Duration, room: Room) -> Decision {
        let just_refused = self
            .refused_at
            .is_some_and(|then| now - then < REFUSAL_HOLDS);
        if just_refused && room.is_swap() && room.is_full() {
            return Decision::Refuse;
        }
        self.note_reserve_wait(room, Duration::ZERO);
        let wait = Wait {
            asked_at: now,
            stalled: Duration::ZERO,
            needs_reclaim: false,
            no_remedy: false,
        };
        self.keep_waiting(wait, room)
    }

    fn keep_waiting(&mut self, mut wait: Wait, room: Room) -> Decision {
        wait.needs_reclaim |= room.is_full()
            || self.timed_out
            || self.is_thrashing()
            || wait.stalled >= REFILL_TIMEOUT;
        self.wait = Some(wait);
        // Other writes may have used up the room that reclaim made, so request reclaim on every poll.
        self.urgent |= wait.needs_reclaim;
        if wait.needs_reclaim {
            Decision::Reclaim
        } else {
            Decision::Wait
        }
    }

    fn note_reserve_wait(&mut self, room: Room, interval: Duration) {
        if self.reserve_wait.1 != room.refills {
            self.reserve_wait = (Duration::ZERO, room.refills);
        } else if !room.is_full() {
            self.reserve_wait.0 += interval;
        }
    }

    /// True if writes succeed but free no memory, so that the reserve never fills up again.
    fn is_thrashing(&self) -> bool {
        self.reserve_wait.0 >= THRASHING_AFTER
    }

    /// Records that swap is stuck. Returns where to kill a program, or `None` if no kill is due.
    fn note_stuck(&mut self, now: Duration, machine: Machine) -> Option<KillScope> {
        let ongoing = self
            .stuck
            .filter(|stuck| now - stuck.latest < STUCK_ENDS_AFTER);
        let since = ongoing.map_or(now, |stuck| stuck.since);
        self.stuck = Some(Stuck { since, latest: now });
        let victim_is_dying = self
            .killed_at
            .is_some_and(|then| now - then < BETWEEN_KILLS);
        if now - since < self.kill_after? || victim_is_dying {
            return None;
        }
        self.stuck = None;
        if !machine.is_exhausted() {
            return Some(KillScope::Cgroup);
        }
        self.killed_at = Some(now);
        Some(KillScope::Machine)
    }
}

/// Turns the callers' wall clock into a clock that never goes backwards.
#[derive(Default)]
struct Clock {
    wall: Duration,
    elapsed: Duration,
}

impl Clock {
    /// The largest backward step that is ignored. Two threads may read the wall clock in one order and
    /// reach the policy in the other. A larger step means that someone has set the clock.
    const JITTER: Duration = Duration::from_secs(1);

    fn advance(&mut self, wall: Duration) -> Duration {
        self.elapsed += wall.saturating_sub(self.wall);
        if wall > self.wall || self.wall - wall > Self::JITTER {
            self.wall = wall;
        }
        self.elapsed
    }
}
