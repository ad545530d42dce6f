//! An inode apart from its contents: making one, and its owner, mode, times and extended attributes.
//! ACLs are among those.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::tree::{Node, Root, Time, examine, path_to, time};

/// The kernel gives every inode one, and lets nobody remove it.
const SELINUX_LABEL: &[u8] = b"security.selinux";

/// What it takes to make an empty inode like another.
pub struct Template {
    kind: FileType,
    rdev: u64,
    target: Option<CString>,
}

impl Template {
    pub const DIRECTORY: Self = Self {
        kind: FileType::Directory,
        rdev: 0,
        target: None,
    };

    pub fn of(found: &OwnedFd, node: &Node) -> io::Result<Self> {
        let target = (node.kind == FileType::Symlink).then(|| fs::readlinkat(found, "", []));
        Ok(Self {
            kind: node.kind,
            rdev: node.rdev,
            target: target.transpose()?,
        })
    }

    /// Makes one that only root can use.
    pub fn create(&self, root: &Root, path: &OsStr) -> io::Result<()> {
        let (parent, name) = root.parent(path)?;
        Ok(match (&self.target, self.kind) {
            (Some(target), _) => fs::symlinkat(target, parent, name),
            (None, FileType::Directory) => fs::mkdirat(parent, name, Mode::RWXU),
            (None, kind) => fs::mknodat(parent, name, kind, Mode::RUSR | Mode::WUSR, self.rdev),
        }?)
    }
}

/// Gives the inode at `existing` the further name `new`.
pub fn link(root: &Root, existing: &OsStr, new: &OsStr) -> io::Result<()> {
    let ((from, old_name), (to, new_name)) = (root.parent(existing)?, root.parent(new)?);
    Ok(fs::linkat(from, old_name, to, new_name, AtFlags::empty())?)
}

/// This is a part of the journal's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    owner: (u32, u32),
    mode: u16,
    accessed: Time,
    modified: Time,
    extended: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Attributes {
    pub fn of(found: &OwnedFd) -> io::Result<Self> {
        let (facts, path) = (examine(found, OsStr::new(""))?, path_to(found));
        let names = match read_all(|buffer| fs::listxattr(&path, buffer)) {
            Err(Errno::OPNOTSUPP) => Vec::new(),
            names => names?,
        };
        let mut extended = BTreeMap::new();
        for name in names
            .split(|&byte| byte == 0)
            .filter(|name| !name.is_empty())
        {
            match read_all(|buffer| fs::getxattr(&path, name, buffer)) {
                Err(Errno::NODATA) => {}
                value => _ = extended.insert(name.to_vec(), value?),
            }
        }
        Ok(Self {
            owner: (facts.stx_uid, facts.stx_gid),
            mode: facts.stx_mode,
            accessed: time(facts.stx_atime),
            modified: time(facts.stx_mtime),
            extended,
        })
    }

    /// The time of access does not count: reading is no reason to write to flash.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.owner, self.mode, self.modified, &self.extended)
            == (other.owner, other.mode, other.modified, &other.extended)
    }

    /// Sets those that differ. A change of owner clears set-ID bits and capabilities, and an ACL
    /// changes the mode, which decides the order.
    pub fn apply(&self, found: &OwnedFd) -> io::Result<()> {
        let (path, mut present) = (path_to(found), Self::of(found)?);
        if present.owner != self.owner {
            let (user, group) = (Uid::from_raw(self.owner.0), Gid::from_raw(self.owner.1));
            fs::chownat(found, "", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
            present = Self::of(found)?;
        }
        for name in present.extended.keys() {
            if !self.extended.contains_key(name) && name != SELINUX_LABEL {
                fs::removexattr(&path, &name[..])?;
            }
        }
        for (name, value) in &self.extended {
            if present.extended.get(name) != Some(value) {
                fs::setxattr(&path, &name[..], value, XattrFlags::empty()).map_err(|errno| {
                    let name = name.escape_ascii();
                    io::Error::new(errno.kind(), format!("its attribute {name}: {errno}"))
                })?;
            }
        }
        let is_link = FileType::from_raw_mode(self.mode.into()) == FileType::Symlink;
        if !is_link && (present.mode != self.mode || present.extended != self.extended) {
            fs::chmod(&path, Mode::from_raw_mode(self.mode.into()))?;
        }
        if present.modified != self.modified {
            let [last_access, last_modification] =
                [self.accessed, self.modified].map(|(tv_sec, nanoseconds)| Timespec {
                    tv_sec,
                    tv_nsec: nanoseconds.into(),
                });
            let times = Timestamps {
                last_access,
                last_modification,
            };
            fs::utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }
}

/// Most values are short or absent, and none is longer than 64 KiB.
fn read_all(read: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> rustix::io::Result<Vec<u8>> {
    let into = |bytes| {
        let mut buffer = vec![0; bytes];
        read(&mut buffer).map(|length| buffer[..length].to_vec())
    };
    match into(256) {
        Err(Errno::RANGE) => into(64 << 10),
        outcome => outcome,
    }
}
