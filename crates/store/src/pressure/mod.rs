//! The memory pressure policy: when to free memory, and when a write waits or fails.
//!
//! [`Policy`] is a state machine with no I/O, clock or thread. Maintenance asks it which [`Remedy`] (way to
//! free memory) to run next. A write that found no room asks it for a [`Decision`]. Both callers pass in
//! the current memory readings and the time. All thresholds are in [`tuning`].
//!
//! ```text
//! flowing ──no room──▶ waiting for the reserve ──full, or slow──▶ waiting for reclaim
//!    ▲                        │ room                       room │       │ no remedy left,
//!    ├────────────────────────┴─────────────────────────────────┘       ▼ or a timeout
//!    └──────────room────────── refusing ◀───────────────────────────────┘
//! ```

mod policy;
mod readings;
mod reclaim;
#[cfg(test)]
mod tests;
pub mod tuning;

pub use self::policy::{Decision, Policy, Verdict};
pub(crate) use self::readings::Watermarks;
pub use self::readings::{FlashAvailability, MachineRoom, ReclaimInputs, Room};
pub use self::reclaim::{Remedy, RemedyOutcome};
