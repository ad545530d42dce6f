//! Keeps a swap device alive while the kernel's reclaim waits for it.
//!
//! The kernel calls on a swap device just when it has no memory to give. So nothing that a request depends on
//! may ask the kernel for memory. Everything that exists for that reason is in this crate, and each rule is
//! explained beside the code that keeps it.
//!
//! - In the worker, a [`Guard`] refills the store's reserve, watches real-time scheduling, and has a program
//!   killed when nothing more can be stored.
//! - For a restart, the [`supplier`] holds ballast, and the [`throttle`] paces the new worker.
//! - Before swap is turned on, [`sysctls`] sets the kernel's watermarks, and the [`probe`] is attached.
//! - [`sizing`] says how large the reserve and the ballast are, and how much RAM the store leaves to programs.

pub mod boost;
mod guard;
mod kill_policy;
pub mod oom;
pub mod probe;
mod refill;
mod refill_gate;
mod reply_pages;
pub mod scheduling;
pub mod sizing;
pub mod stuck_cgroup;
pub mod supplier;
pub mod sysctls;
#[cfg(test)]
mod tests;
pub mod throttle;
mod tuning;
mod watchdog;
pub mod watermarks;

pub use self::guard::{Guard, GuardParts};
pub use self::watchdog::Requests;
