//! Decides how much of the kernel's last free memory may go to refill swap's reserve.
//!
//! Programs take all the memory that a zone has above its min watermark. Only real-time threads can
//! allocate below that watermark, by an amount called the *real-time margin*. Refills use half of this
//! margin, and leave the other half for I/O requests. Normally the total of free memory shows whether a
//! refill may go ahead. [`RefillGate`] handles two cases in which the total stays too low for ever, so that
//! a program would be killed although its data fits:
//!
//! - The kernel serves a refill from the highest zone first, while reclaim may free pages in just one zone
//!   for a long time, and programs take what is freed there. The other zones stay *drained*: under half of
//!   their real-time margin is left. So once writes have waited [`CHECK_ZONES_AFTER`], each zone is read
//!   separately, and requests keep half of the margin only in the zones that are not drained.
//! - Others can take free memory below the level at which refills stop: real-time programs, a keeper, or
//!   the per-CPU lists of free pages. With the reserve empty no swap-out completes, so free memory never
//!   rises again. So each time refills have been *stalled* for [`REFILL_STALLED_AFTER`], they may take half
//!   of what real-time threads can still get.
//!
//! A refill must never ask for a page that the kernel cannot give at once. The refill thread may not start
//! I/O, so it would spin in reclaim at real-time priority. On one CPU, kswapd, maintenance and the OOM
//! killer would then wait for minutes.

use std::time::Duration;

use denseram_store::pressure::Room;
use denseram_store::pressure::tuning::MAX_COUNTED_INTERVAL;

use crate::tuning::{CHECK_ZONES_AFTER, REFILL_MARGIN_DIVISOR, REFILL_STALLED_AFTER};
use crate::watermarks::ZoneMargin;

/// What all zones together offer to real-time threads, in bytes.
#[derive(Default)]
struct ZoneTotals {
    usable: u64,
    /// The part of `usable` that is left even if an allocation fills the per-CPU lists.
    certain: u64,
    /// The I/O requests' half of the margin, in the zones that are not drained.
    undrained: u64,
    any_is_drained: bool,
}

impl ZoneTotals {
    fn of(zones: impl Iterator<Item = ZoneMargin>) -> Self {
        let mut totals = Self::default();
        for zone in zones {
            let share = zone.margin - zone.margin / REFILL_MARGIN_DIVISOR;
            totals.usable += zone.usable;
            totals.certain += zone.usable.saturating_sub(zone.lists);
            if zone.usable < share {
                totals.any_is_drained = true;
            } else {
                totals.undrained += share;
            }
        }
        totals
    }
}

#[derive(Default)]
pub struct RefillGate {
    /// The total time that writes have waited for the reserve, since the reserve was last full or a wait
    /// last caused the zones to be read.
    waited: Duration,
    refills: u32,
    /// The time that writes have waited since the last successful refill, or since `kept` was last halved.
    stalled: Duration,
    /// The bytes that refills must leave for I/O requests. `None` while the total of free memory decides.
    kept: Option<u64>,
}

impl RefillGate {
    /// Records that nothing could be refilled for `interval`.
    pub fn note_wait(&mut self, room: Room, interval: Duration) {
        if self.refills != room.refills {
            (self.waited, self.refills) = (Duration::ZERO, room.refills);
        }
        if !room.has_room() && !room.is_full() {
            let interval = interval.min(MAX_COUNTED_INTERVAL);
            (self.waited, self.stalled) = (self.waited + interval, self.stalled + interval);
        } else {
            self.stalled = Duration::ZERO;
        }
    }

    /// Records a successful refill.
    pub fn note_progress(&mut self) {
        self.stalled = Duration::ZERO;
    }

    /// The bytes that a refill may take while some zone is drained. `None` means that the caller should go
    /// by the total of free memory; in that state `read_zones` is rarely called.
    pub fn allowance<Zones: Iterator<Item = ZoneMargin>>(
        &mut self,
        frame_bytes: u64,
        read_zones: impl FnOnce() -> Zones,
    ) -> Option<u64> {
        let has_waited = self.waited >= CHECK_ZONES_AFTER;
        let is_stalled = self.stalled >= REFILL_STALLED_AFTER;
        if self.kept.is_none() && !has_waited && !is_stalled {
            return None;
        }
        let ZoneTotals {
            usable,
            certain,
            undrained,
            any_is_drained,
        } = ZoneTotals::of(read_zones());
        if has_waited {
            self.waited = Duration::ZERO;
        }
        if is_stalled {
            self.stalled = Duration::ZERO;
        }
        self.kept = match self.kept {
            _ if !any_is_drained => None,
            _ if is_stalled => Some(usable / 2),
            // All zones are drained whenever refills run ahead of reclaim, so waiting alone does not lower
            // the amount. After a stall, requests get half of the memory that comes back.
            kept if undrained == 0 => kept.map(|kept| kept.max(usable / 2)),
            _ if has_waited => Some(undrained),
            kept => kept.map(|kept| kept.max(undrained)),
        };
        // The first allocation may move other free pages to a per-CPU list. So take only what would be left
        // after that, or else a single frame.
        self.kept
            .map(|kept| usable.saturating_sub(kept).min(certain.max(frame_bytes)))
    }
}
