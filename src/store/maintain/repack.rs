//! Giving back the RAM of freed pages that shared a cluster or a frame with live ones. It does not
//! wait for them to go idle: whoever frees memory may want it at once.

use super::recompress::Goal;
use super::{Context, Pass};
use crate::store::counters::Count;

/// A walk of the table is paid for once the store has lost one page in this many.
const LOSS: u64 = 8;
const FEWEST_PAGES: u64 = 256;

#[derive(Default)]
pub struct Repack {
    /// The most pages held since the last walk began.
    peak: u64,
    pass: Option<Pass>,
}

impl Repack {
    /// False if nothing is to be done.
    pub fn step(&mut self, context: &mut Context, pages: usize) -> bool {
        let held = context.core.counters.get(Count::Data);
        self.peak = self.peak.max(held);
        if self.pass.is_none() && self.peak - held >= (self.peak / LOSS).max(FEWEST_PAGES) {
            self.peak = held;
            self.pass = Some(Pass::recompress(Goal::HalfDead));
        }
        let ran = context.run(&mut self.pass, pages);
        if ran && self.pass.is_none() {
            context.start_compaction_if_sparse();
        }
        ran
    }
}
