//! Works out the journal's steps that turn the old tree underneath into the new tree, and writes the next
//! index.
//!
//! This is the second half of a sync, after staging has read the changed inodes. The *old tree* is the one in
//! the *index*, which describes the last sync. The *new tree* is the one in RAM.
//!
//! - A *copy* is the file or directory underneath that corresponds to an inode in RAM.
//! - A *capture* is a changed inode as staging has read it. A directory with a capture is *listed*.
//! - A *link* is one name of an inode. A link *survives* if both trees have it, and is *added* if only the
//!   new tree has it.
//! - A *slot* is a temporary name in the journal's directory. To *detach* an entry is to move it from the
//!   tree to a slot, and to *attach* it is the reverse. A renamed directory is detached and then attached.
//!
//! A committed sync cannot be undone, so its steps must not fail. Therefore whatever the disk may refuse,
//! such as a name or an attribute, is tried before the commit.

mod added;
mod attach;
mod detach;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::rc::Rc;

use anyhow::Context;
use denseram_linux::inode_table::{Inode, InodeSnapshot, ROOT_INODE};
use denseram_size as size;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::contents::Contents;
use super::history::Notes;
use super::index::{Link, Synced, ancestry, path_of};
use super::staging::{Capture, Staging};
use super::table::{Row, Table};

/// The deepest level of directories that is synced. Each step holds a whole path, so the journal grows with
/// the square of the depth.
pub const MAX_TREE_DEPTH: usize = 2048;
/// A generous estimate of the bytes by which a directory grows for one more name.
const BYTES_PER_NAME: u64 = 512;
/// The extra bytes allowed for each directory that gains names, which may need a new block.
const BYTES_PER_DIRECTORY: u64 = 4096;

/// A link that only the new tree has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct AddedLink {
    /// The number of the inode that gets the name.
    child: u32,
    parent: u32,
    /// The name's offset in the file of captures, shifted left by 8 bits, plus its length in the low byte.
    /// The names themselves stay in that file, to save memory.
    name: u64,
}

/// Stands for a link, in less memory than its name takes.
///
/// The inode numbers stay outside the hash, so links of different inodes or directories never compare equal. They
/// must not go into the hash's seed: XXH3 combines the seed with a short input before it mixes, so a small
/// difference in the seed cancels a small difference in the name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LinkKey {
    parent: u32,
    child: u32,
    name_hash: u64,
}

pub struct Plan<'p, 'a, 'j> {
    staging: &'p mut Staging<'a, 'j>,
    now: &'p InodeSnapshot,
    notes: &'p mut Notes,
    /// The directories that this sync has read. The value is true if the directory reuses its old copy, and
    /// false if its copy is a new one in a slot.
    listed: BTreeMap<u32, bool>,
    /// The sorted keys of the links that survive in listed directories. Early in
    /// [`find_added`](Self::find_added), it briefly holds some added links too.
    surviving: Vec<LinkKey>,
    /// The added links, sorted by `child`.
    added: Vec<AddedLink>,
    /// The new link of each directory that is new or has moved.
    placed: BTreeMap<u32, Link>,
    /// The directories with an entry that was left out. The next sync must read them again.
    incomplete: BTreeSet<u32>,
    /// If the disk can never hold some entries: the message about the first of them, and their count.
    pub skipped: Option<(String, u64)>,
    /// The directories in which the commit attaches or detaches entries. That changes their times, so their
    /// attributes are set again afterwards.
    changed: BTreeSet<u32>,
    /// An estimate of the free space that the steps after the commit need.
    needed_bytes: u64,
    /// The number in the name of the latest slot from [`new_slot`](Self::new_slot).
    last_slot: u64,
    /// True if the journal has at least one step that detaches an entry.
    pub has_detaches: bool,
}

impl<'p, 'a, 'j> Plan<'p, 'a, 'j> {
    /// Adds all remaining steps to the journal, and fills the `next` index. `staging` must have read every
    /// inode that has changed in the snapshot `now`.
    pub fn make(
        staging: &'p mut Staging<'a, 'j>,
        now: &'p InodeSnapshot,
        next: &mut Table<Synced>,
        notes: &'p mut Notes,
    ) -> anyhow::Result<Self> {
        staging.queue.flush()?;
        let mut plan = Self {
            needed_bytes: staging.patch_bytes,
            staging,
            now,
            notes,
            listed: BTreeMap::new(),
            surviving: Vec::new(),
            added: Vec::new(),
            placed: BTreeMap::new(),
            incomplete: BTreeSet::new(),
            skipped: None,
            changed: BTreeSet::new(),
            last_slot: 0,
            has_detaches: false,
        };
        plan.size_new_files()?;
        plan.find_added()?;
        // The next phases change copies, so the steps that undo those changes must be on disk first.
        plan.staging.queue.journal.sync()?;
        plan.attach_directories()?;
        plan.attach_files()?;
        plan.detach()?;
        plan.finish_directories()?;
        plan.check_room()?;
        plan.write_index(next).map(|()| plan)
    }

    /// The capture of inode `number`. `None` if the inode does not exist, or if this sync has not read it.
    fn capture(&self, number: u32) -> anyhow::Result<Option<Row<Capture>>> {
        self.now
            .get(number)
            .map_or(Ok(None), |inode| self.staging.capture(inode))
    }

    /// True if an inode of the index still exists in RAM, and its old copy is usable.
    fn reuses_copy(&self, inode: &Inode) -> bool {
        self.now.has(inode) && !self.staging.audit.unusable.contains(&inode.number)
    }

    /// Like [`reuses_copy`](Self::reuses_copy), for a directory's inode number. Always true for the top.
    fn reuses_directory_copy(&self, number: u32) -> bool {
        let directory = self.staging.index.directories.get(&number);
        number == ROOT_INODE || directory.is_some_and(|(inode, _)| self.reuses_copy(inode))
    }

    /// The key of the link `name` from the directory `parent` to the inode `child`.
    fn key(&self, parent: u32, name: &OsStr, child: u32) -> LinkKey {
        LinkKey {
            parent,
            child,
            name_hash: xxh3_64_with_seed(name.as_bytes(), self.staging.index.seed),
        }
    }

    /// True if a link of the index stays in place underneath.
    ///
    /// That includes a link whose inode has vanished although its directory still has the name. Only damage
    /// causes this, and the copy is then the only good version.
    fn survives(&self, inode: &Inode, link: &Link) -> bool {
        let is_listed = || {
            self.surviving
                .binary_search(&self.key(link.parent, &link.name, inode.number))
                .is_ok()
        };
        (self.reuses_copy(inode) || self.now.get(inode.number).is_none())
            && self.reuses_directory_copy(link.parent)
            && (!self.listed.contains_key(&link.parent) || is_listed())
    }

    /// A directory's link in the new tree. `None` for the top, and for a directory that is not in the new
    /// tree.
    fn link_of(&self, number: u32) -> Option<&Link> {
        let old = self.staging.index.directories.get(&number);
        let old = old.filter(|(inode, link)| self.survives(inode, link));
        self.placed.get(&number).or(old.map(|(_, link)| link))
    }

    /// How many levels below the top a directory is in the new tree. `None` if it cannot be reached from the
    /// top.
    fn depth(&self, number: u32) -> Option<usize> {
        if number == ROOT_INODE {
            return Some(0);
        }
        let links = ancestry(self.link_of(number)?, |number| self.link_of(number));
        // Take no more links than there are inodes, because a damaged file system may have a cycle.
        let above = links
            .take(self.now.0.len())
            .position(|link| link.parent == ROOT_INODE);
        above.map(|above| above + 1)
    }

    /// The path of `link` in the new tree.
    fn path_of(&self, link: &Link) -> OsString {
        path_of(link, |number| self.link_of(number))
    }

    fn path_of_directory(&self, number: u32) -> OsString {
        self.link_of(number)
            .map(|link| self.path_of(link))
            .unwrap_or_default()
    }

    /// Reads the name of an added link from the file of captures.
    fn link(&self, added: &AddedLink) -> anyhow::Result<Link> {
        let name = self
            .staging
            .captures
            .bytes_at(added.name >> 8, usize::from(added.name as u8))?;
        Ok(Link {
            parent: added.parent,
            name: OsString::from_vec(name),
        })
    }

    /// The added links of inode `number`.
    fn added_for(&self, number: u32) -> &[AddedLink] {
        let start = self.added.partition_point(|added| added.child < number);
        let rest = &self.added[start..];
        &rest[..rest.partition_point(|added| added.child == number)]
    }

    /// All links of an inode in the new tree, the surviving ones first. `synced` is the inode's row in the
    /// index.
    fn links_of(&self, number: u32, synced: Option<&Row<Synced>>) -> anyhow::Result<Vec<Link>> {
        let old = synced.iter().flat_map(|row| {
            row.value
                .links
                .iter()
                .filter(|link| self.survives(&row.inode, link))
        });
        let added = self.added_for(number).iter().map(|added| self.link(added));
        old.cloned().map(Ok).chain(added).collect()
    }

    /// Opens a listed directory's copy, which is either at its old path or in its slot.
    fn open_listed(&self, number: u32) -> anyhow::Result<Rc<OwnedFd>> {
        Ok(
            match self.now.get(number).filter(|_| !self.listed[&number]) {
                Some(inode) => Rc::new(self.staging.queue.find_slot(inode)?),
                None => self.staging.queue.copies.directory(number)?,
            },
        )
    }

    /// Returns an unused slot name. The names start at 1, because `steps.rs` uses slot 0.
    fn new_slot(&mut self) -> String {
        self.last_slot += 1;
        self.last_slot.to_string()
    }

    /// Fails with `ENOSPC` unless the disk has room for the steps after the commit. Patches count in full,
    /// because an overwrite takes new space in a hole, or on a file system that copies on write.
    fn check_room(&self) -> anyhow::Result<()> {
        match self.staging.queue.disk.free_bytes()? {
            Some(free) if free < self.needed_bytes => {
                Err(std::io::Error::from(rustix::io::Errno::NOSPC)).context(format!(
                    "the disk underneath needs {} free to finish",
                    size::format(self.needed_bytes)
                ))
            }
            _ => Ok(()),
        }
    }

    /// Writes a row to `next` for each inode of the new tree.
    fn write_index(&mut self, next: &mut Table<Synced>) -> anyhow::Result<()> {
        let (index, captures) = (self.staging.index, &self.staging.captures);
        for inode in &self.now.0 {
            let synced = index
                .table
                .get(inode.number)?
                .filter(|row| self.reuses_copy(&row.inode));
            let links = self.links_of(inode.number, synced.as_ref())?;
            // The inode has no name underneath. Unless it was left out or there is damage, it must be inside
            // the mount point of a pass-through path, which no sync lists.
            if links.is_empty() && inode.number != ROOT_INODE {
                if self.skipped.is_none() && self.staging.damage.is_none() {
                    let why = "a pass-through directory has files in RAM, written while its mount was missing; move them out of it";
                    self.skipped = Some((why.into(), 1));
                }
                continue;
            }
            let is_done = !self.incomplete.contains(&inode.number)
                && !self.staging.unreadable.contains(&inode.number);
            // A stamp of 0 makes the next sync read the inode again.
            let inode = Inode {
                stamp: if is_done { inode.stamp } else { 0 },
                ..*inode
            };
            match (self.staging.capture(&inode)?, synced) {
                (Some(row), _) => {
                    let mut tail = Vec::new();
                    if row.value.shape.is_file() {
                        let mut contents = Contents::decode(&captures.tail(&row)?)?;
                        contents.truncate(row.value.size);
                        tail = contents.encode()?;
                    }
                    next.put(
                        inode,
                        0,
                        &Synced {
                            shape: row.value.shape,
                            links,
                            is_passed: false,
                        },
                        &tail,
                    )?;
                }
                (None, Some(row)) => {
                    let tail = index.table.tail(&row)?;
                    next.put(inode, row.copy_stamp, &Synced { links, ..row.value }, &tail)?;
                }
                (None, None) => {}
            }
        }
        Ok(())
    }
}
