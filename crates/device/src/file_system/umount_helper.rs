//! Makes umount(8) run `umount.denseram` for a kept directory, so that umount returns only after the last
//! sync.
//!
//! The kernel knows the mount only as ext4. So we name the helper in `/run/mount/utab`, the table that
//! mount(8) and umount(8) keep for themselves.

use std::path::Path;
use std::process::{Command, Stdio};

use denseram_linux::programs;

pub const PROGRAM: &str = "umount.denseram";

/// Names the helper in the table's entry for a mount that already exists.
pub fn register(device: &str, directory: &Path) {
    run_fake(
        "mount",
        &["-t", "ext4", "-o", "helper=denseram", device],
        directory,
    );
}

/// Removes the table's entry. Call this just before the unmount.
pub fn unregister(directory: &Path) {
    run_fake("umount", &[], directory);
}

/// Runs mount or umount with `--fake`, which changes only the table. Failures are ignored: without the
/// helper, the keeper still syncs a moment after the unmount.
fn run_fake(program: &str, arguments: &[&str], directory: &Path) {
    if let (Some(_), Some(program)) = (programs::find(PROGRAM), programs::find(program)) {
        let mut command = Command::new(program);
        command
            .args(["--fake", "--internal-only", "--no-canonicalize"])
            .args(arguments);
        let _ = command.arg(directory).stdin(Stdio::null()).output();
    }
}
