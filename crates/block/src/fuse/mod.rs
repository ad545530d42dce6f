//! A block device for kernels without ublk: a loop device over the only file of a FUSE mount.
//!
//! Both layers use direct I/O, so the page cache holds no copy of the file.
//!
//! From Linux 6.9, the kernel can resend the requests that a dead worker left unanswered. On an older kernel
//! we run a single reader thread, whose buffer is shared memory that the keeper holds (the journal). The next
//! worker finds the unanswered request in that buffer.

mod attach;
mod channel;
mod mount;
mod reader;
#[cfg(test)]
mod tests;
mod wire;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use anyhow::{Context, ensure};
use attach::{attach_loop, cancel_detach, detach_loop, is_attached};
use channel::{DeferredFuseRequest, FuseChannel};
use denseram_linux::loop_device::join_fuse_connection;
use denseram_linux::memory::{Buffer, SharedMemory};
use denseram_linux::{machine, process, programs};
pub use mount::FuseMount;
use reader::FuseReader;

use crate::blocking::BlockingQueue;
use crate::context::{Export, Mode};
use crate::footprint::RouteFootprint;
use crate::frontend::{CreatedRoute, Frontend, Server, Startup, Teardown};
use crate::parameters::RouteParameters;
use crate::route::{LoopDevice, Route};

/// The first Linux version that can resend unanswered requests.
const FIRST_KERNEL_WITH_RESEND: (u32, u32) = (6, 9);
/// The most reader threads. A single kernel thread feeds all of them, and each reader costs a buffer.
const MAX_READERS: usize = 6;
/// The smallest buffer, in bytes, that the kernel lets us read a request into.
const MIN_READ_BUFFER: usize = 8 << 10;

/// What FUSE adds to the memory plan. A single kernel thread feeds the readers, so few are busy at once.
/// `buffer_bytes` covers the readers' buffers and the data of pending writes.
pub const FOOTPRINT: RouteFootprint = RouteFootprint {
    threads: 2,
    buffer_bytes: 1280 << 10,
};

/// Mounts the FUSE file system. The loop device is attached later, once a server is running.
pub fn create(wanted: RouteParameters) -> anyhow::Result<CreatedRoute> {
    programs::load_module("fuse", mount::FUSE_DEVICE);
    programs::load_module("loop", mount::LOOP_CONTROL);
    let mount = FuseMount::new(wanted.size)?;
    let label = format!("denseram-{}-{:08x}", wanted.name, fastrand::u32(..));
    Ok(CreatedRoute {
        journal: None,
        route: Route::Fuse(LoopDevice(label)),
        fd: mount.connection,
        address: String::new(),
        publishing: Some(mount.root),
        warning: None,
    })
}

impl Frontend for LoopDevice {
    fn name(&self) -> &'static str {
        "fuse"
    }

    fn footprint(&self, _: RouteParameters) -> RouteFootprint {
        FOOTPRINT
    }

    fn hold_journal(&self, fd: RawFd) -> io::Result<Option<SharedMemory>> {
        if machine::kernel_version() >= FIRST_KERNEL_WITH_RESEND {
            return Ok(None);
        }
        // Give this keeper its own clone of the descriptor. If the journal is lost with the processes, the
        // clone is closed too. The kernel then fails the request that was in the journal, instead of leaving
        // it to hang.
        process::replace_inherited(fd, clone_fuse_descriptor(process::inherited(fd)?)?.as_fd())?;
        SharedMemory::create(reader::BUFFER_BYTES).map(Some)
    }

    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>> {
        let journal = startup.journal.map(take_over).transpose()?;
        let server = FuseServer::start(startup.export, startup.fd, startup.resumed, journal)?;
        Ok(Box::new(server))
    }

    fn publish(
        &self,
        wanted: RouteParameters,
        root: Option<OwnedFd>,
    ) -> anyhow::Result<Option<String>> {
        let root = root.context("the file system's root is missing")?;
        let path = attach_loop(root.as_fd(), &self.0, wanted.sector_bytes)?;
        Ok(Some(path.display().to_string()))
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        let (path, label) = (teardown.address, &self.0);
        if is_attached(path, label).with_context(|| teardown.usage_unknown())? {
            (teardown.release)()?;
            detach_loop(path, label)?;
            ensure!(
                !(teardown.has_data && cancel_detach(path, label)?),
                "{} is still open, perhaps in another container; close it there first",
                teardown.name
            );
        }
        (teardown.end_processes)()
    }
}

fn take_over(journal: &Arc<SharedMemory>) -> io::Result<Buffer> {
    #[allow(unsafe_code)]
    // SAFETY: nothing else touches the journal. A worker starts only one server, and only after the previous
    // worker has ended.
    unsafe {
        Buffer::part_of(journal, 0..reader::BUFFER_BYTES)
    }
}

/// A running server. Dropping it answers every request that it has already read. Other requests wait in the
/// kernel for the next server.
struct FuseServer {
    channel: Arc<FuseChannel>,
    blocking: Arc<BlockingQueue<DeferredFuseRequest>>,
    readers: Vec<JoinHandle<()>>,
}

impl FuseServer {
    /// Serves the connection of a [`FuseMount`]. `resumed` is true if another server has served it before.
    /// That server's unanswered requests are executed again: they come from the `journal` if there is one,
    /// and otherwise the kernel resends them.
    fn start(
        export: Export,
        device: OwnedFd,
        resumed: bool,
        journal: Option<Buffer>,
    ) -> io::Result<Self> {
        if !resumed {
            answer_init(&device, export.store.size())?;
        }
        let mut server = Self::without_readers(&export, device)?;
        let readers = match journal {
            // This reader blocks instead of deferring, because a request must stay in the journal until it is
            // answered.
            Some(journal) => vec![server.reader_on(&export, Mode::Blocking, journal)?],
            None => {
                wire::ask_to_resend(server.channel.device.as_fd())?;
                let readers = 0..machine::processors().min(MAX_READERS);
                (readers.map(|_| server.reader(&export))).collect::<io::Result<_>>()?
            }
        };
        for mut reader in readers {
            server.readers.push(export.spawn("fuse", move || {
                reader.finish_request();
                reader.serve()
            })?);
        }
        Ok(server)
    }

    fn without_readers(export: &Export, device: OwnedFd) -> io::Result<Self> {
        let channel = Arc::new(FuseChannel::new(device, export.store.size())?);
        // One extra place is for a discard. Discards do not count towards `MAX_BACKGROUND`, but the kernel
        // sends only one at a time.
        let blocking = BlockingQueue::start(export, usize::from(wire::MAX_BACKGROUND) + 1)?;
        Ok(Self {
            channel,
            blocking: Arc::new(blocking),
            readers: Vec::new(),
        })
    }

    fn reader(&self, export: &Export) -> io::Result<FuseReader> {
        self.reader_on(
            export,
            Mode::NonBlocking,
            Buffer::new(reader::BUFFER_BYTES)?,
        )
    }

    fn reader_on(&self, export: &Export, mode: Mode, buffer: Buffer) -> io::Result<FuseReader> {
        let context = export.context(mode)?;
        FuseReader::new(self.channel.clone(), self.blocking.clone(), context, buffer)
    }
}

impl Server for FuseServer {
    fn threads(&self) -> usize {
        self.readers.len()
    }

    fn hand_over(self: Box<Self>, _: BorrowedFd) {}
}

impl Drop for FuseServer {
    fn drop(&mut self) {
        self.channel.stopping.store(true, SeqCst);
        self.channel.stop.wake();
        for reader in self.readers.drain(..) {
            let _ = reader.join();
        }
        self.channel.wait_for_deferred();
    }
}

/// Answers the FUSE_INIT request that mounting has queued. Until it is answered, the kernel may reject our
/// request to resend.
fn answer_init(connection: &OwnedFd, size: u64) -> io::Result<()> {
    rustix::io::ioctl_fionbio(connection, true)?;
    let mut message = [0; MIN_READ_BUFFER];
    let length = rustix::io::read(connection, &mut message)?;
    wire::parse(connection.as_fd(), &message[..length], size);
    Ok(())
}

/// Opens a clone of the FUSE descriptor. When the clone is closed, the kernel fails the unanswered requests
/// that were read through it.
fn clone_fuse_descriptor(connection: BorrowedFd) -> io::Result<OwnedFd> {
    let path = mount::FUSE_DEVICE;
    let device = File::options().read(true).write(true).open(path)?;
    join_fuse_connection(device.as_fd(), connection)?;
    Ok(device.into())
}
