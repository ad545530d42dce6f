//! Syncing from a file system in RAM that has had an error, or that was repaired after a crash.
//!
//! What cannot be read keeps its old copy underneath. A file that is missing may have been lost, and one
//! with other bytes may have been garbled. So the first sync after new damage keeps their copies too.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::OFlags;

use super::tree::{Node, Root, Tree, join, split};
use crate::daemon::registry::Entry;
use crate::sys::ext4;

/// What is added to the name of a copy whose file may have been lost.
pub const RESCUED_SUFFIX: &str = ".denseram-lost";
const LONGEST_NAME: usize = 255;
/// Exists once there was damage, and holds ext4's count of errors at the last sync since then.
const FILE: &str = "damaged";

/// Notes that files may have gone missing, although ext4 counts no error.
pub fn note(entry: &Entry) -> io::Result<()> {
    entry.create(FILE)?.set_len(0)
}

/// Where the copy at `path` is kept. A long name is cut to make room for the suffix.
pub fn rescued_path(path: &OsStr) -> OsString {
    let (parent, name) = split(path);
    let kept = &name.as_bytes()[..name.len().min(LONGEST_NAME - RESCUED_SUFFIX.len())];
    join(
        parent,
        OsStr::from_bytes(&[kept, RESCUED_SUFFIX.as_bytes()].concat()),
    )
}

/// Whether any sync has met damage, or will.
pub fn is_noted(entry: &Entry) -> bool {
    entry.path(FILE).exists()
}

/// What one sync knows of the damage.
pub struct Damage {
    device: u64,
    /// Whether any has come since the last sync that wrote something.
    pub is_new: bool,
    /// The paths that could not be read.
    pub unreadable: BTreeSet<OsString>,
}

impl Damage {
    /// `None` if the file system on `device` is sound.
    pub fn of(entry: &Entry, device: u64) -> io::Result<Option<Self>> {
        let errors = ext4::errors(device)?;
        let noted = fs::read_to_string(entry.path(FILE)).ok();
        Ok((errors > 0 || noted.is_some()).then(|| Self {
            device,
            is_new: noted != Some(errors.to_string()),
            unreadable: BTreeSet::new(),
        }))
    }

    /// Lists what can be read. The files that are `wanted` are read once, to find out.
    pub fn scan(&mut self, ram: &Root, wanted: impl Fn(&Node) -> bool) -> anyhow::Result<Tree> {
        self.unreadable.clear();
        let mut tree = ram.scan_past_errors(|path, _| {
            self.unreadable.insert(path.into());
            Ok(())
        })?;
        tree.retain(|path, node| {
            let read = || io::copy(&mut ram.file(path, OFlags::RDONLY)?, &mut io::sink());
            let is_unreadable = node.is_file() && wanted(node) && read().is_err();
            if is_unreadable {
                self.unreadable.insert(path.clone());
            }
            !is_unreadable
        });
        Ok(tree)
    }

    /// Whether `path` could not be read, or is in a directory that could not.
    pub fn hides(&self, path: &OsStr) -> bool {
        let mut ancestors = Path::new(path).ancestors();
        ancestors.any(|ancestor| self.unreadable.contains(ancestor.as_os_str()))
    }

    /// Call it once a sync has written what it found. The errors that its own reads met are not new.
    pub fn note_synced(&self, entry: &Entry) -> io::Result<()> {
        note(entry)?;
        write!(entry.create(FILE)?, "{}", ext4::errors(self.device)?)
    }
}
