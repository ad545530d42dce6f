//! Runs the maintenance jobs that a user can request: `compact` and `writeback`.

use std::time::Duration;

use denseram_codec::zstd::Effort;

use super::age;
use super::context::{Context, Pass};
use super::goal::Goal;
use super::spill::{Spill, SpillSelection};
use crate::counters::{CounterId, PageKind};
use crate::flash::write_context::FlashStop;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Compress all data as densely as possible.
    Compact,
    /// Move the pages that have been unused for this long to flash.
    WriteBack(Duration),
}

/// How far a job has got, or how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobProgress {
    Thousandths(u32),
    Ended(Result<(), FlashStop>),
}

#[derive(Clone, Copy)]
enum RunningJobStage {
    Merge,
    RetryRaw,
    MakeWarm,
    /// Goes on with the stages of [`ROUND`].
    StartRound,
    MakeDifferences,
    /// Compacts the slabs if memory is low, so that the next recompression has room.
    MakeRoom,
    Recompress,
    /// Recompresses again, for the pages that earlier passes left hot or warm, as when memory ran out.
    RecompressRest,
    Spill,
    CompactSlabs,
    /// Starts another round, if the search for differences lacked room and later stages have freed some.
    RepeatRound,
    /// Counts the pages by age, and frees the dictionaries that no page needs.
    Scan,
}

impl Job {
    fn stages(self) -> &'static [RunningJobStage] {
        use RunningJobStage::*;
        match self {
            Self::Compact => &[Merge, RetryRaw, MakeRoom, MakeWarm, MakeRoom, StartRound],
            Self::WriteBack(_) => &[Scan, Spill, CompactSlabs, Scan],
        }
    }
}

/// The stages of [`Job::Compact`] that may be repeated.
const ROUND: &[RunningJobStage] = {
    use RunningJobStage::*;
    &[
        MakeDifferences,
        MakeRoom,
        Recompress,
        MakeRoom,
        RecompressRest,
        MakeRoom,
        RecompressRest,
        CompactSlabs,
        RepeatRound,
        Scan,
    ]
};

/// A job's progress. More work can turn up while the job runs, so each new estimate of the work covers only the
/// thousandths that are left. The progress therefore never falls.
#[derive(Default)]
struct Meter {
    /// The progress when the estimate was made.
    start: u32,
    /// The estimated number of pages to process. `done` counts those that have been processed.
    total: u64,
    done: u64,
}

impl Meter {
    fn expect(&mut self, pages: u64) {
        (self.start, self.total, self.done) = (self.thousandths(), pages, 0);
    }

    fn thousandths(&self) -> u32 {
        let left = u64::from(999 - self.start);
        self.start + (left * self.done.min(self.total) / self.total.max(1)) as u32
    }
}

pub struct RunningJob {
    job: Job,
    stages: &'static [RunningJobStage],
    pass: Option<Pass>,
    meter: Meter,
    /// The number of differences when the search was last repeated.
    repeated_at: Option<u64>,
    outcome: Result<(), FlashStop>,
    has_ended: bool,
}

impl RunningJob {
    pub fn new(job: Job) -> Self {
        Self {
            job,
            stages: job.stages(),
            pass: None,
            meter: Meter::default(),
            repeated_at: None,
            outcome: Ok(()),
            has_ended: false,
        }
    }

    pub fn progress(&self) -> JobProgress {
        match self.has_ended {
            true => JobProgress::Ended(self.outcome),
            false => JobProgress::Thousandths(self.meter.thousandths()),
        }
    }

    /// Does one step of the job. Returns false once the job has ended.
    pub fn step(&mut self, context: &mut Context, pages: usize) -> bool {
        while self.pass.is_none() {
            let Some(&stage) = self.stages.split_off_first() else {
                if !std::mem::replace(&mut self.has_ended, true) {
                    context.release();
                }
                return false;
            };
            self.pass = self.start(stage, context);
        }
        let Some(pass) = &mut self.pass else {
            return true;
        };
        let advanced = context.advance(pass, pages, false);
        match pass {
            Pass::Spill(spill) => self.meter.done = spill.sent,
            Pass::SimilaritySearch
            | Pass::Recompress {
                goal: Goal::Densest,
                ..
            } => {
                let pages = pages.saturating_mul(context.scratch.threads());
                self.meter.done = self.meter.done.saturating_add(pages as u64);
            }
            _ => {}
        }
        if advanced != Ok(true) {
            (self.pass, self.outcome) = (None, self.outcome.and(advanced.map(drop)));
        }
        true
    }

    fn start(&mut self, stage: RunningJobStage, context: &mut Context) -> Option<Pass> {
        let core = &context.core;
        let has_loose_pages = [PageKind::Hot, PageKind::Warm]
            .iter()
            .any(|&kind| core.counters.get(CounterId::Pages(kind)) > 0);
        Some(match (stage, self.job) {
            (RunningJobStage::Merge, _) => context.start_merge(),
            (RunningJobStage::RetryRaw, _) => Pass::recompress(Goal::Raw),
            (RunningJobStage::MakeWarm, _) => Pass::recompress(Goal::Hot(0)),
            (RunningJobStage::StartRound, _) => {
                self.stages = ROUND;
                return None;
            }
            (RunningJobStage::MakeDifferences, _) => {
                // Most pages are visited twice: once by the search, and once to be clustered.
                self.meter.expect(2 * core.counters.compressed_pages());
                context.start_similarity_search(0, Effort::Densest)
            }
            (RunningJobStage::MakeRoom, _) if !core.frames.room().is_low() => return None,
            (RunningJobStage::MakeRoom | RunningJobStage::CompactSlabs, _) => {
                context.start_compaction()
            }
            (RunningJobStage::RecompressRest, _) if !has_loose_pages => return None,
            (RunningJobStage::Recompress | RunningJobStage::RecompressRest, _) => {
                self.meter.expect(core.counters.compressed_pages());
                Pass::recompress(Goal::Densest)
            }
            (RunningJobStage::Spill, Job::WriteBack(idle)) => {
                self.meter
                    .expect(context.summary.at_least(age::after(idle)).into());
                Pass::Spill(Spill::new(SpillSelection::All(age::after(idle))))
            }
            (RunningJobStage::Spill, Job::Compact) => return None,
            (RunningJobStage::RepeatRound, _) => {
                self.repeat_round_if_cut_short(context);
                return None;
            }
            (RunningJobStage::Scan, _) => Pass::scan(false),
        })
    }

    /// After the first repeat, each round must add differences, so the job ends even while writes keep taking the room.
    fn repeat_round_if_cut_short(&mut self, context: &mut Context) {
        let counters = &context.core.counters;
        let differences = Some(counters.get(CounterId::Pages(PageKind::Difference)));
        if differences > self.repeated_at && context.search_may_resume() {
            (self.repeated_at, self.stages) = (differences, ROUND);
        }
    }
}
