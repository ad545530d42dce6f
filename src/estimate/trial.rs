//! A real store that holds the first runs of the sample, each in a window of its own.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use super::{Progress, Stage, Usage};
use crate::size::MIB;
use crate::store::{self, Handle, Job, Kind, Next, Options, PAGE, Store, train_dictionary};

/// No cluster spans two windows, so discarding one frees exactly what its run costs.
const WINDOW_BYTES: u64 = 64 * PAGE as u64;
const MOST_RUNS: usize = 4096;
const PAGES_PER_STEP: usize = 64;
const SLOT_BYTES: u64 = 8;
/// Slab records, the ends of slabs and page tables add a byte for so many of objects.
const OBJECT_BYTES_PER_OVERHEAD_BYTE: u64 = 100;
/// A dictionary and a partly filled frame in each size class come to less. Anything more is waste
/// that maintenance had no time to free.
const MOST_CONSTANT_BYTES: u64 = MIB;

pub struct Trial {
    store: Store,
    handle: Handle,
    /// The hashes of each run's pages.
    runs: Vec<Vec<u64>>,
    pub pages: u64,
}

/// What the runs cost in the end.
pub struct Outcome {
    /// The hashes and the bytes of each run that was recompressed.
    pub runs: Vec<(Vec<u64>, u64)>,
    pub is_whole: bool,
    /// What the store takes beside them that does not grow with its data.
    pub constant_bytes: u64,
}

/// The RAM for objects of so many bytes, and for the slots of so many pages.
pub fn with_overhead(object_bytes: u64, pages: u64) -> u64 {
    object_bytes + object_bytes / OBJECT_BYTES_PER_OVERHEAD_BYTE + pages * SLOT_BYTES
}

impl Trial {
    pub fn new() -> io::Result<Self> {
        let store = Store::new(Options::new(MOST_RUNS as u64 * WINDOW_BYTES))?;
        Ok(Self {
            handle: store.handle()?,
            runs: Vec::new(),
            pages: 0,
            store,
        })
    }

    /// Writes the pages of one run, with their hashes, unless the store is full.
    pub fn add(&mut self, pages: &[(u64, &[u8])]) -> io::Result<()> {
        if pages.is_empty() || self.runs.len() == MOST_RUNS {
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

    fn pages_in(&self, kind: Kind) -> u64 {
        self.store.usage_of(kind).0
    }

    /// Trains and recompresses until the deadline, but at least one run.
    pub fn finish(
        mut self,
        usage: Usage,
        deadline: Instant,
        progress: Progress,
    ) -> io::Result<Outcome> {
        progress(Stage::Recompressing, 0.0);
        self.train()?;
        let is_whole = self.recompress(usage, deadline, progress)?;
        let slots = self.runs.len() as u64 * WINDOW_BYTES / PAGE as u64;
        let growing = with_overhead(self.object_bytes(), slots);
        let constant_bytes = self.store.stats().memory_bytes.saturating_sub(growing);
        let mut runs = Vec::new();
        for (window, hashes) in (0..).zip(std::mem::take(&mut self.runs)) {
            let (bytes, hot) = (self.object_bytes(), self.pages_in(Kind::Hot));
            self.handle.discard(window * WINDOW_BYTES, WINDOW_BYTES)?;
            // Recompression goes in order, so the first run with a hot page is where it stopped.
            if !is_whole && self.pages_in(Kind::Hot) < hot && !runs.is_empty() {
                break;
            }
            runs.push((hashes, bytes - self.object_bytes()));
        }
        Ok(Outcome {
            runs,
            is_whole,
            constant_bytes: constant_bytes.min(MOST_CONSTANT_BYTES),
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

    /// Does what `denseram compact` does to a disk. Swap gets no further than it does by itself, so
    /// its pages are left to age on a simulated clock. False if the time ran out.
    fn recompress(&self, usage: Usage, deadline: Instant, progress: Progress) -> io::Result<bool> {
        let mut maintainer = self.store.maintainer_with(None)?;
        if usage == Usage::Mount {
            maintainer.begin(Job::Compact);
        }
        let (mut now, due) = (SystemTime::now(), self.pages_in(Kind::Hot));
        loop {
            let next = maintainer.maintain(now, PAGES_PER_STEP);
            let [hot, warm] = [Kind::Hot, Kind::Warm].map(|kind| self.pages_in(kind));
            let has_job = matches!(maintainer.progress(), store::Progress::Thousandths(_));
            match next {
                _ if has_job => {}
                _ if usage == Usage::Mount => return Ok(true),
                Next::Now | Next::Soon => {}
                Next::After(wait) if hot + warm > 0 => now += wait.max(Duration::from_secs(1)),
                Next::After(_) | Next::Idle => return Ok(true),
            }
            let left = (2 * hot + warm) as f64 / (2 * due).max(1) as f64;
            progress(Stage::Recompressing, 1.0 - left);
            if Instant::now() >= deadline && self.pages_in(Kind::Hot) < due {
                return Ok(hot + warm == 0);
            }
        }
    }
}
