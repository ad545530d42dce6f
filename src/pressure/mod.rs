//! When to make room, and when a write waits, is refused, or has a program killed.
//!
//! [`Policy`] is a state machine with no I/O, clock or thread. Maintenance asks it for a
//! [`Remedy`], and a write that found no room asks it for a [`Decision`]. Both give it readings and
//! the time. All its thresholds are in [`tuning`].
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
pub use self::readings::{Contents, Flash, Machine, Room, Watermarks};
use self::reclaim::Reclaim;
pub use self::reclaim::{Outcome, Remedy};
pub use self::refill::{RefillGate, ZoneMargin};
use self::tuning::*;

/// What a write that found no room does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// There is room.
    Retry,
    /// Ask again after [`POLL_INTERVAL`].
    Wait,
    /// Wake maintenance, and then the same.
    Reclaim,
    /// Fail the write.
    Refuse,
    /// Have a program killed, and ask again at once. The kernel takes a failed swap-out as a reason
    /// to try again, for ever.
    Kill(Scope),
}

/// Where the victim is to be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Machine,
    /// The machine has RAM left, so whatever swaps is a cgroup at its own limit.
    Cgroup,
}

/// The one write that is waiting. Any others queue behind it.
#[derive(Clone, Copy)]
struct Wait {
    asked_at: Duration,
    /// The time since it began, or since reclaim last made progress for it.
    stalled: Duration,
    needs_reclaim: bool,
    /// Whether reclaim has since found no remedy.
    no_remedy: bool,
}

/// A run of refusals.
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
    reclaim: Reclaim,
    /// Whether maintenance owes a write every remedy that there is.
    urgent: bool,
    wait: Option<Wait>,
    refused_at: Option<Duration>,
    /// Whether the last refusal took a timeout.
    timed_out: bool,
    /// What writes have waited for the reserve since it was last full, at this count of refills.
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

    /// What maintenance does next to win memory. `None` if there is no need, or no remedy.
    pub fn next_remedy(&mut self, now: Duration, room: Room, contents: Contents) -> Option<Remedy> {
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

    /// Takes note of how a step of `remedy` went.
    pub fn report(&mut self, remedy: Remedy, outcome: Outcome) {
        self.reclaim.report(remedy, outcome);
        if let Some(wait) = self
            .wait
            .as_mut()
            .filter(|wait| wait.needs_reclaim && outcome == Outcome::Progress)
        {
            wait.stalled = Duration::ZERO;
        }
    }

    /// What a write that found no room does next.
    pub fn decide(&mut self, now: Duration, room: Room, machine: Machine) -> Decision {
        let now = self.clock.advance(now);
        let Some(mut wait) = self.wait else {
            return self.begin_wait(now, room);
        };
        let interval = (now - wait.asked_at).min(LONGEST_INTERVAL);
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
            // Only a slow refusal shortens the timeout of the writes behind it.
            self.timed_out = wait.stalled >= timeout.min(RESERVE_TIMEOUT);
            (self.wait, self.refused_at) = (None, Some(now));
            return Decision::Refuse;
        }
        self.keep_waiting(wait, room)
    }

    /// Whether to start the OOM killer for a reply that has `waited` for the kernel's memory. No
    /// swap-out ends before it, so only a kill can free any.
    pub fn kills_for_reply(&mut self, now: Duration, waited: Duration, machine: Machine) -> bool {
        let now = self.clock.advance(now);
        waited >= REPLY_STUCK_AFTER && self.note_stuck(now, machine) == Some(Scope::Machine)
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
        // Other writes may have taken the room that reclaim made, so it is asked each time.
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

    fn is_thrashing(&self) -> bool {
        self.reserve_wait.0 >= THRASHING_AFTER
    }

    /// Notes that swap is stuck, and says where to kill if it has been for long enough.
    fn note_stuck(&mut self, now: Duration, machine: Machine) -> Option<Scope> {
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
            return Some(Scope::Cgroup);
        }
        self.killed_at = Some(now);
        Some(Scope::Machine)
    }
}

/// Makes the callers' wall clock one that never goes back.
#[derive(Default)]
struct Clock {
    wall: Duration,
    elapsed: Duration,
}

impl Clock {
    /// Two threads read the clock before they take turns, so a small step back is no new time.
    const JITTER: Duration = Duration::from_secs(1);

    fn advance(&mut self, wall: Duration) -> Duration {
        self.elapsed += wall.saturating_sub(self.wall);
        if wall > self.wall || self.wall - wall > Self::JITTER {
            self.wall = wall;
        }
        self.elapsed
    }
}
