//! Mounts and unmounts in another process's mount namespace.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::files::is_same_file;

/// A mount namespace.
pub struct Mounts(File);

impl Mounts {
    /// The namespace of the process whose directory in `/proc` is `process`.
    pub fn of(process: &Path) -> io::Result<Self> {
        File::open(process.join("ns/mnt")).map(Self)
    }

    pub fn is_that_of(&self, process: &Path) -> io::Result<bool> {
        let other = fs::metadata(process.join("ns/mnt"))?;
        Ok(is_same_file(&self.0.metadata()?, &other))
    }

    /// Mounts `source`, a path in the caller's namespace, over `target` in this one.
    pub fn bind(&self, source: &Path, target: &Path) -> io::Result<()> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = open_tree(CWD, source, flags)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        self.inside(|| move_mount(tree.as_fd(), "", CWD, target, flags))
    }

    pub fn unmount(&self, target: &Path) -> io::Result<()> {
        self.inside(|| unmount(target, UnmountFlags::DETACH))
    }

    /// Runs `act` on a thread that enters the namespace, so that the caller stays where it is.
    fn inside(&self, act: impl FnOnce() -> rustix::io::Result<()> + Send) -> io::Result<()> {
        let enter_and_act = || {
            // SAFETY: this unshares only the root and working directories, and not the descriptors.
            unsafe { unshare_unsafe(UnshareFlags::FS) }?;
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Mount))?;
            act()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, enter_and_act)?;
            let outcome = thread.join();
            Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }
}
