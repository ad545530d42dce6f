//! Training dictionaries on the store's own pages.
//!
//! A *sample* is a stream of bytes: the current dictionary's length (four bytes), that dictionary,
//! then sampled pages. [`train_dictionary`] needs nothing else, so it can run in another process,
//! where its allocations cannot stall a swap device.
//!
//! Writes use no dictionary, so none is trained until recompression is in sight.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::core::Core;
use super::counters::{Count, Kind};
use super::dictionaries::DICTIONARY_BYTES;
use super::reader::{Access, Reader};
use super::slot::{Slot, Tier};
use super::table::WINDOW;
use super::verify::{self, ReadReport};
use super::{Algorithm, PAGE, Page};
use crate::codec::dictionary;
use crate::sys::memory::Buffer;

/// Fewer pages are not worth a dictionary's own size.
const FEWEST_PAGES: u64 = 512;
/// More gain under half a percent.
const MOST_PAGES: u64 = 1152;
/// One sampled page in this many is held out to test the result.
const HELD_OUT: usize = 9;
/// A new dictionary makes all cold pages worth recompressing, so it must gain this many percent.
const LEAST_GAIN: usize = 2;
/// Compression is measured over this many pages, and has drifted if it changes by an eighth.
const DRIFT_PAGES: u64 = 4096;
/// A sample of a larger store is drawn from about this many of its windows, evenly spread.
const SAMPLED_WINDOWS: u64 = 32_768;
/// The most that training takes from the machine for a moment.
pub const TRAINING_BYTES: u64 = 8704 << 10;
/// The part of that which it takes from the heap.
pub const TRAINING_HEAP_BYTES: usize = 2304 << 10;

/// Reads a sample. Writes the length of a better dictionary (four bytes) and that, or a length of 0.
///
/// It maps all that it needs at its start, but for [`TRAINING_HEAP_BYTES`].
pub fn train_dictionary(mut sample: impl Read, mut result: impl Write) -> io::Result<()> {
    let mut trial = dictionary::Trial::new()?;
    let mut current = vec![0; read_length(&mut sample)?];
    sample.read_exact(&mut current)?;

    // Mapped apart from the heap, so that all of it goes back to the kernel.
    let mut room = Buffer::new(MOST_PAGES as usize * PAGE)?;
    let (held_out, training) = room
        .as_chunks_mut::<PAGE>()
        .0
        .split_at_mut(MOST_PAGES as usize / HELD_OUT);
    let mut counts = [0, 0];
    for number in 0..MOST_PAGES as usize {
        let is_held_out = number % HELD_OUT == 0;
        let count = &mut counts[usize::from(is_held_out)];
        let page = if is_held_out {
            &mut held_out[*count]
        } else {
            &mut training[*count]
        };
        match sample.read_exact(page) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            result => result?,
        }
        *count += 1;
    }
    let mut size_with = |content: &[u8]| trial.total_size(&held_out[..counts[1]], content);
    let mut new =
        dictionary::train(&mut training[..counts[0]], DICTIONARY_BYTES).unwrap_or_default();
    if size_with(&new) * 100 > size_with(&current) * (100 - LEAST_GAIN) {
        new.clear();
    }
    // Writing may need the kernel's memory.
    drop((room, trial));
    result.write_all(&(new.len() as u32).to_le_bytes())?;
    result.write_all(&new)
}

fn read_length(mut source: impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes)?;
    Ok((u32::from_le_bytes(bytes) as usize).min(DICTIONARY_BYTES))
}

/// Counts of compressed writes at some moment.
#[derive(Clone, Copy, Default)]
struct WriteCounts {
    pages: u64,
    bytes: u64,
}

/// Decides when to train, and gives the samples.
pub struct Trainer {
    core: Arc<Core>,
    reader: Reader,
    random: fastrand::Rng,
    /// The writes, and the pages held, when it last tried.
    tried: WriteCounts,
    held: u64,
    /// Tries in a row that found nothing better.
    misses: u32,
    /// The start of the span being watched for drift; the mean size in the last such span, and in
    /// the one before the last try.
    span: WriteCounts,
    latest_size: Option<u64>,
    usual_size: Option<u64>,
    drifted: bool,
}

impl Trainer {
    pub(super) fn new(core: Arc<Core>) -> io::Result<Self> {
        let trained = core
            .dictionaries
            .current_content()
            .is_some_and(|content| dictionary::has_model((*content).as_ref()));
        Ok(Self {
            reader: Reader::new(1, core.flash.is_some())?,
            random: fastrand::Rng::with_seed(0),
            tried: WriteCounts::default(),
            held: if trained {
                core.counters.compressed_pages()
            } else {
                0
            },
            misses: 0,
            span: WriteCounts::default(),
            latest_size: None,
            usual_size: None,
            drifted: false,
            core,
        })
    }

    /// Whether a dictionary could be made, and anything has changed since the last try.
    pub fn is_worth_a_try(&self) -> bool {
        self.core.algorithm() == Algorithm::Auto
            && self.core.dictionaries.has_room()
            && self.core.counters.compressed_pages() >= FEWEST_PAGES
            && (self.held == 0 || self.mark().pages > self.tried.pages)
    }

    /// Whether a dictionary is wanted, and the data has grown, turned over or drifted enough for
    /// another try. Unless a processor `is_free`, it is wanted only when room is short.
    pub fn is_due(&mut self, is_free: bool) -> bool {
        let now = self.mark();
        if now.pages >= self.span.pages + DRIFT_PAGES {
            let size = (now.bytes - self.span.bytes) / (now.pages - self.span.pages);
            let usual = *self.usual_size.get_or_insert(size);
            self.drifted |= size.abs_diff(usual) > usual / 8;
            (self.span, self.latest_size) = (now, Some(size));
        }
        // A store that was emptied and filled again has grown, whatever it once held.
        self.held = self
            .held
            .min(self.core.counters.compressed_pages().max(FEWEST_PAGES));
        let enough = if self.drifted {
            DRIFT_PAGES
        } else {
            3 * self.held
        };
        // Near a limit there is no room left to train in, so a store that has one trains ahead.
        let is_wanted = self.core.region.limit().is_some()
            || self.is_urgent()
            || (is_free
                && (self.core.frames.room().is_low()
                    || self.core.signals.has_idle_pages.load(SeqCst)));
        is_wanted
            && self.is_worth_a_try()
            && now.pages - self.tried.pages >= enough << self.misses.min(6)
    }

    /// Whether room is so short that there will soon be none to train in.
    pub fn is_urgent(&self) -> bool {
        let room = self.core.frames.room();
        room.is_pressing() || room.free_bytes() < 3 * TRAINING_BYTES
    }

    /// Gives a sample to `trainer`, which does as [`train_dictionary`] and returns its result.
    pub fn train<R: Read>(&mut self, trainer: impl FnOnce(&mut dyn Read) -> io::Result<R>) {
        self.core.signals.has_idle_pages.store(false, SeqCst);
        (self.tried, self.held) = (self.mark(), self.core.counters.compressed_pages());
        let dictionaries = &self.core.dictionaries;
        let current = dictionaries.current_content();
        let current = current.as_deref().map_or(&[][..], AsRef::as_ref);
        let length = (current.len() as u32).to_le_bytes();
        let pages = Sample::new(&self.core, &mut self.reader, &mut self.random);
        let install = |mut result: R| match read_length(&mut result)? {
            0 => Ok(false),
            length => dictionaries.install(length, result).map(|()| true),
        };
        // After an error the old dictionary stays, which costs density and nothing else.
        let result = trainer(&mut length.as_slice().chain(current).chain(pages));
        let installed = result.and_then(install).unwrap_or(false);
        self.misses = if installed { 0 } else { self.misses + 1 };
        (self.span, self.usual_size, self.drifted) = (self.mark(), self.latest_size, false);
        self.reader.release();
    }

    /// Reads every page, with the buffers that it has for sampling them.
    pub fn read_all(&mut self, progress: impl FnMut(u32)) -> ReadReport {
        let report = verify::read_all(&self.core, &mut self.reader, progress);
        self.reader.release();
        report
    }

    pub(super) fn train_here(&mut self) {
        self.train(|sample| {
            let mut result = Vec::new();
            train_dictionary(sample, &mut result).map(|()| io::Cursor::new(result))
        });
    }

    fn mark(&self) -> WriteCounts {
        WriteCounts {
            pages: self.core.counters.get(Count::Compressed),
            bytes: self.core.counters.get(Count::CompressedTo),
        }
    }
}

/// A sample's pages, drawn as they are read. Hot pages show what is being written now, so they make up half
/// of the sample even where they are few.
struct Sample<'a> {
    core: &'a Core,
    reader: &'a mut Reader,
    random: &'a mut fastrand::Rng,
    /// The odds of taking a hot page, and any other.
    odds: [f64; 2],
    /// One window in this many is looked at.
    stride: u32,
    next: u32,
    left: u64,
    page: Page,
    unread: usize,
}

impl<'a> Sample<'a> {
    fn new(core: &'a Core, reader: &'a mut Reader, random: &'a mut fastrand::Rng) -> Self {
        let (all, hot) = (
            core.counters.compressed_pages(),
            core.counters.get(Count::Pages(Kind::Hot)),
        );
        // Odd, so that it does not meet every leaf at the same window.
        let stride = (core.table.count_windows() / SAMPLED_WINDOWS) | 1;
        let share = |pages: u64| (stride * MOST_PAGES / 2) as f64 / pages.max(1) as f64;
        Self {
            stride: stride as u32,
            odds: [
                share(all) + share(hot),
                share(all) * if hot == 0 { 2.0 } else { 1.0 },
            ],
            next: 0,
            left: MOST_PAGES,
            page: [0; PAGE],
            unread: 0,
            core,
            reader,
            random,
        }
    }

    fn takes(&mut self, slot: Slot) -> bool {
        let tier = slot
            .member()
            .map(|member| member.tier)
            .filter(|&tier| tier != Tier::Raw);
        tier.is_some_and(|tier| self.random.f64() < self.odds[usize::from(tier != Tier::Hot)])
    }

    fn sample(&mut self) -> Option<()> {
        self.left = self.left.checked_sub(1)?;
        loop {
            let first = self.core.table.next_window(self.next)?;
            let (leaf, end) = (
                self.core.table.lock(first),
                (first + 1).next_multiple_of(WINDOW),
            );
            let taken = (first..end).find(|&page| self.takes(leaf.get(page)));
            drop(leaf);
            self.next = taken.map_or(end, |page| page + 1);
            if self.next == end {
                self.next += (self.stride - 1) * WINDOW;
            }
            if taken.is_some_and(|page| {
                self.reader
                    .read(self.core, page, Access::None, &mut self.page)
                    .is_ok()
            }) {
                return Some(());
            }
        }
    }
}

impl Read for Sample<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.unread == 0 && self.sample().is_some() {
            self.unread = PAGE;
        }
        let count = (&self.page[PAGE - self.unread..]).read(out)?;
        self.unread -= count;
        Ok(count)
    }
}
