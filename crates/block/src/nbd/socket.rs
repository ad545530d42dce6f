//! A client's socket, and the state that the client's threads share with the server.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use denseram_linux::event_fd::EventFd;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use crate::fence::Fence;

pub(super) struct Socket {
    pub fd: OwnedFd,
    /// Wakes the connection's first thread.
    pub wake_up: EventFd,
    /// Incremented whenever bytes are sent or received. This tells a slow client from a stuck one.
    pub progress: AtomicUsize,
    /// How many pieces have been passed to the blocking queue and not yet answered.
    pub deferred: AtomicUsize,
    /// Every write and discard from this client passes through the fence.
    pub fence: Arc<Fence>,
    stopping: AtomicBool,
    disconnected: AtomicBool,
}

/// The client has gone, or has been dropped.
#[derive(Debug)]
pub(super) struct Disconnected;

impl Socket {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, false)?;
        // These two options are for TCP. Errors are ignored, because the socket may be a Unix socket.
        let _ = net::sockopt::set_tcp_nodelay(&fd, true);
        let _ = net::sockopt::set_socket_keepalive(&fd, true);
        Ok(Self {
            fd,
            wake_up: EventFd::new()?,
            progress: AtomicUsize::new(0),
            deferred: AtomicUsize::new(0),
            fence: Arc::default(),
            stopping: AtomicBool::new(false),
            disconnected: AtomicBool::new(false),
        })
    }

    /// Reads what has arrived, and returns the number of bytes, which may be 0. `buffer` must not be empty.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<usize, Disconnected> {
        match net::recv(&self.fd, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Ok((0, _)) | Err(_) => Err(Disconnected),
            Ok((count, _)) => {
                self.progress.fetch_add(1, SeqCst);
                Ok(count)
            }
        }
    }

    /// Sends all of `parts`, however long the client takes to read them. Disconnects on an error.
    pub fn send(&self, mut parts: &mut [IoSlice]) {
        while !parts.is_empty() {
            let nothing = &mut SendAncillaryBuffer::default();
            match net::sendmsg(&self.fd, parts, nothing, SendFlags::NOSIGNAL) {
                Ok(count) => IoSlice::advance_slices(&mut parts, count),
                Err(Errno::INTR) => {}
                Err(_) => return self.disconnect(),
            }
            self.progress.fetch_add(1, SeqCst);
        }
    }

    /// Waits for `events` on the socket, or for a wake-up. False means that `limit` ran out.
    pub fn wait(&self, events: Option<PollFlags>, limit: Option<Duration>) -> bool {
        let socket = events.map(|events| (self.fd.as_fd(), events));
        self.wake_up.wait(socket, limit)
    }

    /// Asks the connection to stop at the next boundary between messages.
    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.wake_up.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Disconnects the client, cancels its writes, and wakes any thread that waits for it.
    pub fn disconnect(&self) {
        self.disconnected.store(true, SeqCst);
        self.fence.cancel();
        let _ = net::shutdown(&self.fd, Shutdown::Both);
        self.wake_up.wake();
    }

    pub fn is_disconnected(&self) -> bool {
        self.disconnected.load(SeqCst)
    }
}
