//! Walking a directory tree as root while its owners may be changing it. No symbolic link is ever
//! followed, and nothing is opened for I/O before it is known to be a plain file.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags,
    StatxTimestamp, openat2, statx,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The journal's directory, at the top of the directory underneath. No scan includes it.
pub const JOURNAL_DIRECTORY: &str = ".denseram-sync";
/// A longer path is resolved in pieces, to stay under `PATH_MAX`.
const PIECE_BYTES: usize = 3000;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

pub fn time(stamp: StatxTimestamp) -> Time {
    (stamp.tv_sec, stamp.tv_nsec)
}

/// An inode. Its time of birth tells it from an earlier one with the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(u64, Time);

impl Id {
    pub fn has_birth_time(self) -> bool {
        self.1 != (0, 0)
    }
}

#[derive(Clone, Copy)]
pub struct Node {
    pub id: Id,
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
            id: Id(facts.stx_ino, time(facts.stx_btime)),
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

/// Every name in a tree, each directory before what is in it. The top's path is empty.
pub type Tree = BTreeMap<OsString, Node>;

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

/// The names in an open directory.
pub fn names_in(directory: impl AsFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(directory)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).into()),
        }
    }
    Ok(names)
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

    /// Lists the tree. What is deleted meanwhile is left out.
    pub fn scan(&self) -> anyhow::Result<Tree> {
        self.scan_past_errors(|path, error| Err(error).context(format!("cannot list {path:?}")))
    }

    /// The same, but it goes on past a name that cannot be examined or listed, unless `on_error` fails.
    pub fn scan_past_errors(
        &self,
        mut on_error: impl FnMut(&OsStr, io::Error) -> anyhow::Result<()>,
    ) -> anyhow::Result<Tree> {
        let top = Node::of(&self.0)?;
        let mut tree = Tree::from([(OsString::new(), top)]);
        let mut unread = vec![OsString::new()];
        while let Some(directory) = unread.pop() {
            let children = match self.children(&directory) {
                Err(error) if is_absent(&error) => continue,
                Err(error) => on_error(&directory, error).map(|()| Vec::new())?,
                Ok(listed) => listed,
            };
            for (path, node) in children {
                let node = match node {
                    Ok(node) => node,
                    Err(errno) => {
                        on_error(&path, errno.into())?;
                        continue;
                    }
                };
                if node.is_directory() {
                    ensure!(
                        node.device == top.device,
                        "{path:?} is a subvolume, and files cannot be renamed into one; keep it as a directory of its own"
                    );
                    unread.push(path.clone());
                }
                tree.insert(path, node);
            }
        }
        Ok(tree)
    }

    fn children(&self, directory: &OsStr) -> io::Result<Vec<(OsString, Result<Node, Errno>)>> {
        let open = self.open(directory, OFlags::DIRECTORY | OFlags::NOATIME)?;
        let mut children = Vec::new();
        for name in names_in(&open)? {
            if directory.is_empty() && name == JOURNAL_DIRECTORY {
                continue;
            }
            match examine(&open, &name) {
                Err(Errno::NOENT) => {}
                facts => children.push((join(directory, name), facts.map(Node::from))),
            }
        }
        Ok(children)
    }
}
