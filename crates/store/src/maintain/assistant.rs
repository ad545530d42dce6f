//! Lets other threads do [tasks](Task) for the maintainer.
//!
//! An assistant works only within one of the maintainer's steps, so whatever pauses maintenance pauses it too.

use std::sync::{Arc, Condvar, Mutex, RwLock};

use denseram_linux::Unpoisoned;

use super::task::{Task, TaskOutcome};
use super::workspace::Workspace;
use crate::core::Core;
use crate::dictionaries::PreparedDictionary;

/// More assistants would mostly wait for the slowest of them, and for each other's locks.
pub const MOST_ASSISTANTS: usize = 7;

/// Works for a [`Maintainer`](super::Maintainer), on a thread that the store's owner provides.
#[derive(Clone)]
pub struct Assistant(Arc<Shared>);

struct Shared {
    core: Arc<Core>,
    /// Locked for as long as a task takes.
    desk: Mutex<Desk>,
    posted: Condvar,
    /// The maintainer's dictionary, which stays the same while any task is posted.
    dictionary: Arc<RwLock<PreparedDictionary>>,
}

struct Desk {
    workspace: Workspace,
    waiting: Option<Task>,
    outcome: TaskOutcome,
}

impl Assistant {
    pub(super) fn new(
        core: Arc<Core>,
        workspace: Workspace,
        dictionary: Arc<RwLock<PreparedDictionary>>,
    ) -> Self {
        let desk = Desk {
            workspace,
            waiting: None,
            outcome: TaskOutcome::default(),
        };
        Self(Arc::new(Shared {
            core,
            desk: desk.into(),
            posted: Condvar::new(),
            dictionary,
        }))
    }

    /// Does the tasks that the maintainer posts, and sleeps in between. It calls `on_waking` before each task.
    pub fn run(&self, on_waking: impl Fn()) -> ! {
        let mut desk = self.0.desk.lock().unpoisoned();
        loop {
            on_waking();
            self.work(&mut desk);
            desk = self.0.posted.wait(desk).unpoisoned();
        }
    }

    /// Does any posted task on this thread, unless the assistant is busy.
    #[cfg(test)]
    pub fn run_once(&self) {
        if let Ok(mut desk) = self.0.desk.try_lock() {
            self.work(&mut desk);
        }
    }

    pub(super) fn post(&self, task: Task) {
        self.0.desk.lock().unpoisoned().waiting = Some(task);
        self.0.posted.notify_one();
    }

    /// Waits for the posted task. If the assistant's thread has not started on the task, the caller does it.
    pub(super) fn collect(&self) -> TaskOutcome {
        let mut desk = self.0.desk.lock().unpoisoned();
        self.work(&mut desk);
        std::mem::take(&mut desk.outcome)
    }

    pub(super) fn release(&self) {
        self.0.desk.lock().unpoisoned().workspace.release();
    }

    fn work(&self, desk: &mut Desk) {
        if let Some(task) = desk.waiting.take() {
            let dictionary = self.0.dictionary.read().unpoisoned();
            desk.outcome = task.run(&self.0.core, &mut desk.workspace, dictionary.get());
        }
    }
}
