//! Trains dictionaries on the store's own pages, and decides when to do so.
//!
//! A *sample* is a byte stream: the current dictionary's length (four bytes), that dictionary, and then the
//! sampled pages. [`train_dictionary`] needs only the sample. So it can run in another process, where its
//! allocations cannot stall requests.
//!
//! Fast writes do not use a dictionary, so none is trained until dense writes or recompression are expected.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use denseram_codec::{PAGE, Page, dictionary};
use denseram_linux::memory::Buffer;

use super::algorithm::Algorithm;
use super::core::Core;
use super::counters::{CounterId, PageKind};
use super::dictionaries::DICTIONARY_BYTES;
use super::reader::{Access, PageReader};
use super::slot::{Slot, Tier};
use super::table::WINDOW;
use super::verify::{self, ReadReport};

/// The fewest compressed pages to train for. With fewer, a dictionary would take more memory than it saves.
const FEWEST_PAGES: u64 = 512;
/// The most pages in a sample. A larger sample improves compression by less than half a percent.
const MOST_PAGES: u64 = 1152;
/// One sampled page in this many is held out of training, and is used to test the new dictionary.
const HELD_OUT: usize = 9;
/// The percentage that a new dictionary must save over the current one. Installing a dictionary is costly,
/// because all cold pages are then recompressed.
const MIN_GAIN_PERCENT: usize = 2;
/// The number of written pages over which the mean compressed size is measured. The data has *drifted* if
/// that mean changes by more than an eighth.
const DRIFT_PAGES: u64 = 4096;
/// About the most windows that sampling visits. In a larger store, the visited windows are evenly spaced.
const SAMPLED_WINDOWS: u64 = 32_768;
/// The peak memory that training needs, in bytes.
pub const TRAINING_BYTES: u64 = 8704 << 10;
/// The bytes of [`TRAINING_BYTES`] that come from the heap.
pub const TRAINING_HEAP_BYTES: usize = 2304 << 10;

/// Reads a sample, and trains a dictionary on it. Writes the new dictionary's length (four bytes) and then
/// the dictionary to `result`. The length is 0 if the new dictionary is not enough of an improvement.
///
/// It maps all the memory that it needs at the start, except for [`TRAINING_HEAP_BYTES`] of heap.
pub fn train_dictionary(mut sample: impl Read, mut result: impl Write) -> io::Result<()> {
    let mut trial = dictionary::DictionaryTrial::new()?;
    let mut current = vec![0; read_length(&mut sample)?];
    sample.read_exact(&mut current)?;

    // Use a separate mapping and not the heap, so that dropping it returns all of it to the kernel.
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
    if size_with(&new) * 100 > size_with(&current) * (100 - MIN_GAIN_PERCENT) {
        new.clear();
    }
    // Free the large buffers first, because the kernel may need memory for the writes below.
    drop((room, trial));
    result.write_all(&(new.len() as u32).to_le_bytes())?;
    result.write_all(&new)
}

fn read_length(mut source: impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes)?;
    Ok((u32::from_le_bytes(bytes) as usize).min(DICTIONARY_BYTES))
}

/// A snapshot of the counters of compressible writes: the pages, and their compressed bytes.
#[derive(Clone, Copy, Default)]
struct WriteCounts {
    pages: u64,
    bytes: u64,
}

/// Decides when to train a dictionary, and supplies the sample.
pub struct Trainer {
    core: Arc<Core>,
    reader: PageReader,
    random: fastrand::Rng,
    /// The write counters at the last training attempt.
    tried: WriteCounts,
    /// The number of compressed pages in the store at the last training attempt.
    held: u64,
    /// The number of attempts in a row that gave no better dictionary.
    misses: u32,
    /// The write counters at the start of the current span of `DRIFT_PAGES` writes.
    span: WriteCounts,
    /// The mean compressed bytes per page in the last complete span.
    latest_size: Option<u64>,
    /// The baseline for drift: `latest_size` as it was at the last training attempt.
    usual_size: Option<u64>,
    drifted: bool,
    /// Whether writes were dense at the end of the last span.
    is_dense: bool,
}

impl Trainer {
    pub(super) fn new(core: Arc<Core>) -> io::Result<Self> {
        let trained = core
            .dictionaries
            .current_content()
            .is_some_and(|content| dictionary::has_model((*content).as_ref()));
        Ok(Self {
            reader: PageReader::new(1, core.flash.is_some())?,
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
            is_dense: false,
            core,
        })
    }

    /// True if the store can use another dictionary, has enough pages to train on, and has been written to
    /// since the last attempt.
    pub fn is_worth_a_try(&self) -> bool {
        self.core.algorithm() == Algorithm::Auto
            && self.core.dictionaries.has_room()
            && self.core.counters.compressed_pages() >= FEWEST_PAGES
            && (self.held == 0 || self.write_counts().pages > self.tried.pages)
    }

    /// True if training should run now: a dictionary is needed, and enough has been written since the last
    /// attempt. `is_free` says whether a CPU is idle. If none is, only a store that has a limit or is short
    /// of memory needs a dictionary.
    pub fn is_due(&mut self, is_free: bool) -> bool {
        let now = self.write_counts();
        if now.pages >= self.span.pages + DRIFT_PAGES {
            let size = (now.bytes - self.span.bytes) / (now.pages - self.span.pages);
            let is_dense = self.core.frames.room().wants_dense_writes();
            if std::mem::replace(&mut self.is_dense, is_dense) == is_dense {
                let usual = *self.usual_size.get_or_insert(size);
                self.drifted |= size.abs_diff(usual) > usual / 8;
                self.latest_size = Some(size);
            } else {
                // The codec has changed, so the sizes say nothing about the data.
                (self.usual_size, self.latest_size) = (None, None);
            }
            self.span = now;
        }
        // Let `held` follow the store when it shrinks, so that filling it again counts as growth.
        self.held = self
            .held
            .min(self.core.counters.compressed_pages().max(FEWEST_PAGES));
        let enough = if self.drifted {
            DRIFT_PAGES
        } else {
            3 * self.held
        };
        // A store with a limit trains early, because near the limit there is no memory left for training.
        let is_wanted = self.core.region.limit().is_some()
            || self.is_urgent()
            || (is_free
                && (self.core.frames.room().is_low()
                    || self.core.signals.has_idle_pages.load(SeqCst)));
        is_wanted
            && self.is_worth_a_try()
            && now.pages - self.tried.pages >= enough << self.misses.min(6)
    }

    /// True if writes are about to need a dictionary, or if there will soon be too little memory for training.
    pub fn is_urgent(&self) -> bool {
        let room = self.core.frames.room();
        room.is_pressing()
            || (self.core.signals.is_filling.load(SeqCst) && room.expects_dense_writes())
            || room.free_bytes() < 3 * TRAINING_BYTES
    }

    /// Passes a sample to `trainer`, and installs the dictionary that it returns, if any. `trainer` must run
    /// [`train_dictionary`], possibly in another process, and return a reader of its output.
    pub fn train<R: Read>(&mut self, trainer: impl FnOnce(&mut dyn Read) -> io::Result<R>) {
        self.core.signals.has_idle_pages.store(false, SeqCst);
        (self.tried, self.held) = (self.write_counts(), self.core.counters.compressed_pages());
        let dictionaries = &self.core.dictionaries;
        let current = dictionaries.current_content();
        let current = current.as_deref().map_or(&[][..], AsRef::as_ref);
        let length = (current.len() as u32).to_le_bytes();
        let pages = TrainingSample::new(&self.core, &mut self.reader, &mut self.random);
        let install = |mut result: R| match read_length(&mut result)? {
            0 => Ok(false),
            length => dictionaries.install(length, result).map(|()| true),
        };
        // After an error the old dictionary stays in use, which only costs some compression.
        let result = trainer(&mut length.as_slice().chain(current).chain(pages));
        let installed = result.and_then(install).unwrap_or(false);
        self.misses = if installed { 0 } else { self.misses + 1 };
        // A new dictionary changes the size of dense writes.
        let usual_size = self.latest_size.filter(|_| !(installed && self.is_dense));
        (self.span, self.usual_size, self.drifted) = (self.write_counts(), usual_size, false);
        self.reader.release();
    }

    /// Reads every page to check it for damage, reusing the trainer's buffers.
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

    fn write_counts(&self) -> WriteCounts {
        WriteCounts {
            pages: self.core.counters.get(CounterId::Compressed),
            bytes: self.core.counters.get(CounterId::CompressedTo),
        }
    }
}

/// A stream of sampled pages, which are chosen as the stream is read. Hot and warm pages represent what
/// is being written at present, so they make up half of the sample even if the store has few of them.
struct TrainingSample<'a> {
    core: &'a Core,
    reader: &'a mut PageReader,
    random: &'a mut fastrand::Rng,
    /// The probability of sampling a hot or warm page, and that of sampling a cold one.
    odds: [f64; 2],
    /// Sampling visits one window in this many.
    stride: u32,
    next: u32,
    left: u64,
    page: Page,
    unread: usize,
}

impl<'a> TrainingSample<'a> {
    fn new(core: &'a Core, reader: &'a mut PageReader, random: &'a mut fastrand::Rng) -> Self {
        let all = core.counters.compressed_pages();
        let recent = all.saturating_sub(core.counters.get(CounterId::Pages(PageKind::Cold)));
        // An odd stride does not land on the same window of every leaf.
        let stride = (core.table.count_windows() / SAMPLED_WINDOWS) | 1;
        let share = |pages: u64| (stride * MOST_PAGES / 2) as f64 / pages.max(1) as f64;
        Self {
            stride: stride as u32,
            odds: [
                share(all) + share(recent),
                share(all) * if recent == 0 { 2.0 } else { 1.0 },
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
            .filter(|&tier| tier < Tier::Raw);
        tier.is_some_and(|tier| self.random.f64() < self.odds[usize::from(tier >= Tier::Cold)])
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

impl Read for TrainingSample<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.unread == 0 && self.sample().is_some() {
            self.unread = PAGE;
        }
        let count = (&self.page[PAGE - self.unread..]).read(out)?;
        self.unread -= count;
        Ok(count)
    }
}
