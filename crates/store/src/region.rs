//! The *region*: the shared memory that holds all the state which must outlive a process.
//!
//! `docs/internals/formats.md` describes its layout. Any change to what is stored needs a new
//! [`FORMAT_VERSION`].
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use denseram_codec::PAGE;
use denseram_linux::memory::SharedMemory;

use super::geometry::{
    ALIGN, DICTIONARIES, DICTIONARY_ROOM, HEADER_WORDS, MAX_SIZE, RegionGeometry, RegionLayout,
};
use super::shared_atomic::SharedAtomic;
use super::test_points::crash_point;

/// The format of new regions. This build can also serve every earlier format, and upgrade it to this one.
pub const FORMAT_VERSION: u64 = 3;
const MAGIC: u64 = u64::from_le_bytes(*b"denseram");
/// The extra entries of the slab frame table that count as used. They cover new slabs that do not have their
/// first frame yet, of which each size class has at most one.
const EXTRA_SLAB_FRAME_ENTRIES: usize = 24;

/// The index of each 64-bit field in the region's header.
#[derive(Clone, Copy)]
pub enum Word {
    Magic = 0,
    Version = 1,
    Size = 2,
    FrameBytes = 3,
    Frames = 4,
    Segments = 5,
    /// The highest frame number that was ever used.
    TopFrame = 6,
    Algorithm = 7,
    /// The memory limit in bytes, or 0 for no limit.
    Limit = 8,
    CurrentDictionary = 9,
    /// The last generation number that was given to a flash segment.
    Generation = 10,
    /// The bytes that may be written to flash in a day, or `u64::MAX` for no limit.
    WriteBudget = 11,
    FlashWritten = 12,
    FlashCollected = 13,
    FlashReads = 14,
    FlashErrors = 15,
    LedgerDay = 16,
    LedgerToday = 17,
    LedgerSequence = 18,
    Moved = 19,
    Damaged = 20,
    /// The encryption key for flash, in four words.
    Key = 24,
    /// One word for each dictionary number, with that dictionary's checksum and length.
    Dictionaries = 32,
    /// The words from here to the end of the header are for the store's owner.
    Owner = 64,
}

/// A region that is attached to this process.
///
/// Everything except the dictionaries is accessed as atomic words. So a wrong offset is never a data race. At
/// worst it damages a page, which then fails its checksum.
pub struct Region {
    segment: SharedMemory,
    layout: RegionLayout,
    pub geometry: RegionGeometry,
}

impl Region {
    pub fn create(geometry: RegionGeometry, key: Option<i32>) -> io::Result<Self> {
        let layout = RegionLayout::of(&geometry);
        let segment = match key {
            Some(key) => SharedMemory::create_lasting(layout.arena.end, key)?,
            None => SharedMemory::create(layout.arena.end)?,
        };
        let region = Self {
            segment,
            layout,
            geometry,
        };
        region.set(Word::Version, FORMAT_VERSION);
        region.set(Word::Size, geometry.size);
        region.set(Word::FrameBytes, geometry.frame_bytes as u64);
        region.set(Word::Frames, geometry.frames.into());
        region.set(Word::Segments, geometry.segments.into());
        region.set(Word::WriteBudget, u64::MAX);
        region.set(Word::Magic, MAGIC);
        Ok(region)
    }

    /// Attaches the region in System V segment `id`, without modifying it.
    pub fn attach(id: i32) -> io::Result<Self> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let segment = SharedMemory::attach(id)?;
        let word = |word: Word| header(&segment)[word as usize].load(Ordering::Acquire);
        if segment.length() < ALIGN || word(Word::Magic) != MAGIC {
            return Err(invalid("the shared memory is not a denseram store".into()));
        }
        if !(1..=FORMAT_VERSION).contains(&word(Word::Version)) {
            return Err(invalid(format!(
                "the store has format {}, and this denseram reads only formats 1 to {FORMAT_VERSION}",
                word(Word::Version)
            )));
        }
        let geometry = RegionGeometry {
            size: word(Word::Size),
            frame_bytes: word(Word::FrameBytes) as usize,
            frames: word(Word::Frames) as u32,
            segments: word(Word::Segments) as u32,
        };
        let plausible = geometry.size <= MAX_SIZE && (PAGE..=ALIGN).contains(&geometry.frame_bytes);
        match plausible.then(|| RegionLayout::of(&geometry)) {
            Some(layout) if layout.arena.end == segment.length() => Ok(Self {
                segment,
                layout,
                geometry,
            }),
            _ => Err(invalid("the store's header is damaged".into())),
        }
    }

    /// Fills a new segment with the bytes of a saved region.
    #[cfg(test)]
    pub fn restore(segment: &SharedMemory, saved: &[u8]) {
        let words: &[AtomicU64] = atomics(segment, 0..saved.len());
        for (word, &bytes) in words.iter().zip(saved.as_chunks().0) {
            word.publish(u64::from_ne_bytes(bytes));
        }
    }

    pub fn segment(&self) -> &SharedMemory {
        &self.segment
    }

    /// The header's words, from `first` to the end of the header.
    pub fn words(&self, first: Word) -> &[AtomicU64] {
        &header(&self.segment)[first as usize..]
    }

    pub fn get(&self, word: Word) -> u64 {
        self.words(word)[0].load(Ordering::Acquire)
    }

    pub fn set(&self, word: Word, value: u64) {
        self.words(word)[0].publish(value);
    }

    /// Adds `amount` to a counter in the header, and returns the new value.
    pub fn add(&self, word: Word, amount: u64) -> u64 {
        self.words(word)[0].fetch_add(amount, Ordering::AcqRel) + amount
    }

    /// The frame number of each leaf of the slot table, or 0 if that leaf does not exist.
    pub fn leaves(&self) -> &[AtomicU32] {
        atomics(&self.segment, self.layout.leaves.clone())
    }

    /// The table of the frames that hold slab records. An entry is 0 if it has no frame.
    pub fn slab_frames(&self) -> &[AtomicU32] {
        atomics(&self.segment, self.layout.slab_frames.clone())
    }

    /// The part of [`slab_frames`](Self::slab_frames) that can ever have been written. Each slab needs a
    /// frame, so the highest frame ever used bounds the number of slabs.
    pub fn used_slab_frames(&self) -> &[AtomicU32] {
        let (all, top) = (self.slab_frames(), self.get(Word::TopFrame) as u32);
        &all[..all
            .len()
            .min((top / self.geometry.records_per_frame()) as usize + EXTRA_SLAB_FRAME_ENTRIES)]
    }

    /// The generation of each flash segment.
    pub fn generations(&self) -> &[AtomicU64] {
        atomics(&self.segment, self.layout.generations.clone())
    }

    pub fn limit(&self) -> Option<u64> {
        Some(self.get(Word::Limit)).filter(|&limit| limit > 0)
    }

    /// The byte range of the region that holds dictionary `id`.
    pub fn dictionary_area(&self, id: u8) -> Range<usize> {
        assert!((1..=DICTIONARIES).contains(&id));
        let start = self.layout.dictionaries.start + usize::from(id - 1) * DICTIONARY_ROOM;
        start..start + DICTIONARY_ROOM
    }

    /// The byte range of the region that holds these consecutive frames.
    pub fn frames(&self, frames: Range<u32>) -> Range<usize> {
        let offset = |frame| self.layout.arena.start + frame as usize * self.geometry.frame_bytes;
        offset(frames.start)..offset(frames.end)
    }

    /// Views `frame` as an array of atomic integers.
    pub fn table<T: SharedAtomic>(&self, frame: u32) -> &[T] {
        atomics(&self.segment, self.frames(frame..frame + 1))
    }

    /// Copies bytes out of the *arena*, the area that holds the frames. `offset` must be a multiple of 8.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        let words = self.arena_words(offset, out.len());
        let (whole, rest) = out.as_chunks_mut();
        for (bytes, word) in whole.iter_mut().zip(words) {
            *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        if let Some(word) = words.get(whole.len()) {
            rest.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()[..rest.len()]);
        }
    }

    /// Copies bytes into the arena, padded with zeros to a multiple of 8. `offset` must be a multiple of 8.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        crash_point();
        let (words, (whole, rest)) = (self.arena_words(offset, bytes.len()), bytes.as_chunks());
        for (&bytes, word) in whole.iter().zip(words) {
            word.store(u64::from_ne_bytes(bytes), Ordering::Relaxed);
        }
        if let Some(word) = words.get(whole.len()) {
            let mut bytes = [0; 8];
            bytes[..rest.len()].copy_from_slice(rest);
            word.store(u64::from_ne_bytes(bytes), Ordering::Relaxed);
        }
    }

    /// Returns the memory of `frames` to the kernel. They then read as zeros.
    pub fn release_frames(&self, frames: Range<u32>) -> io::Result<()> {
        // SAFETY: the arena is accessed only through atomics, so its bytes may change at any time.
        unsafe { self.segment.release(self.frames(frames)) }
    }

    /// The whole region as words, for tests that save or damage it.
    #[cfg(test)]
    pub fn all_words(&self) -> &[AtomicU64] {
        atomics(&self.segment, 0..self.segment.length())
    }

    fn arena_words(&self, offset: usize, length: usize) -> &[AtomicU64] {
        assert!(offset >= self.layout.arena.start);
        atomics(&self.segment, offset..offset + length.next_multiple_of(8))
    }
}

/// Owns the access to one dictionary's bytes in the region. The codecs read those bytes as plain memory, not
/// as atomics. So the bytes change only through `&mut self`, when there is no reader.
pub struct DictionaryArea {
    region: Arc<Region>,
    area: Range<usize>,
    length: usize,
}

impl DictionaryArea {
    /// Takes ownership of dictionary `id`, which is `length` bytes long.
    ///
    /// # Safety
    ///
    /// While the result lives, no other `DictionaryArea` for the same dictionary may be used, in any process.
    pub unsafe fn new(region: Arc<Region>, id: u8, length: usize) -> Self {
        let area = region.dictionary_area(id);
        Self {
            length: length.min(area.len()),
            area,
            region,
        }
    }

    /// Replaces the dictionary with `length` bytes from `source`. This may block in the kernel's memory
    /// reclaim.
    pub fn fill(&mut self, length: usize, mut source: impl io::Read) -> io::Result<()> {
        if length > self.area.len() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let range = self.area.start..self.area.start + length;
        let frames = range.start..range.end.next_multiple_of(self.region.geometry.frame_bytes);
        self.region.segment.populate(frames)?;
        crash_point();
        self.length = length;
        // SAFETY: `at` checks the range, and `&mut self` gives exclusive access to it.
        source.read_exact(unsafe {
            std::slice::from_raw_parts_mut(self.region.segment.at(range), length)
        })
    }

    /// Empties the dictionary, and returns its memory to the kernel.
    pub fn clear(&mut self) {
        self.length = 0;
        // SAFETY: `&mut self` gives exclusive access to the range. A failure only wastes memory.
        let _ = unsafe { self.region.segment.release(self.area.clone()) };
    }
}

impl AsRef<[u8]> for DictionaryArea {
    fn as_ref(&self) -> &[u8] {
        let start = self.region.segment.at(self.area.clone());
        // SAFETY: the length is within the area, which changes only through `&mut self`.
        unsafe { std::slice::from_raw_parts(start, self.length) }
    }
}

fn header(segment: &SharedMemory) -> &[AtomicU64] {
    atomics(segment, 0..HEADER_WORDS * size_of::<u64>())
}

fn atomics<T: SharedAtomic>(segment: &SharedMemory, range: Range<usize>) -> &[T] {
    let count = range.len() / size_of::<T>();
    let start = segment.at(range).cast::<T>();
    assert!(start.is_aligned());
    // SAFETY: the range is in bounds and aligned. `SharedAtomic` types are valid for any bits.
    unsafe { std::slice::from_raw_parts(start, count) }
}
