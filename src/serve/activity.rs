//! Whether requests are flowing, for a thread that must run only while they do.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::sys::epoll::EdgePoll;

/// The kernel itself reports a request's arrival, so this works even if no serving thread can run.
pub struct Activity {
    arrivals: EdgePoll,
    /// Serving threads that have requests in hand, or had some a moment ago.
    awake: AtomicU32,
    /// Rises as a reply that needs the kernel's memory begins, and again as it ends.
    replies: AtomicU32,
}

impl Activity {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            arrivals: EdgePoll::new()?,
            awake: AtomicU32::new(0),
            replies: AtomicU32::new(0),
        })
    }

    /// Adds a descriptor that is signalled when a request arrives for a sleeping thread.
    pub fn watch(&self, arrivals: BorrowedFd) -> io::Result<()> {
        self.arrivals.add(arrivals)
    }

    pub fn set_awake(&self, awake: bool) {
        self.awake
            .fetch_add(if awake { 1 } else { u32::MAX }, SeqCst);
    }

    pub fn is_awake(&self) -> bool {
        self.awake.load(SeqCst) > 0
    }

    /// One thread at a time calls this, around a reply for which the kernel must allocate.
    pub fn set_replying(&self, replying: bool) {
        let before = self.replies.fetch_add(1, SeqCst);
        debug_assert_eq!(before.is_multiple_of(2), replying);
    }

    /// The number of such a reply, if one is under way.
    pub fn reply(&self) -> Option<u32> {
        Some(self.replies.load(SeqCst)).filter(|number| number % 2 == 1)
    }

    /// Returns once a request has arrived since the last call.
    pub fn wait(&self) {
        self.arrivals.wait(None);
    }
}
