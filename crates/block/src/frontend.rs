//! The interface between the rest of the program and a route: ublk, an NBD device, FUSE or an NBD export.
//!
//! To add a route, add a directory with a `create` function and a [`Frontend`], add a variant to [`Route`],
//! and add a case to [`Route::frontend`] and to `create` in `crates/device/src/route.rs`.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use denseram_linux::memory::SharedMemory;
use denseram_linux::zones::RealTimeMargin;
use denseram_linux::{holders, retry_briefly};

use crate::context::Export;
use crate::footprint::RouteFootprint;
use crate::parameters::RouteParameters;
use crate::route::Route;

/// The operations on a route, from the device's creation to its removal. Each worker starts a new [`Server`]
/// on the same route.
pub trait Frontend {
    /// The route's name, as `status` shows it.
    fn name(&self) -> &'static str;

    /// False for an NBD export, whose users connect to a socket. SIGTERM ends such a device.
    fn is_block_device(&self) -> bool {
        true
    }

    fn footprint(&self, wanted: RouteParameters) -> RouteFootprint;

    /// The System V id of the route's journal, or `None` if the route records no journal. A journal is shared
    /// memory that holds the route's request buffers. The keeper keeps it attached, so that a new worker
    /// finds the requests that the last worker left unanswered.
    fn journal(&self) -> Option<i32> {
        None
    }

    /// Runs in a new keeper. Returns the journal that the keeper must keep attached for its workers, if the
    /// route needs one. `fd` is the route's descriptor.
    fn hold_journal(&self, _fd: RawFd) -> io::Result<Option<SharedMemory>> {
        self.journal().map(SharedMemory::attach).transpose()
    }

    /// True if the kernel must allocate memory to accept a reply.
    fn replies_allocate(&self) -> bool {
        false
    }

    /// True if the kernel may close its end of the route's descriptor. The keeper then sees a hang-up.
    fn may_lose_fd(&self) -> bool {
        false
    }

    /// Runs in the keeper while there is no worker. If the kernel has closed its end of the route's
    /// descriptor, returns a replacement. `None` means that the old descriptor stays.
    fn reconnect(&self, _: Reconnection) -> anyhow::Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// How much free memory the kernel must keep for real-time threads when this route carries swap. `None`
    /// if the route cannot carry swap.
    ///
    /// A loop device, FUSE and network sockets cannot. They allocate on the I/O path without any bound, so a
    /// swap-out could wait for the very memory that it is meant to free.
    fn swap_margin(&self) -> Option<RealTimeMargin> {
        None
    }

    /// Prepares the route for a new keeper, after all of the device's processes have died. Requests have been
    /// waiting in the kernel meanwhile. `None` if the route no longer exists, and must be created again.
    fn reopen(&self, _: RouteParameters) -> anyhow::Result<Option<CreatedRoute>> {
        Ok(None)
    }

    /// Runs in a new worker. Starts serving, and takes over whatever the previous server left unfinished.
    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>>;

    /// Makes the device ready for its users, once a new keeper's first server is running. `publishing` is
    /// [`CreatedRoute::publishing`]. Returns the device's address, or `None` if that was already known.
    fn publish(
        &self,
        wanted: RouteParameters,
        publishing: Option<OwnedFd>,
    ) -> anyhow::Result<Option<String>>;

    /// Ends the device, for `remove`. Fails if the device is in use, or if that cannot be checked.
    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()>;

    /// Removes the socket file that clients connect to. The keeper calls this when SIGTERM ends it.
    fn unlink(&self) {}
}

/// The threads of one worker that serve a route.
pub trait Server {
    /// How many threads take requests, not counting the blocking queue's threads.
    fn threads(&self) -> usize;

    fn clients(&self) -> usize {
        0
    }

    /// Prepares for the end of this process, so that no user sees an error. The next server receives whatever
    /// this method sends to `mailbox`.
    fn hand_over(self: Box<Self>, mailbox: BorrowedFd);
}

/// A route that is ready for its first server.
pub struct CreatedRoute {
    pub route: Route,
    /// The route's descriptor. The keeper holds it, and gives it to each server.
    pub fd: OwnedFd,
    /// The block device's path, or the export's URI. Empty if [`Frontend::publish`] will provide it.
    pub address: String,
    /// A descriptor to pass to [`Frontend::publish`]. Only FUSE has one: the root of its file system.
    pub publishing: Option<OwnedFd>,
    /// Must stay attached until the keeper runs, or the kernel would free the journal.
    pub journal: Option<SharedMemory>,
    pub warning: Option<String>,
}

/// The arguments of [`Frontend::reconnect`].
pub struct Reconnection<'a> {
    pub name: &'a str,
    pub fd: BorrowedFd<'a>,
    pub journal: Option<&'a Arc<SharedMemory>>,
}

/// The arguments of [`Frontend::start`].
pub struct Startup<'a> {
    pub export: Export,
    pub name: &'a str,
    pub fd: OwnedFd,
    pub mailbox: BorrowedFd<'a>,
    pub journal: Option<&'a Arc<SharedMemory>>,
    /// Whether another server has served this route before.
    pub resumed: bool,
    /// Whether the previous server may have died while it was starting.
    pub interrupted: bool,
    /// True if the kernel may have no free page for a reply. That happens with swap on a route whose replies
    /// allocate.
    pub lacks_reply_pages: bool,
    /// A route that can carry swap calls this once every thread has allocated its memory, just before it
    /// takes the first request.
    pub before_serving: &'a dyn Fn(),
    /// Ends this worker, so that its keeper can [reconnect](Frontend::reconnect).
    pub restart: Box<dyn FnOnce() + Send>,
}

/// The arguments of [`Frontend::tear_down`].
pub struct Teardown<'a> {
    pub name: &'a str,
    pub address: &'a Path,
    /// False if no process serves the device any more. Its users then have no data left to lose.
    pub has_data: bool,
    /// Turns off our swap on the block device, or unmounts our file system. Fails if anyone else is found to
    /// be using the device.
    pub release: &'a dyn Fn() -> anyhow::Result<()>,
    pub end_processes: &'a dyn Fn() -> anyhow::Result<()>,
}

impl Teardown<'_> {
    /// Calls [`release`](Self::release), for a driver that cannot tell us whether its device is open. While
    /// the device holds data, this fails unless we can see the open files of every process.
    ///
    /// Returns the device node, locked with `flock`, or `None` if it could not be locked. udev reads a device
    /// that was just closed, and would fill the log with errors if the device vanished meanwhile. udev leaves
    /// a locked device alone, so keep the file until the device has stopped.
    pub fn release_unless_open(&self) -> anyhow::Result<Option<File>> {
        let all_are_visible = || match holders::hidden_process()? {
            Some(pid) => bail!(
                "the open files of process {} are hidden; this needs CAP_SYS_PTRACE",
                pid.display()
            ),
            None => Ok(()),
        };
        if self.has_data {
            retry_briefly(all_are_visible).with_context(|| self.usage_unknown())?;
        }
        let lock = || {
            let node = File::open(self.address).ok();
            node.filter(|node| retry_briefly(|| node.try_lock()).is_ok())
        };
        // Lock before `swapoff`, which makes udev read slots that have just been dropped.
        let locked = self.has_data.then(lock).flatten();
        (self.release)()?;
        Ok(locked.or_else(lock))
    }

    /// The error message for when we cannot check whether the device is in use.
    pub fn usage_unknown(&self) -> String {
        format!("cannot tell whether {} is in use, so it stays", self.name)
    }
}
