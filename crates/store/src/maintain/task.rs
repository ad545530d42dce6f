//! The work on one window, which the maintainer or any of its assistants can do.

use denseram_codec::dictionary::EncodingDictionary;

use super::goal::Goal;
use super::recompress::{Recompressed, WindowRecompression};
use super::searcher::{Searcher, WindowSearch};
use super::shared_slots::SharedSlots;
use super::work::PAGE_WORK;
use super::workspace::Workspace;
use crate::core::Core;

#[derive(Clone, Copy)]
pub enum Task {
    Recompress(WindowRecompression),
    Search(WindowSearch),
}

/// What one or more tasks did.
#[derive(Default)]
pub struct TaskOutcome {
    /// The work done, in window visits.
    pub work: usize,
    pub recompressed: Recompressed,
    /// After a search, the place at which the next search for a free shared slot should start.
    pub free_slots: Option<SharedSlots>,
}

impl Task {
    /// `None` if the window at `first` has no page that is due for `goal`.
    pub fn recompress(core: &Core, first: u32, goal: Goal) -> Option<Self> {
        WindowRecompression::of(core, first, goal).map(Self::Recompress)
    }

    pub fn run(
        self,
        core: &Core,
        workspace: &mut Workspace,
        dictionary: &EncodingDictionary,
    ) -> TaskOutcome {
        let mut outcome = TaskOutcome::default();
        let recompression = match self {
            Self::Recompress(recompression) => Some(recompression),
            Self::Search(search) => {
                outcome.free_slots = Some(Searcher::new(core, workspace, dictionary).run(search));
                outcome.work = PAGE_WORK * search.pages();
                // A page that has left a cluster frees nothing until the cluster is rebuilt.
                search
                    .tried_window()
                    .and_then(|first| WindowRecompression::of(core, first, Goal::HalfDead))
            }
        };
        if let Some(recompression) = recompression {
            outcome.recompressed = recompression.run(core, workspace, dictionary);
            outcome.work += PAGE_WORK * outcome.recompressed.pages;
        }
        outcome
    }
}

impl TaskOutcome {
    pub fn add(&mut self, other: Self) {
        self.work += other.work;
        self.recompressed.pages += other.recompressed.pages;
        self.recompressed.bytes_before += other.recompressed.bytes_before;
        self.recompressed.bytes_after += other.recompressed.bytes_after;
        self.free_slots = self.free_slots.max(other.free_slots);
    }
}
