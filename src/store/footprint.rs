//! What a store's parts take besides its data, for the memory plan.

use super::flash::SEGMENT_BYTES;
use super::maintain::{Index, Scratch};
use super::pool::Pool;
use super::reader::Reader;
use super::region::{DICTIONARIES, Geometry};
use super::{Options, PAGE};
use crate::codec::PageEncoder;
use crate::codec::dictionary::DecodingDictionary;
use crate::codec::zstd::{Compressor, Input};
use crate::sys::memory::Buffer;

/// Bytes, if all of each part is touched, as it is in a process that has locked its memory.
pub struct Footprint {
    /// The tables that are in RAM whatever the store holds.
    pub tables: u64,
    /// Those that are touched only as it fills: the table of slabs, and the bitmaps of what is free.
    pub slab_table: u64,
    pub bitmaps: u64,
    /// The codec contexts of a handle that keeps off flash, and of one that does not.
    pub handle: u64,
    pub flash_handle: u64,
    /// What each handle adds on the heap.
    pub handle_on_heap: u64,
    /// A zstd context for writes, which handles may share.
    pub compressor: u64,
    /// Those of the maintainer, the trainer and the dictionaries.
    pub shared_contexts: u64,
    /// The index of duplicates.
    pub buffers: u64,
    /// A batch for flash and a segment to collect; and the counts for each segment.
    pub flash_buffers: u64,
    pub flash_tables: u64,
}

impl Footprint {
    pub fn of(size: u64, backing_bytes: u64) -> Self {
        let geometry = Options::new(size).geometry(backing_bytes);
        let Geometry {
            frames, segments, ..
        } = geometry;
        let has_flash = segments > 0;
        let reader = |with_flash| Reader::bytes(Reader::clusters_for(true), with_flash);
        let compressor = Compressor::bytes(Input::Page);
        let dictionaries = usize::from(DICTIONARIES) * DecodingDictionary::bytes();
        let [_, _, slab_frames, _] = geometry.fixed_tables();
        Self {
            tables: geometry.table_bytes(),
            slab_table: slab_frames.len() as u64,
            // Spare frames, released frames and slab numbers.
            bitmaps: 3 * Pool::bytes_for(frames + geometry.records_per_frame()) as u64,
            handle: reader(false) as u64,
            flash_handle: reader(has_flash) as u64,
            handle_on_heap: (PageEncoder::BYTES + PAGE) as u64,
            compressor: compressor as u64,
            shared_contexts: (Scratch::bytes(true) + Reader::bytes(1, has_flash) + dictionaries)
                as u64,
            buffers: Index::bytes_for(size, true) as u64,
            flash_buffers: u64::from(has_flash)
                * (2 * SEGMENT_BYTES + Buffer::bytes_for(PAGE)) as u64,
            flash_tables: 13 * u64::from(segments),
        }
    }
}
