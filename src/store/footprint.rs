//! What a store's parts take besides its data, for the memory plan.

use super::flash::SEGMENT_BYTES;
use super::maintain::Index;
use super::reader::Reader;
use super::region::{DICTIONARIES, Geometry};
use super::{Options, PAGE};
use crate::codec::zstd::{CDict, DDict, DICTIONARY_BYTES, Effort, Input};
use crate::codec::{CLUSTER, Encoder};

/// Bytes, if all of each part is touched, as it is in a process that has locked its memory.
pub struct Footprint {
    /// The tables that are in RAM whatever the store holds.
    pub tables: u64,
    /// The tables that are touched only as the store fills: of slabs, and of free frames.
    pub growing_tables: u64,
    /// The codec contexts of a handle that keeps off flash, and of one that does not.
    pub handle: u64,
    pub flash_handle: u64,
    /// Those of the maintainer, the trainer and the dictionaries.
    pub shared_contexts: u64,
    /// The index of duplicates, and the room for a new dictionary.
    pub buffers: u64,
    /// A batch for flash and a segment to collect, with the counts for each segment.
    pub flash_buffers: u64,
}

impl Footprint {
    pub fn of(size: u64, backing_bytes: u64) -> Self {
        let geometry = Options::new(size).geometry(backing_bytes);
        let Geometry {
            frames, segments, ..
        } = geometry;
        let has_flash = segments > 0;
        let maintainer = Reader::bytes(false)
            + Encoder::bytes(Input::Cluster)
            + CDict::bytes(Effort::Thorough)
            + (CLUSTER + 1) * PAGE;
        let dictionaries = CDict::bytes(Effort::Fast) + usize::from(DICTIONARIES) * DDict::bytes();
        let [_, _, slab_frames, _] = geometry.fixed_tables();
        Self {
            tables: geometry.table_bytes(),
            growing_tables: slab_frames.len() as u64 + 3 * u64::from(frames) / 8,
            handle: (Reader::bytes(false) + Encoder::bytes(Input::Page)) as u64,
            flash_handle: (Reader::bytes(has_flash) + Encoder::bytes(Input::Page)) as u64,
            shared_contexts: (maintainer + Reader::bytes(has_flash) + dictionaries) as u64,
            buffers: (Index::bytes_for(size) + DICTIONARY_BYTES) as u64,
            flash_buffers: u64::from(has_flash) * 2 * SEGMENT_BYTES as u64
                + 13 * u64::from(segments),
        }
    }
}
