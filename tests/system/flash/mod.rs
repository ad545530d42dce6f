//! The flash tier, through the real program's NBD export.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod refusals;
mod spilling;

use common::{Device, Sandbox};

/// A 64 MiB export that spills to `backing`.
#[track_caller]
fn export<'a>(sandbox: &'a Sandbox, backing: &str, more: &[&str]) -> Device<'a> {
    let flags = ["--size", "64M", "--backing", backing];
    sandbox.export("disk", &[&flags, more].concat())
}

/// Fails unless `writeback --all` stops for this reason.
#[track_caller]
fn assert_write_back_stops(sandbox: &Sandbox, reason: &str) {
    sandbox.refuse(&["writeback", "disk", "--all"], 1, reason);
}
