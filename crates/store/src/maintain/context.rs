//! Holds the state that all maintenance tasks share, and runs their passes over the slot table.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use denseram_codec::zstd::Effort;

use super::age;
use super::compaction::Compaction;
use super::for_room::RecompressionForRoom;
use super::goal::Goal;
use super::merge::{DuplicateIndex, Search};
use super::scan::{Scan, ScanSummary};
use super::scratch::Scratch;
use super::similar::SimilaritySearch;
use super::spill::{FlashWriter, Spill};
use super::task::Task;
use super::work::PAGE_WORK;
use crate::algorithm::Algorithm;
use crate::core::Core;
use crate::counters::CounterId;
use crate::flash::ledger::DAY;
use crate::flash::write_context::{FlashStop, WriteContext};
use crate::pressure;
use crate::pressure::tuning::PAUSE_AFTER_FLASH_ERROR;

/// The pause between scans grows by one second for each this many pages in the store.
const PAGES_PER_SCAN_SECOND: u64 = 1 << 20;

/// A walk over the slot table that can be paused after any step.
pub enum Pass {
    Recompress {
        goal: Goal,
        next: u32,
    },
    RecompressForRoom(RecompressionForRoom),
    Merge(Search),
    Spill(Spill),
    /// Runs one complete new scan, after finishing any scan in progress. With `ages_newest`, the new scan
    /// raises pages of age 0 to age 1 before they are due.
    Scan {
        ages_newest: bool,
        ends_at: Option<u64>,
    },
    /// Continues the slab compaction in progress, until it ends.
    Compaction,
    /// Continues the search for similar pages that is in progress, until it ends.
    SimilaritySearch,
}

impl Pass {
    pub fn recompress(goal: Goal) -> Self {
        Self::Recompress { goal, next: 0 }
    }

    pub fn scan(ages_newest: bool) -> Self {
        Self::Scan {
            ages_newest,
            ends_at: None,
        }
    }
}

pub struct Context {
    pub core: Arc<Core>,
    /// The time of the current step, since 1970.
    pub now: Duration,
    /// The result of the last complete scan.
    pub summary: ScanSummary,
    /// The number of scans that have been completed.
    pub scans: u64,
    pub scratch: Scratch,
    index: DuplicateIndex,
    flash_writer: Option<FlashWriter>,
    /// At most one scan, one compaction, one search for similar pages and one retry of raw pages run at a time.
    /// All tasks share them.
    scan: Option<Scan>,
    compaction: Option<Compaction>,
    similarity_search: Option<SimilaritySearch>,
    raw_retry: Option<Pass>,
    /// True if the last search for similar pages could not start, or had to end early.
    search_was_cut_short: bool,
    /// When pages were last aged, in seconds since 1970.
    aged_at: u64,
    /// The lowest slab waste since the last compaction, in bytes.
    waste_floor: u64,
    /// The value of the change counter when the last search for duplicates began.
    merged_at: u64,
    flash_failed_at: Option<Duration>,
    /// True if the scratch memory has been used since it was last returned to the kernel.
    has_worked: bool,
}

impl Context {
    pub fn new(core: Arc<Core>) -> io::Result<Self> {
        Ok(Self {
            now: Duration::ZERO,
            summary: ScanSummary::default(),
            scans: 0,
            scratch: Scratch::new(core.frames.has_reserve())?,
            index: DuplicateIndex::new(core.region.geometry.size, core.frames.has_reserve())?,
            flash_writer: core.flash.as_ref().map(FlashWriter::new).transpose()?,
            scan: None,
            compaction: None,
            similarity_search: None,
            raw_retry: None,
            search_was_cut_short: false,
            aged_at: 0,
            waste_floor: 0,
            merged_at: 0,
            flash_failed_at: None,
            has_worked: false,
            core,
        })
    }

    /// Sets the time, since 1970, for the step that is about to run.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
        if let (Ok(io), Some(writer)) = (self.io(&self.core, false), &mut self.flash_writer) {
            writer.follow_clock(io);
        }
    }

    pub fn changes(&self) -> u64 {
        self.core.counters.get(CounterId::Changes)
    }

    pub fn recompresses(&self) -> bool {
        self.core.algorithm() == Algorithm::Auto
    }

    /// Advances `pass` by about `pages` pages' worth of work, or by one batch if it writes to flash. Returns
    /// `Ok(false)` when the pass has ended.
    pub fn advance(
        &mut self,
        pass: &mut Pass,
        pages: usize,
        over_budget: bool,
    ) -> Result<bool, FlashStop> {
        self.has_worked |= !matches!(pass, Pass::Scan { .. });
        let mut left = pages.max(1).saturating_mul(PAGE_WORK);
        while left > 0 {
            let core = &*self.core;
            let work = match pass {
                Pass::Recompress { .. } | Pass::RecompressForRoom(_) | Pass::Merge(_)
                    if !self.recompresses() =>
                {
                    None
                }
                Pass::Recompress { goal, next } => {
                    let task_for = |first| Task::recompress(core, first, *goal);
                    let outcome = self.scratch.walk(core, next, goal.form().effort, task_for);
                    outcome.map(|outcome| outcome.work)
                }
                Pass::RecompressForRoom(walk) => walk.step(core, &mut self.scratch),
                Pass::Merge(search) => search.step(core, &mut self.scratch, &mut self.index),
                Pass::Spill(spill) => return self.spill(spill, over_budget),
                Pass::Scan {
                    ages_newest,
                    ends_at,
                } => {
                    if ends_at.is_none() && self.scan.is_none() {
                        self.scan = Some(Scan::new(core, |age| *ages_newest && age == 0));
                        *ends_at = Some(self.scans + 1);
                    }
                    ends_at
                        .is_none_or(|scans| self.scans < scans)
                        .then(|| self.step_scan())
                }
                Pass::Compaction => self.step_compaction(),
                Pass::SimilaritySearch => self.step_similarity_search(),
            };
            let Some(work) = work else { return Ok(false) };
            left = left.saturating_sub(work);
        }
        Ok(true)
    }

    /// Advances the pass in `running`, and sets `running` to `None` when the pass ends. Returns false if
    /// there was no pass.
    pub fn run(&mut self, running: &mut Option<Pass>, pages: usize) -> bool {
        let Some(pass) = running else { return false };
        if self.advance(pass, pages, false) != Ok(true) {
            *running = None;
        }
        true
    }

    /// When the next scan is due, in seconds since 1970. `None` if no page needs ageing.
    pub fn next_scan(&self) -> Option<u64> {
        let active = self.core.signals.active.load(SeqCst);
        let youngest = if active { 0 } else { self.summary.youngest? };
        let pause = self.core.counters.get(CounterId::Data) / PAGES_PER_SCAN_SECOND;
        Some(age::next_increment(youngest, self.aged_at + pause))
    }

    /// Starts an ageing scan if one is due, and advances any scan in progress. Returns true if a scan is
    /// still in progress afterwards.
    pub fn age_pages(&mut self, pages: usize) -> bool {
        let second = self.now.as_secs();
        // If the clock was set back, do not stop ageing until it has caught up.
        self.aged_at = self.aged_at.min(second);
        if self.scan.is_none() && self.next_scan().is_some_and(|due| due <= second) {
            self.core.signals.active.store(false, SeqCst);
            let last = std::mem::replace(&mut self.aged_at, second);
            self.scan = Some(Scan::new(&self.core, |age| {
                age::next_increment(age, last) <= second
            }));
        }
        let ends_at = self.scan.is_some().then_some(self.scans + 1);
        ends_at.is_some()
            && self.advance(
                &mut Pass::Scan {
                    ages_newest: false,
                    ends_at,
                },
                pages,
                false,
            ) == Ok(true)
    }

    fn step_scan(&mut self) -> usize {
        let core = &self.core;
        if let Some(ended) = self.scan.take_if(|scan| !scan.step(core)) {
            // Release our own reference to an old dictionary, which would keep it from being freed.
            self.scratch.drop_old_dictionary(core);
            self.summary = ended.finish(core);
            self.scans += 1;
        }
        1
    }

    /// The wasted bytes in slabs, less those that the last compaction could not remove.
    pub fn avoidable_waste(&mut self) -> u64 {
        let waste = self.core.slabs.waste();
        self.waste_floor = self.waste_floor.min(waste);
        waste - self.waste_floor
    }

    pub fn is_compacting(&self) -> bool {
        self.compaction.is_some()
    }

    /// Starts a slab compaction, unless one is in progress. Maintenance runs it to its end even if the caller
    /// never advances the returned pass.
    pub fn start_compaction(&mut self) -> Pass {
        self.compaction
            .get_or_insert_with(|| Compaction::new(&self.core));
        Pass::Compaction
    }

    /// Starts a slab compaction only if there is enough waste to pay for the walk, and otherwise returns
    /// `None`. This is for a store that is not short of memory.
    pub fn start_compaction_if_sparse(&mut self) -> Option<Pass> {
        let worthwhile = (self.core.frames.used_bytes() / 16).max(256 << 10);
        (self.avoidable_waste() > worthwhile).then(|| self.start_compaction())
    }

    /// Advances the slab compaction. Returns false if none is in progress.
    pub fn continue_compaction(&mut self, pages: usize) -> bool {
        self.is_compacting() && self.run(&mut Some(Pass::Compaction), pages)
    }

    fn step_compaction(&mut self) -> Option<usize> {
        let work = self
            .compaction
            .as_mut()?
            .step(&self.core, &mut self.scratch);
        if let Some(ended) = self.compaction.take_if(|_| work.is_none()) {
            self.waste_floor = ended.unavoidable_waste(&self.core);
        }
        work
    }

    /// Starts a search for pages like those of at least `age`, in place of any search in progress. New references
    /// are compressed with `effort`. Maintenance ends the search even if the caller never advances the pass.
    pub fn start_similarity_search(&mut self, age: u8, effort: Effort) -> Pass {
        // Drop the old search first, because that empties the index.
        self.similarity_search = None;
        self.similarity_search = SimilaritySearch::new(&self.core, age, effort);
        self.search_was_cut_short = self.similarity_search.is_none();
        Pass::SimilaritySearch
    }

    /// True, once, when there is room again for a search that was cut short. No ageing scan may be left to prompt it.
    pub fn search_may_resume(&mut self) -> bool {
        self.search_was_cut_short
            && self.recompresses()
            && SimilaritySearch::can_start(&self.core)
            && std::mem::take(&mut self.search_was_cut_short)
    }

    /// Advances the search for similar pages. Returns false if none is in progress.
    pub fn continue_similarity_search(&mut self, pages: usize) -> bool {
        self.similarity_search.is_some() && self.run(&mut Some(Pass::SimilaritySearch), pages)
    }

    /// Ends the search for similar pages if writes need its memory, or if the algorithm no longer allows it.
    pub fn check_similarity_search(&mut self) {
        let ended = self.similarity_search.take_if(|search| search.must_end());
        self.search_was_cut_short |= ended.is_some();
    }

    fn step_similarity_search(&mut self) -> Option<usize> {
        self.check_similarity_search();
        let work = self.similarity_search.as_mut()?.step(&mut self.scratch);
        self.similarity_search.take_if(|_| work.is_none());
        work
    }

    /// True if the algorithm has changed, and the raw pages have not all been tried with the new one.
    pub fn has_untried_raw_pages(&mut self) -> bool {
        if self.core.signals.algorithm_changed.swap(false, SeqCst) {
            self.raw_retry = Some(Pass::recompress(Goal::Raw));
        }
        self.raw_retry.is_some()
    }

    /// Advances the pass that tries to compress the raw pages again. Returns false if no such pass is due.
    pub fn retry_raw(&mut self, pages: usize) -> bool {
        let mut pass = self
            .has_untried_raw_pages()
            .then(|| self.raw_retry.take())
            .flatten();
        let ran = self.run(&mut pass, pages);
        self.raw_retry = pass;
        ran
    }

    /// True if enough pages have changed since the last search for duplicates to justify another search.
    /// Only `auto` searches: the other algorithms promise that no page's cost depends on another page's bytes.
    pub fn is_merge_due(&self) -> bool {
        self.recompresses()
            && self.changes()
                >= self.merged_at + (self.core.counters.get(CounterId::Data) / 8).max(256)
    }

    pub fn start_merge(&mut self) -> Pass {
        self.merged_at = self.changes();
        Pass::Merge(Search::new(&self.core, &self.index))
    }

    pub fn flash_state(&self) -> pressure::FlashAvailability {
        let io = self.io(&self.core, false);
        match io.and_then(WriteContext::allowance) {
            Ok(_) => pressure::FlashAvailability::Ready,
            Err(FlashStop::Budget) => pressure::FlashAvailability::BudgetSpent,
            Err(FlashStop::Full | FlashStop::Failing) => pressure::FlashAvailability::Unavailable,
        }
    }

    /// Sends a discard for one empty flash segment. Returns false if it sent none.
    pub fn discard_segment(&mut self) -> bool {
        match (self.io(&self.core, false), &mut self.flash_writer) {
            (Ok(io), Some(writer)) => writer.discard_one(io),
            _ => false,
        }
    }

    fn spill(&mut self, spill: &mut Spill, over_budget: bool) -> Result<bool, FlashStop> {
        let io = self.io(&self.core, over_budget)?;
        let writer = self.flash_writer.as_mut().ok_or(FlashStop::Full)?;
        let outcome = spill.step(writer, io, &mut self.scratch);
        if outcome == Err(FlashStop::Failing) {
            self.flash_failed_at = Some(self.now);
        }
        outcome
    }

    fn io<'a>(&self, core: &'a Core, over_budget: bool) -> Result<WriteContext<'a>, FlashStop> {
        let flash = core.flash.as_ref().ok_or(FlashStop::Full)?;
        if self
            .flash_failed_at
            .is_some_and(|then| self.now.abs_diff(then) < PAUSE_AFTER_FLASH_ERROR)
        {
            return Err(FlashStop::Failing);
        }
        Ok(WriteContext {
            core,
            flash,
            day: self.now.as_secs() / DAY,
            over_budget,
        })
    }

    /// Returns the scratch memory to the kernel. Call this when there is no work left.
    pub fn release(&mut self) {
        if std::mem::take(&mut self.has_worked) {
            self.scratch.release();
            self.index.release();
            self.flash_writer.iter_mut().for_each(FlashWriter::release);
        }
    }
}
