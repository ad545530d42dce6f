//! Waking one sleeping thread, with no lock and no allocation.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::thread::futex::{self, Flags};

const IDLE: u32 = 0;
const WOKEN: u32 = 1;
const ASLEEP: u32 = 2;

/// Any thread may wake, but only one thread waits. A wake-up that comes early is kept for the next wait.
#[derive(Default)]
pub struct Waker(AtomicU32);

impl Waker {
    /// Wakes the waiter. This makes a system call only if the waiter is asleep.
    pub fn wake(&self) {
        if self.0.load(SeqCst) != WOKEN && self.0.swap(WOKEN, SeqCst) == ASLEEP {
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }

    /// Consumes a pending wake-up without waiting. True if there was one.
    pub fn was_woken(&self) -> bool {
        self.0.swap(IDLE, SeqCst) == WOKEN
    }

    /// Sleeps until a wake-up, the timeout or a signal.
    pub fn wait(&self, timeout: Option<Duration>) {
        if self
            .0
            .compare_exchange(IDLE, ASLEEP, SeqCst, SeqCst)
            .is_ok()
        {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = futex::wait(&self.0, Flags::PRIVATE, ASLEEP, timeout.as_ref());
        }
        self.0.store(IDLE, SeqCst);
    }
}
