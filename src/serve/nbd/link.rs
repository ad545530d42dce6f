//! A client's socket, as its threads and the server share it.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use crate::serve::fence::Fence;
use crate::sys::doorbell::Doorbell;

pub(super) struct Link {
    pub socket: OwnedFd,
    /// Wakes the connection's first thread.
    pub bell: Doorbell,
    /// Rises whenever bytes move, which tells a slow client from a stuck one.
    pub progress: AtomicUsize,
    /// Pieces that are the slow lane's business, and not yet answered.
    pub deferred: AtomicUsize,
    /// Every change passes through this.
    pub fence: Arc<Fence>,
    stopping: AtomicBool,
    cut: AtomicBool,
}

/// The client has gone, or has been dropped.
#[derive(Debug)]
pub(super) struct Gone;

impl Link {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, false)?;
        // A Unix socket has no use for either.
        let _ = net::sockopt::set_tcp_nodelay(&socket, true);
        let _ = net::sockopt::set_socket_keepalive(&socket, true);
        Ok(Self {
            socket,
            bell: Doorbell::new()?,
            progress: AtomicUsize::new(0),
            deferred: AtomicUsize::new(0),
            fence: Arc::default(),
            stopping: AtomicBool::new(false),
            cut: AtomicBool::new(false),
        })
    }

    /// Takes what has arrived, which may be nothing. `buffer` must not be empty.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<usize, Gone> {
        match net::recv(&self.socket, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Ok((0, _)) | Err(_) => Err(Gone),
            Ok((count, _)) => {
                self.progress.fetch_add(1, SeqCst);
                Ok(count)
            }
        }
    }

    /// Sends everything, however long the client takes, or else cuts the link.
    pub fn send(&self, mut parts: &mut [IoSlice]) {
        while !parts.is_empty() {
            let nothing = &mut SendAncillaryBuffer::default();
            match net::sendmsg(&self.socket, parts, nothing, SendFlags::NOSIGNAL) {
                Ok(count) => IoSlice::advance_slices(&mut parts, count),
                Err(Errno::INTR) => {}
                Err(_) => return self.cut(),
            }
            self.progress.fetch_add(1, SeqCst);
        }
    }

    /// Waits for the socket or the bell. False means that the time ran out.
    pub fn wait(&self, events: Option<PollFlags>, limit: Option<Duration>) -> bool {
        let socket = events.map(|events| (self.socket.as_fd(), events));
        self.bell.wait(socket, limit)
    }

    /// Asks the connection to stop at the next boundary between messages.
    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.bell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Drops the client, and frees any thread that waits for it.
    pub fn cut(&self) {
        self.cut.store(true, SeqCst);
        self.fence.cancel();
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        self.bell.ring();
    }

    pub fn is_cut(&self) -> bool {
        self.cut.load(SeqCst)
    }
}
