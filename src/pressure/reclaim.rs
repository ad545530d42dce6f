//! Which remedy wins memory next: the cheapest that has anything left to give.

use std::time::Duration;

use super::tuning::*;
use super::{Contents, Flash, Room};

/// One step's worth of a way to win memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    CompactSlabs,
    Spill {
        over_budget: bool,
    },
    /// Pack the pages of at least this age into clusters.
    Recompress {
        youngest: u8,
    },
    /// Compress the pages that a weaker algorithm left raw.
    RetryRaw,
    MergeDuplicates,
}

/// How a step of a remedy went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Progress,
    /// Its walk over the table has ended.
    Finished,
    /// It found nothing at all to do.
    Exhausted,
}

/// The store at the time of a decision.
#[derive(Clone, Copy, Default)]
struct Snapshot {
    changes: u64,
    urgent: bool,
}

impl Snapshot {
    /// Whether a remedy that had done all it could then still has nothing to do `now`. Up to
    /// `ignored` changes do not count.
    fn is_unchanged(self, now: Self, ignored: u64) -> bool {
        match now.urgent {
            true => self.urgent && now.changes <= self.changes + ignored,
            false => now.changes < self.changes + ignored.max(RETRY_AFTER_CHANGES),
        }
    }
}

#[derive(Default)]
pub(super) struct Reclaim {
    latest: Snapshot,
    spill_exhausted: Option<Snapshot>,
    /// When the recompression that is under way began, and when the last finished one did.
    recompressing: Option<Snapshot>,
    recompressed: Option<Snapshot>,
    /// When the present shortage last showed.
    short_at: Duration,
    /// The pages' worth of work that writes have waited for in it.
    waited_for: u64,
    /// Whether it has outlasted what RAM alone can do.
    over_budget: bool,
}

impl Reclaim {
    /// `urgent` says that a write waits for it.
    pub fn choose(
        &mut self,
        now: Duration,
        room: Room,
        contents: Contents,
        urgent: bool,
    ) -> Option<Remedy> {
        let snapshot = Snapshot {
            changes: contents.changes,
            urgent,
        };
        self.latest = snapshot;
        let exceeds_budget = self.follow_shortage(now, room, contents, urgent);
        let too_little = |whole: u64| {
            if room.is_swap() {
                whole / SWAP_LEAST_GAIN
            } else {
                0
            }
        };
        let least_waste = too_little(room.used_bytes()).max(LEAST_WASTE_BYTES);
        // Recompression takes new frames and leaves holes in old ones, so it needs those closed.
        let tolerated_waste = match (room.maintenance_lacks_room(), urgent) {
            (true, _) => LEAST_WASTE_BYTES,
            (false, true) => least_waste.max(USUAL_WASTE_BYTES),
            (false, false) => (room.used_bytes() / USUAL_WASTE).max(USUAL_WASTE_BYTES),
        };
        let is_spent = |then: Option<Snapshot>, ignored| {
            then.is_some_and(|then| then.is_unchanged(snapshot, ignored))
        };
        let can_spill = contents.flash != Flash::Unavailable && !is_spent(self.spill_exhausted, 0);
        let can_recompress = contents.can_recompress
            && !is_spent(self.recompressed, too_little(contents.compressed_pages));
        // Once the write budget has yielded, more recompression would only slow writers down.
        // Without a frame it would walk on in vain, and writes would take that for progress.
        let works_in_ram = (urgent || !self.over_budget) && !room.starves_maintenance();

        if contents.is_compacting || contents.slab_waste > tolerated_waste {
            Some(Remedy::CompactSlabs)
        } else if can_spill && (contents.flash == Flash::Ready || exceeds_budget) {
            Some(Remedy::Spill {
                over_budget: exceeds_budget,
            })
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

    pub fn report(&mut self, remedy: Remedy, outcome: Outcome) {
        match (remedy, outcome) {
            (Remedy::Spill { .. }, _) => {
                self.spill_exhausted = (outcome == Outcome::Exhausted).then_some(self.latest);
            }
            (Remedy::Recompress { .. }, Outcome::Finished | Outcome::Exhausted) => {
                self.recompressed = self.recompressing.take();
            }
            _ => {}
        }
    }

    /// Whether a spill may exceed the write budget now, ahead of the remedies in RAM.
    fn follow_shortage(
        &mut self,
        now: Duration,
        room: Room,
        contents: Contents,
        urgent: bool,
    ) -> bool {
        if now - self.short_at > SHORTAGE_ENDS_AFTER {
            (self.waited_for, self.over_budget) = (0, false);
        }
        if urgent {
            self.waited_for = self.waited_for.saturating_add(contents.step_pages);
            let enough = RECOMPRESSIONS_BEFORE_OVER_BUDGET * contents.compressed_pages
                + PAGES_BEFORE_OVER_BUDGET;
            self.over_budget |= contents.flash == Flash::BudgetSpent && self.waited_for > enough;
        }
        let wanted_room = (room.used_bytes() / ROOM_WHEN_OVER_BUDGET).max(USUAL_WASTE_BYTES);
        let exceeds = self.over_budget && (urgent || room.free_bytes() < wanted_room);
        if urgent || exceeds {
            self.short_at = now;
        }
        exceeds
    }
}
