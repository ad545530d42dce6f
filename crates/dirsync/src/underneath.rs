//! The directory that a disk covers: reaching it, and what its file system is like.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use anyhow::Context;
use denseram_linux::inode_table::ROOT_INODE;
use denseram_linux::{files, process};
use rustix::fs::{self, CWD, IFlags, Mode, OFlags, Stat, StatxAttributes};
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags, UnmountFlags};

use super::index::{Index, Link, ancestry};
use super::tree::{Root, examine, find_in, path_to, split};
use crate::kept::Kept;

const OVERLAYFS_MAGIC: u32 = 0x794c_7630;
/// ext4, XFS, btrfs, f2fs and tmpfs, whose `syncfs` reports every failed write.
const REPORT_ERRORS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];
/// `chattr`'s c, m and C, which a new file takes from its directory and cannot get later.
const INHERITED_FLAGS: u32 = 0x4 | 0x400 | 0x80_0000;
const CASEFOLD_FLAG: u32 = 0x4000_0000;
const MOST_OPEN_DIRECTORIES: usize = 128;

pub struct Disk {
    pub root: Root,
    magic: u32,
}

impl Disk {
    pub fn open(kept: &Kept) -> anyhow::Result<Self> {
        let is_it = |facts: Stat| (facts.st_dev, facts.st_ino) == (kept.device, kept.inode);
        let (parent, name) = split(kept.directory.as_os_str());
        let reach = || {
            let top = copy_mount(parent.as_ref())?.open(name, OFlags::DIRECTORY)?;
            if is_it(fs::fstat(&top)?) {
                return Ok(top);
            }
            // It is a mount point itself.
            process::with_own_mounts(|| uncover(&kept.directory, is_it))
        };
        let root = reach().map(Root).context(
            "cannot reach the directory underneath; if it has been moved or unmounted, put it back",
        )?;
        let magic = fs::fstatfs(&root.0)?.f_type as u32;
        Ok(Self { root, magic })
    }

    pub fn is_overlay(&self) -> bool {
        self.magic == OVERLAYFS_MAGIC
    }

    /// Call it for each file that was written to, before the [`flush`](Self::flush).
    pub fn close(&self, file: File) -> io::Result<()> {
        match REPORT_ERRORS.contains(&self.magic) {
            true => Ok(()),
            false => file.sync_data(),
        }
    }

    /// Writes out the whole file system. That is one commit of its journal, and not one for each file.
    pub fn flush(&self) -> anyhow::Result<()> {
        fs::syncfs(&self.root.0).context("the disk underneath gave an error")
    }

    /// `None` if its file system does not say.
    pub fn free_bytes(&self) -> io::Result<Option<u64>> {
        let space = fs::fstatvfs(&self.root.0)?;
        Ok((space.f_blocks > 0).then_some(space.f_bfree * space.f_frsize))
    }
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
    while !is_it(fs::stat(directory)?) {
        mount::unmount(directory, UnmountFlags::DETACH)?;
    }
    copy_mount(directory)?.open("".as_ref(), OFlags::DIRECTORY)
}

/// What two directories must share for files to move between them, with their names meaning the same.
#[derive(Clone, Copy, PartialEq)]
pub struct Domain {
    /// A btrfs subvolume has its own.
    device: (u32, u32),
    project: Option<u32>,
    is_encrypted: bool,
    pub ignores_case: bool,
}

impl Domain {
    pub fn of(directory: &OwnedFd) -> io::Result<Self> {
        let (facts, open) = (examine(directory, "".as_ref())?, open_for_flags(directory)?);
        Ok(Self {
            device: (facts.stx_dev_major, facts.stx_dev_minor),
            project: files::inherited_project(open.as_fd()),
            is_encrypted: facts.stx_attributes.contains(StatxAttributes::ENCRYPTED),
            ignores_case: flags_of(&open) & CASEFOLD_FLAG != 0,
        })
    }
}

fn open_for_flags(found: &OwnedFd) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(fs::open(path_to(found), flags, Mode::empty())?)
}

/// 0 on a file system that has none.
fn flags_of(open: &OwnedFd) -> u32 {
    fs::ioctl_getflags(open).map_or(0, |flags| flags.bits())
}

/// The flags that a directory hands on.
pub fn inherited_flags(directory: &OwnedFd) -> io::Result<u32> {
    Ok(flags_of(&open_for_flags(directory)?) & INHERITED_FLAGS)
}

/// Gives an empty file or directory the flags of another parent.
pub fn inherit_flags(found: &OwnedFd, flags: u32) -> io::Result<()> {
    let open = open_for_flags(found)?;
    let own = flags_of(&open) & !INHERITED_FLAGS;
    // In two steps, since btrfs refuses to go from compression to C in one. They are only hints.
    for flags in [own, own | flags] {
        let _ = fs::ioctl_setflags(&open, IFlags::from_bits_retain(flags));
    }
    Ok(())
}

/// Finds the copies of an index.
pub struct Copies<'a> {
    disk: &'a Disk,
    pub index: &'a Index,
    open: RefCell<BTreeMap<u32, Rc<OwnedFd>>>,
}

impl<'a> Copies<'a> {
    pub fn new(disk: &'a Disk, index: &'a Index) -> Self {
        Self {
            disk,
            index,
            open: RefCell::default(),
        }
    }

    /// The copy of the directory that is inode `number` in RAM.
    pub fn directory(&self, number: u32) -> io::Result<Rc<OwnedFd>> {
        let mut open = self.open.borrow_mut();
        if let Some(directory) = open.get(&number) {
            return Ok(directory.clone());
        }
        let link_of = |number| {
            self.index
                .link_of(number)
                .filter(|_| !open.contains_key(&number))
        };
        let links = Vec::from_iter(
            link_of(number)
                .into_iter()
                .flat_map(|it| ancestry(it, link_of)),
        );
        let mut reached = match links.last().map_or(number, |link| link.parent) {
            ROOT_INODE => Rc::new(self.disk.root.0.try_clone()?),
            above => open.get(&above).cloned().ok_or(rustix::io::Errno::NOENT)?,
        };
        for link in links.iter().rev() {
            reached = Rc::new(find_in(&reached, &link.name, OFlags::DIRECTORY)?);
        }
        if open.len() >= MOST_OPEN_DIRECTORIES {
            open.clear();
        }
        open.insert(number, reached.clone());
        Ok(reached)
    }

    pub fn find(&self, link: &Link) -> io::Result<OwnedFd> {
        find_in(&*self.directory(link.parent)?, &link.name, OFlags::empty())
    }
}
