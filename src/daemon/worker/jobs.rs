//! Tracks a user's job (`compact`, `writeback` or `check`) as it passes from the main thread to the helper
//! thread and to maintenance.

use std::sync::{Mutex, MutexGuard};

use crate::daemon::protocol::{CheckReport, Reply};
use crate::store::{FlashStop, Job, Maintainer, Progress, ReadReport};
use crate::sys::Unpoisoned;

/// How many finished jobs keep their results. A new job may be submitted before the previous job's client
/// has asked for its result.
const REMEMBERED: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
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
struct State {
    stage: Stage,
    ticket: u64,
    /// The ticket numbers and final stages of earlier jobs.
    earlier: [(u64, Stage); REMEMBERED],
}

/// The worker's jobs, of which only one runs at a time.
#[derive(Default)]
pub struct Jobs(Mutex<State>);

impl Jobs {
    pub fn submit(&self, job: Job) -> Reply {
        self.start(if job == Job::Compact {
            Stage::Training
        } else {
            Stage::Queued(job)
        })
    }

    pub fn submit_check(&self) -> Reply {
        self.start(Stage::Checking(0))
    }

    fn start(&self, first: Stage) -> Reply {
        let mut state = self.state();
        if !matches!(
            state.stage,
            Stage::None | Stage::Ended(_) | Stage::Checked(..)
        ) {
            return Reply::AskAgain;
        }
        let last = (state.ticket, state.stage);
        state.earlier[last.0 as usize % REMEMBERED] = last;
        // Tickets start from the process id, so that after a crash a client's old ticket matches no job of
        // the new worker.
        state.ticket = (state.ticket + 1).max(u64::from(std::process::id()) << 24);
        state.stage = first;
        Reply::Underway {
            ticket: state.ticket,
            thousandths: 0,
        }
    }

    pub fn progress(&self, ticket: u64) -> Reply {
        let state = self.state();
        let mut known = state
            .earlier
            .into_iter()
            .chain([(state.ticket, state.stage)]);
        let stage = known
            .rfind(|&(known, _)| known == ticket)
            .map_or(Stage::None, |(_, stage)| stage);
        match stage {
            Stage::None => Reply::AskAgain,
            Stage::Training | Stage::Queued(_) => Reply::Underway {
                ticket,
                thousandths: 0,
            },
            Stage::Checked(violation, report) => Reply::Checked(CheckReport {
                violation: violation.map(Into::into),
                pages: report.pages,
                unreadable_pages: report.unreadable,
                first_unreadable_offset: report.first_unreadable,
            }),
            Stage::Underway(thousandths) | Stage::Checking(thousandths) => Reply::Underway {
                ticket,
                thousandths,
            },
            Stage::Ended(Ok(())) => Reply::Done,
            Stage::Ended(Err(stop)) => Reply::Failed(format!(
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
        self.state().stage == Stage::Training
    }

    pub fn note_trained(&self) {
        self.state().stage = Stage::Queued(Job::Compact);
    }

    pub fn wants_check(&self) -> bool {
        matches!(self.state().stage, Stage::Checking(_))
    }

    pub fn note_checking(&self, thousandths: u32) {
        self.state().stage = Stage::Checking(thousandths);
    }

    pub fn note_checked(&self, violation: Option<&'static str>, report: ReadReport) {
        self.state().stage = Stage::Checked(violation, report);
    }

    /// Hands a queued job to the maintainer.
    pub fn deliver(&self, maintainer: &mut Maintainer) {
        let mut state = self.state();
        if let Stage::Queued(job) = state.stage {
            maintainer.begin(job);
            state.stage = Stage::Underway(0);
        }
    }

    /// Copies the running job's progress from the maintainer.
    pub fn follow(&self, maintainer: &Maintainer) {
        let mut state = self.state();
        if let Stage::Underway(_) = state.stage {
            state.stage = match maintainer.progress() {
                Progress::Thousandths(done) => Stage::Underway(done),
                Progress::Ended(outcome) => Stage::Ended(outcome),
            };
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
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
            Reply::Underway { ticket, .. } => ticket,
            other => panic!("{other:?}"),
        };
        let first = submit();
        assert!(matches!(jobs.submit(Job::Compact), Reply::AskAgain));
        jobs.state().stage = Stage::Ended(Ok(()));
        let second = submit();
        jobs.state().stage = Stage::Ended(Err(FlashStop::Full));
        submit();
        assert!(matches!(jobs.progress(first), Reply::Done));
        assert!(matches!(jobs.progress(second), Reply::Failed(_)));
        assert!(matches!(jobs.progress(first - 1), Reply::AskAgain));
    }
}
