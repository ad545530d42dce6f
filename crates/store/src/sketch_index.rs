//! Maps the hashes of a page's sketch to the last page that had them, during a search for similar pages.
//!
//! The index is too large to keep for ever, and a swap worker may not allocate. So it borrows frames from the
//! store. No slot points to those frames, so recovery frees them after a crash.
//!
//! An answer is only a hint, which the search checks. So threads use the index without locks, and a small index
//! merely forgets older pages.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use denseram_codec::difference::FEATURES;
use denseram_linux::memory::{Buffer, Words};

use super::frames::{Frames, Purpose};
use super::geometry::RegionGeometry;
use super::region::Region;

/// An entry has a page's number plus one in its low bits, and some of the hash in the other bits.
const ENTRY_BYTES: u64 = 4;
/// The entries among which one hash may lie.
const BUCKET: usize = 8;
/// The largest index, in bytes. It is enough for about 20 GiB of data.
const MOST_BYTES: u64 = 64 << 20;

pub struct SketchIndex {
    region: Arc<Region>,
    frames: Arc<Frames>,
    /// The frame of each part of the index, or 0 until that part is first written.
    parts: Words,
    /// The number of parts in use, which is 0 between searches.
    count: AtomicU32,
    page_mask: u32,
}

impl SketchIndex {
    pub fn new(region: Arc<Region>, frames: Arc<Frames>) -> io::Result<Self> {
        Ok(Self {
            parts: Buffer::scratch(Self::bytes_for(region.geometry))?.into(),
            count: 0.into(),
            page_mask: u32::MAX >> region.geometry.shared_pages().end.leading_zeros(),
            region,
            frames,
        })
    }

    /// The size of the list of parts, in bytes.
    pub fn bytes_for(geometry: RegionGeometry) -> usize {
        let bytes = Self::bytes_wanted(geometry.user_pages().end.into());
        Buffer::bytes_for(bytes.div_ceil(geometry.frame_bytes as u64) as usize * size_of::<u64>())
    }

    /// The size of an index that forgets few of this many pages, in bytes.
    pub fn bytes_wanted(pages: u64) -> u64 {
        (pages * FEATURES as u64 * ENTRY_BYTES).min(MOST_BYTES)
    }

    /// The most bytes that the index may borrow at present.
    pub fn bytes(&self) -> u64 {
        u64::from(self.count.load(Relaxed)) * self.region.geometry.frame_bytes as u64
    }

    /// Empties the index, returns its frames, and lets it borrow up to `bytes`. No other thread may be using it.
    pub fn reset(&self, bytes: u64) {
        let count = bytes
            .div_ceil(self.region.geometry.frame_bytes as u64)
            .min(self.parts.len() as u64);
        for part in &self.parts[..self.count.swap(count as u32, AcqRel) as usize] {
            match part.swap(0, AcqRel) {
                0 => {}
                frame => self.frames.put(frame as u32),
            }
        }
    }

    pub fn borrowed_frames(&self) -> impl Iterator<Item = u32> {
        let parts = self.parts[..self.count.load(Acquire) as usize].iter();
        parts
            .map(|part| part.load(Acquire) as u32)
            .filter(|&frame| frame != 0)
    }

    /// The page that was last recorded under `hash`, or sometimes another page.
    pub fn find(&self, hash: u32) -> Option<u32> {
        let mut entries = self
            .bucket(hash, false)?
            .iter()
            .map(|entry| entry.load(Relaxed));
        let entry = entries.find(|entry| entry & !self.page_mask == self.tag(hash))?;
        (entry & self.page_mask).checked_sub(1)
    }

    /// Returns false if the index could not borrow a frame for `hash`.
    pub fn record(&self, hash: u32, page: u32) -> bool {
        let (Some(bucket), tag) = (self.bucket(hash, true), self.tag(hash)) else {
            return false;
        };
        let suits = |entry: u32| entry == 0 || entry & !self.page_mask == tag;
        let place = bucket.iter().position(|entry| suits(entry.load(Relaxed)));
        bucket[place.unwrap_or(page as usize % BUCKET)].store(tag | (page + 1), Relaxed);
        true
    }

    /// The hash's high bits select the bucket, so the tag comes from its low bits.
    fn tag(&self, hash: u32) -> u32 {
        hash.reverse_bits() & !self.page_mask
    }

    /// Swap-outs need a low reserve more than the index does. But near the limit no refill will come, and an index
    /// that waited for one would stay empty.
    fn awaits_refill(&self) -> bool {
        let room = self.frames.room();
        room.needs_refill() && room.can_refill()
    }

    fn bucket(&self, hash: u32, may_borrow: bool) -> Option<&[AtomicU32; BUCKET]> {
        let each = self.region.geometry.frame_bytes as u64 / ENTRY_BYTES / BUCKET as u64;
        let number = (u64::from(hash) * u64::from(self.count.load(Relaxed)) * each) >> 32;
        let part = &self.parts[(number / each) as usize];
        if part.load(Acquire) == 0 && may_borrow && self.bytes() > 0 && !self.awaits_refill() {
            let frame = self.frames.take_zeroed(Purpose::Write)?;
            if part
                .compare_exchange(0, frame.into(), AcqRel, Acquire)
                .is_err()
            {
                self.frames.put(frame);
            }
        }
        let frame = Some(part.load(Acquire) as u32).filter(|&frame| frame != 0)?;
        Some(&self.region.table(frame).as_chunks().0[(number % each) as usize])
    }
}
