//! An eventfd, for waking a thread that waits on file descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// An event that is readable from a call of `wake` until the next `wait` returns.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(0, flags)?))
    }

    /// Ends the current wait, or the next one if no thread is waiting.
    pub fn wake(&self) {
        // The write fails only if the counter is full, and then the eventfd is already readable.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Waits for a wake-up, or for `other` to be ready. False means that `limit` ran out. True may be
    /// spurious, so the caller must check its condition again.
    pub fn wait(&self, other: Option<(BorrowedFd, PollFlags)>, limit: Option<Duration>) -> bool {
        let own = (self.as_fd(), PollFlags::IN);
        let mut watched =
            [own, other.unwrap_or(own)].map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let ready = poll(&mut watched, limit.as_ref());
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        ready != Ok(0)
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
