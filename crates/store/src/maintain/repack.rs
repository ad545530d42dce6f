//! Recovers the RAM of freed pages that share a cluster or a frame with live pages.
//!
//! This does not wait for the live pages to become idle, because a user who frees data may need the memory at
//! once.

use super::context::{Context, Pass};
use super::goal::Goal;
use crate::counters::CounterId;

/// A repack starts once the store has lost one page in this many since its peak.
const FREED_SHARE_DIVISOR: u64 = 8;
const FEWEST_PAGES: u64 = 256;

#[derive(Default)]
pub struct Repack {
    /// The most pages that the store has held since the last repack began.
    peak: u64,
    pass: Option<Pass>,
}

impl Repack {
    /// Does one step of work. Returns false if there was nothing to do.
    pub fn step(&mut self, context: &mut Context, pages: usize) -> bool {
        let held = context.core.counters.get(CounterId::Data);
        self.peak = self.peak.max(held);
        if self.pass.is_none()
            && self.peak - held >= (self.peak / FREED_SHARE_DIVISOR).max(FEWEST_PAGES)
        {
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
