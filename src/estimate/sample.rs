//! Reads the sample, and scales its cost up to all the data.
//!
//! Compressed sizes vary far more between pages than the ratio between two codecs does. So the small sample
//! in the real store gives only the store's ratio to zstd, and the larger zstd sample gives the absolute
//! size.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use denseram_codec::pattern;
use denseram_size as size;
use denseram_store::PAGE;
use rustix::param::page_size;
use xxhash_rust::xxh3::xxh3_64;

use super::duplicates::{Duplicates, Sightings};
use super::limits::Limits;
use super::partners::{Origin, Partners};
use super::population::{Population, RUN_PAGES};
use super::progress::{EstimateStage, ProgressCallback};
use super::report::EstimatedUse;
use super::source::SourceReader;
use super::trial::{TrialStore, with_overhead};
use super::zram;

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
    /// The time spent so far on the runs that went to the trial store.
    storing: Duration,
    partners: Partners,
}

/// The bytes of RAM for all the data, without fixed costs.
pub struct Sizes {
    pub idle: u64,
    pub under_pressure: u64,
    pub just_written: u64,
    /// The time that one CPU takes to recompress all the data.
    pub recompression: Duration,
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
            storing: Duration::ZERO,
            partners: Partners::default(),
        };
        let (pieces, started) = (population.into_pieces(), Instant::now());
        let (mut reader, mut buffer) =
            (SourceReader::default(), vec![0; RUN_PAGES as usize * PAGE]);
        let (mut done, mut error) = (0, None);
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
            let mut origins = Vec::new();
            for (piece, part) in (done..).zip(run) {
                let pages = &mut buffer[origins.len() * PAGE..][..part.pages as usize * PAGE];
                let numbers = part.number..part.number + u64::from(part.pages);
                // A piece that can no longer be read is skipped.
                match reader.read(part, part.number, pages) {
                    Ok(()) => origins.extend(numbers.map(|number| Origin { number, piece })),
                    Err(failure) => error = Some(failure),
                }
            }
            sample.add(&buffer[..origins.len() * PAGE], &origins, limits)?;
            done += run.len();
        }
        if let Some(error) = error.filter(|_| sample.read_pages == 0) {
            return Err(error).context("none of the data could be read");
        }
        progress(EstimateStage::Recompressing, 0.0);
        sample.trial.train()?;
        // The partners have time of their own, because the estimate would be far too high without them.
        let trained = Instant::now();
        let partners = std::mem::take(&mut sample.partners).missing().into_iter();
        for Origin { number, piece } in
            partners.take_while(|_| trained.elapsed() < 4 * limits.storing)
        {
            if reader
                .read(&pieces[piece], number, &mut buffer[..PAGE])
                .is_ok()
            {
                sample.trial.add_partner(&buffer[..PAGE])?;
            }
        }
        Ok(sample)
    }

    fn add(&mut self, run: &[u8], origins: &[Origin], limits: &Limits) -> io::Result<()> {
        let began = Instant::now();
        let stores = self.trial.pages < limits.stored_pages && self.storing <= limits.storing;
        let compresses = self.compressed_pages < limits.compressed_pages;
        self.read_pages += (run.len() / PAGE) as u64;
        self.runs += 1;
        let mut new_pages = Vec::new();
        for (system_page, origins) in run
            .chunks(page_size())
            .zip(origins.chunks(page_size() / PAGE))
        {
            let zstd_bytes = compresses.then(|| {
                let each = self.zram.add(system_page) * PAGE / system_page.len();
                each.max(MIN_OBJECT_BYTES) as u32
            });
            let pages = system_page.as_chunks::<PAGE>().0.iter().zip(origins);
            for (page, &origin) in pages.filter(|(page, _)| pattern(page).is_none()) {
                let hash = xxh3_64(page);
                // A duplicate is never a reference, and is priced apart.
                if !self.contents.contains_key(&hash) {
                    self.partners.note(origin, page, stores);
                }
                if self.count(hash, zstd_bytes) {
                    new_pages.push((hash, &page[..]));
                }
            }
        }
        if stores {
            self.trial.add(&new_pages)?;
            self.storing += began.elapsed();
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
        // Duplicates are merged only when pages are idle.
        let scaled = |bytes: u64| total(self.zstd_bytes as f64 * bytes as f64 / tried.max(1.0));

        let mut notes = Vec::new();
        if self.is_cut_short || !outcome.is_whole {
            let pages: usize = outcome.runs.iter().map(|run| run.0.len()).sum();
            notes.push(format!(
                "Time ran out with a sample of {}, so the figures are rougher than usual.",
                size::format((pages * PAGE) as u64)
            ));
        }
        if share_read < MIN_SHARE_FOR_DUPLICATES {
            let note = "So little was read that pages with only a few copies or near copies go unseen. If there \
                        are many such, denseram needs less than shown.";
            notes.push(note.into());
        }
        Ok(Sizes {
            idle: total(distinct * own / zstd),
            under_pressure: scaled(outcome.warm_bytes),
            just_written: scaled(outcome.hot_bytes),
            recompression: outcome.time_per_page.mul_f64(contents.len() as f64 * scale),
            zram: self.zram.pool_bytes(scale),
            notes,
        })
    }
}
