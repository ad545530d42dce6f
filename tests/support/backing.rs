//! Creates exports with a backing store, and files to serve as one.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use super::sandbox::{Device, MIB, Sandbox};

/// A 64 MiB export that spills to `backing`.
#[track_caller]
pub fn export<'a>(sandbox: &'a Sandbox, backing: &str, more: &[&str]) -> Device<'a> {
    let flags = ["--size", "64M", "--backing", backing];
    sandbox.export("disk", &[&flags, more].concat())
}

/// Fails unless `create` refuses this backing store with `message`, and leaves no file behind.
#[track_caller]
pub fn refuse(sandbox: &Sandbox, backing: &str, more: &[&str], message: &str) {
    let create = ["create", "new", "--size", "8M", "--nbd", "new.sock"];
    let line = [&create[..], &["--backing", backing], more].concat();
    sandbox.refuse(&line, 1, message);
    assert!(
        !sandbox
            .leftovers()
            .iter()
            .any(|file| file.starts_with("new"))
    );
}

/// A sparse file of 16 MiB that anyone may read.
pub fn blank(path: &str) -> File {
    let file = File::create(path).unwrap();
    file.set_len(16 * MIB).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o644))
        .unwrap();
    file
}
