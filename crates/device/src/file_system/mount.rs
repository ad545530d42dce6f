//! Mounts a disk, and the pass-through paths of a kept directory.
//!
//! A pass-through path stays in the directory underneath, and is visible through a bind mount on top of our
//! file system. The code also calls these paths *parts*.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use denseram_dirsync::Kept;
use denseram_linux::mounts;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change};

use super::umount_helper;
use super::unattached::Unattached;
use crate::client;
use crate::daemon::record::{Record, Usage};
use crate::daemon::registry::RegistryEntry;

/// Mounts a device's file system on `directory`. If that is the device's kept directory, also mounts its
/// pass-through paths.
pub fn mount(record: &Record, directory: &Path) -> anyhow::Result<()> {
    let is_underneath = |kept: &&Kept| {
        fs::metadata(directory).is_ok_and(|it| (it.dev(), it.ino()) == (kept.device, kept.inode))
    };
    let kept = record.kept.as_ref().filter(is_underneath);
    let mut parts = Vec::from_iter(
        kept.iter()
            .flat_map(|kept| kept.passed.iter().map(|it| kept.directory.join(it))),
    );
    parts.retain(|part| part.exists());
    // Clone the pass-through paths first, because our mount is about to hide them.
    let binds: Vec<_> = parts
        .iter()
        .map(|part| Unattached::bind(part))
        .collect::<Result<_, _>>()?;
    Unattached::new(record)?.attach(directory)?;
    for (bind, part) in binds.into_iter().zip(&parts) {
        // A user may have replaced a part of the path with a symbolic link since the start. Following that
        // link would put the mount in a place of the user's choice.
        ensure!(
            part.canonicalize()? == *part,
            "{} is a symbolic link now",
            part.display()
        );
        bind.attach(part)?;
    }
    kept.inspect(|kept| umount_helper::register(&record.device, &kept.directory));
    Ok(())
}

/// The current mount points of a kept directory's pass-through paths.
fn passed_mounts(record: &Record) -> std::io::Result<Vec<PathBuf>> {
    let mounts = mounts::all()?;
    let is_on_ours = |mount: &&mounts::MountInfo| {
        mounts
            .iter()
            .any(|it| it.id == mount.parent && it.device == record.device_number)
    };
    // Compare only the last names. A directory above a mount point may have been renamed, but the mount point
    // itself cannot be.
    let parts = record.kept.iter().flat_map(|kept| &kept.passed);
    let names = Vec::from_iter(parts.map(|part| part.file_name()));
    let directories = mounts
        .iter()
        .filter(is_on_ours)
        .map(|mount| mount.directory.clone());
    Ok(directories
        .filter(|directory| names.contains(&directory.file_name()))
        .collect())
}

/// Lists the places where a mounted disk's whole file system is mounted, each with its top directory open.
/// The list is empty for any other kind of device. This reads nothing from the device, so it works on a dead
/// one.
pub fn open_mounts(record: &Record) -> Vec<(PathBuf, File)> {
    let is_ours = matches!(record.usage, Usage::Mount(_));
    let open = |mount: mounts::MountInfo| {
        let top = File::open(&mount.directory).ok()?;
        (top.metadata().ok()?.dev() == record.device_number).then_some((mount.directory, top))
    };
    let mounts = mounts::all().unwrap_or_default().into_iter();
    mounts
        .filter(|mount| is_ours && mount.is_whole() && mount.device == record.device_number)
        .filter_map(open)
        .collect()
}

/// Unmounts a kept directory's pass-through subdirectories. Returns a function that mounts them again.
///
/// Programs may go on using those subdirectories, since each is a bind mount of the real directory
/// underneath.
pub fn unmount_parts(record: &Record) -> anyhow::Result<impl FnOnce() + use<>> {
    let mut taken = Vec::new();
    for part in passed_mounts(record)? {
        taken.push((Unattached::bind(&part)?, part.clone()));
        // Make the mount private first. Otherwise unmounting a mount inside it would propagate to the
        // original.
        mount_change(
            &part,
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        rustix::mount::unmount(&part, UnmountFlags::DETACH)?;
    }
    Ok(|| {
        taken
            .into_iter()
            .for_each(|(bind, part)| drop(bind.attach(&part)))
    })
}

/// Unmounts a device's pass-through subdirectories, and then runs `unmount`. If that fails, mounts them
/// again.
pub fn unmount_passed(
    name: &str,
    unmount: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let restore = unmount_parts(&client::load(&RegistryEntry::new(name)?)?)?;
    unmount().inspect_err(|_| restore())
}
