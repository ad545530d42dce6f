//! Cleans up a disk's mounts after a sync has been killed, or after all of the device's processes have died.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use denseram_linux::{ext4, mounts};
use rustix::mount::UnmountFlags;

use super::mount::{mount, open_mounts};
use super::unattached::Unattached;
use crate::daemon::record::Record;
use crate::launch;

/// Thaws a kept directory that a killed sync has left frozen. The caller must make sure that no sync is
/// running.
pub fn thaw(record: &Record) {
    for (_, top) in open_mounts(record).iter().filter(|_| record.kept.is_some()) {
        let _ = ext4::thaw(top.as_fd());
    }
}

/// Makes the file system of a dead device refuse writes. Otherwise it would accept them into the page cache,
/// and lose them.
pub fn shut_down(record: &Record) {
    for (_, top) in open_mounts(record) {
        let _ = ext4::shut_down(top.as_fd());
        let _ = ext4::thaw(top.as_fd());
    }
}

/// Unmounts the file system of a device that has died, even if it is busy.
pub fn abandon(record: &Record) -> anyhow::Result<()> {
    shut_down(record);
    let directories = mounts::directories_of(record.device_number)?;
    directories.iter().rev().try_for_each(|it| detach(it))
}

fn detach(directory: &Path) -> anyhow::Result<()> {
    rustix::mount::unmount(directory, UnmountFlags::DETACH)
        .with_context(|| format!("cannot unmount {}", directory.display()))
}

/// Replaces every mount of the device `dead` with a mount of the device `record`, including bind mounts.
pub fn take_over_mounts(dead: &Record, record: &Record) -> anyhow::Result<()> {
    let mut mounts = mounts::all()?;
    mounts.retain(|mount| mount.device == dead.device_number);
    // Mounts of the whole file system come first, because the bind mounts are made from one of them.
    mounts.sort_by_key(|mount| !mount.is_whole());
    let mut whole: Option<PathBuf> = None;
    for old in mounts {
        if old.is_whole() {
            // Mount the new file system once before unmounting the old one. If that fails, the old mount
            // still covers the directory.
            let _new = Unattached::new(record)?;
            detach(&old.directory)?;
            mount(record, &old.directory)?;
            whole.get_or_insert(old.directory);
            continue;
        }
        let new = match &whole {
            Some(top) => Unattached::bind(&top.join(old.root.strip_prefix("/")?)),
            None => Err(anyhow!("the whole file system is mounted nowhere")),
        };
        match new {
            Ok(new) => detach(&old.directory).and_then(|()| new.attach(&old.directory))?,
            Err(why) => launch::log(
                record,
                format_args!("{} is not mounted again: {why:#}", old.directory.display()),
            ),
        }
    }
    Ok(())
}
