//! Mounts the FUSE file system without attaching it to any directory. Such a mount ends when its last user
//! closes it, so it cannot be left behind.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{getegid, geteuid};

use super::wire::{BLOCK, MAX_DATA};

pub(super) const FUSE_DEVICE: &str = "/dev/fuse";
pub(super) const LOOP_CONTROL: &str = "/dev/loop-control";
const NEEDS_ROOT: &str =
    "a block device needs root; run this with sudo, or use --nbd SOCKET, which needs no privileges";

/// A mounted FUSE file system that is waiting for its server.
#[derive(Debug)]
pub struct FuseMount {
    /// The open `/dev/fuse`. While any process holds it, requests wait for a server instead of failing.
    pub connection: OwnedFd,
    /// The file system's root directory, for [`attach_loop`](super::attach_loop).
    pub root: OwnedFd,
}

impl FuseMount {
    /// Makes the file system for a device of `size` bytes. Fails early if no loop device could be attached.
    pub fn new(size: u64) -> anyhow::Result<Self> {
        ensure!(
            size > 0 && size.is_multiple_of(BLOCK.into()) && i64::try_from(size).is_ok(),
            "a loop device cannot have {size} bytes; choose a multiple of {BLOCK}"
        );
        open_driver(LOOP_CONTROL, "loop")?;
        let connection = open_driver(FUSE_DEVICE, "fuse")?;
        let root = mount_detached(&connection).map_err(|errno| match errno {
            Errno::PERM | Errno::ACCESS => anyhow!("mounting is not permitted: {NEEDS_ROOT}"),
            Errno::NOSYS => anyhow!("fsopen is missing or filtered out; use --nbd SOCKET"),
            errno => anyhow!(errno).context("cannot mount a FUSE file system"),
        })?;
        Ok(Self { connection, root })
    }
}

pub(super) fn open_driver(path: &str, module: &str) -> anyhow::Result<OwnedFd> {
    match rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::ACCESS | Errno::PERM) => Err(anyhow!("cannot open {path}: {NEEDS_ROOT}")),
        Err(Errno::NOENT | Errno::NODEV | Errno::NXIO) => Err(anyhow!(
            "the {module} driver is missing (no {path}); run `modprobe {module}`, pass the \
             device into this container, or use --nbd SOCKET"
        )),
        opened => opened.with_context(|| format!("cannot open {path}")),
    }
}

fn mount_detached(connection: &OwnedFd) -> Result<OwnedFd, Errno> {
    let context = mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [
        ("source", "denseram".into()),
        ("fd", connection.as_raw_fd().to_string()),
        ("rootmode", format!("{:o}", libc::S_IFDIR | 0o700)),
        ("user_id", geteuid().as_raw().to_string()),
        ("group_id", getegid().as_raw().to_string()),
        ("max_read", MAX_DATA.to_string()),
    ] {
        mount::fsconfig_set_string(&context, key, value)?;
    }
    // The loop driver asks for the file's attributes on behalf of whichever user has the loop device open, so
    // other users must be allowed. They cannot reach the file itself, since no path leads to this mount.
    mount::fsconfig_set_flag(&context, "allow_other")?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | MountAttrFlags::MOUNT_ATTR_NOATIME;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}
