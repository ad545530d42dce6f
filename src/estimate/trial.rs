//! Measures denseram's compression by putting the first runs of the sample in a real store.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use denseram_size::MIB;
use denseram_store::{
    Handle, Job, Maintainer, Next, Options, PAGE, PageKind, Store, train_dictionary,
};

use super::progress::{EstimateStage, ProgressCallback};
use super::report::EstimatedUse;

/// The space for each run in the store, in bytes. No cluster spans two such windows, so discarding a window
/// frees the bytes that its run takes.
const WINDOW_BYTES: u64 = 64 * PAGE as u64;
const MAX_TRIAL_RUNS: usize = 4096;
/// The runs come after their partners, as they do in the data. There is at most one partner for each page.
const RUNS_START: u64 = MAX_TRIAL_RUNS as u64 * WINDOW_BYTES;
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
    maintainer: Maintainer,
    /// The simulated time, and the real time that maintenance has taken.
    now: SystemTime,
    maintained: Duration,
    /// The hashes of each run's pages.
    runs: Vec<Vec<u64>>,
    pub pages: u64,
    partners: u64,
    hot_bytes: u64,
    warm_bytes: u64,
}

/// The sizes of the runs after recompression.
pub struct TrialResult {
    /// For each run, the hashes of its pages and its compressed size in bytes.
    pub runs: Vec<(Vec<u64>, u64)>,
    /// The size of all runs in bytes when they were just written, and when each page was compressed densely.
    pub hot_bytes: u64,
    pub warm_bytes: u64,
    pub time_per_page: Duration,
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
        let store = Store::new(Options::new(2 * RUNS_START))?;
        Ok(Self {
            handle: store.handle()?,
            maintainer: store.maintainer_with(None)?,
            now: SystemTime::now(),
            maintained: Duration::ZERO,
            runs: Vec::new(),
            pages: 0,
            partners: 0,
            hot_bytes: 0,
            warm_bytes: 0,
            store,
        })
    }

    /// Writes one run, given as pairs of a hash and a page. Does nothing if the store has no window left.
    pub fn add(&mut self, pages: &[(u64, &[u8])]) -> io::Result<()> {
        if pages.is_empty() || self.runs.len() == MAX_TRIAL_RUNS {
            return Ok(());
        }
        let offsets = (RUNS_START + self.runs.len() as u64 * WINDOW_BYTES..).step_by(PAGE);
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

    /// Adds a page that the runs may be differences from. Its own cost is not measured.
    pub fn add_partner(&mut self, page: &[u8]) -> io::Result<()> {
        self.handle.write(self.partners * PAGE as u64, page)?;
        self.partners += 1;
        Ok(())
    }

    fn object_bytes(&self) -> u64 {
        self.store.stats().compressed_bytes
    }

    fn pages_in(&self, kind: PageKind) -> u64 {
        self.store.usage_of(kind).0
    }

    /// Trains a dictionary on the runs, and compresses each of their pages alone, as writes do while memory is
    /// short. Call this before any partner is added.
    pub fn train(&mut self) -> io::Result<()> {
        self.hot_bytes = self.object_bytes();
        let mut trainer = self.store.trainer()?;
        if trainer.is_worth_a_try() {
            trainer.train(|sample| {
                let mut result = Vec::new();
                train_dictionary(sample, &mut result).map(|()| io::Cursor::new(result))
            });
        }
        while self.pages_in(PageKind::Hot) > 0 && self.step() {}
        self.warm_bytes = self.object_bytes();
        Ok(())
    }

    /// Runs one step of maintenance, and moves the simulated clock on to the next. False if nothing is left to do.
    fn step(&mut self) -> bool {
        let began = Instant::now();
        let next = self.maintainer.maintain(self.now, PAGES_PER_STEP);
        self.maintained += began.elapsed();
        if let Next::After(wait) = next {
            self.now += wait.max(Duration::from_secs(1));
        }
        next != Next::Idle
    }

    /// Recompresses until `deadline`, and measures each run.
    ///
    /// A disk is recompressed as by `denseram compact`. Swap gets only the automatic recompression of idle pages.
    pub fn finish(
        mut self,
        usage: EstimatedUse,
        deadline: Instant,
        progress: ProgressCallback,
    ) -> io::Result<TrialResult> {
        if usage == EstimatedUse::Mount {
            self.maintainer.begin(Job::Compact);
        }
        let (pages, mut is_whole) = ((self.pages + self.partners).max(1), true);
        while is_whole && self.step() {
            let done = self.pages_in(PageKind::Cold) + self.pages_in(PageKind::Difference);
            progress(EstimateStage::Recompressing, done as f64 / pages as f64);
            is_whole = Instant::now() < deadline;
        }
        let slots = self.runs.len() as u64 * WINDOW_BYTES / PAGE as u64 + self.partners;
        let growing = with_overhead(self.object_bytes(), slots);
        let constant_bytes = self.store.stats().memory_bytes.saturating_sub(growing);
        let mut runs = Vec::new();
        for (window, hashes) in (0..).zip(std::mem::take(&mut self.runs)) {
            let bytes = self.object_bytes();
            self.handle
                .discard(RUNS_START + window * WINDOW_BYTES, WINDOW_BYTES)?;
            runs.push((hashes, bytes - self.object_bytes()));
        }
        Ok(TrialResult {
            runs,
            hot_bytes: self.hot_bytes,
            warm_bytes: self.warm_bytes,
            is_whole,
            constant_bytes: constant_bytes.min(MAX_CONSTANT_BYTES),
            time_per_page: self.maintained / pages as u32,
        })
    }
}
