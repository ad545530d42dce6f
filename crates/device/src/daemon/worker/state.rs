//! The state that all of the worker's threads share.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use denseram_block::IoStats;
use denseram_linux::waker::Waker;
use denseram_linux::{Unpoisoned, process};
use denseram_store::Store;
use denseram_swap::probe::ProbeBitmap;
use denseram_swap::scheduling::Scheduler;

use super::backlog::Backlog;
use super::jobs::Jobs;
use super::monitor::Monitor;
use super::role::Role;
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::record::Record;
use crate::daemon::shared_state::SharedState;

/// The pause between two attempts to start a keeper, or two checks that there is one.
pub const KEEPER_RETRY: Duration = Duration::from_millis(200);

pub struct WorkerState {
    pub record: Record,
    pub state: SharedState,
    /// A pidfd of the current keeper.
    pub keeper: Mutex<Arc<OwnedFd>>,
    pub store: Store,
    pub io_stats: Arc<IoStats>,
    pub scheduler: Arc<Scheduler>,
    pub plan: MemoryPlan,
    pub monitor: Arc<Monitor>,
    pub role: Box<dyn Role>,
    pub jobs: Jobs,
    /// Makes the helper thread check for a job, and whether training is due.
    pub helper: Arc<Waker>,
    /// True if maintenance has last found a CPU idle, so that training can use it.
    pub has_idle_cpu: AtomicBool,
    pub backlog: Backlog,
    pub marks: Option<Arc<ProbeBitmap>>,
    /// The number of writes that were refused for lack of room.
    pub refusals: AtomicU64,
}

impl WorkerState {
    pub fn keeper(&self) -> Arc<OwnedFd> {
        self.keeper.lock().unpoisoned().clone()
    }

    /// Exits this worker, but only once a keeper is alive to start the next one.
    pub fn restart(&self) -> ! {
        while process::has_ended(&self.keeper()) {
            std::thread::sleep(KEEPER_RETRY);
        }
        process::exit(0)
    }

    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> anyhow::Result<()> {
        let device = self.clone();
        process::start_thread(name, move || work(&device))?;
        Ok(())
    }
}
