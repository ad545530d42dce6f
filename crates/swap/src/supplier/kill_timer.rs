//! The supplier's second thread, which starts the OOM killer when a worker cannot be restarted.
//!
//! While no worker serves, a system call that finds no free page never returns, and almost any call may need
//! one. So the keeper and the supplier's main thread may both be stuck. This thread uses only descriptors that
//! are already open. It notices the worker's end by itself, and then kills *unless* the main thread keeps
//! reporting that there is memory.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use denseram_linux::Unpoisoned;
use denseram_linux::process::{self, has_ended};
use rustix::event::PollFlags;

use super::host::SupplierHost;
use super::orders::{Orders, SupplierOrder, WhenExhausted};
use crate::oom::{self, SwapDevice};
use crate::scheduling::SUPPLYING_PRIORITY;
use crate::tuning::{
    BETWEEN_KILLS, KILL_AFTER_WITHOUT_WORKER, OVERRULE_KEEPER_AFTER, PLENTY_ABOVE,
};
use crate::watermarks;

/// The timer counts these ticks and not clock time, so that a suspend does not count as waiting.
const TICK: Duration = Duration::from_millis(100);

struct WatchedWorker {
    pid: u64,
    /// A pidfd, or `None` once the worker has ended.
    process: Option<OwnedFd>,
}

pub(super) struct KillTimer {
    device: Arc<dyn SwapDevice>,
    host: Arc<dyn SupplierHost>,
    orders: Arc<Orders>,
    /// A worker on its way from the main thread to the timer's thread.
    next_worker: Mutex<Option<WatchedWorker>>,
    /// With this much free RAM, no thread can be waiting for a page.
    plenty_bytes: u64,
    has_memory: AtomicBool,
    has_killed: AtomicBool,
}

impl KillTimer {
    pub fn new(
        device: Arc<dyn SwapDevice>,
        host: Arc<dyn SupplierHost>,
        orders: Arc<Orders>,
    ) -> Self {
        // The first call opens a file, which the timer's thread must not have to do.
        watermarks::free_ram();
        Self {
            device,
            host,
            orders,
            next_worker: Mutex::default(),
            plenty_bytes: denseram_size::total_ram() / PLENTY_ABOVE,
            has_memory: false.into(),
            has_killed: false.into(),
        }
    }

    /// Starts the wait for a kill afresh, because real-time threads can get memory.
    pub fn note_memory(&self) {
        self.has_memory.store(true, SeqCst);
    }

    /// True if the OOM killer was started since the last call.
    pub fn take_kill(&self) -> bool {
        self.has_killed.swap(false, SeqCst)
    }

    /// Has the timer watch the current worker. This call allocates.
    pub fn watch_worker(&self) {
        let pid = self.host.worker_pid();
        let process = process::watch(pid);
        *self.next_worker.lock().unpoisoned() = Some(WatchedWorker { pid, process });
        self.orders.wakes_timer.wake();
    }

    /// The thread's main function.
    pub fn run(&self) {
        process::set_real_time(SUPPLYING_PRIORITY);
        let mut worker: Option<WatchedWorker> = None;
        loop {
            self.count_down();
            worker = self.next_worker.lock().unpoisoned().take().or(worker);
            if let Some(WatchedWorker { pid, process }) = &mut worker {
                process.take_if(|process| has_ended(process));
                if process.is_none() {
                    self.order_room_to_replace(*pid);
                }
            }
            let process = worker.as_ref().and_then(|it| it.process.as_ref());
            let end = process.map(|process| (process.as_fd(), PollFlags::IN));
            self.orders.wakes_timer.wait(end, None);
        }
    }

    /// Overrules an order to hold the ballast, if it lasts while the latest worker is one that has ended. The
    /// keeper may be stuck, or may be waiting for an upgrade's new keeper that is stuck.
    fn order_room_to_replace(&self, ended_pid: u64) {
        let mut waited = Duration::ZERO;
        loop {
            // Read the order first. A keeper publishes a new worker before it orders a hold for that worker.
            let latest = self.orders.latest();
            if latest.supplies() || self.host.worker_pid() != ended_pid {
                return;
            }
            if waited >= OVERRULE_KEEPER_AFTER {
                let order = SupplierOrder::MakeRoom(WhenExhausted::Kill);
                self.orders.replace(latest, order);
            } else {
                sleep(TICK);
                waited += TICK;
            }
        }
    }

    /// Returns once the latest order allows no kill.
    fn count_down(&self) {
        let mut until_kill = KILL_AFTER_WITHOUT_WORKER;
        while self.orders.latest().kills() {
            // The main thread may be silent for another reason than memory, and a kill would then not help.
            if self.has_memory.swap(false, SeqCst)
                || until_kill.is_zero() && watermarks::free_ram() > self.plenty_bytes
            {
                until_kill = KILL_AFTER_WITHOUT_WORKER;
            } else if until_kill.is_zero() {
                self.has_killed
                    .fetch_or(oom::start_killer(&*self.device), SeqCst);
                until_kill = BETWEEN_KILLS;
            }
            sleep(TICK);
            until_kill = until_kill.saturating_sub(TICK);
        }
    }
}
