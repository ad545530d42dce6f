//! Maintenance: the background work that reduces a store's memory. It runs in small steps, and the store's
//! owner decides when.
//!
//! There are four tasks, in order of priority. [`reclaim`] frees memory when there is too little. [`jobs`]
//! does what a user asked for. [`repack`] runs after many pages were freed. [`idle`] handles pages that have
//! been unused for a while.
//!
//! Apart from training a dictionary, maintenance does not allocate. The work in one step does not grow with
//! the store's size.

pub mod age;
mod assistant;
mod compaction;
mod context;
pub mod dense_writes;
mod for_room;
mod goal;
mod idle;
mod jobs;
mod merge;
mod next;
mod reclaim;
mod recompress;
mod repack;
mod scan;
mod scratch;
mod searcher;
mod shared_slots;
mod similar;
mod spill;
mod task;
mod work;
mod workspace;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use denseram_linux::Unpoisoned;

pub use self::assistant::{Assistant, MOST_ASSISTANTS};
use self::context::Context;
use self::dense_writes::DenseWrites;
use self::idle::Idle;
use self::jobs::RunningJob;
pub use self::jobs::{Job, JobProgress};
pub use self::merge::DuplicateIndex;
pub use self::next::Next;
use self::reclaim::Reclaimer;
use self::repack::Repack;
pub use self::scratch::Scratch;
use super::core::Core;
use super::training::Trainer;

/// Does a [`Store`](super::Store)'s background work on the caller's thread.
pub struct Maintainer {
    context: Context,
    dense_writes: DenseWrites,
    reclaim: Reclaimer,
    job: Option<RunningJob>,
    repack: Repack,
    idle: Idle,
    /// `None` if the store's owner trains the dictionaries itself.
    pub(super) trainer: Option<Trainer>,
    swept_at: Duration,
    /// While true, recompression that is not urgent is postponed. Urgent work continues.
    #[doc(hidden)]
    pub throttled: bool,
}

impl Maintainer {
    pub(super) fn new(core: Arc<Core>, trainer: Option<Trainer>) -> io::Result<Self> {
        // Force a scan, because this process has not yet seen the pages that an earlier one left.
        core.signals.active.store(true, SeqCst);
        Ok(Self {
            context: Context::new(core)?,
            dense_writes: DenseWrites::default(),
            reclaim: Reclaimer::default(),
            job: None,
            repack: Repack::default(),
            idle: Idle::default(),
            trainer,
            swept_at: Duration::ZERO,
            throttled: false,
        })
    }

    /// Does about `pages` pages' worth of the work that is due at `now`. That work is recompressing idle
    /// pages, merging duplicates, storing similar pages as differences, and returning memory to the kernel. Occasionally a call also trains a
    /// dictionary, which takes up to half a second for a store of any size.
    ///
    /// The store reads no clock, so `now` may be a simulated time.
    pub fn maintain(&mut self, now: SystemTime, pages: usize) -> Next {
        if let Some(trainer) = &mut self.trainer
            && trainer.is_due(!self.throttled)
        {
            trainer.train_here();
        }
        let core = self.context.core.clone();
        let _unpaused = core.maintenance_quiesce.lock().unpoisoned();
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH);
        self.context.set_time(since_1970.unwrap_or_default());
        let next = self.step(pages);
        // If the store has a reserve, the refill thread releases the surplus frames instead.
        let has_surplus = !core.frames.has_reserve() && core.frames.release_surplus();
        if has_surplus { Next::Now } else { next }
    }

    /// Compresses all data as densely as possible, and returns when that is done. It takes about a minute for
    /// each GiB of data.
    pub fn compact(&mut self) {
        if let Some(trainer) = &mut self.trainer
            && trainer.is_worth_a_try()
        {
            trainer.train_here();
        }
        let core = self.context.core.clone();
        let _unpaused = core.maintenance_quiesce.lock().unpoisoned();
        let mut job = RunningJob::new(Job::Compact);
        while job.step(&mut self.context, usize::MAX) {}
        while core.frames.release_surplus() {}
    }

    /// Adds an assistant, which the caller must run on a thread of its own.
    #[doc(hidden)]
    pub fn add_assistant(&mut self) -> io::Result<Assistant> {
        self.context
            .scratch
            .add_assistant(self.context.core.clone())
    }

    /// Says how many CPUs have nothing to do. The next steps use at most that many assistants.
    #[doc(hidden)]
    pub fn set_idle_cpus(&mut self, count: usize) {
        self.context.scratch.idle_cpus = count;
    }

    /// Starts `job`, replacing any job in progress. Calls of [`maintain`](Self::maintain) carry it out.
    #[doc(hidden)]
    pub fn begin(&mut self, job: Job) {
        self.job = Some(RunningJob::new(job));
    }

    #[doc(hidden)]
    pub fn progress(&self) -> JobProgress {
        self.job
            .as_ref()
            .map_or(JobProgress::Ended(Ok(())), RunningJob::progress)
    }

    fn step(&mut self, pages: usize) -> Next {
        // Sweep dead pages first, so that no write is refused while dead pages hold memory.
        let sweep_in = self.sweep();
        if sweep_in == Some(Duration::ZERO) {
            return Next::Now;
        }
        let context = &mut self.context;
        self.dense_writes.update(&context.core);
        context.check_similarity_search();
        let is_scanning = context.age_pages(pages);
        let reclaim = self.reclaim.step(context, pages, self.throttled);
        if reclaim == Some(Next::Now)
            || context.continue_compaction(pages)
            || self
                .job
                .as_mut()
                .is_some_and(|job| job.step(context, pages))
            || self.repack.step(context, pages)
        {
            return Next::Now;
        }
        if is_scanning
            || reclaim.is_some()
            || self.throttled
            || context.retry_raw(pages)
            || context.continue_similarity_search(pages)
            || self.idle.step(context, pages)
        {
            return Next::Soon;
        }
        // Keep the scratch memory while the store is in use, because it will be needed again soon.
        if !context.core.signals.active.load(SeqCst) {
            context.release();
        }
        let until = |second| Duration::from_secs(second).saturating_sub(context.now);
        let timers = [
            context.next_scan().map(until),
            self.idle.timer().map(until),
            sweep_in,
        ];
        timers
            .into_iter()
            .flatten()
            .min()
            .map_or(Next::Idle, Next::After)
    }

    /// Runs one step of the sweep of dead pages, if that is due. Returns the delay until the next step,
    /// or `None` if nothing is left to sweep.
    fn sweep(&mut self) -> Option<Duration> {
        let Context { core, now, .. } = &self.context;
        let dead = core.dead.as_ref().filter(|dead| dead.is_pending())?;
        let left = core
            .frames
            .room()
            .sweep_delay()
            .saturating_sub(now.abs_diff(self.swept_at));
        if !left.is_zero() {
            return Some(left);
        }
        core.signals.active.store(true, SeqCst);
        if core.sweep(dead) {
            return Some(Duration::ZERO);
        }
        self.swept_at = *now;
        None
    }
}
