//! Decides whether a write that found no room waits, or is refused.

use std::time::Duration;

use super::readings::{ReclaimInputs, Room};
use super::reclaim::{Remedy, RemedyChooser, RemedyOutcome};
use super::tuning::*;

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
}

/// The policy's answer to a write that found no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub decision: Decision,
    /// True if the store can do no more: it has waited in vain for this write, or writes succeed but free no
    /// memory. Only the store's owner can then end the shortage.
    pub is_stuck: bool,
}

/// The state of the write that is waiting for room. There is only one: other writes queue behind it.
#[derive(Clone, Copy)]
struct Wait {
    /// When the write last asked for a decision.
    asked_at: Duration,
    /// The time since the write began to wait, or since reclaim last made progress for it.
    stalled: Duration,
    /// The time for which the write has found the store full.
    blocked: Duration,
    /// True once waiting for a refill of the reserve is not enough, and maintenance must free memory.
    needs_reclaim: bool,
    /// True if maintenance has looked for a remedy for this write, and found none that is quick enough.
    no_remedy: bool,
}

#[derive(Default)]
pub struct Policy {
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
}

impl Policy {
    /// The remedy that maintenance should run next. `None` if there is enough room, or no remedy is left.
    pub fn next_remedy(
        &mut self,
        now: Duration,
        room: Room,
        contents: ReclaimInputs,
    ) -> Option<Remedy> {
        let now = self.clock.advance(now);
        self.urgent = (self.urgent || contents.write_failed) && !room.has_room();
        if !self.urgent && !room.is_low() && !contents.hot_pages_are_due {
            return None;
        }
        let remedy = self.reclaim.choose(now, room, contents, self.urgent);
        if let Some(wait) = self.wait.as_mut().filter(|_| self.urgent) {
            let is_too_slow = |remedy| self.reclaim.is_too_slow(now, room, contents, remedy);
            wait.no_remedy = wait.needs_reclaim && remedy.is_none_or(is_too_slow);
        }
        self.urgent &= remedy.is_some();
        remedy
    }

    /// Records the result of one step of `remedy`. Progress restarts the waiting write's timeout.
    pub fn report(&mut self, remedy: Remedy, outcome: RemedyOutcome) {
        self.reclaim.report(remedy, outcome);
        if let Some(wait) = self.wait.as_mut().filter(|wait| {
            wait.needs_reclaim && !wait.no_remedy && outcome == RemedyOutcome::Progress
        }) {
            wait.stalled = Duration::ZERO;
        }
    }

    /// Decides what a write that found no room does next.
    pub fn decide(&mut self, now: Duration, room: Room) -> Verdict {
        let now = self.clock.advance(now);
        let Some(mut wait) = self.wait else {
            let decision = self.begin_wait(now, room);
            return Verdict {
                decision,
                is_stuck: false,
            };
        };
        let interval = (now - wait.asked_at).min(MAX_COUNTED_INTERVAL);
        (wait.asked_at, wait.stalled) = (now, wait.stalled + interval);
        wait.blocked += interval * u32::from(room.is_full());
        self.wait = Some(wait);
        self.note_reserve_wait(room, interval);

        let timeout = match (self.timed_out, room.has_reserve()) {
            (true, _) => REPEAT_TIMEOUT,
            (false, true) => MAINTENANCE_TIMEOUT,
            (false, false) => MAINTENANCE_TIMEOUT_WITHOUT_RESERVE,
        };
        let is_overdue = self.reclaim.wait_stops_machine(room)
            && wait.blocked >= LONGEST_MACHINE_STOP.min(timeout);
        let cannot_succeed =
            is_overdue || (wait.no_remedy && (room.is_full() || wait.stalled >= RESERVE_TIMEOUT));
        let refuses = !room.has_room() && (cannot_succeed || wait.stalled >= timeout);
        let is_stuck = refuses || (self.is_thrashing() && wait.no_remedy);
        let decision = if room.has_room() {
            (self.wait, self.timed_out) = (None, false);
            Decision::Retry
        } else if refuses {
            // After a slow refusal, the writes behind it get a short timeout. A prompt refusal leaves their
            // timeout as it is.
            self.timed_out = is_overdue || wait.stalled >= timeout.min(RESERVE_TIMEOUT);
            (self.wait, self.refused_at) = (None, Some(now));
            Decision::Refuse
        } else {
            self.keep_waiting(wait, room)
        };
        Verdict { decision, is_stuck }
    }

    fn begin_wait(&mut self, now: Duration, room: Room) -> Decision {
        let just_refused = self
            .refused_at
            .is_some_and(|then| now - then < REFUSAL_HOLDS);
        if just_refused && room.has_reserve() && room.is_full() {
            return Decision::Refuse;
        }
        self.note_reserve_wait(room, Duration::ZERO);
        let wait = Wait {
            asked_at: now,
            stalled: Duration::ZERO,
            blocked: Duration::ZERO,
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
        } else if room.has_reserve() && !room.is_full() {
            self.reserve_wait.0 += interval;
        }
    }

    /// True if writes succeed but free no memory, so that the reserve never fills up again.
    fn is_thrashing(&self) -> bool {
        self.reserve_wait.0 >= THRASHING_AFTER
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_never_goes_back() {
        let mut clock = Clock::default();
        let elapsed = [5000, 4990, 5010, 1000, 1020]
            .map(|wall| clock.advance(Duration::from_millis(wall)).as_millis());
        assert_eq!(elapsed, [5000, 5000, 5010, 5010, 5030]);
    }
}
