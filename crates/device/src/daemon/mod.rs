//! The processes that run a device, and the formats through which commands talk to them.
//!
//! The *keeper* holds the device's shared memory (the region) and file descriptors. It forks the *worker*,
//! which serves I/O. The *standby* takes over if the keeper dies. On swap, the *supplier* frees memory for
//! a restart. See `docs/internals/design.md`.

mod apart;
mod commands;
mod keeper;
mod main;
pub mod memory_plan;
pub mod protocol;
pub mod record;
pub mod registry;
pub mod shared_state;
pub mod startup;
pub mod status;
mod swap_device;
mod worker;

pub use self::apart::{CGROUP_PREFIX, PROGRAM, leave_own_cgroup};
pub use self::main::run_if_started_as_one;
