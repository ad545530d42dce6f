//! Scans the slot table to raise each page's [age](super::age), and to find out which work is due.

use std::sync::atomic::Ordering::SeqCst;

use super::age::{IdleAges, OLDEST};
use super::goal::{Goal, outdated_dictionaries};
use super::searcher::is_due;
use super::similar::SimilaritySearch;
use super::spill::spills_differences;
use crate::algorithm::Algorithm;
use crate::bit_mask::mask;
use crate::core::Core;
use crate::counters::PageKind;
use crate::references;
use crate::slot::{Place, Slot, Tier};
use crate::table::WINDOW;

/// From this age on, a page's heat drops by one each time its age rises.
const HEAT_DECAY_AGE: u8 = 5;

/// The totals from one scan of the slot table.
#[derive(Clone, Copy, Default)]
pub struct ScanSummary {
    /// The number of pages in RAM, for each age. It leaves out those that a spill by age would not take.
    in_ram: [u32; OLDEST as usize + 1],
    /// The lowest age among the pages that still need ageing, or `None` if no page needs it.
    pub youngest: Option<u8>,
    /// The number of incompressible pages in RAM that have not been read recently.
    pub unread_raw: u32,
    /// The number of idle pages for which no reference has been looked for.
    pub unsearched: u32,
    /// Whether any page is due for [`Goal::Hot`] at the idle age, and whether any is due for [`Goal::Idle`].
    pub has_due_hot: bool,
    pub has_due_idle: bool,
}

impl ScanSummary {
    pub fn at_least(&self, age: u8) -> u32 {
        self.in_ram[age.into()..].iter().sum()
    }

    /// The highest age that at least `1 / fraction` of the pages in RAM have reached.
    pub fn age_of_oldest(&self, fraction: u32) -> u8 {
        let wanted = self.at_least(0).div_ceil(fraction);
        (0..=OLDEST)
            .rev()
            .find(|&age| self.at_least(age) >= wanted)
            .unwrap_or(0)
    }
}

/// A walk over all slots. It ages the pages, builds a [`ScanSummary`], and frees the dictionaries that no
/// page needs.
pub struct Scan {
    next: u32,
    /// For each age, whether this scan raises it by one.
    grows: [bool; 32],
    /// A bit mask of the dictionaries that were superseded when the scan began. No new object can use them.
    superseded: u8,
    needed: u8,
    counts_differences: bool,
    /// The clustered pages that await a search, and those whose cluster will be rebuilt once it is idle.
    unsearched_cold: u32,
    due_cold: u32,
    summary: ScanSummary,
}

impl Scan {
    pub fn new(core: &Core, grows: impl Fn(u8) -> bool) -> Self {
        Self {
            next: 0,
            grows: std::array::from_fn(|age| (age as u8) < OLDEST && grows(age as u8)),
            superseded: core.dictionaries.superseded(),
            needed: 0,
            unsearched_cold: 0,
            due_cold: 0,
            counts_differences: spills_differences(core),
            summary: ScanSummary::default(),
        }
    }

    /// Scans one window. Returns false at the end of the table.
    pub fn step(&mut self, core: &Core) -> bool {
        let Some(first) = core.table.next_window(self.next) else {
            return false;
        };
        self.next = first + WINDOW;
        let ages = IdleAges::of(core);
        let last_that_matters = if core.flash.is_some() {
            OLDEST
        } else {
            ages.cold
        };
        let (mut leaf, summary) = (core.table.lock(first), &mut self.summary);
        let mut slots = [Slot::EMPTY; WINDOW as usize];
        for (page, seen) in (first..).zip(&mut slots) {
            let mut slot = leaf.get(page);
            self.needed |= 1 << slot.dictionary();
            if slot.has_tier(Tier::Reference) {
                summary.has_due_idle |= references::is_wasted(slot);
                *seen = slot;
                continue;
            }
            let place = slot.place();
            let matters = matches!(place, Place::Ram(_))
                || (matches!(place, Place::Flash(_)) && slot.heat() > 0);
            if !matters {
                continue;
            }
            if self.grows[usize::from(slot.age())] {
                let cooling = u8::from(slot.age() >= HEAT_DECAY_AGE);
                slot = slot
                    .with_age(slot.age() + 1)
                    .with_heat(slot.heat().saturating_sub(cooling));
                leaf.set(page, slot);
            }
            if slot.age() < last_that_matters {
                summary.youngest = Some(slot.age().min(summary.youngest.unwrap_or(OLDEST)));
            }
            if let Place::Ram(member) = place
                && (member.tier != Tier::Difference || self.counts_differences)
            {
                summary.in_ram[usize::from(slot.age().min(OLDEST))] += 1;
                summary.unread_raw += u32::from(member.tier == Tier::Raw && slot.heat() == 0);
            }
            if !core.table.is_shared(page) && is_due(slot, 0) {
                summary.unsearched += u32::from(slot.age() >= ages.cold);
                self.unsearched_cold += u32::from(!slot.has_tier(Tier::Warm));
            }
            *seen = slot;
        }
        drop(leaf);
        if core.algorithm() == Algorithm::Auto {
            let outdated = outdated_dictionaries(core);
            let due = |goal: Goal| {
                goal.due_among(&slots, outdated, 0) | goal.references_due_among(&slots, outdated)
            };
            summary.has_due_hot = summary.has_due_hot || due(Goal::Hot(ages.warm)) != 0;
            let is_cold = |slot: &Slot| PageKind::of(slot.place()) == Some(PageKind::Cold);
            let cold = mask(slots.iter().map(is_cold));
            let due_once_idle = (cold != 0).then(|| due(Goal::Idle(IdleAges { warm: 0, cold: 0 })));
            self.due_cold += (cold & due_once_idle.unwrap_or(0)).count_ones();
            // Most windows are settled, and finding their clusters a second time would slow the scan.
            let is_settled = due_once_idle == Some(0);
            summary.has_due_idle =
                summary.has_due_idle || !is_settled && due(Goal::Idle(ages)) != 0;
        }
        true
    }

    pub fn finish(self, core: &Core) -> ScanSummary {
        if self.summary.at_least(IdleAges::of(core).warm - 1) > 0 {
            core.signals.has_idle_pages.store(true, SeqCst);
        }
        let awaits_search = SimilaritySearch::is_worthwhile(core, self.unsearched_cold);
        // A page can be in both counts, so their sum could exceed the work.
        let backlog = (self.unsearched_cold * u32::from(awaits_search)).max(self.due_cold);
        core.signals.cold_backlog_pages.store(backlog, SeqCst);
        core.dictionaries.retire(self.superseded & !self.needed);
        self.summary
    }
}
