//! Reaching the directory that a disk covers.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Context;
use rustix::fs::{CWD, OFlags, Stat};
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags, UnmountFlags};

use super::tree::{Root, split};
use crate::daemon::record::Kept;
use crate::sys::process;

pub fn open(kept: &Kept) -> anyhow::Result<Root> {
    let is_it = |facts: Stat| (facts.st_dev, facts.st_ino) == (kept.device, kept.inode);
    let (parent, name) = split(kept.directory.as_os_str());
    let reach = || {
        let top = copy_mount(parent.as_ref())?.open(name, OFlags::DIRECTORY)?;
        if is_it(rustix::fs::fstat(&top)?) {
            return Ok(top);
        }
        // It is a mount point itself.
        process::with_own_mounts(|| uncover(&kept.directory, is_it))
    };
    reach().map(Root).context(
        "cannot reach the directory underneath; if it has been moved or unmounted, put it back",
    )
}

/// The copy has none of the mounts on top of it.
fn copy_mount(directory: &Path) -> io::Result<Root> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(Root(mount::open_tree(CWD, directory, flags)?))
}

fn uncover(directory: &Path, is_it: impl Fn(Stat) -> bool) -> io::Result<OwnedFd> {
    // Until this, an unmount would reach the machine's own table too.
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    while !is_it(rustix::fs::stat(directory)?) {
        mount::unmount(directory, UnmountFlags::DETACH)?;
    }
    copy_mount(directory)?.open("".as_ref(), OFlags::DIRECTORY)
}
