//! How much swap's reserve may take of the kernel's last free pages.
//!
//! Programs take whatever a zone has above its min watermark. Only real-time threads get the
//! *margin* below it, and refills leave half of that to requests. So a refill can count on what its
//! writes will free only if the zone where that is freed has its share of the margin to offer.
//!
//! It usually does, and the sum of free pages then says enough. But the kernel serves a refill from
//! the highest zone first, and reclaim may free pages in just one zone for long. The others are then
//! *drained* and stay so, and the sum never reaches its floor again. So once writes have waited,
//! zones are read one by one, and the margins of drained ones no longer count.
//!
//! Others can take free memory below that half too: real-time programs, a keeper, the processors' lists.
//! With the reserve empty, nothing would then be freed again. So as a last resort before a refusal,
//! refills take half of what is left, and again for as long as they are *stalled*.
//!
//! A refill must never ask for a page that is not there. It may not start I/O, so it would spin in
//! reclaim, in real time, and keep kswapd and maintenance from the processor.

use std::time::Duration;

use super::Room;
use super::tuning::{LONGEST_INTERVAL, REFILL_OF_MARGIN, REFILL_STALLED_AFTER, ZONES_COUNT_AFTER};

/// One zone, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ZoneMargin {
    /// What a real-time thread could get there now.
    pub usable: u64,
    /// The most of that which programs cannot take.
    pub margin: u64,
    /// The most that one allocation moves to a processor's list, where it no longer counts as free.
    pub lists: u64,
}

#[derive(Default)]
pub struct RefillGate {
    /// What writes have waited for the reserve since it was last full, or since zones were counted.
    waited: Duration,
    refills: u32,
    /// What they have waited since anything was refilled, or since requests last gave way.
    stalled: Duration,
    /// While some zone is drained: the bytes that refills leave to requests.
    kept: Option<u64>,
}

impl RefillGate {
    /// Takes note of an `interval` in which nothing could be refilled.
    pub fn note_wait(&mut self, room: Room, interval: Duration) {
        if self.refills != room.refills {
            (self.waited, self.refills) = (Duration::ZERO, room.refills);
        }
        if !room.has_room() && !room.is_full() {
            let interval = interval.min(LONGEST_INTERVAL);
            (self.waited, self.stalled) = (self.waited + interval, self.stalled + interval);
        } else {
            self.stalled = Duration::ZERO;
        }
    }

    /// Takes note that something was refilled.
    pub fn note_progress(&mut self) {
        self.stalled = Duration::ZERO;
    }

    /// The bytes that a refill may take while some zone is drained. `None` if the sum of free pages
    /// decides; the zones are then rarely read.
    pub fn allowance<Zones: Iterator<Item = ZoneMargin>>(
        &mut self,
        frame_bytes: u64,
        read_zones: impl FnOnce() -> Zones,
    ) -> Option<u64> {
        let has_waited = self.waited >= ZONES_COUNT_AFTER;
        let is_stalled = self.stalled >= REFILL_STALLED_AFTER;
        if self.kept.is_none() && !has_waited && !is_stalled {
            return None;
        }
        let (mut usable, mut certain, mut undrained, mut any_is_drained) = (0, 0, 0, false);
        for zone in read_zones() {
            let share = zone.margin - zone.margin / REFILL_OF_MARGIN;
            usable += zone.usable;
            certain += zone.usable.saturating_sub(zone.lists);
            if zone.usable < share {
                any_is_drained = true;
            } else {
                undrained += share;
            }
        }
        if has_waited {
            self.waited = Duration::ZERO;
        }
        if is_stalled {
            self.stalled = Duration::ZERO;
        }
        self.kept = match self.kept {
            _ if !any_is_drained => None,
            _ if is_stalled => Some(usable / 2),
            // All zones are drained whenever refills are ahead of reclaim, so a mere wait changes nothing.
            // After a stall, requests get their half of what comes back.
            kept if undrained == 0 => kept.map(|kept| kept.max(usable / 2)),
            _ if has_waited => Some(undrained),
            kept => kept.map(|kept| kept.max(undrained)),
        };
        self.kept
            .map(|kept| usable.saturating_sub(kept).min(certain.max(frame_bytes)))
    }
}
