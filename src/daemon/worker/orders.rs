//! A user's order on its way from the control thread, through training, to maintenance.

use std::sync::{Mutex, MutexGuard};

use crate::daemon::protocol::Reply;
use crate::store::{Halt, Maintainer, Order, Progress};
use crate::sys::Unpoisoned;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    None,
    /// `compact` first tries for a better dictionary.
    Training,
    Posted(Order),
    Underway(u32),
    Ended(Result<(), Halt>),
}

#[derive(Default)]
struct State {
    stage: Stage,
    ticket: u64,
}

/// One order at a time.
#[derive(Default)]
pub struct Orders(Mutex<State>);

impl Orders {
    pub fn place(&self, order: Order) -> Reply {
        let mut state = self.state();
        if !matches!(state.stage, Stage::None | Stage::Ended(_)) {
            return Reply::AskAgain;
        }
        // Tickets of different workers differ, so none is mistaken for another's after a crash.
        state.ticket = (state.ticket + 1).max(u64::from(std::process::id()) << 24);
        state.stage = if order == Order::Compact {
            Stage::Training
        } else {
            Stage::Posted(order)
        };
        Reply::Underway {
            ticket: state.ticket,
            thousandths: 0,
        }
    }

    pub fn progress(&self, ticket: u64) -> Reply {
        let state = self.state();
        match state.stage {
            _ if ticket != state.ticket => Reply::AskAgain,
            Stage::None => Reply::AskAgain,
            Stage::Training | Stage::Posted(_) => Reply::Underway {
                ticket,
                thousandths: 0,
            },
            Stage::Underway(thousandths) => Reply::Underway {
                ticket,
                thousandths,
            },
            Stage::Ended(Ok(())) => Reply::Done,
            Stage::Ended(Err(halt)) => Reply::Failed(format!(
                "the rest stays in RAM: {}",
                match halt {
                    Halt::Budget =>
                        "today's write budget is spent; `denseram set --write-budget` raises it",
                    Halt::Full => "the backing store is full",
                    Halt::Failing =>
                        "the backing store gives errors; `denseram status` shows which",
                }
            )),
        }
    }

    pub fn wants_training(&self) -> bool {
        self.state().stage == Stage::Training
    }

    pub fn note_trained(&self) {
        self.state().stage = Stage::Posted(Order::Compact);
    }

    /// Hands a posted order to the maintainer.
    pub fn deliver(&self, maintainer: &mut Maintainer) {
        let mut state = self.state();
        if let Stage::Posted(order) = state.stage {
            maintainer.begin(order);
            state.stage = Stage::Underway(0);
        }
    }

    /// Takes note of how the maintainer is getting on.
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
