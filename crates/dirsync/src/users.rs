//! Finds programs and bind mounts that use a directory which is about to be kept in RAM.
//!
//! After our mount has hidden the directory, they would go on using the hidden files, and not those in RAM.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::bail;
use denseram_linux::mounts::MountInfo;
use denseram_linux::{holders, mounts};

/// The mount points below the directory `real`, relative to it. The path `real` has no symbolic link.
pub fn mount_points_in(real: &Path) -> anyhow::Result<BTreeSet<PathBuf>> {
    let mounts = mounts::all()?;
    let inside = mounts
        .iter()
        .filter_map(|mount| mount.directory.strip_prefix(real).ok());
    Ok(inside
        .filter(|path| !path.as_os_str().is_empty())
        .map(PathBuf::from)
        .collect())
}

/// Fails if the directory `real` is in use, apart from the pass-through paths in `passed`.
pub fn check(real: &Path, passed: &BTreeSet<PathBuf>) -> anyhow::Result<()> {
    let is_hidden = |top: &Path, path: &Path| {
        (path.strip_prefix(top)).is_ok_and(|rest| !passed.iter().any(|part| rest.starts_with(part)))
    };
    let shown = real.display();
    if let Some((holder, what)) = holders::user_of(|path| is_hidden(real, path))? {
        bail!(
            "{holder} has {what} in {shown}, and would go on using the hidden copy. Stop it or \
             have it leave first, or put the directory in the configuration and reboot"
        );
    }
    let mounts = mounts::all()?;
    let is_above = |mount: &&MountInfo| real.starts_with(&mount.directory);
    let Some(own) = mounts
        .iter()
        .filter(is_above)
        .max_by_key(|it| it.directory.as_os_str().len())
    else {
        return Ok(());
    };
    let top = own.root.join(real.strip_prefix(&own.directory)?);
    // A mount of the directory on its own path does no harm. It is the mount that we will cover, or another
    // namespace's copy of that mount.
    let is_bind = |mount: &MountInfo| {
        mount.device == own.device
            && is_hidden(&top, &mount.root)
            && !(mount.root == top && mount.directory == real)
    };
    if let Some(mount) = mounts::in_every_namespace()?.into_iter().find(is_bind) {
        bail!(
            "{} is a bind mount from {shown}, perhaps in a container, and would go on using the hidden \
             copy; unmount it first",
            mount.directory.display()
        );
    }
    Ok(())
}
