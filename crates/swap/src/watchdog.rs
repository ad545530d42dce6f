//! Takes real-time priority away from our threads while it would starve them, and notices stuck NBD replies.
//!
//! A real-time program of higher priority that never sleeps would stop our threads completely, because the
//! kernel reserves a share of the CPU for ordinary threads only. So while requests arrive, an ordinary
//! *watchdog* thread checks that a real-time *canary* thread still gets to run. If the canary does not, the
//! watchdog makes all our threads ordinary. The canary makes them real-time again as soon as it runs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{sleep, yield_now};
use std::time::{Duration, Instant};

use denseram_linux::process;
use denseram_linux::waker::Waker;
use rustix::time::{ClockId, clock_gettime};

use crate::scheduling::{SUPPORT_PRIORITY, Scheduler};

const BETWEEN_CHECKS: Duration = Duration::from_millis(100);
/// How long the watchdog waits for the canary. It yields and does not sleep during this wait, because after
/// a sleep it might not get the CPU again for a second.
const CANARY_TIMEOUT: Duration = Duration::from_millis(5);

/// What the watchdog can see of the threads that serve requests.
pub trait Requests: Send + 'static {
    /// Returns once a request has arrived since the last call, even if no serving thread can run.
    fn wait(&self);

    /// True while a serving thread works on a request.
    fn is_awake(&self) -> bool;

    /// A number that identifies the reply being sent, if that reply needs kernel memory.
    fn reply(&self) -> Option<u32>;
}

struct Canary {
    scheduler: Arc<Scheduler>,
    waker: Waker,
    /// Set by the watchdog, and cleared by the canary when it runs.
    is_due: AtomicBool,
}

impl Canary {
    fn run(&self) {
        process::set_real_time(SUPPORT_PRIORITY);
        loop {
            self.waker.wait(None);
            self.is_due.store(false, SeqCst);
            if self.scheduler.demoted.swap(false, SeqCst) {
                self.scheduler.apply(true);
            }
        }
    }

    /// Wakes the canary. If it does not run in time, makes all threads ordinary.
    fn demote_if_starved(&self) {
        self.is_due.store(true, SeqCst);
        self.waker.wake();
        let began = Instant::now();
        while self.is_due.load(SeqCst) && began.elapsed() < CANARY_TIMEOUT {
            yield_now();
        }
        if self.is_due.load(SeqCst) {
            self.scheduler.apply(false);
            self.scheduler.demoted.store(true, SeqCst);
            self.waker.wake();
        }
    }
}

/// Starts the canary and watchdog threads. `note_slow_reply` gets the time that a reply has waited so far.
pub fn start(
    scheduler: Arc<Scheduler>,
    requests: impl Requests,
    note_slow_reply: impl Fn(Duration) + Send + 'static,
) -> io::Result<()> {
    let canary = Arc::new(Canary {
        scheduler,
        waker: Waker::default(),
        is_due: false.into(),
    });
    let watched = canary.clone();
    process::start_thread("rt-canary", move || canary.run())?;
    process::start_thread("rt-watchdog", move || {
        watch(&watched, requests, note_slow_reply)
    })?;
    Ok(())
}

fn watch(canary: &Canary, requests: impl Requests, note_slow_reply: impl Fn(Duration)) {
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
        if !is_busy {
            canary.demote_if_starved();
        }
        let last_reply = std::mem::replace(&mut reply, requests.reply());
        if reply.is_some() && reply == last_reply {
            waited += BETWEEN_CHECKS;
            note_slow_reply(waited);
        } else {
            waited = Duration::ZERO;
        }
    };
    loop {
        requests.wait();
        check();
        loop {
            sleep(BETWEEN_CHECKS);
            check();
            if !requests.is_awake() {
                break;
            }
        }
    }
}
