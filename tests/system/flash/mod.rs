//! The flash tier, through the real program's NBD export.

mod faults;
mod refusals;
mod spilling;

use crate::support::sandbox::Sandbox;

/// Fails unless `writeback --all` stops for this reason.
#[track_caller]
fn assert_write_back_stops(sandbox: &Sandbox, reason: &str) {
    sandbox.refuse(&["writeback", "disk", "--all"], 1, reason);
}
