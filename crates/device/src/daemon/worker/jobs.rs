//! Tracks a user's job (`compact`, `writeback` or `check`) as it passes from the main thread to the helper
//! thread and to maintenance.

use std::sync::{Mutex, MutexGuard};

use denseram_linux::Unpoisoned;
use denseram_store::{FlashStop, Job, JobProgress, Maintainer, ReadReport};

use crate::daemon::protocol::{CheckReport, ControlReply};

/// How many finished jobs keep their results. A new job may be submitted before the previous job's client
/// has asked for its result.
const REMEMBERED_JOBS: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum JobStage {
    #[default]
    None,
    /// `compact` first tries to train a better dictionary.
    Training,
    Queued(Job),
    /// Maintenance is running the job. The number is its progress in thousandths.
    Underway(u32),
    Ended(Result<(), FlashStop>),
    /// `check` is running, on the helper thread because it may wait for flash. The number is its progress
    /// in thousandths.
    Checking(u32),
    Checked(Option<&'static str>, ReadReport),
}

#[derive(Default)]
struct JobTable {
    stage: JobStage,
    ticket: u64,
    /// The ticket numbers and final stages of earlier jobs.
    earlier: [(u64, JobStage); REMEMBERED_JOBS],
}

/// The worker's jobs, of which only one runs at a time.
#[derive(Default)]
pub struct Jobs(Mutex<JobTable>);

impl Jobs {
    pub fn submit(&self, job: Job) -> ControlReply {
        self.start(if job == Job::Compact {
            JobStage::Training
        } else {
            JobStage::Queued(job)
        })
    }

    pub fn submit_check(&self) -> ControlReply {
        self.start(JobStage::Checking(0))
    }

    fn start(&self, first: JobStage) -> ControlReply {
        let mut state = self.state();
        if !matches!(
            state.stage,
            JobStage::None | JobStage::Ended(_) | JobStage::Checked(..)
        ) {
            return ControlReply::AskAgain;
        }
        let last = (state.ticket, state.stage);
        state.earlier[last.0 as usize % REMEMBERED_JOBS] = last;
        // Tickets start from the process id, so that after a crash a client's old ticket matches no job of
        // the new worker.
        state.ticket = (state.ticket + 1).max(u64::from(std::process::id()) << 24);
        state.stage = first;
        ControlReply::Underway {
            ticket: state.ticket,
            thousandths: 0,
        }
    }

    pub fn progress(&self, ticket: u64) -> ControlReply {
        let state = self.state();
        let mut known = state
            .earlier
            .into_iter()
            .chain([(state.ticket, state.stage)]);
        let stage = known
            .rfind(|&(known, _)| known == ticket)
            .map_or(JobStage::None, |(_, stage)| stage);
        match stage {
            JobStage::None => ControlReply::AskAgain,
            JobStage::Training | JobStage::Queued(_) => ControlReply::Underway {
                ticket,
                thousandths: 0,
            },
            JobStage::Checked(violation, report) => ControlReply::Checked(CheckReport {
                violation: violation.map(Into::into),
                pages: report.pages,
                unreadable_pages: report.unreadable,
                first_unreadable_offset: report.first_unreadable,
            }),
            JobStage::Underway(thousandths) | JobStage::Checking(thousandths) => {
                ControlReply::Underway {
                    ticket,
                    thousandths,
                }
            }
            JobStage::Ended(Ok(())) => ControlReply::Done,
            JobStage::Ended(Err(stop)) => ControlReply::Failed(format!(
                "the rest stays in RAM: {}",
                match stop {
                    FlashStop::Budget =>
                        "today's write budget is spent; `denseram set --write-budget` raises it",
                    FlashStop::Full => "the backing store is full",
                    FlashStop::Failing =>
                        "the backing store gives errors; `denseram status` shows which",
                }
            )),
        }
    }

    pub fn wants_training(&self) -> bool {
        self.state().stage == JobStage::Training
    }

    pub fn note_trained(&self) {
        self.state().stage = JobStage::Queued(Job::Compact);
    }

    pub fn wants_check(&self) -> bool {
        matches!(self.state().stage, JobStage::Checking(_))
    }

    pub fn note_checking(&self, thousandths: u32) {
        self.state().stage = JobStage::Checking(thousandths);
    }

    pub fn note_checked(&self, violation: Option<&'static str>, report: ReadReport) {
        self.state().stage = JobStage::Checked(violation, report);
    }

    /// Hands a queued job to the maintainer.
    pub fn deliver(&self, maintainer: &mut Maintainer) {
        let mut state = self.state();
        if let JobStage::Queued(job) = state.stage {
            maintainer.begin(job);
            state.stage = JobStage::Underway(0);
        }
    }

    /// Copies the running job's progress from the maintainer.
    pub fn follow(&self, maintainer: &Maintainer) {
        let mut state = self.state();
        if let JobStage::Underway(_) = state.stage {
            state.stage = match maintainer.progress() {
                JobProgress::Thousandths(done) => JobStage::Underway(done),
                JobProgress::Ended(outcome) => JobStage::Ended(outcome),
            };
        }
    }

    fn state(&self) -> MutexGuard<'_, JobTable> {
        self.0.lock().unpoisoned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_its_outcome_when_the_next_is_submitted_first() {
        let jobs = Jobs::default();
        let submit = || match jobs.submit(Job::Compact) {
            ControlReply::Underway { ticket, .. } => ticket,
            other => panic!("{other:?}"),
        };
        let first = submit();
        assert!(matches!(jobs.submit(Job::Compact), ControlReply::AskAgain));
        jobs.state().stage = JobStage::Ended(Ok(()));
        let second = submit();
        jobs.state().stage = JobStage::Ended(Err(FlashStop::Full));
        submit();
        assert!(matches!(jobs.progress(first), ControlReply::Done));
        assert!(matches!(jobs.progress(second), ControlReply::Failed(_)));
        assert!(matches!(jobs.progress(first - 1), ControlReply::AskAgain));
    }
}
