//! Edge-triggered epoll. It never reads from its sources, so several threads can each be woken by the same
//! event.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

pub struct EdgePoll(OwnedFd);

impl EdgePoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub fn add(&self, source: BorrowedFd) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&self.0, source, EventData::new_u64(0), flags)?)
    }

    /// Waits until a source has been signalled since the last call. False if the time ran out.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut events = [MaybeUninit::uninit(); 16];
        let ready = epoll::wait(&self.0, &mut events, limit.as_ref());
        !ready.is_ok_and(|(ready, _)| ready.is_empty())
    }
}
