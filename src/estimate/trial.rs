//! Measures denseram's compression by putting the first runs of the sample in a real store.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use denseram_size::MIB;
use denseram_store::{
    self as store, Handle, Job, Next, Options, PAGE, PageKind, Store, train_dictionary,
};

use super::progress::{EstimateStage, ProgressCallback};
use super::report::EstimatedUse;

/// The space for each run in the store, in bytes. No cluster spans two such windows, so discarding a window
/// frees exactly the bytes that its run takes.
const WINDOW_BYTES: u64 = 64 * PAGE as u64;
const MAX_TRIAL_RUNS: usize = 4096;
const PAGES_PER_STEP: usize = 64;
const SLOT_BYTES: u64 = 8;
/// Slab records, unused slab ends and page tables add one byte for every this many bytes of compressed data.
const OBJECT_BYTES_PER_OVERHEAD_BYTE: u64 = 100;
/// The cap on `constant_bytes`. A dictionary and one partly filled frame for each size class take less than
/// this, so any excess is fragmentation that maintenance had no time to free.
const MAX_CONSTANT_BYTES: u64 = MIB;

pub struct TrialStore {
    store: Store,
    handle: Handle,
    /// The hashes of each run's pages.
    runs: Vec<Vec<u64>>,
    pub pages: u64,
}

/// The sizes of the runs after recompression.
pub struct TrialResult {
    /// For each recompressed run, the hashes of its pages and its compressed size in bytes.
    pub runs: Vec<(Vec<u64>, u64)>,
    /// False if the time ran out before all runs were recompressed.
    pub is_whole: bool,
    /// The store's other memory, which does not grow with the amount of data.
    pub constant_bytes: u64,
}

/// The bytes of RAM for `object_bytes` of compressed data, including slab overhead and the slots of `pages`.
pub fn with_overhead(object_bytes: u64, pages: u64) -> u64 {
    object_bytes + object_bytes / OBJECT_BYTES_PER_OVERHEAD_BYTE + pages * SLOT_BYTES
}

impl TrialStore {
    pub fn new() -> io::Result<Self> {
        let store = Store::new(Options::new(MAX_TRIAL_RUNS as u64 * WINDOW_BYTES))?;
        Ok(Self {
            handle: store.handle()?,
            runs: Vec::new(),
            pages: 0,
            store,
        })
    }

    /// Writes one run, given as pairs of a hash and a page. Does nothing if the store has no window left.
    pub fn add(&mut self, pages: &[(u64, &[u8])]) -> io::Result<()> {
        if pages.is_empty() || self.runs.len() == MAX_TRIAL_RUNS {
            return Ok(());
        }
        let offsets = (self.runs.len() as u64 * WINDOW_BYTES..).step_by(PAGE);
        for (offset, (_, page)) in offsets.zip(pages) {
            self.handle.write(offset, page)?;
        }
        self.runs.push(pages.iter().map(|page| page.0).collect());
        self.pages += pages.len() as u64;
        Ok(())
    }

    pub fn hashes(&self) -> impl Iterator<Item = u64> {
        self.runs.iter().flatten().copied()
    }

    pub fn object_bytes(&self) -> u64 {
        self.store.stats().compressed_bytes
    }

    fn pages_in(&self, kind: PageKind) -> u64 {
        self.store.usage_of(kind).0
    }

    /// Trains a dictionary, recompresses until `deadline`, and measures each run. At least one run is
    /// measured.
    pub fn finish(
        mut self,
        usage: EstimatedUse,
        deadline: Instant,
        progress: ProgressCallback,
    ) -> io::Result<TrialResult> {
        progress(EstimateStage::Recompressing, 0.0);
        self.train()?;
        let is_whole = self.recompress(usage, deadline, progress)?;
        let slots = self.runs.len() as u64 * WINDOW_BYTES / PAGE as u64;
        let growing = with_overhead(self.object_bytes(), slots);
        let constant_bytes = self.store.stats().memory_bytes.saturating_sub(growing);
        let mut runs = Vec::new();
        for (window, hashes) in (0..).zip(std::mem::take(&mut self.runs)) {
            let (bytes, hot) = (self.object_bytes(), self.pages_in(PageKind::Hot));
            self.handle.discard(window * WINDOW_BYTES, WINDOW_BYTES)?;
            // Recompression goes in order, so it stopped at the first run that still has a hot page.
            if !is_whole && self.pages_in(PageKind::Hot) < hot && !runs.is_empty() {
                break;
            }
            runs.push((hashes, bytes - self.object_bytes()));
        }
        Ok(TrialResult {
            runs,
            is_whole,
            constant_bytes: constant_bytes.min(MAX_CONSTANT_BYTES),
        })
    }

    fn train(&self) -> io::Result<()> {
        let mut trainer = self.store.trainer()?;
        if trainer.is_worth_a_try() {
            trainer.train(|sample| {
                let mut result = Vec::new();
                train_dictionary(sample, &mut result).map(|()| io::Cursor::new(result))
            });
        }
        Ok(())
    }

    /// Recompresses the store. Returns false if the time ran out.
    ///
    /// A disk is recompressed as by `denseram compact`. Swap gets only the automatic recompression of idle
    /// pages, so its pages are aged with a simulated clock.
    fn recompress(
        &self,
        usage: EstimatedUse,
        deadline: Instant,
        progress: ProgressCallback,
    ) -> io::Result<bool> {
        let mut maintainer = self.store.maintainer_with(None)?;
        if usage == EstimatedUse::Mount {
            maintainer.begin(Job::Compact);
        }
        let (mut now, due) = (SystemTime::now(), self.pages_in(PageKind::Hot));
        loop {
            let next = maintainer.maintain(now, PAGES_PER_STEP);
            let [hot, warm] = [PageKind::Hot, PageKind::Warm].map(|kind| self.pages_in(kind));
            let has_job = matches!(maintainer.progress(), store::JobProgress::Thousandths(_));
            match next {
                _ if has_job => {}
                _ if usage == EstimatedUse::Mount => return Ok(true),
                Next::Now | Next::Soon => {}
                Next::After(wait) if hot + warm > 0 => now += wait.max(Duration::from_secs(1)),
                _ => return Ok(true),
            }
            let left = (2 * hot + warm) as f64 / (2 * due).max(1) as f64;
            progress(EstimateStage::Recompressing, 1.0 - left);
            if Instant::now() >= deadline && self.pages_in(PageKind::Hot) < due {
                return Ok(hot + warm == 0);
            }
        }
    }
}
