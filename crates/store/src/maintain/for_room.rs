//! Recompresses pages to free memory under pressure, without waiting for them to become idle.
//!
//! In a store with a reserve, writers are stalled until this frees memory. So where pages barely shrink, the walk skips more
//! and more windows. If a refusal is unavoidable, it should come at once, and not after minutes of
//! stalling.

use denseram_codec::CLUSTER;

use super::goal::Goal;
use super::scratch::Scratch;
use super::task::Task;
use crate::core::Core;
use crate::pressure::tuning::{MIN_SHRINK_DIVISOR, MOST_SKIPPED_WINDOWS};

/// The state of one walk over the slot table.
pub struct RecompressionForRoom {
    goal: Goal,
    next: u32,
    /// The number of windows to skip after the next window that barely shrinks.
    backoff: u32,
    /// The number of windows still to skip.
    skip: u32,
}

impl RecompressionForRoom {
    pub fn new(goal: Goal) -> Self {
        Self {
            goal,
            next: 0,
            backoff: 0,
            skip: 0,
        }
    }

    /// Handles one window on each thread. Returns the work done, in window visits, or `None` at the end of the walk.
    pub fn step(&mut self, core: &Core, scratch: &mut Scratch) -> Option<usize> {
        let task_for = |first| match self.skip.checked_sub(1) {
            Some(left) => {
                self.skip = left;
                None
            }
            None => Task::recompress(core, first, self.goal),
        };
        let outcome = scratch.walk(core, &mut self.next, self.goal.form().effort, task_for)?;
        let done = outcome.recompressed;
        // Judge a window only if at least a cluster's worth of pages was recompressed. Fewer pages say little
        // about their neighbours.
        if core.frames.has_reserve() && done.pages >= CLUSTER {
            let won = done.bytes_before.saturating_sub(done.bytes_after);
            if won * MIN_SHRINK_DIVISOR < done.bytes_before {
                self.skip = self.backoff;
                self.backoff = (2 * self.backoff + 1).min(MOST_SKIPPED_WINDOWS);
            } else {
                self.backoff = 0;
            }
        }
        Some(outcome.work)
    }
}
