//! Frees memory under pressure. It reports the store's state to the pressure policy, and carries out the
//! remedy that the policy chooses.

use std::sync::atomic::Ordering::SeqCst;

use super::context::{Context, Pass};
use super::dense_writes::hot_pages_are_due;
use super::for_room::RecompressionForRoom;
use super::goal::Goal;
use super::next::Next;
use super::spill::{Spill, SpillSelection};
use crate::counters::{CounterId, PageKind};
use crate::flash::write_context::FlashStop;
use crate::pressure::tuning::{FEWEST_RAW_TO_SPILL, SPILL_BATCH_DIVISOR};
use crate::pressure::{ReclaimInputs, Remedy, RemedyOutcome};

/// The unfinished pass of each remedy. A pass is kept while other remedies run, and later resumes where it
/// stopped.
#[derive(Default)]
pub struct Reclaimer {
    spill: Option<Pass>,
    hot_recompression: Option<Pass>,
    recompression: Option<Pass>,
    merge: Option<Pass>,
}

impl Reclaimer {
    /// Does one step of a remedy. `None` if memory is not short, or if no remedy is left. While `throttled`,
    /// recompression that is not urgent is postponed.
    pub fn step(&mut self, context: &mut Context, pages: usize, throttled: bool) -> Option<Next> {
        let contents = ReclaimInputs {
            write_failed: context.core.signals.write_failed.swap(false, SeqCst),
            changes: context.changes(),
            compressed_pages: context.core.counters.compressed_pages(),
            hot_pages: context.core.counters.get(CounterId::Pages(PageKind::Hot)),
            hot_pages_are_due: hot_pages_are_due(&context.core),
            slab_waste: context.avoidable_waste(),
            is_compacting: context.is_compacting(),
            can_recompress: context.recompresses(),
            has_untried_raw_pages: context.has_untried_raw_pages(),
            can_merge: self.merge.is_some() || context.is_merge_due(),
            flash: context.flash_state(),
            step_pages: pages as u64,
        };
        let room = context.core.frames.room();
        let remedy = context
            .core
            .policy()
            .next_remedy(context.now, room, contents);
        // Compaction belongs to whichever remedy has left the holes.
        if remedy != Some(Remedy::CompactSlabs) {
            let is_hot = remedy == Some(Remedy::RecompressHot);
            context
                .core
                .signals
                .is_recompressing_hot
                .store(is_hot, SeqCst);
        }
        let remedy = remedy?;
        let may_yield = matches!(
            remedy,
            Remedy::RecompressHot | Remedy::Recompress { youngest: 1.. }
        );
        let is_due = remedy == Remedy::RecompressHot && contents.hot_pages_are_due;
        let can_wait = may_yield && !is_due && !room.is_pressing() && room.has_room();
        if can_wait && throttled {
            return Some(Next::Soon);
        }
        let outcome = match remedy {
            Remedy::CompactSlabs => run(&mut None, Context::start_compaction, context, pages),
            Remedy::Spill { over_budget } => self.spill(context, pages, over_budget),
            Remedy::RecompressHot => {
                let start = |_: &mut _| for_room(Goal::Hot(0));
                run(&mut self.hot_recompression, start, context, pages)
            }
            Remedy::Recompress { youngest } => {
                let start = |_: &mut _| for_room(Goal::Room(youngest));
                run(&mut self.recompression, start, context, pages)
            }
            Remedy::RetryRaw => {
                context.retry_raw(pages);
                RemedyOutcome::Progress
            }
            Remedy::MergeDuplicates => run(&mut self.merge, Context::start_merge, context, pages),
        };
        context.core.policy().report(remedy, outcome);
        Some(if can_wait { Next::Soon } else { Next::Now })
    }

    /// Does one step of spilling to flash. A spill begins with a scan, to find the pages that gain least from
    /// staying in RAM.
    fn spill(&mut self, context: &mut Context, pages: usize, over_budget: bool) -> RemedyOutcome {
        // The last resort, which takes differences too, goes on only while writes have no room.
        let is_full = !context.core.frames.room().has_room();
        self.spill.take_if(|pass| {
            !is_full
                && matches!(
                    pass,
                    Pass::Spill(Spill {
                        choice: SpillSelection::All(_),
                        ..
                    })
                )
        });
        let pass = self.spill.get_or_insert(Pass::scan(false));
        match context.advance(pass, pages, over_budget) {
            Ok(true) => return RemedyOutcome::Progress,
            Ok(false) => {}
            Err(FlashStop::Full) => return RemedyOutcome::Exhausted,
            // The policy learns of this from `flash_state` in the next step.
            Err(FlashStop::Budget | FlashStop::Failing) => return RemedyOutcome::Finished,
        }
        let (summary, ended) = (&context.summary, self.spill.take());
        let oldest = summary.age_of_oldest(SPILL_BATCH_DIVISOR);
        self.spill = Some(match ended {
            Some(Pass::Spill(Spill {
                sent: 0,
                choice: SpillSelection::Aged(_),
                ..
            })) if is_full => Pass::Spill(Spill::new(SpillSelection::All(0))),
            Some(Pass::Spill(Spill { sent: 0, .. })) => return RemedyOutcome::Exhausted,
            Some(Pass::Spill(_)) => return RemedyOutcome::Finished,
            _ if summary.unread_raw >= FEWEST_RAW_TO_SPILL => {
                Pass::Spill(Spill::new(SpillSelection::UnreadRaw))
            }
            // Most pages have age 0. Raise their age early, so that the pages still in use, which return to
            // 0, can be told from the rest.
            Some(Pass::Scan {
                ages_newest: false, ..
            }) if oldest == 0 => Pass::scan(true),
            _ => Pass::Spill(Spill::new(SpillSelection::Aged(oldest))),
        });
        RemedyOutcome::Progress
    }
}

fn for_room(goal: Goal) -> Pass {
    Pass::RecompressForRoom(RecompressionForRoom::new(goal))
}

fn run(
    running: &mut Option<Pass>,
    start: impl FnOnce(&mut Context) -> Pass,
    context: &mut Context,
    pages: usize,
) -> RemedyOutcome {
    running.get_or_insert_with(|| start(context));
    context.run(running, pages);
    if running.is_some() {
        RemedyOutcome::Progress
    } else {
        RemedyOutcome::Finished
    }
}
