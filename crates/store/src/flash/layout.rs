//! The layout of the backing store: the sizes and offsets of its blocks, segments and records, and the room
//! that is left for garbage collection.

use denseram_codec::MAX_SINGLE;

use crate::slot::{FlashRecord, Slot};

/// The size and alignment of direct I/O, in bytes.
pub const BLOCK: usize = 4096;
pub const SEGMENT_BYTES: usize = 512 << 10;
/// The byte offset of the first segment. Only the ledger comes before it, and the gap keeps the segments
/// aligned to erase blocks.
pub const FIRST_SEGMENT: u64 = 1 << 20;
/// The smallest size of a backing store, in bytes.
pub const MIN_BACKING: u64 = 8 << 20;
/// The largest size of a backing store, in bytes.
pub const MAX_BACKING: u64 = Slot::FLASH_BYTES;
pub const TAG_BYTES: usize = 16;
pub const MAX_RECORD: usize = (MAX_SINGLE + TAG_BYTES).next_multiple_of(FlashRecord::UNIT);
/// The number of free segments that only garbage collection may use.
pub const RESERVED_SEGMENTS: usize = 2;
/// The most live bytes in a segment that garbage collection may pick. Collecting a fuller segment would
/// write about ten bytes or more for each byte that it frees.
pub const MAX_VICTIM_LIVE_BYTES: u64 = SEGMENT_BYTES as u64 * 9 / 10;

pub fn segment_of(record: FlashRecord) -> u32 {
    (record.offset() / SEGMENT_BYTES as u64) as u32
}

/// The byte offset of `segment` in the backing store.
pub fn offset_of(segment: u32) -> u64 {
    FIRST_SEGMENT + u64::from(segment) * SEGMENT_BYTES as u64
}
