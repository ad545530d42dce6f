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

/// The path of the mkfs.ext4 program.
pub fn mkfs() -> anyhow::Result<PathBuf> {
    programs::find("mkfs.ext4").context("mkfs.ext4 is missing; install e2fsprogs")
}

/// Makes an ext4 file system of `size` bytes on `device`, which can later grow to `largest` bytes. `options`
/// are the user's arguments for mkfs.ext4.
pub fn make(device: &Path, size: u64, largest: u64, options: &str) -> anyhow::Result<()> {
    let mut command = Command::new(mkfs()?);
    command
        .args(options::for_mkfs(size, largest, options))
        .arg(device)
        .arg(format!("{}k", size / 1024));
    Ok(programs::run("mkfs.ext4", &mut command)?)
}

/// Removes `lost+found` if it is empty. Only fsck needs it, and it gets in the way of programs that expect an
/// empty directory.
pub fn drop_lost_and_found(top: &OwnedFd) {
    let _ = rustix::fs::unlinkat(top, "lost+found", AtFlags::REMOVEDIR);
}

/// Repairs a file system whose mount ended before all of its dirty data was written.
pub fn repair(record: &Record) -> anyhow::Result<()> {
    check(record)?;
    drop_lost_and_found(&Unattached::new(record)?.open()?);
    Ok(())
}

/// Runs e2fsck on the unmounted file system, and lets it repair whatever it finds.
pub fn check(record: &Record) -> anyhow::Result<()> {
    let program = programs::find("e2fsck").context("e2fsck is missing; install e2fsprogs")?;
    let checked = Command::new(program)
        .arg("-fy")
        .arg(&record.device)
        .stdin(Stdio::null())
        .output()
        .context("cannot run e2fsck")?;
    // Exit codes 1 to 3 mean that e2fsck found errors and repaired them.
    ensure!(
        checked.status.code().is_some_and(|code| code < 4),
        "e2fsck cannot mend its file system: {}",
        String::from_utf8_lossy(&checked.stderr).trim()
    );
    Ok(())
}
