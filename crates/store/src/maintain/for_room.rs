//! Recompresses pages to free memory under pressure, without waiting for them to become idle.
//!
//! In a store with a reserve, writers are stalled until this frees memory. So where pages barely shrink, the walk skips more
//! and more windows. If a refusal is unavoidable, it should come at once, and not after minutes of
//! stalling.

use denseram_codec::CLUSTER;

use super::recompress::{self, Goal};
use super::scratch::Scratch;
use super::work::PAGE_WORK;
use crate::core::Core;
use crate::pressure::tuning::{MIN_SHRINK_DIVISOR, MOST_SKIPPED_WINDOWS};
use crate::slot::Tier;
use crate::table::WINDOW;

/// The state of one walk over the slot table.
pub struct RecompressionForRoom {
    /// The lowest age to recompress.
    youngest: u8,
    next: u32,
    /// The number of windows to skip after the next window that barely shrinks.
    backoff: u32,
    /// The number of windows still to skip.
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

    /// Handles one window. Returns the work done, in window visits, or `None` at the end of the walk.
    pub fn step(&mut self, core: &Core, scratch: &mut Scratch) -> Option<usize> {
        let first = core.table.next_window(self.next)?;
        self.next = first + WINDOW;
        if self.skip > 0 {
            self.skip -= 1;
            return Some(1);
        }
        // Measuring a window is costly, so do it only with a reserve; other stores skip no windows.
        let before = core
            .frames
            .has_reserve()
            .then(|| WindowBytes::of(core, first));
        let pages = recompress::window(core, scratch, first, Goal::Room(self.youngest));
        // Judge a window only if at least a cluster's worth of pages was recompressed. Fewer pages say little
        // about their neighbours.
        if let (Some(before), CLUSTER..) = (&before, pages) {
            let after = WindowBytes::of(core, first);
            let won = before.all.saturating_sub(after.all);
            if won * MIN_SHRINK_DIVISOR < before.unpacked.saturating_sub(after.unpacked) {
                self.skip = self.backoff;
                self.backoff = (2 * self.backoff + 1).min(MOST_SKIPPED_WINDOWS);
            } else {
                self.backoff = 0;
            }
        }
        Some(PAGE_WORK * (pages + usize::from(before.is_some())) + 1)
    }
}

/// The total size in bytes of the objects in one window.
#[derive(Default)]
struct WindowBytes {
    all: usize,
    /// The bytes of the hot and warm objects, which are not yet in a cluster.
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
