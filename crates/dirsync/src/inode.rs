//! An inode apart from its contents: making one, and its owner, mode, times and extended attributes.
//! ACLs are among those.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::tree::{Node, Time, examine, path_to, time};

/// The kernel gives every inode one, and lets nobody remove it.
const SELINUX_LABEL: &[u8] = b"security.selinux";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The attributes that a user can have. Others are a file system's own, or another view of an ACL.
const USERS_PREFIXES: [&str; 4] = ["user.", "security.", "trusted.", "system.posix_acl_"];
const OWN_PREFIXES: [&str; 3] = ["trusted.SGI_ACL_", "trusted.overlay.", "trusted.denseram."];
/// With this much room, a disk that has none for an attribute will never have.
const ROOM_FOR_ANY_ATTRIBUTE: u64 = 16 << 20;

/// Whether an error says that the file system can never hold an entry. A lack of room is not that.
pub fn is_unrepresentable(error: &io::Error) -> bool {
    const NEVER: [Errno; 7] = [
        Errno::NAMETOOLONG,
        Errno::FBIG,
        Errno::INVAL,
        Errno::ILSEQ,
        Errno::OPNOTSUPP,
        Errno::TOOBIG,
        Errno::RANGE,
    ];
    Errno::from_io_error(error).is_some_and(|errno| NEVER.contains(&errno))
}

/// What never changes in an inode: its type, and a hash of its device or its target.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Shape(u32, u64);

impl Shape {
    pub fn is_directory(self) -> bool {
        self.0 == FileType::Directory.as_raw_mode()
    }

    pub fn is_file(self) -> bool {
        self.0 == FileType::RegularFile.as_raw_mode()
    }

    /// Whether it can have those of `chattr`.
    pub fn has_flags(self) -> bool {
        self.is_directory() || self.is_file()
    }
}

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

    pub const FILE: Self = Self {
        kind: FileType::RegularFile,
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

    pub fn shape(&self) -> Shape {
        let target = self
            .target
            .as_ref()
            .map(|target| xxh3_64(target.as_bytes()));
        Shape(self.kind.as_raw_mode(), target.unwrap_or(self.rdev))
    }

    /// Makes one that only root can use.
    pub fn create(&self, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        Ok(match (&self.target, self.kind) {
            (Some(target), _) => fs::symlinkat(target, parent, name),
            (None, FileType::Directory) => fs::mkdirat(parent, name, Mode::RWXU),
            (None, kind) => fs::mknodat(parent, name, kind, Mode::RUSR | Mode::WUSR, self.rdev),
        }?)
    }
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
        for name in names.split(|&byte| byte == 0).filter(|name| is_users(name)) {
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

    /// Sets those that differ. A change of owner clears set-ID bits and capabilities, and an ACL
    /// changes the mode, which decides the order. Returns the extended attributes that the file system
    /// can never hold, each with the reason.
    pub fn apply(&self, found: &OwnedFd) -> io::Result<Vec<String>> {
        let (mut left_out, mut mode) = (Vec::new(), self.mode);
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
            if present.extended.get(name) == Some(value) || !is_users(name) {
                continue;
            }
            let Err(errno) = fs::setxattr(&path, &name[..], value, XattrFlags::empty()) else {
                continue;
            };
            let has_room = || {
                fs::statvfs(&path)
                    .is_ok_and(|it| it.f_bavail * it.f_frsize > ROOM_FOR_ANY_ATTRIBUTE)
            };
            let why = format!("its attribute {}: {errno}", name.escape_ascii());
            if !(is_unrepresentable(&errno.into()) || errno == Errno::NOSPC && has_room()) {
                return Err(io::Error::new(errno.kind(), why));
            }
            let _ = fs::removexattr(&path, &name[..]);
            if name == ACCESS_ACL {
                // The group's bits are the ACL's mask, and would give the group rights that it has not.
                mode &= !0o070;
            }
            left_out.push(why);
        }
        let is_link = FileType::from_raw_mode(mode.into()) == FileType::Symlink;
        if !is_link && (present.mode != mode || present.extended != self.extended) {
            fs::chmod(&path, Mode::from_raw_mode(mode.into()))?;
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
        Ok(left_out)
    }
}

fn is_users(name: &[u8]) -> bool {
    let is_in = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it.as_bytes()));
    is_in(&USERS_PREFIXES) && !is_in(&OWN_PREFIXES)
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
