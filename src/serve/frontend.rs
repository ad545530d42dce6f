//! What the rest of the program knows of a route.
//!
//! A new one is a folder with a `create` function and a [`Frontend`], a variant of [`Route`], and
//! a line where `device::create` chooses.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::{Export, fuse, nbd, nbd_device, ublk};
use crate::sys::memory::SharedMemory;
use crate::sys::watermarks::Margin;
use crate::sys::{machine, retry_briefly};

/// What a device's record keeps of its route.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Ublk(ublk::Device),
    Fuse(fuse::LoopDevice),
    Nbd(nbd::Address),
    NbdDevice(nbd_device::Device),
}

impl Route {
    pub fn frontend(&self) -> &dyn Frontend {
        match self {
            Self::Ublk(device) => device,
            Self::Fuse(device) => device,
            Self::Nbd(address) => address,
            Self::NbdDevice(device) => device,
        }
    }

    /// The file of an export's listening socket, if it has one.
    pub fn socket_path(&self) -> Option<&Path> {
        match self {
            Self::Nbd(address) => address.0.as_deref(),
            _ => None,
        }
    }

    /// Whether requests wait, and do not fail, once all the device's processes have died.
    pub fn outlasts_processes(&self) -> bool {
        matches!(self, Self::Ublk(_) | Self::NbdDevice(_))
    }
}

/// A route through a device's whole life. It outlasts any one [`Server`].
pub trait Frontend {
    /// Its name in `status`.
    fn name(&self) -> &'static str;

    /// If not, its users are clients of the server, and SIGTERM ends it.
    fn is_block_device(&self) -> bool {
        true
    }

    fn footprint(&self, wanted: Wanted) -> Footprint;

    /// The System V id of memory that each server leaves to the next, and that the keeper holds for
    /// them. The route's buffers are then in there.
    fn journal(&self) -> Option<i32> {
        None
    }

    /// In a new keeper: the journal that it is to hold for its workers. `fd` is the route's descriptor.
    fn hold_journal(&self, _fd: RawFd) -> io::Result<Option<SharedMemory>> {
        self.journal().map(SharedMemory::attach).transpose()
    }

    /// Whether the kernel needs pages of its own to take a reply.
    fn replies_allocate(&self) -> bool {
        false
    }

    /// Whether the kernel may give up its descriptor, which then hangs up.
    fn may_lose_fd(&self) -> bool {
        false
    }

    /// In a keeper that has no worker: if the kernel has given up its descriptor, returns another.
    fn reconnect(&self, _: Reconnection) -> anyhow::Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// The free memory that swap on this route needs for real-time threads. `None` if it cannot carry swap.
    fn swap_margin(&self) -> Option<Margin> {
        None
    }

    /// Once all the device's processes have died: readies the route for a new keeper. Its users'
    /// requests have waited. `None` if the route has ended with the processes, or since.
    fn reopen(&self, _: Wanted) -> anyhow::Result<Option<Created>> {
        Ok(None)
    }

    /// In a worker: starts serving, and takes over from the last server.
    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>>;

    /// Once a new keeper's first server runs: makes the device ready for its users. It gets
    /// [`Created::publishing`], and returns the device's address if that was not known before.
    fn publish(
        &self,
        wanted: Wanted,
        publishing: Option<OwnedFd>,
    ) -> anyhow::Result<Option<String>>;

    /// In `remove`: ends the device, unless it is in use or that cannot be told.
    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()>;

    /// In a keeper that ends at SIGTERM: removes the name by which clients find it.
    fn unlink(&self) {}
}

/// The threads of one worker that serve a route.
pub trait Server {
    /// How many take requests, beside the blocking queue's.
    fn threads(&self) -> usize;

    fn clients(&self) -> usize {
        0
    }

    /// Does what must come before this process's end for no user to see an error. What it sends to
    /// `mailbox` reaches the next server.
    fn hand_over(self: Box<Self>, mailbox: BorrowedFd);
}

/// The device that a route is for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub name: &'a str,
    pub size: u64,
    pub sector_bytes: u32,
    pub limit: Option<u64>,
    pub is_swap: bool,
    /// Whether its threads will run in real time.
    pub has_real_time: bool,
}

/// A route that is ready for its first server.
pub struct Created {
    pub route: Route,
    /// What the keeper holds, and each server gets.
    pub fd: OwnedFd,
    /// The block device's path or the URI; empty if only publishing will tell.
    pub address: String,
    pub publishing: Option<OwnedFd>,
    /// Must stay attached until the keeper runs.
    pub journal: Option<SharedMemory>,
    pub warning: Option<String>,
}

/// What a route adds to the memory plan.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// The threads that are busy at once, each with a stack and codec contexts.
    pub threads: u64,
    pub buffer_bytes: u64,
}

pub struct Reconnection<'a> {
    pub name: &'a str,
    pub fd: BorrowedFd<'a>,
    pub journal: Option<&'a Arc<SharedMemory>>,
}

pub struct Startup<'a> {
    pub export: Export,
    pub name: &'a str,
    pub fd: OwnedFd,
    pub mailbox: BorrowedFd<'a>,
    pub journal: Option<&'a Arc<SharedMemory>>,
    /// Whether a server has served before, and whether the last may have died while starting.
    pub resumed: bool,
    pub interrupted: bool,
    /// Whether the kernel may have no page for a reply: swap whose replies allocate, with CMA.
    pub lacks_reply_pages: bool,
    /// A route that can carry swap calls this when every thread has its memory, just before
    /// requests flow.
    pub before_serving: &'a dyn Fn(),
    /// Ends this worker, so that its keeper can [reconnect](Frontend::reconnect).
    pub restart: Box<dyn FnOnce() + Send>,
}

pub struct Teardown<'a> {
    pub name: &'a str,
    pub address: &'a Path,
    /// False if nothing serves it any more. Then its users have nothing left to lose.
    pub has_data: bool,
    /// Takes our swap or mount off the block device. Fails if anyone else is seen to use it.
    pub release: &'a dyn Fn() -> anyhow::Result<()>,
    pub end_processes: &'a dyn Fn() -> anyhow::Result<()>,
}

impl Teardown<'_> {
    /// [`release`](Self::release), for a driver that does not say whether anyone has its device open.
    ///
    /// udev reads a device that was just let go of, and would fill the log with errors if that
    /// ended under it. It leaves a locked one alone, so this returns the lock.
    pub fn release_unless_open(&self) -> anyhow::Result<Option<File>> {
        let all_are_visible = || match machine::hidden_process()? {
            Some(pid) => bail!(
                "the open files of process {} are hidden; this needs CAP_SYS_PTRACE",
                pid.display()
            ),
            None => Ok(()),
        };
        if self.has_data {
            retry_briefly(all_are_visible).with_context(|| self.doubt())?;
        }
        (self.release)()?;
        let node = File::open(self.address).ok();
        Ok(node.filter(|node| retry_briefly(|| node.try_lock()).is_ok()))
    }
    /// The context for a check that could not be made.
    pub fn doubt(&self) -> String {
        format!("cannot tell whether {} is in use, so it stays", self.name)
    }
}
