//! Maintenance: everything that makes a store denser, in steps that its owner paces.
//!
//! It works for the first of four reasons that applies. [`reclaim`] wins memory when there is too
//! little, [`jobs`] do what a user asked for, [`repack`] follows when much was freed, and [`idle`]
//! tidies what has not been used for a while. Nothing here allocates, and the work of one step does
//! not depend on the store's size.

pub mod age;
mod compaction;
mod context;
mod for_room;
mod idle;
mod jobs;
mod merge;
mod reclaim;
mod recompress;
mod repack;
mod scratch;
mod spill;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use self::context::{Context, Pass};
use self::idle::Idle;
use self::jobs::RunningJob;
pub use self::jobs::{Job, Progress};
pub use self::merge::Index;
use self::reclaim::Reclaim;
use self::repack::Repack;
pub use self::scratch::Scratch;
use super::core::Core;
use super::training::Trainer;
use crate::sys::Unpoisoned;

/// When to call [`Maintainer::maintain`] again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// At once: memory is short, or much of it can be given back.
    Now,
    /// When there is time to spare.
    Soon,
    /// After this long, or sooner if the store is used.
    After(Duration),
    /// Only once the store has been used again.
    Idle,
}

/// Does a [`Store`](super::Store)'s background work on the caller's thread.
pub struct Maintainer {
    context: Context,
    reclaim: Reclaim,
    job: Option<RunningJob>,
    repack: Repack,
    idle: Idle,
    /// `None` where the owner trains dictionaries in some other way.
    pub(super) trainer: Option<Trainer>,
    swept_at: Duration,
    /// While set, recompression that can wait is put off and all else goes on.
    pub(crate) throttled: bool,
}

impl Maintainer {
    pub(super) fn new(core: Arc<Core>, trainer: Option<Trainer>) -> io::Result<Self> {
        // Whatever an earlier process left has not been scanned.
        core.signals.active.store(true, SeqCst);
        Ok(Self {
            context: Context::new(core)?,
            reclaim: Reclaim::default(),
            job: None,
            repack: Repack::default(),
            idle: Idle::default(),
            trainer,
            swept_at: Duration::ZERO,
            throttled: false,
        })
    }

    /// Does about `pages` pages' worth of whatever is due at `now`: recompressing idle pages,
    /// merging duplicates, and giving memory back to the kernel. Now and then a call trains a
    /// dictionary instead, which takes up to half a second whatever the store's size.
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
        // With a reserve, the thread that refills it does this.
        let has_surplus = !core.frames.has_reserve() && core.frames.release_surplus();
        if has_surplus { Next::Now } else { next }
    }

    /// Makes everything as dense as it gets, now. It takes about a minute a gibibyte.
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

    /// Starts a job in place of any other. [`maintain`](Self::maintain) carries it out.
    pub(crate) fn begin(&mut self, job: Job) {
        self.job = Some(RunningJob::new(job));
    }

    pub(crate) fn progress(&self) -> Progress {
        self.job
            .as_ref()
            .map_or(Progress::Ended(Ok(())), RunningJob::progress)
    }

    fn step(&mut self, pages: usize) -> Next {
        // Dead slots come first, so that no write is refused for their sake.
        let sweep_in = self.sweep();
        if sweep_in == Some(Duration::ZERO) {
            return Next::Now;
        }
        let context = &mut self.context;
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
            || self.idle.step(context, pages)
        {
            return Next::Soon;
        }
        // A store under load will need its scratch memory again in a moment.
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

    /// Takes the sweep of dead slots a step further if it is due, and says how soon the next is.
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
        if dead.sweep(core) {
            return Some(Duration::ZERO);
        }
        self.swept_at = *now;
        None
    }
}
