//! Making ext4 on a device, and mounting it.

mod grow;
pub mod mount_point;
pub mod options;
mod space;
pub mod umount_helper;
mod unattached;

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};
use denseram_dirsync::Kept;
use denseram_linux::ext4::{self, ReservedBlocks};
use denseram_linux::{mounts, programs};
use denseram_store::PAGE;
use rustix::fs::{AtFlags, Gid, Mode, Uid};
use rustix::mount::{self, UnmountFlags};

pub use self::grow::{check_growth, grow};
pub use self::space::{space, space_warning};
pub use self::unattached::{Unattached, known_options, remount};
use super::{Spec, Usage, client, persist};
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};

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

/// Makes the file system and mounts it. It has the owner and mode of the directory that it covers,
/// and if that is kept, its files. Nobody sees it before then.
pub fn set_up(
    spec: &Spec,
    record: &mut Record,
    state: &SharedState,
    directory: &Path,
) -> anyhow::Result<()> {
    make(
        record.device.as_ref(),
        spec.size,
        state.0.size(),
        &spec.file_system.mkfs_options,
    )?;
    if spec.file_system.persist.is_some() {
        record.mount.options =
            options::within(&File::open(directory)?.into(), &record.mount.options)?;
    }
    let top = Unattached::new(record)?.open()?;
    drop_lost_and_found(&top);
    state.set(StateField::FileSystemBytes, spec.size);
    start_quota(record, state, &top)?;
    if spec.file_system.persist.is_some() {
        let kept = persist::load(record, state, directory, &spec.file_system.pass_through)
            .with_context(|| format!("cannot keep {}", directory.display()))?;
        record.kept = Some(kept);
        if rustix::fs::statfs(directory).is_ok_and(|facts| mounts::is_tmpfs(&facts)) {
            let warning =
                "the directory underneath is on a tmpfs, so a reboot loses it all the same";
            record.warnings.push(warning.into());
        }
    } else {
        let covered = fs::metadata(directory)?;
        let (user, group) = (Uid::from_raw(covered.uid()), Gid::from_raw(covered.gid()));
        rustix::fs::fchown(&top, Some(user), Some(group))?;
        rustix::fs::fchmod(&top, Mode::from_raw_mode(covered.mode()))?;
    }
    record.entry().save(record)?;
    mount(record, directory)
}

/// Mounts a device's file system, with what a kept directory passes through.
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
    let binds: Vec<_> = parts
        .iter()
        .map(|part| Unattached::bind(part))
        .collect::<Result<_, _>>()?;
    Unattached::new(record)?.attach(directory)?;
    for (bind, part) in binds.into_iter().zip(&parts) {
        // The name may have become a link since the start, and no link of a user's may lead a mount astray.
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

/// Where the mounts are by which a kept directory passes parts of itself through.
pub fn passed_mounts(record: &Record) -> std::io::Result<Vec<PathBuf>> {
    let mounts = mounts::all()?;
    let is_on_ours = |mount: &&mounts::MountInfo| {
        mounts
            .iter()
            .any(|it| it.id == mount.parent && it.device == record.device_number)
    };
    // A directory above one may have been renamed, but a mount point itself cannot be.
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

/// An empty one serves only fsck, and gets in the way of programs that expect an empty directory.
fn drop_lost_and_found(top: &OwnedFd) {
    let _ = rustix::fs::unlinkat(top, "lost+found", AtFlags::REMOVEDIR);
}

fn start_quota(record: &mut Record, state: &SharedState, top: &OwnedFd) -> anyhow::Result<()> {
    let facts = rustix::fs::fstatvfs(top)?;
    ensure!(
        facts.f_frsize == PAGE as u64,
        "the file system's blocks must be 4 KiB; take -b out of the mkfs options"
    );
    let tables = (state.capacity() / PAGE as u64).saturating_sub(facts.f_blocks);
    state.set(StateField::FirstDataBlock, tables);
    state.set(StateField::DataBlocks, facts.f_blocks);
    state.set(StateField::FileSystem, record.device_number);
    if let Err(error) = ReservedBlocks::open(record.device_number) {
        record.warnings.push(format!(
            "df does not show how much RAM is left, so writers are not stopped at the limit or when \
             the machine runs short; mount /sys writable ({error})"
        ));
    }
    client::update_free_space(&record.entry())
}

/// Mends a file system whose mount has ended without writing all that it held.
pub fn repair(record: &Record) -> anyhow::Result<()> {
    check(record)?;
    drop_lost_and_found(&Unattached::new(record)?.open()?);
    Ok(())
}

fn check(record: &Record) -> anyhow::Result<()> {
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

/// Where the file system of a device that was made to be mounted is, each with its top directory open.
/// This reads nothing from the device.
fn open_mounts(record: &Record) -> Vec<(PathBuf, File)> {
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

/// Lets writers go on that a killed sync has left frozen. The caller keeps other syncs away.
pub fn thaw(record: &Record) {
    for (_, top) in open_mounts(record).iter().filter(|_| record.kept.is_some()) {
        let _ = ext4::thaw(top.as_fd());
    }
}

/// For a device that nothing serves: makes its file system refuse writes, which it would accept and lose.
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
    mount::unmount(directory, UnmountFlags::DETACH)
        .with_context(|| format!("cannot unmount {}", directory.display()))
}

/// Puts the file system of `record` wherever that of `dead` is mounted, bind mounts included.
pub fn take_over_mounts(dead: &Record, record: &Record) -> anyhow::Result<()> {
    let mut mounts = mounts::all()?;
    mounts.retain(|mount| mount.device == dead.device_number);
    mounts.sort_by_key(|mount| !mount.is_whole());
    let mut whole: Option<PathBuf> = None;
    for old in mounts {
        if old.is_whole() {
            // Held meanwhile, so that a failure shows while the old mount still covers the directory.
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
            Err(why) => super::launch::log(
                record,
                format_args!("{} is not mounted again: {why:#}", old.directory.display()),
            ),
        }
    }
    Ok(())
}
