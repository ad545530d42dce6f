//! Maintenance: everything that makes a store denser, in small steps that its owner paces.
//!
//! It has four motives. *Relief* wins memory when there is too little, an *order* does what a
//! user asked for, *thinning* follows when much was freed, and *leisure* tidies what has gone idle.
//! Nothing here allocates.

pub mod age;
mod defragment;
mod leisure;
mod merge;
mod orders;
mod recompress;
mod relief;
mod spill;
mod squeeze;
mod thinning;
mod tools;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use self::age::Survey;
use self::leisure::Leisure;
use self::merge::{Index, Search};
use self::orders::Underway;
pub use self::orders::{Order, Progress};
use self::recompress::{Due, Goal};
use self::relief::Relief;
use self::spill::Spill;
use self::squeeze::Squeeze;
use self::thinning::Thinning;
use self::tools::Tools;
use super::Algorithm;
use super::core::Core;
use super::flash::collector::Collector;
use super::flash::ledger::DAY;
use super::flash::log::{Halt, Log, Session};
use super::table::WINDOW;
use super::tally::Count;
use super::training::Trainer;

/// How long a backing store that gave an error is left alone.
const PAUSE_AFTER_ERROR: u64 = 2;
/// Marks are gathered for this long, so that a stream of frees costs few sweeps.
const SWEEP_DELAY: Duration = Duration::from_millis(200);
/// Seconds between surveys grow by one for each of this many pages.
const PAGES_PER_SURVEY_SECOND: u64 = 1 << 20;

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
    shop: Workshop,
    relief: Relief,
    thinning: Thinning,
    leisure: Leisure,
    order: Option<Underway>,
    /// `None` where the owner trains dictionaries in some other way.
    trainer: Option<Trainer>,
    last_sweep: Duration,
    /// While set, leisure is put off and all else goes on.
    pub(crate) resting: bool,
}

/// A walk over the table that can stop after any step.
enum Pass {
    Recompress { goal: Goal, next: u32 },
    Squeeze(Squeeze),
    Merge(Search),
    Spill(Spill),
}

/// What the motives share.
struct Workshop {
    core: Arc<Core>,
    tools: Tools,
    index: Index,
    log: Option<(Log, Collector)>,
    /// The walk that tries raw pages again after a change of algorithm.
    raw_retry: Option<Pass>,
    /// The time of this call, in seconds since 1970.
    second: u64,
    survey: Survey,
    surveyed_at: u64,
    surveys: u64,
    /// The least that slabs have wasted since they were last compacted.
    waste_floor: u64,
    /// The count of changes at which the last search for duplicates began.
    merged_at: u64,
    flash_paused_until: u64,
    /// Whether the scratch memory has been touched since it was given back.
    has_worked: bool,
}

impl Maintainer {
    pub(super) fn new(core: Arc<Core>, trainer: Option<Trainer>) -> io::Result<Self> {
        // Whatever an earlier process left has not been surveyed.
        core.signals.active.store(true, SeqCst);
        let shop = Workshop {
            tools: Tools::new(&core)?,
            index: Index::new(&core)?,
            log: match &core.flash {
                Some(flash) => Some((Log::new(flash)?, Collector::new(flash)?)),
                None => None,
            },
            raw_retry: None,
            second: 0,
            survey: Survey::default(),
            surveyed_at: 0,
            surveys: 0,
            waste_floor: 0,
            merged_at: 0,
            flash_paused_until: 0,
            has_worked: false,
            core,
        };
        Ok(Self {
            shop,
            relief: Relief::default(),
            thinning: Thinning::default(),
            leisure: Leisure::default(),
            order: None,
            trainer,
            last_sweep: Duration::ZERO,
            resting: false,
        })
    }

    /// Does about `budget` pages' worth of whatever is due at `now`: training a dictionary,
    /// recompressing idle pages, merging duplicates, and giving memory back to the kernel.
    ///
    /// The store reads no clock, so `now` may be a simulated time.
    pub fn maintain(&mut self, now: SystemTime, budget: usize) -> Next {
        let now = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        self.shop.second = now.as_secs();
        if let Some(trainer) = &mut self.trainer
            && trainer.is_due()
        {
            trainer.train_here();
        }
        let sweep_in = self.sweep(now);
        self.shop.grow_older();
        let next = if self.relief.step(&mut self.shop, budget)
            || self.step_order(budget)
            || self.thinning.step(&mut self.shop, budget)
        {
            Next::Now
        } else if self.resting
            || self.shop.retry_raw(budget)
            || self.leisure.step(&mut self.shop, budget)
        {
            Next::Soon
        } else {
            // A store under load will need its scratch memory again in a moment.
            if !self.shop.core.signals.active.load(SeqCst) {
                self.shop.release();
            }
            let until = |second| Duration::from_secs(second).saturating_sub(now);
            let appointments = [
                self.shop.next_survey().map(until),
                self.leisure.appointment().map(until),
                sweep_in,
            ];
            appointments
                .into_iter()
                .flatten()
                .min()
                .map_or(Next::Idle, Next::After)
        };
        if !self.shop.core.frames.has_reserve() {
            self.shop.core.frames.give_back();
        }
        next
    }

    /// Makes everything as dense as it gets, now. It takes about 20 seconds a gibibyte.
    pub fn compact(&mut self) {
        if let Some(trainer) = &mut self.trainer
            && trainer.is_worth_a_try()
        {
            trainer.train_here();
        }
        self.begin(Order::Compact);
        while self.step_order(usize::MAX) {}
        self.order = None;
        self.shop.release();
        self.shop.core.frames.give_back();
    }

    /// Starts on an order in place of any other. [`maintain`](Self::maintain) carries it out.
    pub(crate) fn begin(&mut self, order: Order) {
        self.order = Some(Underway::new(order));
    }

    pub(crate) fn progress(&self) -> Progress {
        self.order
            .as_ref()
            .map_or(Progress::Ended(Ok(())), Underway::progress)
    }

    fn step_order(&mut self, budget: usize) -> bool {
        self.order
            .as_mut()
            .is_some_and(|order| order.step(&mut self.shop, budget))
    }

    /// Sweeps dead slots, or says how soon it will.
    fn sweep(&mut self, now: Duration) -> Option<Duration> {
        let core = &self.shop.core;
        let dead = core.dead.as_ref().filter(|dead| dead.is_pending())?;
        let waited = now.abs_diff(self.last_sweep);
        let delay = if core.frames.is_tight() {
            SWEEP_DELAY / 8
        } else {
            SWEEP_DELAY
        };
        if waited < delay && core.frames.has_room() {
            return Some(delay - waited);
        }
        self.last_sweep = now;
        dead.sweep(core);
        core.signals.active.store(true, SeqCst);
        None
    }
}

impl Workshop {
    fn changes(&self) -> u64 {
        self.core.tally.get(Count::Changes)
    }

    fn recompresses(&self) -> bool {
        self.core.algorithm() == Algorithm::Auto
    }

    fn next_survey(&self) -> Option<u64> {
        let youngest = if self.core.signals.active.load(SeqCst) {
            0
        } else {
            self.survey.youngest?
        };
        let pause = self.core.tally.get(Count::Data) / PAGES_PER_SURVEY_SECOND;
        Some(age::next_birthday(youngest, self.surveyed_at + pause))
    }

    fn grow_older(&mut self) {
        // A clock that was set back must not stop the ageing until it has caught up.
        self.surveyed_at = self.surveyed_at.min(self.second);
        if self.next_survey().is_some_and(|due| due <= self.second) {
            self.core.signals.active.store(false, SeqCst);
            let (last, second) = (
                std::mem::replace(&mut self.surveyed_at, self.second),
                self.second,
            );
            self.take_survey(|age| age::next_birthday(age, last) <= second);
        }
    }

    fn take_survey(&mut self, grows: impl Fn(u8) -> bool) {
        let (recompresses, outdated) = (
            self.recompresses(),
            recompress::outdated_dictionaries(&self.core),
        );
        self.survey = age::survey(&self.core, grows, |slots| {
            recompresses && Due::among(slots, Goal::Idle, outdated).any()
        });
        self.surveys += 1;
    }

    /// Compacts the slabs if they waste `threshold` bytes more than they must.
    fn defragment_above(&mut self, threshold: u64) -> bool {
        let waste = self.core.slabs.waste();
        self.waste_floor = self.waste_floor.min(waste);
        let worthwhile = waste - self.waste_floor > threshold;
        if worthwhile {
            self.defragment();
        }
        worthwhile
    }

    /// Compacts the slabs of a store that is not short of memory, if that is worth a walk.
    fn defragment_if_sparse(&mut self) {
        self.defragment_above((self.core.frames.used_bytes() / 16).max(256 << 10));
    }

    fn defragment(&mut self) {
        self.has_worked = true;
        let mut waste = self.core.slabs.waste();
        // The frames that one walk frees let the next move what had no room.
        loop {
            let moved_all = defragment::run(&self.core, &mut self.tools);
            let before = std::mem::replace(&mut waste, self.core.slabs.waste());
            if moved_all || waste + waste / 64 >= before {
                break;
            }
        }
        self.waste_floor = waste;
    }

    /// Takes the walk over raw pages further. False if none is due.
    fn retry_raw(&mut self, budget: usize) -> bool {
        if self.core.signals.algorithm_changed.swap(false, SeqCst) {
            self.raw_retry = Some(Pass::Recompress {
                goal: Goal::Raw,
                next: 0,
            });
        }
        let Some(mut pass) = self.raw_retry.take() else {
            return false;
        };
        if self.advance(&mut pass, budget, false) == Ok(true) {
            self.raw_retry = Some(pass);
        }
        true
    }

    /// A search for duplicates, if enough has changed since the last one to pay for it.
    fn search_if_due(&mut self) -> Option<Pass> {
        let enough = (self.core.tally.get(Count::Data) / 8).max(256);
        (self.changes() >= self.merged_at + enough).then(|| self.search())
    }

    fn search(&mut self) -> Pass {
        self.merged_at = self.changes();
        Pass::Merge(Search::new(&self.core, &self.index))
    }

    /// Takes `pass` further by `budget` pages, or by one batch for flash. False at its end.
    fn advance(&mut self, pass: &mut Pass, budget: usize, over_budget: bool) -> Result<bool, Halt> {
        self.has_worked = true;
        let (core, mut work) = (&*self.core, 0);
        while work < budget.max(1) {
            let done = match pass {
                Pass::Recompress { .. } | Pass::Squeeze(_) if !self.recompresses() => None,
                Pass::Squeeze(squeeze) => squeeze.step(core, &mut self.tools),
                Pass::Recompress { goal, next } => core.table.next_present(*next).map(|first| {
                    *next = first + WINDOW;
                    1 + recompress::window(core, &mut self.tools, first, *goal)
                }),
                Pass::Merge(search) => search.step(core, &mut self.tools, &mut self.index),
                Pass::Spill(spill) => return self.spill(spill, over_budget),
            };
            let Some(done) = done else { return Ok(false) };
            work += done;
        }
        Ok(true)
    }

    fn spill(&mut self, spill: &mut Spill, over_budget: bool) -> Result<bool, Halt> {
        let (Some(flash), Some(log)) = (&self.core.flash, &mut self.log) else {
            return Err(Halt::Full);
        };
        if (self.second..=self.second + PAUSE_AFTER_ERROR)
            .contains(&self.flash_paused_until.wrapping_sub(1))
        {
            return Err(Halt::Failing);
        }
        let session = Session {
            core: &self.core,
            flash,
            day: self.second / DAY,
            over_budget,
        };
        let outcome = spill.step(log, session, &mut self.tools);
        if outcome == Err(Halt::Failing) {
            self.flash_paused_until = self.second + PAUSE_AFTER_ERROR;
        }
        outcome
    }

    /// Discards one emptied flash segment. False if there is none.
    fn discard_segment(&mut self) -> bool {
        let (Some(flash), Some((log, _))) = (&self.core.flash, &mut self.log) else {
            return false;
        };
        log.discard_one(Session {
            core: &self.core,
            flash,
            day: self.second / DAY,
            over_budget: false,
        })
    }

    /// Gives scratch memory back, once there is nothing to do.
    fn release(&mut self) {
        if !std::mem::take(&mut self.has_worked) {
            return;
        }
        self.tools.release();
        self.index.release();
        if let Some((log, collector)) = &mut self.log {
            log.release();
            collector.release();
        }
    }
}
