//! Walks and opens a directory tree safely as root, while the tree's owners may be changing it.
//!
//! No symbolic link is ever followed. An entry is first *found*, which means opened with `O_PATH`. It is
//! reopened for I/O only once it is known to be a regular file, because opening a FIFO or a device could
//! block or have side effects.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags,
    StatxTimestamp, openat2, statx, unlinkat,
};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

/// The name of the journal's directory, at the top of the directory underneath. [`walk`] skips it.
pub const JOURNAL_DIRECTORY: &str = ".denseram-sync";
/// A path longer than this many bytes is resolved in pieces, to stay under `PATH_MAX`.
const PIECE_BYTES: usize = 3000;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

pub fn time(stamp: StatxTimestamp) -> Time {
    (stamp.tv_sec, stamp.tv_nsec)
}

/// The facts from `statx` about one inode, which may be in RAM or underneath.
#[derive(Clone, Copy)]
pub struct Node {
    /// The inode number on the inode's own file system.
    pub number: u64,
    /// The count of hard links.
    pub links: u64,
    pub kind: FileType,
    pub size: u64,
    /// The bytes that are not in holes.
    pub allocated: u64,
    /// The ctime.
    pub changed: Time,
    /// The device that a device node stands for.
    pub rdev: u64,
    /// True if the inode is immutable or append-only.
    pub is_locked: bool,
    /// The device of the file system that holds the inode.
    pub device: u64,
}

impl Node {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Ok(Self::from(examine(fd, OsStr::new(""))?))
    }

    /// A hash of the inode number, size and ctime. It changes when the inode changes, or when another inode
    /// takes its name. It is never 0, so that 0 can mean "unknown".
    pub fn stamp(&self) -> u64 {
        let (seconds, nanoseconds) = self.changed;
        xxh3_64([self.number, self.size, seconds as u64, nanoseconds.into()].as_bytes()).max(1)
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }
}

impl From<Statx> for Node {
    fn from(facts: Statx) -> Self {
        let locks = StatxAttributes::IMMUTABLE | StatxAttributes::APPEND;
        Self {
            number: facts.stx_ino,
            links: facts.stx_nlink.into(),
            kind: FileType::from_raw_mode(facts.stx_mode.into()),
            size: facts.stx_size,
            allocated: facts.stx_size.min(facts.stx_blocks * 512),
            changed: time(facts.stx_ctime),
            rdev: rustix::fs::makedev(facts.stx_rdev_major, facts.stx_rdev_minor),
            is_locked: facts.stx_attributes.intersects(locks),
            device: rustix::fs::makedev(facts.stx_dev_major, facts.stx_dev_minor),
        }
    }
}

/// Calls `statx` on `name` in the directory `fd`, or on `fd` itself if `name` is empty.
pub fn examine(fd: impl AsFd, name: &OsStr) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    statx(fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub fn join(directory: &OsStr, name: impl AsRef<Path>) -> OsString {
    Path::new(directory).join(name).into()
}

/// Splits a path into its parent's path and its last name.
pub fn split(path: &OsStr) -> (&OsStr, &OsStr) {
    let path = Path::new(path);
    let parent = path.parent().map_or(OsStr::new(""), Path::as_os_str);
    (parent, path.file_name().unwrap_or_default())
}

/// True if the error only means that nothing is at the path. That includes a path on which a directory has
/// been replaced by a file or a symbolic link.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}

/// A path in `/proc` that leads to exactly the inode of `fd`, even if that inode is a symbolic link.
pub fn path_to(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens the `O_PATH` descriptor `found` for I/O. Fails unless it is a regular file.
pub fn reopen(found: &OwnedFd, access: OFlags) -> io::Result<File> {
    if !Node::of(found)?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    let flags = access | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path_to(found), flags, Mode::empty())?.into())
}

/// Opens `name` in `directory` with `O_PATH`, which allows no I/O.
pub fn find_in(directory: &OwnedFd, name: &OsStr, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::empty())?)
}

/// The inode numbers and names in a directory, without `.` and `..`.
pub fn entries_in(
    directory: &OwnedFd,
) -> io::Result<impl Iterator<Item = io::Result<(u64, OsString)>> + use<>> {
    let flags = OFlags::DIRECTORY | OFlags::NOATIME | OFlags::CLOEXEC;
    let entries = Dir::new(rustix::fs::open(path_to(directory), flags, Mode::empty())?)?;
    let entries = entries.map(|entry| {
        let entry = entry?;
        Ok((
            entry.ino(),
            OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(),
        ))
    });
    Ok(entries.filter(|entry| {
        !entry
            .as_ref()
            .is_ok_and(|(_, name)| name == "." || name == "..")
    }))
}

pub fn names_in(
    directory: &OwnedFd,
) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
    Ok(entries_in(directory)?.map(|entry| entry.map(|(_, name)| name)))
}

/// An event that [`walk`] reports to its visitor.
#[derive(Clone, Copy)]
pub enum Visit<'a> {
    /// The walk has reached an entry. If it is a directory, the visitor returns true to enter it.
    Entry {
        parent: &'a OwnedFd,
        name: &'a OsStr,
        node: &'a Node,
    },
    /// Everything in `directory` has been visited.
    Leave {
        parent: &'a OwnedFd,
        name: &'a OsStr,
        directory: &'a OwnedFd,
    },
}

/// Calls `visit` for everything below `top` except the journal's directory, with its path relative to `top`.
///
/// Only one directory is open at a time, so a deep tree cannot use up the file descriptors.
pub fn walk(
    top: &OwnedFd,
    mut visit: impl FnMut(Visit, &OsStr) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let (mut directory, mut path) = (top.try_clone()?, PathBuf::new());
    // For each level from the top down: the directory's inode number, and its subdirectories that have not
    // been visited yet.
    let mut levels: Vec<(u64, Vec<(OsString, Node)>)> = Vec::new();
    loop {
        let mut directories = Vec::new();
        for name in names_in(&directory).with_context(|| format!("cannot list {path:?}"))? {
            let name = name?;
            let node = match examine(&directory, &name) {
                Err(Errno::NOENT) => continue,
                _ if levels.is_empty() && name == JOURNAL_DIRECTORY => continue,
                facts => Node::from(
                    facts.with_context(|| format!("cannot examine {:?}", path.join(&name)))?,
                ),
            };
            if node.is_directory() {
                directories.push((name, node));
                continue;
            }
            path.push(&name);
            visit(
                Visit::Entry {
                    parent: &directory,
                    name: &name,
                    node: &node,
                },
                path.as_os_str(),
            )?;
            path.pop();
        }
        levels.push((Node::of(&directory)?.number, directories));
        loop {
            if let Some((name, node)) = levels.last_mut().and_then(|(_, rest)| rest.pop()) {
                path.push(&name);
                if visit(
                    Visit::Entry {
                        parent: &directory,
                        name: &name,
                        node: &node,
                    },
                    path.as_os_str(),
                )? {
                    directory = find_in(&directory, &name, OFlags::DIRECTORY)?;
                    break;
                }
            } else {
                levels.pop();
                let Some(&(number, _)) = levels.last() else {
                    return Ok(());
                };
                let parent = find_in(&directory, "..".as_ref(), OFlags::DIRECTORY)?;
                ensure!(
                    Node::of(&parent)?.number == number,
                    "{path:?} was moved while it was being read"
                );
                let name = path.file_name().unwrap_or_default();
                visit(
                    Visit::Leave {
                        parent: &parent,
                        name,
                        directory: &directory,
                    },
                    path.as_os_str(),
                )?;
                directory = parent;
            }
            path.pop();
        }
    }
}

/// Deletes `name` in `directory`, and all that is below it.
pub fn remove_all(directory: &OwnedFd, name: &OsStr) -> anyhow::Result<()> {
    match unlinkat(directory, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        unlinked => return Ok(unlinked?),
    }
    let top = find_in(directory, name, OFlags::DIRECTORY)?;
    walk(&top, |visit, _| {
        match visit {
            Visit::Entry { node, .. } if node.is_directory() => {}
            Visit::Entry { parent, name, .. } => unlinkat(parent, name, AtFlags::empty())?,
            Visit::Leave { parent, name, .. } => unlinkat(parent, name, AtFlags::REMOVEDIR)?,
        }
        Ok(true)
    })?;
    // `walk` skips an entry with the journal's name, but here that entry belongs to the user's tree.
    if examine(&top, JOURNAL_DIRECTORY.as_ref()).is_ok() {
        remove_all(&top, JOURNAL_DIRECTORY.as_ref())?;
    }
    Ok(unlinkat(directory, name, AtFlags::REMOVEDIR)?)
}

/// The top directory of a tree, on a mount that has no other mount inside it.
pub struct Root(pub OwnedFd);

impl Root {
    /// Opens `path` below the top, and fails if it has a symbolic link on the way. An empty path means the
    /// top.
    pub fn open(&self, path: &OsStr, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let (mut rest, mut reached) = (path.as_bytes(), None);
        loop {
            let from = reached.as_ref().unwrap_or(&self.0);
            let open = |piece: &[u8], flags| {
                openat2(from, piece, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
            };
            let beyond = rest.get(PIECE_BYTES..).unwrap_or_default();
            let Some(slash) = beyond.iter().position(|&byte| byte == b'/') else {
                let last = if rest.is_empty() { b"." } else { rest };
                return Ok(open(last, flags | OFlags::NOFOLLOW)?);
            };
            reached = Some(open(&rest[..PIECE_BYTES + slash], OFlags::PATH)?);
            rest = &beyond[slash + 1..];
        }
    }

    /// Opens an inode of any type with `O_PATH`, which allows no I/O.
    pub fn find(&self, path: &OsStr) -> io::Result<OwnedFd> {
        self.open(path, OFlags::PATH)
    }

    /// Opens a regular file for I/O.
    pub fn file(&self, path: &OsStr, access: OFlags) -> io::Result<File> {
        reopen(&self.find(path)?, access)
    }

    /// Opens the directory that holds `path`, and returns it with the last name of `path`.
    pub fn parent<'a>(&self, path: &'a OsStr) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = split(path);
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }
}
