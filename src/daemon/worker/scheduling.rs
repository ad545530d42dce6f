//! Gives a swap device's threads real-time priority, and takes it away while it would starve them.
//!
//! The kernel lets real-time threads allocate below its min watermark. Without that priority, the kernel's
//! own allocations for our threads would wait for reclaim, which waits for this device.
//!
//! But a real-time program of higher priority that never sleeps would stop our threads completely, because
//! the kernel reserves a share of the CPU for ordinary threads only. So while requests arrive, an ordinary
//! *watchdog* thread checks that a real-time *canary* thread still gets to run. If the canary does not, the
//! watchdog makes all our threads ordinary. The canary makes them real-time again as soon as it runs.
//!
//! The watchdog also reports to the policy when an NBD reply is stuck.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::thread::{sleep, yield_now};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use super::WorkerState;
use crate::sys::process;
use crate::sys::waker::Waker;

/// The real-time priority of threads that serve requests. It is the higher one, because everything else
/// waits for requests.
pub const SERVING_PRIORITY: u8 = 2;
/// The real-time priority of the threads that support them, such as the refill thread.
pub const SUPPORT_PRIORITY: u8 = 1;

/// True if the kernel allows this process to use real-time scheduling.
pub fn may_use_real_time() -> bool {
    let thread = rustix::thread::gettid();
    process::set_policy(thread, SERVING_PRIORITY) && process::set_policy(thread, 0)
}

/// The size of the thread table: enough for the largest number of ublk queues, plus all other threads.
const MAX_THREADS: usize = 96;
const BETWEEN_CHECKS: Duration = Duration::from_millis(100);
/// How long the watchdog waits for the canary. It yields and does not sleep during this wait, because after
/// a sleep it might not get the CPU again for a second.
const CANARY_TIMEOUT: Duration = Duration::from_millis(5);

/// The table of the worker's threads and their priorities. It has no lock, because a starved thread might
/// hold one.
pub struct Scheduler {
    is_swap: bool,
    /// Each thread's id, and the priority that it asked for. These threads never exit.
    threads: [(AtomicI32, AtomicU8); MAX_THREADS],
    count: AtomicUsize,
    demoted: AtomicBool,
    canary: Waker,
    canary_is_due: AtomicBool,
}

impl Scheduler {
    pub fn new(is_swap: bool) -> Self {
        Self {
            is_swap,
            threads: std::array::from_fn(|_| Default::default()),
            count: 0.into(),
            demoted: false.into(),
            canary: Waker::default(),
            canary_is_due: false.into(),
        }
    }

    /// On swap, gives the calling thread this real-time `priority`. 0 makes it an ordinary thread.
    pub fn set_priority(&self, priority: u8) {
        if !self.is_swap {
            return;
        }
        self.register(priority);
        if priority == 0 || !self.demoted.load(SeqCst) {
            process::set_real_time(priority);
        }
    }

    /// Records the priority that [`apply`](Self::apply) should give the calling thread.
    pub fn register(&self, priority: u8) {
        let id = rustix::thread::gettid();
        let add = || &self.threads[self.count.fetch_add(1, SeqCst)];
        let (thread, wanted) = self.find(id).unwrap_or_else(add);
        wanted.store(priority, SeqCst);
        thread.store(id.as_raw_pid(), SeqCst);
    }

    /// Gives a real-time priority to another `thread`, which must have called [`Self::set_priority`]
    /// before.
    pub fn raise(&self, thread: Pid, priority: u8) {
        if let Some((_, wanted)) = self.find(thread) {
            wanted.store(priority, SeqCst);
            if !self.demoted.load(SeqCst) {
                process::set_policy(thread, priority);
            }
        }
    }

    /// The priority that was last requested for `thread`.
    pub fn priority_of(&self, thread: Pid) -> u8 {
        self.find(thread)
            .map_or(0, |(_, wanted)| wanted.load(SeqCst))
    }

    fn find(&self, id: Pid) -> Option<&(AtomicI32, AtomicU8)> {
        let mut threads = self.threads.iter();
        threads.find(|(thread, _)| thread.load(SeqCst) == id.as_raw_pid())
    }

    /// Gives every thread the priority that it asked for if `real_time` is true, and otherwise makes all of
    /// them ordinary.
    pub fn apply(&self, real_time: bool) {
        for (thread, wanted) in &self.threads {
            if let Some(thread) = Pid::from_raw(thread.load(SeqCst)) {
                process::set_policy(thread, if real_time { wanted.load(SeqCst) } else { 0 });
            }
        }
    }

    fn canary_runs(&self) -> bool {
        self.canary_is_due.store(true, SeqCst);
        self.canary.wake();
        let began = Instant::now();
        while self.canary_is_due.load(SeqCst) && began.elapsed() < CANARY_TIMEOUT {
            yield_now();
        }
        !self.canary_is_due.load(SeqCst)
    }
}

/// Starts the canary and watchdog threads, if the device is swap.
pub(super) fn start(device: &Arc<WorkerState>) -> anyhow::Result<()> {
    if !device.scheduler.is_swap {
        return Ok(());
    }
    device
        .activity
        .watch(process::inherited(device.record.fds.control)?)?;
    device.spawn("rt-canary", |WorkerState { scheduler, .. }| {
        process::set_real_time(SUPPORT_PRIORITY);
        loop {
            scheduler.canary.wait(None);
            scheduler.canary_is_due.store(false, SeqCst);
            if scheduler.demoted.swap(false, SeqCst) {
                scheduler.apply(true);
            }
        }
    })?;
    device.spawn("rt-watchdog", watch)
}

fn watch(device: &WorkerState) {
    let WorkerState {
        scheduler,
        activity,
        ..
    } = device;
    process::set_policy(rustix::thread::gettid(), 0);
    let now = || {
        let used = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        (Instant::now(), used.unwrap_or_default())
    };
    let mut last = now();
    // Count checks and not clock time, so that neither a suspend nor a SIGSTOP counts as waiting.
    let (mut reply, mut waited) = (None, Duration::ZERO);
    let mut check = || {
        let (then, used_then) = std::mem::replace(&mut last, now());
        // If our own threads use much CPU, they may be what delays the canary, and they are not starved.
        let is_busy = last.1.saturating_sub(used_then) > (last.0 - then) / 4;
        if !is_busy && !scheduler.canary_runs() {
            scheduler.apply(false);
            scheduler.demoted.store(true, SeqCst);
            scheduler.canary.wake();
        }
        let last_reply = std::mem::replace(&mut reply, activity.reply());
        if reply.is_some() && reply == last_reply {
            waited += BETWEEN_CHECKS;
            device.note_slow_reply(waited);
        } else {
            waited = Duration::ZERO;
        }
    };
    loop {
        activity.wait();
        check();
        loop {
            sleep(BETWEEN_CHECKS);
            check();
            if !activity.is_awake() {
                break;
            }
        }
    }
}
