//! Real-time scheduling of a swap device's threads, and the way out when it starves them.
//!
//! A real-time program that never sleeps leaves ordinary threads a share of the processor, since
//! the kernel reserves one, but leaves none to real-time threads below it. So an ordinary
//! *watchdog* thread checks, while requests flow, that a real-time *canary* thread still gets to
//! run. If not, it makes our threads ordinary. The canary makes them real-time again when it runs.
//! The watchdog also tells the policy of a reply that does not end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::thread::{sleep, yield_now};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use super::Device;
use crate::sys::process;
use crate::sys::waker::Waker;

/// Requests come first, since all else waits for them.
pub const SERVING: u8 = 2;
pub const SUPPORTING: u8 = 1;

/// Whether the kernel lets this process schedule its threads so.
pub fn may_use_real_time() -> bool {
    let thread = rustix::thread::gettid();
    process::set_policy(thread, SERVING) && process::set_policy(thread, 0)
}

/// Room for the most ublk queues and every other thread.
const MAX_THREADS: usize = 96;
const BETWEEN_CHECKS: Duration = Duration::from_millis(100);
/// The watchdog does not sleep meanwhile: its next share of the processor may be a second away.
const CANARY_TIMEOUT: Duration = Duration::from_millis(5);

/// It has no lock, since a starved thread might hold it.
pub struct Scheduler {
    is_swap: bool,
    /// Each thread's id and the priority that it asked for. None of them ever ends.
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

    /// On swap, gives the calling thread a real-time priority, or none for 0.
    pub fn set_priority(&self, priority: u8) {
        if !self.is_swap {
            return;
        }
        self.register(priority);
        if priority == 0 || !self.demoted.load(SeqCst) {
            process::set_real_time(priority);
        }
    }

    /// Notes the priority that [`apply`](Self::apply) gives the calling thread.
    pub fn register(&self, priority: u8) {
        let id = rustix::thread::gettid();
        let add = || &self.threads[self.count.fetch_add(1, SeqCst)];
        let (thread, wanted) = self.find(id).unwrap_or_else(add);
        wanted.store(priority, SeqCst);
        thread.store(id.as_raw_pid(), SeqCst);
    }

    /// Gives a real-time priority to another thread, which has called [`Self::set_priority`].
    pub fn raise(&self, thread: Pid, priority: u8) {
        if let Some((_, wanted)) = self.find(thread) {
            wanted.store(priority, SeqCst);
            if !self.demoted.load(SeqCst) {
                process::set_policy(thread, priority);
            }
        }
    }

    /// The priority that `thread` was last given.
    pub fn priority_of(&self, thread: Pid) -> u8 {
        self.find(thread)
            .map_or(0, |(_, wanted)| wanted.load(SeqCst))
    }

    fn find(&self, id: Pid) -> Option<&(AtomicI32, AtomicU8)> {
        let mut threads = self.threads.iter();
        threads.find(|(thread, _)| thread.load(SeqCst) == id.as_raw_pid())
    }

    /// Gives every thread the priority that it asked for, or makes all of them ordinary.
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

/// Starts the two threads, on a swap device.
pub(super) fn start(device: &Arc<Device>) -> anyhow::Result<()> {
    if !device.scheduler.is_swap {
        return Ok(());
    }
    device
        .activity
        .watch(process::inherited(device.record.fds.control)?)?;
    device.spawn("rt-canary", |Device { scheduler, .. }| {
        process::set_real_time(SUPPORTING);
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

fn watch(device: &Device) {
    let Device {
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
    // Counted in checks, so that neither a suspend nor a SIGSTOP looks like a wait.
    let (mut reply, mut waited) = (None, Duration::ZERO);
    let mut check = || {
        let (then, used_then) = std::mem::replace(&mut last, now());
        // Our own threads can keep the canary waiting too, and then they are not starved.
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
