//! The ways into a store. Each front end uses the store through a [`Port`], and never another
//! front end.

mod activity;
mod fence;
mod lane;
mod linger;
mod meter;
mod pool;
mod port;
#[cfg(test)]
mod rig;
mod spool;

pub mod fuse;
pub mod nbd;
pub mod ublk;

pub use activity::Activity;
pub use lane::Lane;
pub use meter::{Meter, Traffic};
pub use port::{Export, Host, Pace, Port};

/// A thread that has been idle for this long gives its buffers back.
const REST_AFTER: std::time::Duration = std::time::Duration::from_secs(1);
