//! Making ext4 on a device, and mounting it.

pub mod mount_point;
pub mod options;

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::{Spec, Usage, client, persist};
use crate::daemon::record::Record;
use crate::daemon::shared_state::{Field, SharedState};
use crate::store::PAGE;
use crate::sys::ext4::{self, ReservedBlocks};
use crate::sys::{machine, programs};

pub fn mkfs() -> anyhow::Result<PathBuf> {
    programs::find("mkfs.ext4").context("mkfs.ext4 is missing; install e2fsprogs")
}

/// Makes ext4 on a device of `size` bytes. `options` are the user's.
pub fn make(device: &Path, size: u64, options: &str) -> anyhow::Result<()> {
    let made = Command::new(mkfs()?)
        .args(options::for_mkfs(size, options))
        .arg(device)
        .stdin(Stdio::null())
        .output()
        .context("cannot run mkfs.ext4")?;
    ensure!(
        made.status.success(),
        "mkfs.ext4 failed: {}",
        String::from_utf8_lossy(&made.stderr).trim()
    );
    Ok(())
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
        &spec.file_system.mkfs_options,
    )?;
    let mount = Unattached::new(record)?;
    let top = mount.open()?;
    drop_lost_and_found(&top);
    start_quota(record, state, &top)?;
    if spec.file_system.persist.is_some() {
        let kept = persist::load(record, directory)
            .with_context(|| format!("cannot keep {}", directory.display()))?;
        record.kept = Some(kept);
        if rustix::fs::statfs(directory).is_ok_and(|facts| machine::is_tmpfs(&facts)) {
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
    mount.attach(directory)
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
    let tables = (state.0.size() / PAGE as u64).saturating_sub(facts.f_blocks);
    state.set(Field::FirstDataBlock, tables);
    state.set(Field::DataBlocks, facts.f_blocks);
    state.set(Field::FileSystem, record.device_number);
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
    drop_lost_and_found(&Unattached::new(record)?.open()?);
    Ok(())
}

/// Where the file system of a device that was made to be mounted is, each with its top directory open.
/// This reads nothing from the device.
fn open_mounts(record: &Record) -> Vec<(PathBuf, File)> {
    let is_ours = matches!(record.usage, Usage::Mount(_));
    let open = |mount: machine::Mount| {
        let top = File::open(&mount.directory).ok()?;
        (top.metadata().ok()?.dev() == record.device_number).then_some((mount.directory, top))
    };
    let mounts = machine::mounts().unwrap_or_default().into_iter();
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
    let directories = machine::mounts_of(record.device_number)?;
    directories.iter().rev().try_for_each(|it| detach(it))
}

fn detach(directory: &Path) -> anyhow::Result<()> {
    mount::unmount(directory, UnmountFlags::DETACH)
        .with_context(|| format!("cannot unmount {}", directory.display()))
}

/// Puts the file system of `record` wherever that of `dead` is mounted, bind mounts included.
pub fn take_over_mounts(dead: &Record, record: &Record) -> anyhow::Result<()> {
    let mut mounts = machine::mounts()?;
    mounts.retain(|mount| mount.device == dead.device_number);
    mounts.sort_by_key(|mount| !mount.is_whole());
    let mut whole: Option<PathBuf> = None;
    for old in mounts {
        let new = match (old.is_whole(), &whole) {
            (true, _) => Ok(Unattached::new(record)?),
            (false, Some(top)) => Unattached::bind(&top.join(old.root.strip_prefix("/")?)),
            (false, None) => Err(anyhow!("the whole file system is mounted nowhere")),
        };
        match new {
            Ok(new) => detach(&old.directory).and_then(|()| new.attach(&old.directory))?,
            Err(why) => super::launch::log(
                record,
                format_args!("{} is not mounted again: {why:#}", old.directory.display()),
            ),
        }
        whole = whole.or(old.is_whole().then_some(old.directory));
    }
    Ok(())
}

/// A device's file system, mounted on no directory. If it is mounted elsewhere too, the two are one.
pub struct Unattached(OwnedFd);

impl Unattached {
    pub fn new(record: &Record) -> anyhow::Result<Self> {
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC);
        let context = context.map_err(|errno| match errno {
            Errno::NODEV => anyhow!("the kernel has no ext4; run `modprobe ext4`"),
            errno => anyhow!(errno).context("cannot mount"),
        })?;
        mount::fsconfig_set_string(&context, "source", &record.device)?;
        let (flags, options) = options::for_mount(&record.mount.options);
        for option in options {
            let set = match option.split_once('=') {
                Some((key, value)) => {
                    mount::fsconfig_set_string(&context, key, value.trim_matches('"'))
                }
                None => mount::fsconfig_set_flag(&context, option),
            };
            set.map_err(|_| anyhow!("ext4 does not take the option {option:?}; see ext4(5)"))?;
        }
        mount::fsconfig_create(&context)
            .and_then(|()| mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags))
            .map(Self)
            .context("cannot mount the file system; `dmesg` says why")
    }

    /// A bind mount of `source`, with the mounts below it.
    pub fn bind(source: &Path) -> anyhow::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let tree = mount::open_tree(CWD, source, flags);
        tree.map(Self)
            .with_context(|| format!("cannot bind {}", source.display()))
    }

    /// Opens its top directory, which keeps it mounted.
    pub fn open(&self) -> std::io::Result<OwnedFd> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.0, ".", flags, Mode::empty())?)
    }

    pub fn attach(self, directory: &Path) -> anyhow::Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        mount::move_mount(&self.0, "", CWD, directory, flags)
            .with_context(|| format!("cannot mount on {}", directory.display()))
    }
}
