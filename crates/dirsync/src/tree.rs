//! Walking a directory tree as root while its owners may be changing it. No symbolic link is ever
//! followed, and nothing is opened for I/O before it is known to be a plain file.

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

/// The journal's directory, at the top of the directory underneath. No walk includes it.
pub const JOURNAL_DIRECTORY: &str = ".denseram-sync";
/// A longer path is resolved in pieces, to stay under `PATH_MAX`.
const PIECE_BYTES: usize = 3000;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

pub fn time(stamp: StatxTimestamp) -> Time {
    (stamp.tv_sec, stamp.tv_nsec)
}

#[derive(Clone, Copy)]
pub struct Node {
    pub number: u64,
    pub links: u64,
    pub kind: FileType,
    pub size: u64,
    /// The bytes that are not in holes.
    pub allocated: u64,
    /// Its ctime.
    pub changed: Time,
    /// The device that a device node stands for.
    pub rdev: u64,
    /// Whether it is immutable or append-only.
    pub is_locked: bool,
    /// The device that it is on.
    pub device: u64,
}

impl Node {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Ok(Self::from(examine(fd, OsStr::new(""))?))
    }

    /// Differs once the inode has changed, or another has taken its place. It is never 0.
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

/// Examines `name` in the directory `fd`, or with no name `fd` itself.
pub fn examine(fd: impl AsFd, name: &OsStr) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    statx(fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub fn join(directory: &OsStr, name: impl AsRef<Path>) -> OsString {
    Path::new(directory).join(name).into()
}

/// The parent's path, and the last name.
pub fn split(path: &OsStr) -> (&OsStr, &OsStr) {
    let path = Path::new(path);
    let parent = path.parent().map_or(OsStr::new(""), Path::as_os_str);
    (parent, path.file_name().unwrap_or_default())
}

/// Whether an error says only that the path does not lead anywhere.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}

/// A path that leads to exactly this inode, even if that is a symbolic link.
pub fn path_to(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens the plain file that [`Root::find`] found.
pub fn reopen(found: &OwnedFd, access: OFlags) -> io::Result<File> {
    if !Node::of(found)?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    let flags = access | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path_to(found), flags, Mode::empty())?.into())
}

/// A handle on `name` in `directory`, which allows no I/O.
pub fn find_in(directory: &OwnedFd, name: &OsStr, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::empty())?)
}

/// The inode numbers and names in a directory.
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

#[derive(Clone, Copy)]
pub enum Visit<'a> {
    /// For a directory, the visitor says whether to enter it.
    Entry {
        parent: &'a OwnedFd,
        name: &'a OsStr,
        node: &'a Node,
    },
    /// All that is in a directory has been visited.
    Leave {
        parent: &'a OwnedFd,
        name: &'a OsStr,
        directory: &'a OwnedFd,
    },
}

/// Visits what is below `top`, each with its path, but not the journal. One directory is open at a time.
pub fn walk(
    top: &OwnedFd,
    mut visit: impl FnMut(Visit, &OsStr) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let (mut directory, mut path) = (top.try_clone()?, PathBuf::new());
    // For each level, its directory's inode and the directories in it that are still to be visited.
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
                    "{path:?} was moved meanwhile"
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
    // The walk passes over that name.
    if examine(&top, JOURNAL_DIRECTORY.as_ref()).is_ok() {
        remove_all(&top, JOURNAL_DIRECTORY.as_ref())?;
    }
    Ok(unlinkat(directory, name, AtFlags::REMOVEDIR)?)
}

/// The top of a tree, on a mount that has no other mount in it.
pub struct Root(pub OwnedFd);

impl Root {
    pub fn open(&self, path: &OsStr, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let (mut rest, mut reached) = (path.as_bytes(), None);
        loop {
            let from = reached.as_ref().unwrap_or(&self.0);
            let open = |piece: &[u8], flags| {
                openat2(from, piece, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
            };
            let tail = rest.get(PIECE_BYTES..).unwrap_or_default();
            let Some(slash) = tail.iter().position(|&byte| byte == b'/') else {
                let last = if rest.is_empty() { b"." } else { rest };
                return Ok(open(last, flags | OFlags::NOFOLLOW)?);
            };
            reached = Some(open(&rest[..PIECE_BYTES + slash], OFlags::PATH)?);
            rest = &tail[slash + 1..];
        }
    }

    /// A handle on an inode of any kind, which allows no I/O.
    pub fn find(&self, path: &OsStr) -> io::Result<OwnedFd> {
        self.open(path, OFlags::PATH)
    }

    pub fn file(&self, path: &OsStr, access: OFlags) -> io::Result<File> {
        reopen(&self.find(path)?, access)
    }

    /// The directory that holds `path`, and the name in it.
    pub fn parent<'a>(&self, path: &'a OsStr) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = split(path);
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }
}
