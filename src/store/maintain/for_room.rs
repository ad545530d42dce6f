//! Recompression to make room, which does not wait for pages to go idle.
//!
//! On swap, programs stand still meanwhile. So where pages hardly shrink, ever more of them are
//! passed over: a kill now is better than the same kill after minutes of near standstill.

use super::context::PAGE_WORK;
use super::recompress::{self, Goal};
use super::scratch::Scratch;
use crate::codec::CLUSTER;
use crate::pressure::tuning::{MOST_SKIPPED_WINDOWS, WORTH_RECOMPRESSING};
use crate::store::core::Core;
use crate::store::slot::Tier;
use crate::store::table::WINDOW;

/// One walk over the table.
pub struct RecompressionForRoom {
    /// Younger pages are spared.
    youngest: u8,
    next: u32,
    /// The windows to pass over after the next poor one, and those still to pass over.
    backoff: u32,
    skip: u32,
}

impl RecompressionForRoom {
    pub fn new(youngest: u8) -> Self {
        Self {
            youngest,
            next: 0,
            backoff: 0,
            skip: 0,
        }
    }

    /// Does one window, and returns how much work that was. `None` at the end of the walk.
    pub fn step(&mut self, core: &Core, scratch: &mut Scratch) -> Option<usize> {
        let first = core.table.next_window(self.next)?;
        self.next = first + WINDOW;
        if self.skip > 0 {
            self.skip -= 1;
            return Some(1);
        }
        // Only swap skips windows, and measuring one costs as much as many visits.
        let before = core
            .frames
            .has_reserve()
            .then(|| WindowBytes::of(core, first));
        let pages = recompress::window(core, scratch, first, Goal::Room(self.youngest));
        // A few pages say little about their neighbours.
        if let (Some(before), CLUSTER..) = (&before, pages) {
            let after = WindowBytes::of(core, first);
            let won = before.all.saturating_sub(after.all);
            if won * WORTH_RECOMPRESSING < before.unpacked.saturating_sub(after.unpacked) {
                self.skip = self.backoff;
                self.backoff = (2 * self.backoff + 1).min(MOST_SKIPPED_WINDOWS);
            } else {
                self.backoff = 0;
            }
        }
        Some(PAGE_WORK * (pages + usize::from(before.is_some())) + 1)
    }
}

/// The bytes of a window's objects.
#[derive(Default)]
struct WindowBytes {
    all: usize,
    /// Those that are not packed yet.
    unpacked: usize,
}

impl WindowBytes {
    fn of(core: &Core, first: u32) -> Self {
        let (leaf, mut weight) = (core.table.lock(first), Self::default());
        for (page, slot) in leaf.window(first) {
            let Some(member) = slot.member() else {
                continue;
            };
            if !(first..page).any(|earlier| leaf.get(earlier).is_in(member.address)) {
                let bytes = core.slabs.size_at(member.address);
                weight.all += bytes;
                weight.unpacked += if member.tier < Tier::Cold { bytes } else { 0 };
            }
        }
        weight
    }
}
