//! Having umount(8) run `umount.denseram` for a kept directory, so that it returns only once the files
//! are underneath. The kernel knows the mount as ext4, so the helper is named in umount's own table.

use std::path::Path;
use std::process::{Command, Stdio};

use denseram_linux::programs;

pub const PROGRAM: &str = "umount.denseram";

pub fn register(device: &str, directory: &Path) {
    pretend(
        "mount",
        &["-t", "ext4", "-o", "helper=denseram", device],
        directory,
    );
}

/// Call it just before the unmount.
pub fn unregister(directory: &Path) {
    pretend("umount", &[], directory);
}

/// Without the helper, the keeper syncs a moment after the unmount.
fn pretend(program: &str, arguments: &[&str], directory: &Path) {
    if let (Some(_), Some(program)) = (programs::find(PROGRAM), programs::find(program)) {
        let mut command = Command::new(program);
        command
            .args(["--fake", "--internal-only", "--no-canonicalize"])
            .args(arguments);
        let _ = command.arg(directory).stdin(Stdio::null()).output();
    }
}
