//! Runs mkfs.ext4 and e2fsck.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use denseram_linux::programs;
use rustix::fs::AtFlags;

use super::options;
use super::unattached::Unattached;
use crate::daemon::record::Record;

pub fn mkfs() -> anyhow::Result<PathBuf> {
    programs::find("mkfs.ext4").context("mkfs.ext4 is missing; install e2fsprogs")
}

/// Makes ext4 of `size` bytes on a device of the `largest`. `options` are the user's.
pub fn make(device: &Path, size: u64, largest: u64, options: &str) -> anyhow::Result<()> {
    let mut command = Command::new(mkfs()?);
    command
        .args(options::for_mkfs(size, largest, options))
        .arg(device)
        .arg(format!("{}k", size / 1024));
    Ok(programs::run("mkfs.ext4", &mut command)?)
}

/// An empty one serves only fsck, and gets in the way of programs that expect an empty directory.
pub fn drop_lost_and_found(top: &OwnedFd) {
    let _ = rustix::fs::unlinkat(top, "lost+found", AtFlags::REMOVEDIR);
}

/// Mends a file system whose mount has ended without writing all that it held.
pub fn repair(record: &Record) -> anyhow::Result<()> {
    check(record)?;
    drop_lost_and_found(&Unattached::new(record)?.open()?);
    Ok(())
}

pub fn check(record: &Record) -> anyhow::Result<()> {
    let program = programs::find("e2fsck").context("e2fsck is missing; install e2fsprogs")?;
    let checked = Command::new(program)
        .arg("-fy")
        .arg(&record.device)
        .stdin(Stdio::null())
        .output()
        .context("cannot run e2fsck")?;
    // The two lowest bits say that errors were mended.
    ensure!(
        checked.status.code().is_some_and(|code| code < 4),
        "e2fsck cannot mend its file system: {}",
        String::from_utf8_lossy(&checked.stderr).trim()
    );
    Ok(())
}
