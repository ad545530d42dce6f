//! The background work that follows each ageing scan. It merges duplicates, recompresses idle pages or makes
//! differences of them, writes long-idle pages to flash, compacts slabs, and discards empty flash segments.

use std::sync::atomic::Ordering::SeqCst;

use denseram_codec::zstd::Effort;

use super::age::{self, IdleAges};
use super::context::{Context, Pass};
use super::goal::Goal;
use super::similar::SimilaritySearch;
use super::spill::{Spill, SpillSelection};
use crate::flash::ledger::DAY;
use crate::flash::write_context::FlashStop;

/// The fewest long-idle pages that are worth writing to flash: 1 MiB.
const FEWEST_FOR_FLASH: u32 = 256;
const RETRY_FLASH_SECONDS: u64 = 3600;

/// The stages that follow each scan, in order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum IdleStage {
    Merge,
    /// Comes before the next stage, which needs each page's size when compressed alone.
    MakeWarm,
    MakeDifferences,
    MakeClusters,
    WriteBack,
    CompactSlabs,
    Discard,
    #[default]
    Done,
}

#[derive(Default)]
pub struct Idle {
    next: IdleStage,
    pass: Option<Pass>,
    /// The number of completed scans when these stages last started.
    scans: u64,
    /// When to retry writing idle pages to flash, in seconds since 1970.
    retry_at: Option<u64>,
}

impl Idle {
    /// When [`step`](Self::step) must be called even if the store is unused, in seconds since 1970. `None` if
    /// there is no such time.
    pub fn timer(&self) -> Option<u64> {
        self.retry_at
    }

    /// Does one step of work. Returns false if there was nothing to do.
    pub fn step(&mut self, context: &mut Context, pages: usize) -> bool {
        let second = context.now.as_secs();
        // A retry time that is more than a day ahead means that the clock was set back, so it counts as due.
        let is_due = |due: &mut u64| !(second + 1..=second + DAY).contains(due);
        let retry = self.retry_at.take_if(is_due).is_some();
        if retry || (self.next == IdleStage::Done && self.scans != context.scans) {
            (self.next, self.scans) = (IdleStage::Merge, context.scans);
        }
        while self.pass.is_none() {
            let (summary, ages) = (context.summary, IdleAges::of(&context.core));
            (self.next, self.pass) = match self.next {
                IdleStage::Merge => {
                    let due = summary.at_least(ages.warm) > 0 && context.is_merge_due();
                    (IdleStage::MakeWarm, due.then(|| context.start_merge()))
                }
                IdleStage::MakeWarm => (
                    IdleStage::MakeDifferences,
                    summary
                        .has_due_hot
                        .then_some(Pass::recompress(Goal::Hot(ages.warm))),
                ),
                IdleStage::MakeDifferences => {
                    let due = SimilaritySearch::is_worthwhile(&context.core, summary.unsearched);
                    let start = || context.start_similarity_search(ages.cold, Effort::Thorough);
                    (IdleStage::MakeClusters, due.then(start))
                }
                IdleStage::MakeClusters => (
                    IdleStage::WriteBack,
                    summary
                        .has_due_idle
                        .then_some(Pass::recompress(Goal::Idle(ages))),
                ),
                IdleStage::WriteBack => {
                    let due = context.core.flash.is_some()
                        && summary.at_least(age::LONG_IDLE) >= FEWEST_FOR_FLASH;
                    (
                        IdleStage::CompactSlabs,
                        due.then(|| Pass::Spill(Spill::new(SpillSelection::Aged(age::LONG_IDLE)))),
                    )
                }
                IdleStage::CompactSlabs => {
                    (IdleStage::Discard, context.start_compaction_if_sparse())
                }
                IdleStage::Discard
                    if !context.core.signals.active.load(SeqCst) && context.discard_segment() =>
                {
                    return true;
                }
                IdleStage::Discard => (IdleStage::Done, None),
                IdleStage::Done if context.search_may_resume() => {
                    (IdleStage::MakeDifferences, None)
                }
                IdleStage::Done => return false,
            };
        }
        self.advance(context, pages);
        true
    }

    fn advance(&mut self, context: &mut Context, pages: usize) {
        let (Some(pass), second) = (&mut self.pass, context.now.as_secs()) else {
            return;
        };
        match context.advance(pass, pages, false) {
            Ok(true) => return,
            Ok(false) | Err(FlashStop::Full) => {}
            Err(FlashStop::Budget) => self.retry_at = Some((second + 1).next_multiple_of(DAY)),
            Err(FlashStop::Failing) => self.retry_at = Some(second + RETRY_FLASH_SECONDS),
        }
        match self.pass.take() {
            Some(Pass::Scan { .. }) => self.scans = context.scans,
            Some(Pass::Compaction) => {}
            // Scan again, to free any dictionary that the pass has left unused.
            _ => self.pass = Some(Pass::scan(false)),
        }
    }
}
