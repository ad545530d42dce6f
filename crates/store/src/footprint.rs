//! Computes the memory that a store needs besides its data. The store's owner plans with these figures.

use denseram_codec::dictionary::{DecodingDictionary, EncodingDictionary};
use denseram_codec::zstd::{Compressor, CompressorInput, Effort};
use denseram_codec::{DenseEncoder, PAGE, PageEncoder};
use denseram_linux::memory::Buffer;

use super::flash::layout::SEGMENT_BYTES;
use super::geometry::{DICTIONARIES, RegionGeometry};
use super::maintain::{DuplicateIndex, Scratch};
use super::options::Options;
use super::pool::NumberPool;
use super::reader::PageReader;
use super::sketch_index::SketchIndex;

/// The size of each part in bytes when it is fully resident, as it is in a process that locks its memory.
pub struct StoreFootprint {
    /// The tables that are in RAM whatever the store holds.
    pub tables: u64,
    /// The table of the frames that hold slab records. A store touches it only as it fills.
    pub slab_table: u64,
    /// The bitmaps of free frames and free slab numbers. A store touches them only as it fills.
    pub bitmaps: u64,
    /// The codec contexts and buffers of a handle that never reads flash.
    pub handle: u64,
    /// The codec contexts and buffers of a handle that may read flash.
    pub flash_handle: u64,
    /// The heap memory that each handle needs in addition.
    pub handle_on_heap: u64,
    /// One zstd context for writes, which handles may share.
    pub compressor: u64,
    /// The codec contexts of the maintainer, the trainer and the dictionaries.
    pub shared_contexts: u64,
    /// The codec context and buffers of one of the maintainer's assistants.
    pub assistant: u64,
    /// The same in a process that is not locked in RAM, where `compact` uses larger tables.
    pub unlocked_assistant: u64,
    /// The index of duplicates, and the list of the frames that the index of sketches borrows.
    pub buffers: u64,
    /// The buffers for one batch of flash writes, and for one segment under garbage collection.
    pub flash_buffers: u64,
    /// The counters that are kept for each flash segment.
    pub flash_tables: u64,
}

impl StoreFootprint {
    pub fn of(size: u64, arena_bytes: u64, backing_bytes: u64) -> Self {
        let geometry = Options::new(size)
            .arena(arena_bytes)
            .geometry(backing_bytes);
        let RegionGeometry {
            frames, segments, ..
        } = geometry;
        let has_flash = segments > 0;
        let handle = |with_flash| {
            PageReader::bytes(PageReader::clusters_for(true), with_flash)
                + DenseEncoder::bytes(CompressorInput::QuickPage)
        };
        let compressor = Compressor::bytes(CompressorInput::Page);
        let dictionaries = usize::from(DICTIONARIES) * DecodingDictionary::bytes()
            + EncodingDictionary::bytes(Effort::Quick);
        let [_, _, slab_frames, _] = geometry.fixed_tables();
        Self {
            tables: geometry.table_bytes(),
            slab_table: slab_frames.len() as u64,
            // One bitmap each for spare frames, released frames and free slab numbers.
            bitmaps: 3 * NumberPool::bytes_for(frames + geometry.records_per_frame()) as u64,
            handle: handle(false) as u64,
            flash_handle: handle(has_flash) as u64,
            handle_on_heap: (PageEncoder::BYTES + PAGE) as u64,
            compressor: compressor as u64,
            shared_contexts: (Scratch::bytes(true) + PageReader::bytes(1, has_flash) + dictionaries)
                as u64,
            assistant: Scratch::assistant_bytes(true) as u64,
            unlocked_assistant: Scratch::assistant_bytes(false) as u64,
            buffers: (DuplicateIndex::bytes_for(size, true) + SketchIndex::bytes_for(geometry))
                as u64,
            flash_buffers: u64::from(has_flash)
                * (2 * SEGMENT_BYTES + Buffer::bytes_for(PAGE)) as u64,
            flash_tables: 13 * u64::from(segments),
        }
    }
}
