//! Waking a thread that waits on file descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// Readable from the moment it is woken until a wait has returned.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(0, flags)?))
    }

    /// Ends the present wait, or else the next.
    pub fn wake(&self) {
        // Fails only if the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Waits for a wake-up, or for `other` to be ready. False means that the time ran out; true
    /// only that it is worth looking again.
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
