//! The routes into a store: ublk, the kernel's NBD driver, FUSE plus a loop device, and an NBD export.
//!
//! Each route is a [`Frontend`](frontend::Frontend), and none depends on another. All serve a request in the
//! same three steps: *parse* the wire format into a [`BlockRequest`], *execute* it on the thread's
//! [`IoContext`], and *complete* it by sending the reply. A request that would block is moved to a
//! [`BlockingQueue`], whose threads execute it.

mod activity;
mod blocking;
mod busy_poll;
mod context;
mod fence;
mod frontend;
mod io_stats;
mod nbd_wire;
mod pending_writes;
mod pool;
#[cfg(test)]
mod test_export;

pub mod fuse;
pub mod nbd;
pub mod nbd_device;
pub mod ublk;

pub use activity::Activity;
pub use blocking::FLASH_READERS;
use blocking::{BlockingQueue, Completion};
pub use context::{BlockOperation, Export, Runtime};
use context::{BlockRequest, IoContext, Mode};
pub use frontend::{
    CreatedRoute, Reconnection, Route, RouteFootprint, RouteParameters, Server, Startup, Teardown,
};
pub use io_stats::{IoStats, Traffic};

/// A thread that has been idle for this long returns its buffers' memory to the kernel.
const RELEASE_AFTER: std::time::Duration = std::time::Duration::from_secs(1);

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: denseram_linux::counting::Counting = denseram_linux::counting::Counting;
