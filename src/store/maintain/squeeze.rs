//! Recompression in a hurry, to win memory.
//!
//! On swap, programs stand still meanwhile. So where pages hardly shrink, ever more of them are
//! passed over: a kill now is better than the same kill after minutes of crawling.

use super::recompress::{self, Goal};
use super::tools::Tools;
use crate::store::codec::CLUSTER;
use crate::store::core::Core;
use crate::store::slot::Tier;
use crate::store::table::WINDOW;

/// A window must give up one byte in this many. Those of real heaps give up about one in five.
const WORTHWHILE: usize = 12;
/// The most windows passed over between two that are tried.
const LONGEST_SKIP: u32 = 63;

/// One walk over the table.
pub struct Squeeze {
    /// Younger pages are spared.
    pub youngest: u8,
    next: u32,
    /// The windows to pass over after the next poor one, and those still to pass over.
    backoff: u32,
    skip: u32,
}

impl Squeeze {
    pub fn new(youngest: u8) -> Self {
        Self {
            youngest,
            next: 0,
            backoff: 0,
            skip: 0,
        }
    }

    /// Does one window, and returns how much work that was. `None` at the end of the walk.
    pub fn step(&mut self, core: &Core, tools: &mut Tools) -> Option<usize> {
        let first = core.table.next_present(self.next)?;
        self.next = first + WINDOW;
        if self.skip > 0 {
            self.skip -= 1;
            return Some(1);
        }
        let before = Weight::of(core, first);
        let pages = recompress::window(core, tools, first, Goal::Squeeze(self.youngest));
        // A few pages say little about their neighbours.
        if pages >= CLUSTER && core.frames.has_reserve() {
            let after = Weight::of(core, first);
            let won = before.all.saturating_sub(after.all);
            if won * WORTHWHILE < before.loose.saturating_sub(after.loose) {
                self.skip = self.backoff;
                self.backoff = (2 * self.backoff + 1).min(LONGEST_SKIP);
            } else {
                self.backoff = 0;
            }
        }
        Some(1 + pages)
    }
}

/// The bytes of a window's objects.
#[derive(Default)]
struct Weight {
    all: usize,
    /// Those that are not packed yet.
    loose: usize,
}

impl Weight {
    fn of(core: &Core, first: u32) -> Self {
        let (leaf, mut weight) = (core.table.lock(first), Self::default());
        for (page, slot) in leaf.window(first) {
            let Some(member) = slot.member() else {
                continue;
            };
            if !(first..page).any(|earlier| leaf.get(earlier).is_in(member.address)) {
                let bytes = core.slabs.size_at(member.address);
                weight.all += bytes;
                weight.loose += if member.tier < Tier::Packed { bytes } else { 0 };
            }
        }
        weight
    }
}
