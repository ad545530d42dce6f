//! A block device for kernels without ublk: a loop device over the one file of a FUSE mount.
//!
//! Both layers use direct I/O, so the page cache holds no copy of the file.

mod attach;
mod channel;
mod mount;
mod reader;
#[cfg(test)]
mod tests;
mod wire;

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

pub use attach::{attach_loop, detach_loop, is_attached, keep_loop};
pub use mount::Mount;

use super::{Export, Lane, Pace};
use crate::sys::loop_device::join_fuse_connection;
use channel::{Channel, Errand};
use reader::Reader;

/// One kernel thread feeds them all, and each has a buffer.
const MAX_READERS: usize = 6;
/// The kernel takes no smaller buffer for a request.
const GREETING_BYTES: usize = 8 << 10;

/// A running server. Dropping it is the same as [`Server::stop`].
pub struct Server {
    channel: Arc<Channel>,
    lane: Arc<Lane<Errand>>,
    readers: Vec<JoinHandle<()>>,
}

impl Server {
    /// Serves a [`Mount`]'s connection. `resumed` says that another server has done so before.
    ///
    /// What that one left unanswered is done again from Linux 6.9 on. On older kernels it
    /// failed when that server died.
    pub fn start(export: Export, connection: OwnedFd, resumed: bool) -> io::Result<Self> {
        let size = export.store.size();
        if !resumed {
            greet(&connection, size)?;
        }
        let device = match wire::ask_to_resend(connection.as_fd()) {
            Ok(()) => connection,
            Err(_) => own_device(&connection)?,
        };
        Self::serve(&export, device)
    }

    fn serve(export: &Export, device: OwnedFd) -> io::Result<Self> {
        let mut server = Self::without_readers(export, device)?;
        let processors = thread::available_parallelism().map_or(1, NonZero::get);
        for _ in 0..processors.min(MAX_READERS) {
            let mut reader = server.reader(export)?;
            let thread = export.spawn("fuse", move || reader.serve())?;
            server.readers.push(thread);
        }
        Ok(server)
    }

    fn without_readers(export: &Export, device: OwnedFd) -> io::Result<Self> {
        let channel = Arc::new(Channel::new(device, export.store.size())?);
        // Discards do not count as background requests, but go out one at a time.
        let lane = Lane::start(export, usize::from(wire::MAX_BACKGROUND) + 1, {
            let channel = channel.clone();
            move |errand, port| channel.run(errand, port)
        })?;
        Ok(Self {
            channel,
            lane: Arc::new(lane),
            readers: Vec::new(),
        })
    }

    fn reader(&self, export: &Export) -> io::Result<Reader> {
        let port = export.port(Pace::Fast)?;
        Reader::new(self.channel.clone(), self.lane.clone(), port)
    }

    /// How many threads take requests, beside the slow lane's.
    pub fn threads(&self) -> usize {
        self.readers.len()
    }

    /// Answers every request that it has taken. The others wait in the kernel for the next server.
    pub fn stop(self) {}
}

impl Drop for Server {
    fn drop(&mut self) {
        self.channel.stopping.store(true, SeqCst);
        self.channel.bell.ring();
        for reader in self.readers.drain(..) {
            let _ = reader.join();
        }
        self.channel.await_errands();
    }
}

/// Answers INIT, which mounting has queued. Until then the kernel may refuse to talk of resending.
fn greet(connection: &OwnedFd, size: u64) -> io::Result<()> {
    rustix::io::ioctl_fionbio(connection, true)?;
    let mut message = [0; GREETING_BYTES];
    let length = rustix::io::read(connection, &mut message)?;
    wire::interpret(connection.as_fd(), &message[..length], size);
    Ok(())
}

/// A way into the connection that ends with this process. The kernel then fails the requests
/// that were read through it, which would otherwise wait for as long as the keeper lives.
fn own_device(connection: &OwnedFd) -> io::Result<OwnedFd> {
    let path = mount::FUSE_DEVICE;
    let device = File::options().read(true).write(true).open(path)?;
    join_fuse_connection(device.as_fd(), connection.as_fd())?;
    Ok(device.into())
}
