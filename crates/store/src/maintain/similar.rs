//! Walks the slot table to store idle pages as differences from similar pages.
//!
//! A first walk indexes the pages that earlier searches left whole, and the references. A second walk gives each
//! other page to a [`Searcher`](super::searcher::Searcher). So a page is tried only once after it was written.

use std::sync::Arc;

use denseram_codec::zstd::Effort;

use super::scratch::Scratch;
use super::searcher::{Walk, WindowSearch};
use super::shared_slots::SharedSlots;
use super::task::Task;
use crate::algorithm::Algorithm;
use crate::core::Core;
use crate::counters::{CounterId, PageKind};
use crate::sketch_index::SketchIndex;

/// A search indexes every whole page, which takes a tenth of the time that trying a page does. So it waits until
/// one whole page in this many is untried.
const UNSEARCHED_DIVISOR: u64 = 16;
const FEWEST_UNSEARCHED: u64 = 256;
/// The index takes at most 1/N of the room that writes have left.
const FREE_ROOM_DIVISOR: u64 = 4;
/// With an index under 1/N of the size that it should have, pages would use up their one try in vain. A somewhat
/// small index finds enough differences to make room for a larger one.
const SMALLEST_INDEX_DIVISOR: u64 = 16;

/// The state of one search. Dropping it returns the index's frames.
pub struct SimilaritySearch {
    core: Arc<Core>,
    /// The age from which pages are tried.
    age: u8,
    effort: Effort,
    walk: Walk,
    next: u32,
    free_slots: SharedSlots,
}

impl SimilaritySearch {
    pub fn is_worthwhile(core: &Core, unsearched: u32) -> bool {
        u64::from(unsearched)
            >= (core.counters.compressed_pages() / UNSEARCHED_DIVISOR).max(FEWEST_UNSEARCHED)
    }

    pub fn can_start(core: &Core) -> bool {
        Self::affordable_index_bytes(core).is_some()
    }

    /// `None` if there is no room for the index.
    pub fn new(core: &Arc<Core>, age: u8, effort: Effort) -> Option<Self> {
        Self::affordable_index_bytes(core).map(|bytes| {
            core.sketches.reset(bytes);
            Self {
                core: core.clone(),
                age,
                effort,
                walk: Walk::Index,
                next: 0,
                free_slots: SharedSlots::new(core),
            }
        })
    }

    /// The size of the index that the store can afford now, which is never 0. `None` if that index is too small.
    fn affordable_index_bytes(core: &Core) -> Option<u64> {
        // There is at most one reference for every two differences.
        let references = core.counters.get(CounterId::Pages(PageKind::Difference)) / 2;
        let wanted = SketchIndex::bytes_wanted(core.counters.compressed_pages() + references);
        let room = core.frames.room();
        let allowed = room.free_bytes() / FREE_ROOM_DIVISOR;
        let bytes = wanted.min(allowed);
        // An index is whole frames, so one that could not afford a frame would end its own search, again and again.
        (bytes > wanted / SMALLEST_INDEX_DIVISOR && allowed >= room.frame_bytes).then_some(bytes)
    }

    /// True if writes need the index's memory, or if the algorithm allows no sharing.
    pub fn must_end(&self) -> bool {
        self.core.frames.room().free_bytes() < self.core.sketches.bytes()
            || self.core.algorithm() != Algorithm::Auto
    }

    /// Searches one window on each thread. Returns the work done, in window visits, or `None` at
    /// the end of the search.
    pub fn step(&mut self, scratch: &mut Scratch) -> Option<usize> {
        if let Some(affordable) = Self::affordable_index_bytes(&self.core)
            && affordable >= 2 * self.core.sketches.bytes()
        {
            self.core.sketches.reset(affordable);
            (self.walk, self.next) = (Walk::Index, 0);
        }
        let task_for = |first| {
            WindowSearch::of(&self.core, first, self.walk, self.age, self.free_slots)
                .map(Task::Search)
        };
        let Some(outcome) = scratch.walk(&self.core, &mut self.next, self.effort, task_for) else {
            (self.walk, self.next) = (Some(Walk::Try).filter(|&walk| walk != self.walk)?, 0);
            return Some(1);
        };
        self.free_slots = outcome.free_slots.unwrap_or(self.free_slots);
        Some(outcome.work)
    }
}

impl Drop for SimilaritySearch {
    fn drop(&mut self) {
        self.core.sketches.reset(0);
    }
}
