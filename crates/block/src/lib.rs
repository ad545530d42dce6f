//! The routes into a store: ublk, the kernel's NBD driver, FUSE plus a loop device, and an NBD export.
//!
//! Each route is a [`Frontend`](frontend::Frontend), and none depends on another. All serve a request in the
//! same three steps: *parse* the wire format into a [`BlockRequest`](request::BlockRequest), *execute* it on
//! the thread's [`IoContext`](context::IoContext), and *complete* it by sending the reply. A request that
//! would block is moved to a [`BlockingQueue`](blocking::BlockingQueue), whose threads execute it.

mod activity;
mod blocking;
mod busy_poll;
mod context;
mod dispatch;
mod fence;
mod footprint;
mod frontend;
mod io_stats;
mod nbd_wire;
mod parameters;
mod pending_writes;
mod pool;
mod request;
mod request_queue;
mod route;
#[cfg(test)]
mod test_export;

pub mod fuse;
pub mod nbd;
pub mod nbd_device;
pub mod ublk;

pub use activity::Activity;
pub use blocking::FLASH_READERS;
pub use context::{Export, Runtime};
pub use footprint::RouteFootprint;
pub use frontend::{CreatedRoute, Reconnection, Server, Startup, Teardown};
pub use io_stats::{IoStats, Traffic};
pub use parameters::RouteParameters;
pub use request::BlockOperation;
pub use route::Route;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: denseram_linux::counting::Counting = denseram_linux::counting::Counting;
