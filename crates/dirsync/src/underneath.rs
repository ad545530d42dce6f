//! Reaches the directory underneath, which our mount hides, and handles the differences between its possible
//! file systems.
//!
//! A *copy* is the entry underneath that corresponds to an inode in RAM. The *index* records each copy's
//! *links*, which are its names as of the last sync.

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
const BTRFS_MAGIC: u32 = 0x9123_683e;
/// The magic numbers of ext4, XFS, btrfs, f2fs and tmpfs, whose `syncfs` reports every failed write.
const SYNCFS_REPORTS_ERRORS: [u32; 5] =
    [0xef53, 0x5846_5342, BTRFS_MAGIC, 0xf2f5_2010, 0x0102_1994];
/// The `chattr` flags c (compress), m (do not compress) and C (no copy on write). A new file inherits them
/// from its directory, and they must be set before the file has data.
const INHERITED_FLAGS: u32 = 0x4 | 0x400 | 0x80_0000;
const CASEFOLD_FLAG: u32 = 0x4000_0000;
/// How many open directories [`Copies`] caches.
const MAX_OPEN_DIRECTORIES: usize = 128;

/// The directory underneath, opened so that no mount hides any part of it.
pub struct Disk {
    pub root: Root,
    /// The file system's type, from `statfs`.
    magic: u32,
}

impl Disk {
    pub fn open(kept: &Kept) -> anyhow::Result<Self> {
        let is_it = |facts: Stat| (facts.st_dev, facts.st_ino) == (kept.device, kept.inode);
        let (parent, name) = split(kept.directory.as_os_str());
        let reach = || {
            // A clone of the parent's mount shows the directory without our mount on it.
            let top = copy_mount(parent.as_ref())?.open(name, OFlags::DIRECTORY)?;
            if is_it(fs::fstat(&top)?) {
                return Ok(top);
            }
            // The directory is itself a mount point. Unmount what covers it, in a mount namespace of our own.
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

    /// Makes later overwrites of the empty `file` need no free space, if btrfs holds it.
    pub fn overwrite_in_place(&self, file: &OwnedFd) -> io::Result<()> {
        match self.magic {
            BTRFS_MAGIC => inherit_flags(file, IFlags::NOCOW.bits()),
            _ => Ok(()),
        }
    }

    /// Closes a file that was written to. Call this for each such file before [`flush`](Self::flush). Where
    /// `syncfs` may hide a failed write, this syncs the file to find out.
    pub fn close(&self, file: File) -> io::Result<()> {
        match SYNCFS_REPORTS_ERRORS.contains(&self.magic) {
            true => Ok(()),
            false => file.sync_data(),
        }
    }

    /// Writes out the whole file system. That costs one commit of the file system's own journal, where
    /// `fsync` would cost one for each file.
    pub fn flush(&self) -> anyhow::Result<()> {
        fs::syncfs(&self.root.0).context("the disk underneath gave an error")
    }

    /// The free space in bytes, including root's reserve. `None` if the file system does not report it.
    pub fn free_bytes(&self) -> io::Result<Option<u64>> {
        let space = fs::fstatvfs(&self.root.0)?;
        Ok((space.f_blocks > 0).then_some(space.f_bfree * space.f_frsize))
    }
}

/// Clones the mount at `directory`, without any of the mounts inside it.
fn copy_mount(directory: &Path) -> io::Result<Root> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(Root(mount::open_tree(CWD, directory, flags)?))
}

/// Unmounts whatever is on `directory` until `is_it` recognises the directory underneath, and opens that. The
/// caller must be in a mount namespace of its own.
fn uncover(directory: &Path, is_it: impl Fn(Stat) -> bool) -> io::Result<OwnedFd> {
    // Make all mounts private first. Otherwise the unmounts would propagate to the machine's own namespace.
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    while !is_it(fs::stat(directory)?) {
        mount::unmount(directory, UnmountFlags::DETACH)?;
    }
    copy_mount(directory)?.open("".as_ref(), OFlags::DIRECTORY)
}

/// The properties that two directories must share, so that an entry can be renamed from one to the other and
/// its name means the same in both.
#[derive(Clone, Copy, PartialEq)]
pub struct RenameDomain {
    /// The major and minor device number. Each btrfs subvolume has its own.
    device: (u32, u32),
    /// The project quota that the directory's new entries inherit, if any.
    project: Option<u32>,
    is_encrypted: bool,
    pub ignores_case: bool,
}

impl RenameDomain {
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

/// Reopens an `O_PATH` descriptor, on which ioctls do not work.
fn open_for_flags(found: &OwnedFd) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(fs::open(path_to(found), flags, Mode::empty())?)
}

/// The inode's `chattr` flags, or 0 on a file system that has none.
fn flags_of(open: &OwnedFd) -> u32 {
    fs::ioctl_getflags(open).map_or(0, |flags| flags.bits())
}

/// The `chattr` flags that new entries in `directory` inherit.
pub fn inherited_flags(directory: &OwnedFd) -> io::Result<u32> {
    Ok(flags_of(&open_for_flags(directory)?) & INHERITED_FLAGS)
}

/// Replaces the inherited flags of an empty file or directory with `flags`, as if it had been created in
/// another directory.
pub fn inherit_flags(found: &OwnedFd, flags: u32) -> io::Result<()> {
    let open = open_for_flags(found)?;
    let own = flags_of(&open) & !INHERITED_FLAGS;
    // Clear the old flags first, because btrfs refuses to go from c to C in one call. Ignore errors, because
    // the flags are only hints.
    for flags in [own, own | flags] {
        let _ = fs::ioctl_setflags(&open, IFlags::from_bits_retain(flags));
    }
    Ok(())
}

/// Opens copies at the places that the index records for them.
pub struct Copies<'a> {
    disk: &'a Disk,
    pub index: &'a Index,
    /// A cache of open directories, by their inode numbers in RAM.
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

    /// Opens the copy of the directory whose inode number in RAM is `number`.
    pub fn directory(&self, number: u32) -> io::Result<Rc<OwnedFd>> {
        let mut open = self.open.borrow_mut();
        if let Some(directory) = open.get(&number) {
            return Ok(directory.clone());
        }
        // Go up to the nearest cached directory or to the top, and open the names from there down.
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
        if open.len() >= MAX_OPEN_DIRECTORIES {
            open.clear();
        }
        open.insert(number, reached.clone());
        Ok(reached)
    }

    /// Opens the copy at `link` with `O_PATH`.
    pub fn find(&self, link: &Link) -> io::Result<OwnedFd> {
        find_in(&*self.directory(link.parent)?, &link.name, OFlags::empty())
    }
}
