//! What a command does to a device from outside: creating it, asking it things, and removing it.

mod backing;
mod cgroup;
mod checks;
mod client;
mod create;
mod remove;
mod route;
mod signatures;
mod spec;
mod swap_area;
mod usage;

pub use checks::{check_address, check_any_limit, check_backing_size, check_size};
pub use client::{check, compact, names, set, status, upgrade, usage, wait_until_gone, write_back};
pub use create::create;
pub use remove::{end, remove, remove_once_unused};
pub use route::{check_fuse, check_nbd_device, check_ublk, may_use_real_time};
pub use spec::{Attach, Backing, DEFAULT_PRIORITY, Spec};

pub use crate::daemon::probe::check as check_probe;
pub use crate::daemon::protocol::{Changes, CheckReport};
pub use crate::daemon::record::Usage;
pub use crate::daemon::registry::{lock_names, names as recorded_names, parse_name};
pub use crate::daemon::status::{Status, TIERS, TierStatus};
pub use crate::serve::ublk::check_io_uring;
