//! Computes where each area of the [region](super::region) lies, from the store's size.
//!
//! Any change to these offsets needs a new [`FORMAT_VERSION`](super::region::FORMAT_VERSION).

use std::ops::Range;

use denseram_codec::PAGE;

use super::slabs::record::RECORD_BYTES;

/// The largest size of a store, in bytes.
pub const MAX_SIZE: u64 = 4 << 40;
/// The alignment of each area of the region, in bytes. It is the largest supported system page size.
pub const ALIGN: usize = 64 << 10;
pub const HEADER_WORDS: usize = 128;
/// The most dictionaries that a region holds. They are numbered from 1, and 0 means no dictionary.
pub const DICTIONARIES: u8 = 7;
/// The bytes that the region sets aside for each dictionary.
pub const DICTIONARY_ROOM: usize = 128 << 10;

/// The sizes from which every offset in the region is computed.
#[derive(Clone, Copy)]
pub struct RegionGeometry {
    pub size: u64,
    /// The size of a frame in bytes. Memory is taken from the kernel, and returned, in whole frames.
    pub frame_bytes: usize,
    /// The highest frame number. Frames are numbered from 1, and 0 means no frame.
    pub frames: u32,
    pub segments: u32,
}

impl RegionGeometry {
    pub fn slots_per_leaf(&self) -> u32 {
        (self.frame_bytes / size_of::<u64>()) as u32
    }

    /// The page numbers that requests can address.
    pub fn user_pages(&self) -> Range<u32> {
        0..self.size.div_ceil(PAGE as u64) as u32
    }

    /// The page numbers of shared pages, which each hold the one copy of some duplicates, or a reference. A
    /// shared page is made for at least two user pages, so half as many are enough.
    pub fn shared_pages(&self) -> Range<u32> {
        let leaf = self.slots_per_leaf();
        let start = self.user_pages().end.next_multiple_of(leaf);
        start..start + (start / 2).next_multiple_of(leaf)
    }

    pub fn records_per_frame(&self) -> u32 {
        (self.frame_bytes / RECORD_BYTES) as u32
    }

    /// The bytes of the tables that are resident even in an empty store.
    pub fn table_bytes(&self) -> u64 {
        let [header, leaves, _, generations] = self.fixed_tables();
        (header.len() + leaves.len() + generations.len()) as u64
    }

    /// The byte ranges of the header, the leaf table, the slab frame table and the generation table. Each
    /// range is rounded up to whole frames.
    pub fn fixed_tables(&self) -> [Range<usize>; 4] {
        let RegionLayout {
            leaves,
            slab_frames,
            generations,
            ..
        } = RegionLayout::of(self);
        [0..PAGE, leaves, slab_frames, generations]
            .map(|area| area.start..area.end.next_multiple_of(self.frame_bytes))
    }
}

/// The byte range of each area of the region.
pub struct RegionLayout {
    pub leaves: Range<usize>,
    pub slab_frames: Range<usize>,
    pub generations: Range<usize>,
    pub dictionaries: Range<usize>,
    pub arena: Range<usize>,
}

impl RegionLayout {
    pub fn of(geometry: &RegionGeometry) -> Self {
        let mut end = HEADER_WORDS * size_of::<u64>();
        let mut area = |count: u32, each: usize| {
            let start = end.next_multiple_of(ALIGN);
            end = start + count as usize * each;
            start..end
        };
        Self {
            leaves: area(geometry.shared_pages().end / geometry.slots_per_leaf(), 4),
            slab_frames: area(geometry.frames / geometry.records_per_frame() + 1, 4),
            generations: area(geometry.segments, 8),
            dictionaries: area(DICTIONARIES.into(), DICTIONARY_ROOM),
            arena: area(geometry.frames + 1, geometry.frame_bytes),
        }
    }
}
