//! The supplier's second thread, which starts the OOM killer when a worker cannot be restarted.
//!
//! While no worker serves, a system call that finds no free page never returns, and almost any call may need
//! one. So the kill must not depend on the keeper or on the supplier's main thread. This thread only sleeps,
//! polls and writes to descriptors that are already open, and it kills *unless* the main thread keeps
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

use super::orders::{NumberedOrder, Orders, SupplierOrder, WhenExhausted};
use super::{SUPPLYING_PRIORITY, SupplierHost};
use crate::oom::{self, SwapDevice};
use crate::tuning::{BETWEEN_KILLS, KILL_AFTER_WITHOUT_WORKER};

/// The timer counts these ticks and not clock time, so that a suspend does not count as waiting.
const TICK: Duration = Duration::from_millis(100);

/// The worker that served when the keeper ordered the ballast to be held.
struct WatchedWorker {
    process: OwnedFd,
    keeper_pid: u64,
    order: NumberedOrder,
}

pub(super) struct KillTimer {
    device: Arc<dyn SwapDevice>,
    host: Arc<dyn SupplierHost>,
    orders: Arc<Orders>,
    /// A worker on its way from the main thread to the timer's thread.
    next_worker: Mutex<Option<WatchedWorker>>,
    has_memory: AtomicBool,
    has_killed: AtomicBool,
}

impl KillTimer {
    pub fn new(
        device: Arc<dyn SwapDevice>,
        host: Arc<dyn SupplierHost>,
        orders: Arc<Orders>,
    ) -> Self {
        Self {
            device,
            host,
            orders,
            next_worker: Mutex::default(),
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

    /// Has the timer watch the worker that serves under `order`. This call allocates.
    pub fn watch_worker(&self, order: NumberedOrder) {
        let keeper_pid = self.host.keeper_pid();
        let worker = process::watch(self.host.worker_pid()).map(|process| WatchedWorker {
            process,
            keeper_pid,
            order,
        });
        *self.next_worker.lock().unpoisoned() = worker;
        self.orders.wakes_timer.wake();
    }

    /// The thread's main function.
    pub fn run(&self) {
        process::set_real_time(SUPPLYING_PRIORITY);
        let mut worker = None;
        loop {
            self.count_down();
            worker = self.next_worker.lock().unpoisoned().take().or(worker);
            let exit = (worker.as_ref()).map(|it| (it.process.as_fd(), PollFlags::IN));
            self.orders.wakes_timer.wait(exit, None);
            if let Some(ended) = worker.take_if(|it| has_ended(&it.process)) {
                self.order_in_keepers_place(&ended);
            }
        }
    }

    /// Gives the order that the keeper gives when its worker ends, because the keeper may be stuck in an
    /// allocation. A new keeper's process id means an upgrade, in which the worker ends on purpose.
    fn order_in_keepers_place(&self, ended: &WatchedWorker) {
        if self.host.keeper_pid() == ended.keeper_pid {
            let order = SupplierOrder::MakeRoom(WhenExhausted::Kill);
            self.orders.replace(ended.order, order);
        }
    }

    /// Returns once the latest order allows no kill.
    fn count_down(&self) {
        let mut until_kill = KILL_AFTER_WITHOUT_WORKER;
        while self.orders.latest().kills() {
            if self.has_memory.swap(false, SeqCst) {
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
