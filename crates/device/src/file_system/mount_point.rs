//! Checks and creates the directory that a disk is mounted on.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use denseram_linux::mounts::MountInfo;
use denseram_linux::{holders, mounts};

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

/// A warning if another process uses something in `directory`, which a disk is about to hide.
pub fn warning_if_busy(directory: &Path, is_kept: bool) -> Option<String> {
    // Searching all processes is slow, and an empty directory has no file to hide.
    let real = directory.canonicalize().ok().filter(|it| has_entries(it))?;
    // journald is made to close its files before a directory is kept.
    let is_journal = |path: &Path| is_kept && path.extension().is_some_and(|it| it == "journal");
    let is_hidden = |path: &Path| path.starts_with(&real) && !is_journal(path);
    let (holder, what) = holders::user_of(is_hidden).ok()??;
    let outcome = match is_kept {
        true => "so it cannot be kept now",
        false => "and would go on using what the disk hides from all other programs",
    };
    Some(format!(
        "{holder} has {what} in {}, {outcome}; stop that process first, or mount the disk at boot",
        directory.display()
    ))
}

/// A warning if the files of a `directory` that is to be kept do not fit a disk of `size` bytes.
pub fn warning_if_too_large(
    directory: &Path,
    size: u64,
    pass_through: &[PathBuf],
) -> Option<String> {
    let bytes =
        denseram_dirsync::bytes_to_load(&directory.canonicalize().ok()?, pass_through).ok()?;
    let [shown, room] = [bytes, size].map(denseram_size::format);
    (bytes > size).then(|| {
        format!("{} holds {shown}, which does not fit a disk of {room}; delete files, or raise the size", directory.display())
    })
}

/// What would go wrong, or be hidden, if a disk were mounted on `directory` now. `None` if nothing would.
pub fn forecast(directory: &Path, is_kept: bool) -> Option<String> {
    if let Err(error) = check(directory, is_kept) {
        return Some(format!("{error:#}"));
    }
    warning_if_busy(directory, is_kept).or_else(|| {
        let shown = directory.display();
        (!is_kept && has_entries(directory)).then(|| {
            format!("the disk would hide the files in {shown}; to keep them, set persist = true")
        })
    })
}

fn has_entries(directory: &Path) -> bool {
    fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some())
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
