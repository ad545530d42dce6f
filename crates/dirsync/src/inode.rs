//! Creates inodes, and copies everything about them except their data: owner, mode, times and extended
//! attributes. ACLs are extended attributes.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::tree::{Node, Time, examine, path_to, time};

/// With SELinux, the kernel gives every inode this attribute, and lets nobody remove it.
const SELINUX_LABEL: &[u8] = b"security.selinux";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The prefixes of the extended attributes that are copied. Any others are private to one file system, or are
/// another view of an ACL.
const COPIED_PREFIXES: [&str; 4] = ["user.", "security.", "trusted.", "system.posix_acl_"];
/// The exceptions to [`COPIED_PREFIXES`], which XFS, overlayfs and denseram use for themselves.
///
/// An overlay's layers need their other `trusted.overlay.` attributes. `upper` is a file handle, which would be stale
/// after the next start, and would keep the overlay from mounting.
const INTERNAL_PREFIXES: [&str; 3] = [
    "trusted.SGI_ACL_",
    "trusted.overlay.upper",
    "trusted.denseram.",
];
/// If setting an attribute fails with `ENOSPC` although this many bytes are free, the attribute is too large
/// for the file system, and the disk is not full.
const ROOM_FOR_ANY_ATTRIBUTE: u64 = 16 << 20;

/// True if the error means that the file system can never hold the entry, so that trying again is useless. A
/// full disk is not such an error.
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

/// What never changes in an inode. The first field is its file type. The second is a hash of a symbolic
/// link's target, or a device node's device number.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Shape(u32, u64);

impl Shape {
    pub fn is_directory(self) -> bool {
        self.0 == FileType::Directory.as_raw_mode()
    }

    pub fn is_file(self) -> bool {
        self.0 == FileType::RegularFile.as_raw_mode()
    }

    /// True if this type of inode can have the flags of `chattr`.
    pub fn has_flags(self) -> bool {
        self.is_directory() || self.is_file()
    }
}

/// What is needed to create an empty inode with the same [`Shape`] as another.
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

    /// True if `error` from [`create`](Self::create) means that the file system can never hold this inode. A device
    /// node gets `EPERM` in some containers, and on an overlay if it looks like a whiteout.
    pub fn is_refused(&self, error: &io::Error) -> bool {
        let is_device = matches!(self.kind, FileType::CharacterDevice | FileType::BlockDevice);
        is_unrepresentable(error) || is_device && Errno::from_io_error(error) == Some(Errno::PERM)
    }

    /// Creates the inode as `name` in `parent`, with a mode that gives access only to root.
    pub fn create(&self, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        Ok(match (&self.target, self.kind) {
            (Some(target), _) => fs::symlinkat(target, parent, name),
            (None, FileType::Directory) => fs::mkdirat(parent, name, Mode::RWXU),
            (None, kind) => fs::mknodat(parent, name, kind, Mode::RUSR | Mode::WUSR, self.rdev),
        }?)
    }
}

/// An inode's owner, mode, times and extended attributes. The journal stores this, so the order of the fields
/// must not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    /// The user ID and the group ID.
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
            .filter(|name| is_copied(name))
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

    /// Gives the inode `found` those of these attributes that differ from its own. Returns a description of
    /// each extended attribute that the file system can never hold.
    ///
    /// The order matters. The owner comes first, because changing it clears set-ID bits and capabilities. The
    /// mode follows the extended attributes, because setting an ACL changes the mode.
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
        // An inode's attributes share their room, so those that shrink go first.
        let mut wanted = Vec::from_iter(&self.extended);
        wanted.sort_by_key(|(name, value)| {
            value.len() > present.extended.get(*name).map_or(0, Vec::len)
        });
        for (name, value) in wanted {
            if present.extended.get(name) == Some(value) || !is_copied(name) {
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
                // With an ACL, the mode's group bits are the ACL's mask. Without the ACL, they could give the
                // owning group rights that it did not have.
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

/// True if syncs and loads copy the extended attribute `name`.
fn is_copied(name: &[u8]) -> bool {
    let is_in = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it.as_bytes()));
    is_in(&COPIED_PREFIXES) && !is_in(&INTERNAL_PREFIXES)
}

/// Reads an extended attribute, or the list of their names. Tries a small buffer first, because most are
/// short. None is longer than 64 KiB.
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
