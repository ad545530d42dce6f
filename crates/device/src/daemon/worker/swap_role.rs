//! The role of a swap device, which hands the worker's hooks to the swap crate's [`Guard`].

use std::sync::Arc;

use anyhow::Context;
use denseram_block::Activity;
use denseram_linux::memory::{self, SharedMemory};
use denseram_linux::{pacing, process};
use denseram_store::Store;
use denseram_store::pressure::Verdict;
use denseram_swap::scheduling::{SERVING_PRIORITY, Scheduler};
use denseram_swap::{Guard, GuardParts, Requests};

use super::monitor::Monitor;
use super::role::Role;
use crate::daemon::apart::PROGRAM;
use crate::daemon::record::Record;

/// The bytes of heap that a swap worker keeps for control messages and for starting processes.
const HEAP_BYTES: usize = 192 << 10;

/// Locks a starting worker in RAM, except for the shared `segments`, which are pinned already.
pub fn lock_in_ram<'a>(
    segments: impl Iterator<Item = &'a SharedMemory> + Clone,
) -> anyhow::Result<()> {
    // Allocate in small steps, and wait for the supplier between them. A worker that outran the supplier
    // would be put to sleep by the kernel for a second each time.
    pacing::wait();
    memory::lock_process(segments).context("cannot lock the worker in RAM")?;
    pacing::wait();
    memory::fix_heap_size(2 * HEAP_BYTES);
    Ok(())
}

pub struct SwapRole {
    name: String,
    guard: Arc<Guard>,
    scheduler: Arc<Scheduler>,
    monitor: Arc<Monitor>,
}

impl SwapRole {
    /// Starts the watchdog's threads. See [`Guard::new`] for `holds_reply_pages`.
    pub fn start(
        record: &Record,
        parts: GuardParts,
        holds_reply_pages: bool,
        monitor: Arc<Monitor>,
        activity: Arc<Activity>,
    ) -> anyhow::Result<Self> {
        let scheduler = parts.scheduler.clone();
        let guard = Guard::new(parts, holds_reply_pages)?;
        // A command must get its answer too, even if a real-time program starves our threads.
        activity.watch(process::inherited(record.fds.control)?)?;
        guard.start_watchdog(ServedRequests(activity))?;
        Ok(Self {
            name: record.name.clone(),
            guard,
            scheduler,
            monitor,
        })
    }
}

impl Role for SwapRole {
    fn refill_thread(&self, _: Store) -> Box<dyn FnOnce() + Send> {
        Box::new(self.guard.refill_thread())
    }

    fn prepare_serving_thread(&self) {
        self.scheduler.set_priority(SERVING_PRIORITY);
    }

    fn before_serving(&self) {
        pacing::end();
        memory::fix_heap_size(HEAP_BYTES);
        self.monitor.publish_worker_bytes();
    }

    fn before_maintenance_step(&self) -> bool {
        self.monitor
            .set_victim_is_dying(self.guard.victim_is_dying());
        self.guard.before_maintenance_step()
    }

    fn before_assistant_task(&self) {
        self.guard.before_assistant_task();
    }

    fn note_verdict(&self, verdict: Verdict) {
        self.guard.note_verdict(verdict);
    }

    fn do_blocking_work(&self, start_process: &mut dyn FnMut(&[&str])) {
        // If the process does not start, the next refused writes cause another attempt.
        self.guard
            .follow_up_kills(|| start_process(&[PROGRAM, "relieve-cgroup", &self.name]));
    }

    fn serves_reclaim(&self) -> bool {
        true
    }
}

struct ServedRequests(Arc<Activity>);

impl Requests for ServedRequests {
    fn wait(&self) {
        self.0.wait();
    }

    fn is_awake(&self) -> bool {
        self.0.is_awake()
    }

    fn reply(&self) -> Option<u32> {
        self.0.reply()
    }
}
