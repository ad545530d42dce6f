//! Swap slots that the kernel has freed, as its probe marks them.
//!
//! A missed mark costs memory, a false one loses data. The kernel marks a slot before it can be
//! used again; a write clears the mark, and the sweep tests and clears it, both under the slot's
//! lock. So a mark that the sweep sees is younger than the last write.
//!
//! Should a mark be false all the same, its page must not read as zeros. So a swept slot is noted
//! until it is written or discarded, and reading it fails.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::PAGE;
use super::core::Core;
use super::slot::Slot;

/// One step of a sweep reads at most this many words.
const WORDS_PER_STEP: usize = 64 << 10;
/// It also ends after this many that have marks.
const MARKED_WORDS_PER_STEP: usize = 256;

/// A bitmap that something else sets.
pub trait Marks: Send + Sync {
    /// One bit for each swap slot.
    fn bits(&self) -> &[AtomicU64];

    /// Not 0 once a bit was set; cleared by the reader.
    fn pending(&self) -> &AtomicU64;

    /// As many bits again, for the store to note swept slots in. They must outlast the process.
    fn swept(&self) -> &[AtomicU64];
}

pub struct DeadSlots {
    marks: Box<dyn Marks>,
    /// A swap slot is a page of the system, which may be several of ours.
    pages_each: u32,
    /// The word at which the sweep goes on; 0 between sweeps. Only the maintainer uses it.
    cursor: AtomicUsize,
}

impl DeadSlots {
    pub fn new(marks: Box<dyn Marks>, slot_bytes: usize) -> Self {
        // The last process may have died in mid-sweep.
        marks.pending().store(1, SeqCst);
        Self {
            marks,
            pages_each: (slot_bytes / PAGE) as u32,
            cursor: 0.into(),
        }
    }

    /// Call it before `page`, whose leaf is locked, gets new contents.
    pub fn note_write(&self, page: u32) {
        self.take(self.marks.bits(), page);
        self.take(self.marks.swept(), page);
    }

    /// Call it after `pages` have been discarded.
    pub fn note_discard(&self, pages: Range<u32>) {
        let (mut slot, end) = (
            pages.start / self.pages_each,
            pages.end.div_ceil(self.pages_each),
        );
        while let (true, Some(word)) = (slot < end, self.marks.swept().get(slot as usize / 64)) {
            let count = (end - slot).min(64 - slot % 64);
            word.fetch_and(!(u64::MAX >> (64 - count) << (slot % 64)), SeqCst);
            slot += count;
        }
    }

    pub fn was_swept(&self, page: u32) -> bool {
        let found = self.bit(self.marks.swept(), page);
        found.is_some_and(|(word, bit)| word.load(SeqCst) & bit != 0)
    }

    fn bit<'a>(&self, words: &'a [AtomicU64], page: u32) -> Option<(&'a AtomicU64, u64)> {
        let slot = page / self.pages_each;
        Some((words.get(slot as usize / 64)?, 1 << (slot % 64)))
    }

    /// Clears the bit of `page`, and says whether it was set.
    fn take(&self, words: &[AtomicU64], page: u32) -> bool {
        self.bit(words, page).is_some_and(|(word, bit)| {
            word.load(SeqCst) & bit != 0 && word.fetch_and(!bit, SeqCst) & bit != 0
        })
    }

    pub fn is_pending(&self) -> bool {
        self.marks.pending().load(SeqCst) != 0 || self.cursor.load(SeqCst) != 0
    }

    /// Drops the marked pages of a part of the bitmap. False once the sweep has reached the end.
    pub fn sweep(&self, core: &Core) -> bool {
        let (words, start) = (self.marks.bits(), self.cursor.load(SeqCst));
        if start == 0 {
            self.marks.pending().store(0, SeqCst);
        }
        let (mut next, mut marked) = (start, 0);
        while next < words.len().min(start + WORDS_PER_STEP) && marked < MARKED_WORDS_PER_STEP {
            let first = next as u32 * 64 * self.pages_each;
            if words[next].load(SeqCst) != 0 && core.region.geometry.user_pages().contains(&first) {
                self.sweep_word(core, first);
                marked += 1;
            }
            next += 1;
        }
        self.cursor.store(next % words.len(), SeqCst);
        next < words.len()
    }

    fn sweep_word(&self, core: &Core, first: u32) {
        // A leaf has 512 of the system's pages, so one word's slots are all in it.
        let mut leaf = core.table.lock(first);
        for slot in (0..64).map(|bit| first + bit * self.pages_each) {
            if self.take(self.marks.bits(), slot) {
                if leaf.get(slot) != Slot::EMPTY
                    && let Some((word, bit)) = self.bit(self.marks.swept(), slot)
                {
                    word.fetch_or(bit, SeqCst);
                }
                (slot..slot + self.pages_each).for_each(|page| core.clear(&mut leaf, page));
            }
        }
    }
}
