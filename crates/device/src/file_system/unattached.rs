//! Creates mounts with the kernel's `fsopen` and `open_tree` calls. Such a mount is *unattached*: it can be
//! used through its descriptor before it appears on any directory.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, anyhow};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MoveMountFlags, OpenTreeFlags};

use super::options;
use crate::daemon::record::Record;

fn open_context() -> anyhow::Result<OwnedFd> {
    mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC).map_err(|errno| match errno {
        Errno::NODEV => anyhow!("the kernel has no ext4; run `modprobe ext4`"),
        errno => anyhow!(errno).context("cannot mount"),
    })
}

fn set_option(context: &OwnedFd, option: &str) -> anyhow::Result<()> {
    let set = match option.split_once('=') {
        Some((key, value)) => mount::fsconfig_set_string(context, key, value.trim_matches('"')),
        None => mount::fsconfig_set_flag(context, option),
    };
    set.map_err(|_| anyhow!("neither denseram nor ext4 takes the option {option:?}; see denseram.toml(5) and ext4(5)"))
}

/// Has the kernel check mount options, which it can from Linux 5.17, and returns the valid ones. An invalid
/// option is dropped if `is_sloppy`, and is an error otherwise.
pub fn known_options(options: &str, is_sloppy: bool) -> anyhow::Result<String> {
    let (context, mut known) = (open_context()?, Vec::new());
    for option in options.split(',') {
        match options::for_mount(option)
            .1
            .into_iter()
            .try_for_each(|it| set_option(&context, it))
        {
            Ok(()) => known.push(option),
            Err(_) if is_sloppy => {}
            Err(error) => return Err(error),
        }
    }
    Ok(known.join(","))
}

/// A mount that is on no directory yet.
pub struct Unattached(OwnedFd);

impl Unattached {
    /// Mounts a device's file system. If it is already mounted elsewhere, both mounts show the same file
    /// system.
    pub fn new(record: &Record) -> anyhow::Result<Self> {
        // If the file system is already mounted read-only, the kernel refuses a writable mount with EBUSY.
        Self::with(record, None).or_else(|error| match error.downcast_ref() {
            Some(&Errno::BUSY) => Self::with(record, Some("ro")),
            _ => Err(error),
        })
    }

    fn with(record: &Record, more: Option<&str>) -> anyhow::Result<Self> {
        let context = open_context()?;
        mount::fsconfig_set_string(&context, "source", &record.device)?;
        let (flags, options) = options::for_mount(&record.mount.options);
        options
            .into_iter()
            .chain(more)
            .try_for_each(|option| set_option(&context, option))?;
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

    /// Opens the mount's top directory. The descriptor keeps the file system mounted.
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
