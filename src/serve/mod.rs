//! The routes into a store: ublk, the kernel's NBD driver, FUSE plus loop, and an NBD export.
//!
//! Each is a [`Frontend`](frontend::Frontend), and none uses another. All serve a request in the
//! same three steps: *parse* the wire format into a [`Request`], *execute* it on the thread's
//! [`IoContext`], and *complete* it. One that would block goes to a [`BlockingQueue`] between the
//! first two.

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
pub use context::{Export, Runtime};
use context::{IoContext, Mode, Operation, Request};
pub use frontend::{Created, Footprint, Reconnection, Route, Server, Startup, Teardown, Wanted};
pub use io_stats::{IoStats, Traffic};

/// A thread that has been idle for this long gives its buffers back.
const RELEASE_AFTER: std::time::Duration = std::time::Duration::from_secs(1);
