//! The shared memory that holds everything which outlives a process. `docs/format.md` describes
//! it; a change to what is stored needs a new [`FORMAT_VERSION`].
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::slabs::RECORD_BYTES;
use super::{PAGE, crash_point};
use crate::sys::memory::SharedMemory;

/// The format of new regions. This build also serves all earlier ones, and can raise them to this.
pub const FORMAT_VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"denseram");
/// Areas start at multiples of the largest supported system page.
const ALIGN: usize = 64 << 10;
const HEADER_WORDS: usize = 128;
/// Dictionaries are numbered from 1; 0 means none.
pub const DICTIONARIES: u8 = 7;
/// Covers the slabs that are just getting their first frame, one for each size class at most.
const USED_SLACK: usize = 24;
const DICTIONARY_ROOM: usize = 128 << 10;

/// The words of the header.
#[derive(Clone, Copy)]
pub enum Word {
    Magic = 0,
    Version = 1,
    Size = 2,
    FrameBytes = 3,
    Frames = 4,
    Segments = 5,
    /// No frame above this one was ever used.
    TopFrame = 6,
    Algorithm = 7,
    /// 0 for none.
    Limit = 8,
    CurrentDictionary = 9,
    /// The last generation given to a flash segment.
    Generation = 10,
    /// `u64::MAX` for none.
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
    /// Four words.
    Key = 24,
    /// One word for each dictionary: its length and checksum.
    Dictionaries = 32,
    /// The rest belongs to the process around the store.
    Owner = 64,
}

/// The figures from which every offset follows.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub size: u64,
    /// The unit in which memory is taken from the kernel and given back.
    pub frame_bytes: usize,
    /// Frames are numbered from 1 to this; 0 means none.
    pub frames: u32,
    pub segments: u32,
}

impl Geometry {
    pub fn slots_per_leaf(&self) -> u32 {
        (self.frame_bytes / size_of::<u64>()) as u32
    }

    /// The pages that users address.
    pub fn user_pages(&self) -> Range<u32> {
        0..self.size.div_ceil(PAGE as u64) as u32
    }

    /// The pages that hold what duplicates share. Each serves at least two, hence the half.
    pub fn shared_pages(&self) -> Range<u32> {
        let leaf = self.slots_per_leaf();
        let start = self.user_pages().end.next_multiple_of(leaf);
        start..start + (start / 2).next_multiple_of(leaf)
    }

    pub fn records_per_frame(&self) -> u32 {
        (self.frame_bytes / RECORD_BYTES) as u32
    }

    /// The tables that are in RAM whatever the store holds.
    pub fn table_bytes(&self) -> u64 {
        let [header, leaves, _, generations] = self.fixed_tables();
        (header.len() + leaves.len() + generations.len()) as u64
    }

    /// The header and the three tables that have a fixed place, in whole frames.
    pub fn fixed_tables(&self) -> [Range<usize>; 4] {
        let Layout {
            leaves,
            slab_frames,
            generations,
            ..
        } = Layout::of(self);
        [0..PAGE, leaves, slab_frames, generations]
            .map(|area| area.start..area.end.next_multiple_of(self.frame_bytes))
    }
}

struct Layout {
    leaves: Range<usize>,
    slab_frames: Range<usize>,
    generations: Range<usize>,
    dictionaries: Range<usize>,
    arena: Range<usize>,
}

impl Layout {
    fn of(geometry: &Geometry) -> Self {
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

/// An attached region. All of it but the dictionaries is read and written as atomic words, so a
/// wrong offset can damage a page, which then fails its check, but is no data race.
pub struct Region {
    segment: SharedMemory,
    layout: Layout,
    pub geometry: Geometry,
}

impl Region {
    pub fn create(geometry: Geometry, key: Option<i32>) -> io::Result<Self> {
        let layout = Layout::of(&geometry);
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

    /// Attaches a region, changing nothing in it.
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
        let geometry = Geometry {
            size: word(Word::Size),
            frame_bytes: word(Word::FrameBytes) as usize,
            frames: word(Word::Frames) as u32,
            segments: word(Word::Segments) as u32,
        };
        let plausible =
            geometry.size <= super::MAX_SIZE && (PAGE..=ALIGN).contains(&geometry.frame_bytes);
        match plausible.then(|| Layout::of(&geometry)) {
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

    /// The header from `first` on.
    pub fn words(&self, first: Word) -> &[AtomicU64] {
        &header(&self.segment)[first as usize..]
    }

    pub fn get(&self, word: Word) -> u64 {
        self.words(word)[0].load(Ordering::Acquire)
    }

    pub fn set(&self, word: Word, value: u64) {
        self.words(word)[0].publish(value);
    }

    /// Adds to a counter and returns its new value.
    pub fn add(&self, word: Word, amount: u64) -> u64 {
        self.words(word)[0].fetch_add(amount, Ordering::AcqRel) + amount
    }

    /// The frame of each leaf of the slot table.
    pub fn leaves(&self) -> &[AtomicU32] {
        atomics(&self.segment, self.layout.leaves.clone())
    }

    /// The frames that hold the slab records.
    pub fn slab_frames(&self) -> &[AtomicU32] {
        atomics(&self.segment, self.layout.slab_frames.clone())
    }

    /// The start of that table, beyond which it was never written: each slab needs a frame.
    pub fn used_slab_frames(&self) -> &[AtomicU32] {
        let (all, top) = (self.slab_frames(), self.get(Word::TopFrame) as u32);
        &all[..all
            .len()
            .min((top / self.geometry.records_per_frame()) as usize + USED_SLACK)]
    }

    /// The generation of each flash segment.
    pub fn generations(&self) -> &[AtomicU64] {
        atomics(&self.segment, self.layout.generations.clone())
    }

    /// Whether only what format 1 has may be written, since an older release may yet resume.
    pub fn is_format_1(&self) -> bool {
        self.get(Word::Version) == 1
    }

    pub fn limit(&self) -> Option<u64> {
        Some(self.get(Word::Limit)).filter(|&limit| limit > 0)
    }

    /// Where dictionary `id` is kept.
    pub fn dictionary_area(&self, id: u8) -> Range<usize> {
        assert!((1..=DICTIONARIES).contains(&id));
        let start = self.layout.dictionaries.start + usize::from(id - 1) * DICTIONARY_ROOM;
        start..start + DICTIONARY_ROOM
    }

    /// The bytes of a run of frames.
    pub fn frames(&self, frames: Range<u32>) -> Range<usize> {
        let offset = |frame| self.layout.arena.start + frame as usize * self.geometry.frame_bytes;
        offset(frames.start)..offset(frames.end)
    }

    /// A frame that holds a table.
    pub fn table<T: Shared>(&self, frame: u32) -> &[T] {
        atomics(&self.segment, self.frames(frame..frame + 1))
    }

    /// Copies bytes out of the arena, from a multiple of 8.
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

    /// Copies bytes into the arena, from a multiple of 8 and with zeros up to the next.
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

    /// Gives frames back to the kernel. They then read as zeros.
    pub fn release_frames(&self, frames: Range<u32>) -> io::Result<()> {
        // SAFETY: the arena is only ever seen as atomics.
        unsafe { self.segment.release(self.frames(frames)) }
    }

    /// Every word, for tests that save or damage a region.
    #[cfg(test)]
    pub fn all_words(&self) -> &[AtomicU64] {
        atomics(&self.segment, 0..self.segment.length())
    }

    fn arena_words(&self, offset: usize, length: usize) -> &[AtomicU64] {
        assert!(offset >= self.layout.arena.start);
        atomics(&self.segment, offset..offset + length.next_multiple_of(8))
    }
}

/// The only way to one dictionary's bytes. The codecs read them as plain memory, so they change only
/// through `&mut`, that is, while nobody shares them.
pub struct DictionaryArea {
    region: Arc<Region>,
    area: Range<usize>,
    length: usize,
}

impl DictionaryArea {
    /// Takes over dictionary `id`, which has `length` bytes.
    ///
    /// # Safety
    ///
    /// While it lives, no other for the same dictionary may be used, in any process.
    pub unsafe fn new(region: Arc<Region>, id: u8, length: usize) -> Self {
        let area = region.dictionary_area(id);
        Self {
            length: length.min(area.len()),
            area,
            region,
        }
    }

    /// Replaces the bytes with `length` that it reads. It may wait in the kernel's reclaim.
    pub fn fill(&mut self, length: usize, mut source: impl io::Read) -> io::Result<()> {
        if length > self.area.len() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let range = self.area.start..self.area.start + length;
        let frames = range.start..range.end.next_multiple_of(self.region.geometry.frame_bytes);
        self.region.segment.populate(frames)?;
        crash_point();
        self.length = length;
        // SAFETY: `at` checks the range, and `&mut self` is the only way to it.
        source.read_exact(unsafe {
            std::slice::from_raw_parts_mut(self.region.segment.at(range), length)
        })
    }

    /// Gives the bytes back to the kernel.
    pub fn clear(&mut self) {
        self.length = 0;
        // SAFETY: `&mut self` is the only way to the range. A refusal only costs memory.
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

fn atomics<T: Shared>(segment: &SharedMemory, range: Range<usize>) -> &[T] {
    let count = range.len() / size_of::<T>();
    let start = segment.at(range).cast::<T>();
    assert!(start.is_aligned());
    // SAFETY: in range and aligned; `Shared` types are atomics, for which any bits are valid.
    unsafe { std::slice::from_raw_parts(start, count) }
}

/// An atomic integer in the region.
pub trait Shared {
    type Value;

    /// Stores `value` after everything written before it. A crash may come on either side.
    fn publish(&self, value: Self::Value);

    fn get(&self) -> Self::Value;
}

macro_rules! shared {
    ($atomic:ty, $value:ty) => {
        impl Shared for $atomic {
            type Value = $value;

            fn publish(&self, value: $value) {
                crash_point();
                self.store(value, Ordering::Release);
            }

            fn get(&self) -> $value {
                self.load(Ordering::Acquire)
            }
        }
    };
}
shared!(AtomicU32, u32);
shared!(AtomicU64, u64);
