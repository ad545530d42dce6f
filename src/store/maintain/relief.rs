//! Winning memory, cheapest first. Writers are refused only once all of it has been tried.

use std::sync::atomic::Ordering::SeqCst;

use super::spill::{Choice, Spill};
use super::squeeze::Squeeze;
use super::{Pass, Workshop};
use crate::store::flash::log::Halt;

/// Short of starvation, pages of the last second or two are spared: they may be read or freed
/// at any moment.
const SETTLED: u8 = 2;
/// Short of starvation, a remedy that ran dry waits for this many changes.
const FRESH_CHANGES: u64 = 256;
/// Swap gives up on the last hundredth or so of its room. Each remedy walks the whole table, and
/// ever smaller gains would keep the machine crawling where a kill would end its trouble.
const CRUMBS: u64 = 128;
/// The waste in slabs that is worth a walk of the table: as a last resort, and otherwise.
const LEAST_WASTE: u64 = 32 << 10;
const USUAL_WASTE: u64 = 512 << 10;

/// A shortage is over once no writer has waited, and the write budget has held, for this long.
const EPISODE_SECONDS: u64 = 5;

/// A pass that is resumed for as long as it helps, and begun again once the store has changed.
#[derive(Default)]
struct Remedy {
    pass: Option<Pass>,
    /// The count of changes at which it last found nothing more to do, and whether that was at
    /// full strength.
    dry_at: Option<(u64, bool)>,
}

impl Remedy {
    /// Up to `ignored` changes do not count.
    fn is_dry(&self, changes: u64, ignored: u64, starved: bool) -> bool {
        self.dry_at.is_some_and(|(at, was_starved)| match starved {
            true => was_starved && changes <= at + ignored,
            false => changes < at + ignored.max(FRESH_CHANGES),
        })
    }
}

#[derive(Default)]
pub struct Relief {
    /// The last plea that was met or refused.
    answered: u64,
    spill: Remedy,
    squeeze: Remedy,
    /// The count of changes at which the squeeze under way began.
    squeeze_began: u64,
    merge: Option<Pass>,
    /// The second at which the present shortage last showed.
    short_at: u64,
    /// The pages' worth of recompression that writers have waited for in it.
    waited_for: u64,
    /// Whether it has outlasted what RAM alone can do.
    over_budget: bool,
}

impl Relief {
    /// False if there is no need, or nothing to be done.
    pub fn step(&mut self, shop: &mut Workshop, budget: usize) -> bool {
        let (frames, signals) = (shop.core.frames.clone(), shop.core.signals.clone());
        let plea = signals.pleas.load(SeqCst);
        if frames.has_room() {
            self.answered = plea;
        }
        let starved = plea > self.answered;
        if !starved && !frames.is_tight() {
            return false;
        }
        let least = crumbs(shop, frames.used_bytes()).max(LEAST_WASTE);
        // Squeezing takes new frames and leaves holes in old ones, so it needs the holes closed.
        let tolerated = match (frames.is_cramped(), starved) {
            (true, _) => LEAST_WASTE,
            (false, true) => least.max(USUAL_WASTE),
            (false, false) => (frames.used_bytes() / 32).max(USUAL_WASTE),
        };
        if shop.second.abs_diff(self.short_at) > EPISODE_SECONDS {
            (self.waited_for, self.over_budget) = (0, false);
        }
        // Once the budget must yield, further recompression would only slow writers down.
        let nearly_full = frames.room_bytes() < (frames.used_bytes() / 32).max(USUAL_WASTE);
        let exceeds = self.over_budget && (starved || nearly_full);
        if starved || exceeds {
            self.short_at = shop.second;
        }
        if starved {
            self.waited_for += budget as u64;
            self.over_budget |= shop.log.is_some()
                && self.waited_for > 2 * shop.core.tally.compressed_pages() + 4096;
        }
        let helped = shop.defragment_above(tolerated)
            || self.spill(shop, starved, exceeds)
            || ((starved || !self.over_budget)
                && (self.squeeze(shop, budget, starved) || shop.retry_raw(budget)))
            || (starved
                && (shop.defragment_above(least) || self.merge(shop, budget) || {
                    self.over_budget = shop.log.is_some();
                    self.spill(shop, true, true)
                }));
        if starved && !helped {
            self.answered = plea;
            signals.refused.store(plea, SeqCst);
        }
        helped
    }

    fn spill(&mut self, shop: &mut Workshop, starved: bool, over_budget: bool) -> bool {
        let changes = shop.changes();
        if shop.log.is_none() || self.spill.is_dry(changes, 0, starved) {
            return false;
        }
        let pass = self
            .spill
            .pass
            .get_or_insert_with(|| Pass::Spill(Spill::new(coldest(shop))));
        let dry = match shop.advance(pass, 1, over_budget) {
            Ok(true) => false,
            Ok(false) => {
                matches!(self.spill.pass.take(), Some(Pass::Spill(spill)) if spill.sent == 0)
            }
            Err(Halt::Full) => true,
            // These pass with time, not with changes, and cost nothing to find out again.
            Err(Halt::Budget | Halt::Failing) => return false,
        };
        self.spill.dry_at = dry.then_some((changes, starved));
        !dry
    }

    fn squeeze(&mut self, shop: &mut Workshop, budget: usize, starved: bool) -> bool {
        let changes = shop.changes();
        let ignored = crumbs(shop, shop.core.tally.compressed_pages());
        if !shop.recompresses() || self.squeeze.is_dry(changes, ignored, starved) {
            return false;
        }
        let pass = self.squeeze.pass.get_or_insert_with(|| {
            self.squeeze_began = changes;
            self.squeeze.dry_at = None;
            Pass::Squeeze(Squeeze::new(if starved { 0 } else { SETTLED }))
        });
        if shop.advance(pass, budget, false) != Ok(true) {
            let spared_none =
                matches!(self.squeeze.pass.take(), Some(Pass::Squeeze(done)) if done.youngest == 0);
            self.squeeze.dry_at = Some((self.squeeze_began, spared_none));
        }
        true
    }

    fn merge(&mut self, shop: &mut Workshop, budget: usize) -> bool {
        let Some(mut pass) = self.merge.take().or_else(|| shop.search_if_due()) else {
            return false;
        };
        if shop.advance(&mut pass, budget, false) == Ok(true) {
            self.merge = Some(pass);
        }
        true
    }
}

/// The part of `whole` that is not worth going after.
fn crumbs(shop: &Workshop, whole: u64) -> u64 {
    if shop.core.frames.has_reserve() {
        whole / CRUMBS
    } else {
        0
    }
}

/// The pages that RAM will miss least.
fn coldest(shop: &mut Workshop) -> Choice {
    shop.take_survey(|_| false);
    // A few are not worth a write of their own.
    if shop.survey.unread_raw >= 64 {
        return Choice::UnreadRaw;
    }
    if shop.survey.age_of_coldest() == 0 {
        // Memory turns over faster than seconds do. From here on, age 0 means "used since now".
        shop.take_survey(|age| age == 0);
    }
    Choice::Aged(shop.survey.age_of_coldest())
}
