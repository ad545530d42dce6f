//! The layout of a slab's record in the region. Recovery trusts the slab's size class and frames, and
//! rebuilds its list links, state and bitmap of live objects.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::shared_atomic::SharedAtomic;

/// The most bytes that a slab spans. Frames are allocated only for the parts that hold live objects.
pub const SLAB_BYTES: usize = 128 << 10;
pub const MAX_OBJECTS: usize = 256;
pub const RECORD_BYTES: usize = HEADERS_OFFSET + RAW_OBJECTS * HEADER_BYTES;
/// The number of objects in a slab of raw pages. Their headers are kept in the slab's record, so that each
/// page takes exactly 4 KiB of frames. Otherwise a raw page would take more RAM in the store than outside.
pub const RAW_OBJECTS: usize = 16;
pub const HEADER_BYTES: usize = 8;
pub const HEADERS_OFFSET: usize = FRAMES.end * size_of::<u32>();

/// The index of the word that holds the size class plus one. That word is 0 in a free record.
const CLASS: usize = 0;
const NEXT: usize = 1;
const PREVIOUS: usize = 2;
const STATE: usize = 3;
const LIVE: Range<usize> = 4..12;
const FRAMES: Range<usize> = 12..44;

/// Whether a slab accepts new objects. Outside of compaction, every slab is open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlabState {
    Open = 0,
    /// The slab accepts no objects, and its objects are being moved out.
    Draining = 1,
    /// The slab accepts no objects, because each of its holes would need a new frame.
    Closed = 2,
}

/// A view of one slab's record. The size class, and the frames under a live object, may be read without a
/// lock. Everything else needs the size class's lock.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    pub id: u32,
    pub words: &'a [AtomicU32],
}

impl<'a> Slab<'a> {
    pub fn class(self) -> Option<usize> {
        (self.words[CLASS].get() as usize).checked_sub(1)
    }

    pub fn set_class(self, class: Option<usize>) {
        self.words[CLASS].publish(class.map_or(0, |class| class as u32 + 1));
    }

    pub fn frames(self) -> &'a [AtomicU32] {
        &self.words[FRAMES]
    }

    pub fn next(self) -> &'a AtomicU32 {
        &self.words[NEXT]
    }

    pub fn previous(self) -> &'a AtomicU32 {
        &self.words[PREVIOUS]
    }

    pub fn state(self) -> SlabState {
        [SlabState::Open, SlabState::Draining, SlabState::Closed]
            [self.words[STATE].load(Relaxed) as usize]
    }

    pub fn set_state(self, state: SlabState) {
        self.words[STATE].store(state as u32, Relaxed);
    }

    /// Clears the fields that recovery rebuilds: the list links, the state and the bitmap of live objects.
    pub fn forget(self) {
        self.words[NEXT..LIVE.end]
            .iter()
            .for_each(|word| word.store(0, Relaxed));
    }

    pub fn live_count(self) -> usize {
        self.words[LIVE]
            .iter()
            .map(|word| word.load(Relaxed).count_ones() as usize)
            .sum()
    }

    pub fn is_live(self, index: usize) -> bool {
        self.words[LIVE][index / 32].load(Relaxed) & 1 << (index % 32) != 0
    }

    pub fn set_live(self, index: usize, live: bool) {
        let (word, bit) = (&self.words[LIVE][index / 32], 1 << (index % 32));
        let before = word.load(Relaxed);
        assert!(
            (before & bit != 0) != live,
            "an object was made or freed twice"
        );
        word.store(before ^ bit, Relaxed);
    }

    /// The lowest free index of a slab that is not full.
    pub fn first_free(self) -> usize {
        let ones = self.words[LIVE]
            .iter()
            .map(|word| word.load(Relaxed).trailing_ones() as usize);
        let (word, bit) = ones
            .enumerate()
            .find(|&(_, ones)| ones < 32)
            .expect("a listed slab has room");
        word * 32 + bit
    }
}
