//! Drops *dead pages*: pages that the store's owner has marked as unused without sending a discard.
//!
//! The owner *marks* each unused system page in a bitmap, and a *sweep* drops the marked pages. A missed mark
//! only wastes memory, but a false mark loses data. The owner must mark a page before it writes that page
//! again. A write clears the mark, and the sweep tests and clears the mark, both under the leaf's lock. So any
//! mark that the sweep sees was set after the last write.
//!
//! If a mark is false anyway, the page must not silently read as zeros. So a second bitmap records the swept
//! pages. Reading such a page fails until it is written or discarded.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use denseram_codec::PAGE;

use super::slot::Slot;
use super::table::{Leaf, SlotTable};

/// The most 64-bit words of the bitmap that one step of a sweep reads.
const WORDS_PER_STEP: usize = 64 << 10;
/// The most words with a mark that one step of a sweep handles.
const MARKED_WORDS_PER_STEP: usize = 256;

/// The bitmaps that the store shares with its owner.
pub trait Marks: Send + Sync {
    /// One bit for each system page of the disk. The owner sets the bit when the page is no longer used.
    fn bits(&self) -> &[AtomicU64];

    /// The owner makes this nonzero when it sets a bit. The store clears it at the start of a sweep.
    fn pending(&self) -> &AtomicU64;

    /// A bitmap of the same size, in which the store records the swept pages. It must survive a restart of
    /// the process.
    fn swept(&self) -> &[AtomicU64];
}

pub struct DeadPages {
    marks: Arc<dyn Marks>,
    /// The number of store pages that one mark covers. A system page may be larger than 4 KiB.
    pages_each: u32,
    /// The bitmap word at which the sweep resumes, or 0 between sweeps. Only the maintainer uses it.
    cursor: AtomicUsize,
}

impl DeadPages {
    pub fn new(marks: Arc<dyn Marks>, system_page_bytes: usize) -> Self {
        // Force a sweep, because the previous process may have died in the middle of one.
        marks.pending().store(1, SeqCst);
        Self {
            marks,
            pages_each: (system_page_bytes / PAGE) as u32,
            cursor: 0.into(),
        }
    }

    /// Clears both bits of `page`. Call this with the page's leaf locked, before the page gets new contents.
    pub fn note_write(&self, page: u32) {
        self.take(self.marks.bits(), page);
        self.take(self.marks.swept(), page);
    }

    /// Clears the swept bits of `pages`. Call this after the pages have been discarded.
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

    /// Clears the bit of `page` in `words`. Returns true if the bit was set.
    fn take(&self, words: &[AtomicU64], page: u32) -> bool {
        self.bit(words, page).is_some_and(|(word, bit)| {
            word.load(SeqCst) & bit != 0 && word.fetch_and(!bit, SeqCst) & bit != 0
        })
    }

    pub fn is_pending(&self) -> bool {
        self.marks.pending().load(SeqCst) != 0 || self.cursor.load(SeqCst) != 0
    }

    /// Drops the marked pages in the next part of the bitmap. `clear` must discard one page of a locked leaf.
    /// Returns false when the sweep has reached the end.
    pub fn sweep(
        &self,
        table: &SlotTable,
        user_pages: Range<u32>,
        clear: impl Fn(&mut Leaf, u32),
    ) -> bool {
        let (words, start) = (self.marks.bits(), self.cursor.load(SeqCst));
        if start == 0 {
            self.marks.pending().store(0, SeqCst);
        }
        let (mut next, mut marked) = (start, 0);
        while next < words.len().min(start + WORDS_PER_STEP) && marked < MARKED_WORDS_PER_STEP {
            let first = next as u32 * 64 * self.pages_each;
            if words[next].load(SeqCst) != 0 && user_pages.contains(&first) {
                self.sweep_word(table, first, &clear);
                marked += 1;
            }
            next += 1;
        }
        self.cursor.store(next % words.len(), SeqCst);
        next < words.len()
    }

    fn sweep_word(&self, table: &SlotTable, first: u32, clear: impl Fn(&mut Leaf, u32)) {
        // One lock is enough: a leaf covers at least 512 system pages, so the 64 marks of a word are all in one
        // leaf.
        let mut leaf = table.lock(first);
        for slot in (0..64).map(|bit| first + bit * self.pages_each) {
            if self.take(self.marks.bits(), slot) {
                if leaf.get(slot) != Slot::EMPTY
                    && let Some((word, bit)) = self.bit(self.marks.swept(), slot)
                {
                    word.fetch_or(bit, SeqCst);
                }
                (slot..slot + self.pages_each).for_each(|page| clear(&mut leaf, page));
            }
        }
    }
}
