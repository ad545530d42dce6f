//! Chooses the next way to free memory: the cheapest one that can still free any.

use std::time::Duration;

use super::readings::{FlashAvailability, ReclaimInputs, Room};
use super::tuning::*;

/// A way to free memory. Maintenance runs one step of it, and then asks again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    CompactSlabs,
    Spill {
        over_budget: bool,
    },
    /// Move hot pages to the warm tier. That frees ten times as many bytes a second as clustering does.
    RecompressHot,
    /// Recompress pages into clusters, if their age is at least `youngest`.
    Recompress {
        youngest: u8,
    },
    /// Try again to compress the pages that a weaker algorithm stored uncompressed.
    RetryRaw,
    MergeDuplicates,
}

/// The result of one step of a remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemedyOutcome {
    Progress,
    /// The remedy has ended its pass over the page table.
    Finished,
    /// The remedy found nothing at all to do.
    Exhausted,
}

/// The store's change count, whether a write was waiting, and whether writes had room, when a remedy was chosen.
#[derive(Clone, Copy, Default)]
struct Snapshot {
    changes: u64,
    urgent: bool,
    has_room: bool,
}

impl Snapshot {
    /// True if too little has changed between this snapshot and `now` to retry a remedy that had run out of
    /// work. Up to `ignored` page changes do not count. A remedy that last ran while no write waited is
    /// always retried for a waiting write.
    fn is_unchanged(self, now: Self, ignored: u64) -> bool {
        match now.urgent {
            true => self.urgent && now.changes <= self.changes + ignored,
            false => now.changes < self.changes + ignored.max(RETRY_AFTER_CHANGES),
        }
    }
}

/// Remembers which remedies have run out of work, and whether the write budget is being exceeded.
#[derive(Default)]
pub(super) struct RemedyChooser {
    latest: Snapshot,
    spill_exhausted: Option<Snapshot>,
    /// True if flash was absent, failing or full when a remedy was last chosen.
    lacks_flash: bool,
    /// The snapshot from the end of the last pass over the hot pages.
    hot_recompressed: Option<Snapshot>,
    /// Snapshots from the start of the current recompression pass, and of the last finished pass.
    recompressing: Option<Snapshot>,
    recompressed: Option<Snapshot>,
    /// When a write last waited, or a spill last exceeded the budget. A *shortage* lasts until
    /// [`SHORTAGE_ENDS_AFTER`] past this time.
    last_shortage_at: Duration,
    /// The maintenance work, in pages, that writes have waited for during this shortage.
    waited_for: u64,
    /// When the work that writes have waited for in slow remedies will be forgiven. See
    /// [`is_too_slow`](Self::is_too_slow).
    slow_work_forgiven_at: Duration,
    /// True once the remedies in RAM have failed to end this shortage, so that spills may exceed the
    /// budget.
    over_budget: bool,
}

impl RemedyChooser {
    /// The cheapest remedy that has work to do, or `None`. `urgent` means that a write is waiting.
    pub fn choose(
        &mut self,
        now: Duration,
        room: Room,
        contents: ReclaimInputs,
        urgent: bool,
    ) -> Option<Remedy> {
        let snapshot = Snapshot {
            changes: contents.changes,
            urgent,
            has_room: room.has_room(),
        };
        self.latest = snapshot;
        // A store without room spills more kinds of pages.
        self.spill_exhausted
            .take_if(|then| then.has_room && !snapshot.has_room);
        self.lacks_flash =
            contents.flash == FlashAvailability::Unavailable || self.spill_exhausted.is_some();
        let exceeds_budget = self.update_shortage(now, room, contents, urgent);
        let too_little = |whole: u64| {
            if room.has_reserve() {
                whole / MIN_GAIN_DIVISOR
            } else {
                0
            }
        };
        let least_waste = too_little(room.used_bytes()).max(LEAST_WASTE_BYTES);
        // Recompression takes new frames and leaves holes in old ones. So the less room there is, the
        // sooner the holes must be compacted.
        let tolerated_waste = match (room.maintenance_lacks_room(), urgent) {
            (true, _) => LEAST_WASTE_BYTES,
            (false, true) => least_waste.max(USUAL_WASTE_BYTES),
            (false, false) => (room.used_bytes() / USUAL_WASTE_DIVISOR).max(USUAL_WASTE_BYTES),
        };
        let has_no_work = |then: Option<Snapshot>, ignored| {
            then.is_some_and(|then| then.is_unchanged(snapshot, ignored))
        };
        let can_spill = contents.flash != FlashAvailability::Unavailable
            && !has_no_work(self.spill_exhausted, 0);
        // The hot pages that a pass leaves behind are read often, so they do not justify another pass.
        let few_pages = contents.compressed_pages / MIN_GAIN_DIVISOR;
        let can_recompress_hot = contents.can_recompress
            && contents.hot_pages > few_pages
            && !has_no_work(self.hot_recompressed, few_pages);
        let can_recompress = contents.can_recompress
            && !has_no_work(self.recompressed, too_little(contents.compressed_pages));
        // Once spills exceed the write budget, more recompression would only slow writers down. Without a
        // spare frame, recompression would scan on and store nothing, and waiting writes would mistake that
        // for progress.
        let works_in_ram = (urgent || !self.over_budget) && !room.starves_maintenance();

        if contents.is_compacting || contents.slab_waste > tolerated_waste {
            Some(Remedy::CompactSlabs)
        } else if !urgent && !room.is_low() {
            // Only the hot pages are due. It is too early to wear flash or to build clusters.
            (works_in_ram && can_recompress_hot).then_some(Remedy::RecompressHot)
        } else if can_spill && (contents.flash == FlashAvailability::Ready || exceeds_budget) {
            Some(Remedy::Spill {
                over_budget: exceeds_budget,
            })
        } else if works_in_ram && can_recompress_hot {
            Some(Remedy::RecompressHot)
        } else if works_in_ram && can_recompress {
            self.recompressed = None;
            let began = self.recompressing.get_or_insert(snapshot);
            let youngest = if began.urgent {
                0
            } else {
                YOUNGEST_TO_RECOMPRESS
            };
            Some(Remedy::Recompress { youngest })
        } else if works_in_ram && contents.has_untried_raw_pages {
            Some(Remedy::RetryRaw)
        } else if !urgent {
            None
        } else if contents.slab_waste > least_waste {
            Some(Remedy::CompactSlabs)
        } else if contents.can_merge {
            Some(Remedy::MergeDuplicates)
        } else {
            self.over_budget |= can_spill;
            can_spill.then_some(Remedy::Spill { over_budget: true })
        }
    }

    /// True if every program waits with a waiting write, and only a refusal can end that for certain. The store
    /// then has a reserve, and the machine is out of RAM. With flash to fall back on, a long wait saves wear and
    /// ends in a spill, so it does not count.
    pub fn wait_stops_machine(&self, room: Room) -> bool {
        self.lacks_flash && room.has_reserve() && !room.is_at_limit()
    }

    /// Counts one step of `remedy` that a write waits for. True if that
    /// [stops the machine](Self::wait_stops_machine), and writes have lately waited for so much clustering or
    /// searching that this write should be refused instead.
    pub fn is_too_slow(
        &mut self,
        now: Duration,
        room: Room,
        contents: ReclaimInputs,
        remedy: Remedy,
    ) -> bool {
        let is_slow = matches!(remedy, Remedy::Recompress { .. } | Remedy::MergeDuplicates);
        if !is_slow || !self.wait_stops_machine(room) {
            return false;
        }
        let debt = self.slow_work_forgiven_at.saturating_sub(now);
        let step = AWAITED_PAGES_FORGIVEN_IN
            .mul_f64(contents.step_pages as f64 / MOST_AWAITED_PAGES as f64);
        self.slow_work_forgiven_at = now + (debt + step).min(2 * AWAITED_PAGES_FORGIVEN_IN);
        debt >= AWAITED_PAGES_FORGIVEN_IN
    }

    pub fn report(&mut self, remedy: Remedy, outcome: RemedyOutcome) {
        match (remedy, outcome) {
            (Remedy::Spill { .. }, _) => {
                self.spill_exhausted = (outcome == RemedyOutcome::Exhausted).then_some(self.latest);
            }
            (Remedy::Recompress { .. }, RemedyOutcome::Finished | RemedyOutcome::Exhausted) => {
                self.recompressed = self.recompressing.take();
            }
            (Remedy::RecompressHot, _) => {
                self.hot_recompressed = (outcome != RemedyOutcome::Progress).then_some(self.latest);
            }
            _ => {}
        }
    }

    /// Updates the state of the shortage. True if a spill may now exceed the write budget, and so go before
    /// the remedies in RAM.
    fn update_shortage(
        &mut self,
        now: Duration,
        room: Room,
        contents: ReclaimInputs,
        urgent: bool,
    ) -> bool {
        if now - self.last_shortage_at > SHORTAGE_ENDS_AFTER {
            (self.waited_for, self.over_budget) = (0, false);
        }
        if urgent {
            self.waited_for = self.waited_for.saturating_add(contents.step_pages);
            let enough = RECOMPRESSIONS_BEFORE_OVER_BUDGET * contents.compressed_pages
                + PAGES_BEFORE_OVER_BUDGET;
            self.over_budget |=
                contents.flash == FlashAvailability::BudgetSpent && self.waited_for > enough;
        }
        let wanted_room = (room.used_bytes() / OVER_BUDGET_ROOM_DIVISOR).max(USUAL_WASTE_BYTES);
        let exceeds = self.over_budget && (urgent || room.free_bytes() < wanted_room);
        if urgent || exceeds {
            self.last_shortage_at = now;
        }
        exceeds
    }
}
