//! Checks and creates the directory that a disk is mounted on.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, ensure};
use denseram_linux::mounts;
use denseram_linux::mounts::MountInfo;

use crate::client;
use crate::daemon::registry;

/// Fails if a disk must not be mounted on `directory`. The directory need not exist yet.
pub fn check(directory: &Path, is_kept: bool) -> anyhow::Result<()> {
    let shown = directory.display();
    let facts = match fs::metadata(directory) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            return Ok(());
        }
        facts => facts.with_context(|| format!("cannot examine {shown}"))?,
    };
    ensure!(facts.is_dir(), "{shown} is not a directory");
    let above = fs::metadata(directory.join(".."))?;
    ensure!(
        above.dev() != facts.dev() || above.ino() != facts.ino(),
        "{shown} is the root directory"
    );
    let real = directory.canonicalize()?;
    let top = mounts::all()?.into_iter().rfind(|it| it.directory == real);
    // Two kinds of mount may be covered. One is a tmpfs, which systemd mounts on /tmp by itself. The other is
    // the storage of a kept directory, since /var/log may have a partition of its own.
    let may_cover = |top: MountInfo| top.kind == "tmpfs" || is_kept && !is_ours(top.device);
    ensure!(
        top.is_none_or(may_cover) || above.dev() == facts.dev(),
        "something is already mounted on {shown}; unmount it, or choose another directory"
    );
    let runtime = registry::directory()?;
    ensure!(
        !runtime.canonicalize().is_ok_and(|it| it.starts_with(&real)),
        "a disk on {shown} would hide {}, which denseram needs; choose another directory",
        runtime.display()
    );
    Ok(())
}

/// True if `device` is the number of a denseram device.
fn is_ours(device: u64) -> bool {
    client::records().any(|record| record.device_number == device)
}

/// How many directories [`make`] would create.
pub fn missing_directories(directory: &Path) -> usize {
    directory
        .ancestors()
        .take_while(|path| !path.exists())
        .count()
}

/// Creates a mount point. Under sudo, the user who ran sudo becomes its owner.
pub fn make(directory: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let id = |variable| std::env::var(variable).ok()?.parse().ok();
    Ok(chown(directory, id("SUDO_UID"), id("SUDO_GID"))?)
}
