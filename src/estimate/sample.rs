//! Reads the sample, and scales its cost up to all the data.
//!
//! Compressed sizes vary far more between pages than the ratio between two codecs does. So the small sample
//! in the real store gives only the store's ratio to zstd, and the larger zstd sample gives the absolute
//! size.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use denseram_codec::pattern;
use denseram_size as size;
use denseram_store::PAGE;
use rustix::param::page_size;
use xxhash_rust::xxh3::xxh3_64;

use super::duplicates::{Duplicates, Sightings};
use super::limits::Limits;
use super::memory::ProcessMemory;
use super::population::{PageSource, Population, RUN_PAGES, RunPiece};
use super::progress::{EstimateStage, ProgressCallback};
use super::report::EstimatedUse;
use super::trial::{TrialStore, with_overhead};
use super::{files, zram};

/// The smallest size at which denseram or zram stores a page, in bytes.
const MIN_OBJECT_BYTES: usize = 32;
/// If less than this fraction of the data is read, pages with only a few copies look unique, and a note says
/// so.
const MIN_SHARE_FOR_DUPLICATES: f64 = 0.1;

/// One distinct page content among the compressed pages.
struct DistinctPage {
    zstd_bytes: u32,
    seen: Sightings,
    last_run: u32,
}

/// The statistics of the pages read. A page that repeats four bytes needs no storage on either device, so it
/// counts only in `read_pages`.
pub struct PageSample {
    pub read_pages: u64,
    hashed_pages: u64,
    compressed_pages: u64,
    /// The total size of the compressed pages with zstd, duplicates included.
    zstd_bytes: u64,
    runs: u32,
    is_cut_short: bool,
    contents: HashMap<u64, DistinctPage>,
    zram: zram::Devices,
    trial: TrialStore,
}

/// The bytes of RAM for all the data, without fixed costs.
pub struct Sizes {
    pub idle: u64,
    pub just_written: u64,
    pub zram: [u64; 2],
    pub notes: Vec<String>,
}

impl PageSample {
    pub fn read(
        population: Population,
        limits: &Limits,
        progress: ProgressCallback,
    ) -> Result<Self> {
        let mut sample = Self {
            read_pages: 0,
            hashed_pages: 0,
            compressed_pages: 0,
            zstd_bytes: 0,
            runs: 0,
            is_cut_short: false,
            contents: HashMap::new(),
            zram: zram::Devices::new()?,
            trial: TrialStore::new().context("cannot make a store for the sample")?,
        };
        let (pieces, started) = (population.into_pieces(), Instant::now());
        let (mut reader, mut buffer) =
            (SourceReader::default(), vec![0; RUN_PAGES as usize * PAGE]);
        let mut done = 0;
        for run in pieces.chunk_by(|one, next| one.rank == next.rank) {
            let time_used = started.elapsed().div_duration_f64(limits.reading);
            if time_used >= 1.0 {
                sample.is_cut_short = sample.compressed_pages < limits.stored_pages;
                break;
            }
            progress(
                EstimateStage::Reading,
                time_used.max(done as f64 / pieces.len() as f64),
            );
            let length = reader.read_run(run, &mut buffer);
            sample.add(&buffer[..length], limits)?;
            done += run.len();
        }
        match reader.error.filter(|_| sample.read_pages == 0) {
            Some(error) => Err(error).context("none of the data could be read"),
            None => Ok(sample),
        }
    }

    fn add(&mut self, run: &[u8], limits: &Limits) -> io::Result<()> {
        let compresses = self.compressed_pages < limits.compressed_pages;
        self.read_pages += (run.len() / PAGE) as u64;
        self.runs += 1;
        let mut new_pages = Vec::new();
        for system_page in run.chunks(page_size()) {
            let zstd_bytes = compresses.then(|| {
                let each = self.zram.add(system_page) * PAGE / system_page.len();
                each.max(MIN_OBJECT_BYTES) as u32
            });
            let pages = system_page.as_chunks::<PAGE>().0.iter();
            for page in pages.filter(|page| pattern(page).is_none()) {
                let hash = xxh3_64(page);
                if self.count(hash, zstd_bytes) {
                    new_pages.push((hash, &page[..]));
                }
            }
        }
        if self.trial.pages < limits.stored_pages {
            self.trial.add(&new_pages)?;
        }
        Ok(())
    }

    /// Counts one page. `zstd_bytes` is `None` if the page was only hashed. Returns true if the page was
    /// compressed and its content had not been seen before.
    fn count(&mut self, hash: u64, zstd_bytes: Option<u32>) -> bool {
        self.hashed_pages += 1;
        self.compressed_pages += u64::from(zstd_bytes.is_some());
        self.zstd_bytes += u64::from(zstd_bytes.unwrap_or(0));
        let content = match (self.contents.entry(hash), zstd_bytes) {
            (Entry::Occupied(known), _) => known.into_mut(),
            (Entry::Vacant(place), Some(zstd_bytes)) => place.insert(DistinctPage {
                zstd_bytes,
                seen: Sightings::default(),
                last_run: 0,
            }),
            (Entry::Vacant(_), None) => return false,
        };
        if std::mem::replace(&mut content.last_run, self.runs) != self.runs {
            content.seen.runs += 1;
            content.seen.compressed_runs += u32::from(zstd_bytes.is_some());
        }
        content.seen.copies += 1;
        content.seen.copies == 1
    }

    /// Recompresses the pages in the real store, and scales the results up to a total of `pages`.
    pub fn extrapolate(
        self,
        pages: u64,
        usage: EstimatedUse,
        deadline: Instant,
        progress: ProgressCallback,
    ) -> io::Result<Sizes> {
        let share_read = self.read_pages.max(1) as f64 / pages as f64;
        let scale = self.hashed_pages as f64 / self.compressed_pages.max(1) as f64 / share_read;
        let contents = &self.contents;
        let duplicates = Duplicates::fit(contents.values().map(|it| it.seen), share_read);
        let size_of = |hash: u64| f64::from(contents[&hash].zstd_bytes);
        let paid_for = |hash: u64| size_of(hash) * duplicates.weight(contents[&hash].seen);
        let sum =
            |hashes: &[u64], of: &dyn Fn(u64) -> f64| hashes.iter().map(|&it| of(it)).sum::<f64>();

        let tried = self.trial.hashes().map(size_of).sum::<f64>();
        let ratio_at_first = self.trial.object_bytes() as f64 / tried.max(1.0);
        let outcome = self.trial.finish(usage, deadline, progress)?;
        // Weight each run by the share of it that the store would keep, which is small if it has many
        // duplicates.
        let (mut own, mut zstd) = (0.0, f64::MIN_POSITIVE);
        for (hashes, bytes) in &outcome.runs {
            let paid = sum(hashes, &paid_for);
            own += *bytes as f64 * paid / sum(hashes, &size_of);
            zstd += paid;
        }
        let distinct = contents.keys().map(|&hash| paid_for(hash)).sum::<f64>();
        let total =
            |bytes: f64| with_overhead((bytes * scale) as u64, pages) + outcome.constant_bytes;

        let mut notes = Vec::new();
        if self.is_cut_short || !outcome.is_whole {
            let pages: usize = outcome.runs.iter().map(|run| run.0.len()).sum();
            notes.push(format!(
                "Time ran out with a sample of {}, so the figures are rougher than usual.",
                size::format((pages * PAGE) as u64)
            ));
        }
        if share_read < MIN_SHARE_FOR_DUPLICATES {
            let note = "So little was read that pages with only a few copies go unseen. If there \
                        are many such, denseram needs less than shown.";
            notes.push(note.into());
        }
        Ok(Sizes {
            idle: total(distinct * own / zstd),
            just_written: total(self.zstd_bytes as f64 * ratio_at_first),
            zram: self.zram.pool_bytes(scale),
            notes,
        })
    }
}

enum OpenSource {
    File(File),
    Process(ProcessMemory),
}

/// Reads pieces from files or processes, keeping the last source open.
#[derive(Default)]
struct SourceReader {
    last: Option<(Rc<PageSource>, OpenSource)>,
    error: Option<io::Error>,
}

impl SourceReader {
    /// Reads a run into `buffer`, and returns the number of bytes. Pieces that can no longer be read are
    /// skipped.
    fn read_run(&mut self, run: &[RunPiece], buffer: &mut [u8]) -> usize {
        let mut length = 0;
        for piece in run {
            let pages = &mut buffer[length..][..piece.pages as usize * PAGE];
            match self.read(piece, pages) {
                Ok(()) => length += pages.len(),
                Err(error) => self.error = Some(error),
            }
        }
        length
    }

    fn read(&mut self, piece: &RunPiece, pages: &mut [u8]) -> io::Result<()> {
        let last = self.last.take().filter(|last| last.0 == piece.source);
        let opened = match (last, &*piece.source) {
            (Some((_, opened)), _) => opened,
            (None, PageSource::File(path)) => OpenSource::File(files::open(path)?),
            (None, PageSource::Process(pid)) => OpenSource::Process(ProcessMemory::open(*pid)?),
        };
        match &self.last.insert((piece.source.clone(), opened)).1 {
            OpenSource::File(file) => files::read(file, piece.offset, pages),
            OpenSource::Process(process) => process.read(piece.offset, pages),
        }
    }
}
