//! Tracks whether requests are being served, so that swap's watchdog thread can sleep while the device is
//! idle.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::epoll::EdgePoll;

/// What the serving threads are doing. The kernel itself signals that a request has arrived, so the watchdog
/// wakes even if no serving thread can get a CPU.
pub struct Activity {
    arrivals: EdgePoll,
    /// How many serving threads are working on a request, or finished one a moment ago.
    awake: AtomicU32,
    /// Incremented when a reply that needs kernel memory begins, and again when that reply ends. The value is
    /// odd while such a reply is being sent.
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

    /// Call with true before sending a reply for which the kernel must allocate memory, and with false
    /// afterwards. Only one thread at a time may send such a reply.
    pub fn set_replying(&self, replying: bool) {
        let before = self.replies.fetch_add(1, SeqCst);
        debug_assert_eq!(before.is_multiple_of(2), replying);
    }

    /// A number that identifies the reply being sent, or `None` between replies. If the watchdog sees the
    /// same number twice, the reply is probably waiting for kernel memory.
    pub fn reply(&self) -> Option<u32> {
        Some(self.replies.load(SeqCst)).filter(|number| number % 2 == 1)
    }

    /// Returns once a request has arrived since the last call.
    pub fn wait(&self) {
        self.arrivals.wait(None);
    }
}
