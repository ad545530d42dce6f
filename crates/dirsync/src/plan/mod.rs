//! The second half of a sync: working out the steps that turn the old tree into the new.
//!
//! Whatever can fail for a reason of its own, such as a name or an attribute that the disk cannot
//! store, is tried before the commit.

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
use super::staging::{Item, Staging};
use super::table::{Row, Table};

/// A step has a whole path, so the journal would grow with the square of the depth.
pub const MOST_LEVELS: usize = 2048;
/// More than a directory grows by for one name.
const BYTES_PER_NAME: u64 = 512;
const BYTES_PER_DIRECTORY: u64 = 4096;

/// A name that the new tree has and the old has not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Added {
    child: u32,
    parent: u32,
    /// Where the name is among the items' bytes, and in the low byte its length.
    name: u64,
}

pub struct Plan<'p, 'a, 'j> {
    staging: &'p mut Staging<'a, 'j>,
    now: &'p InodeSnapshot,
    notes: &'p mut Notes,
    /// The directories that were read, and whether each has its old copy.
    listed: BTreeMap<u32, bool>,
    /// The hashes of their entries, in order.
    entries: Vec<u64>,
    /// In the order of their inodes.
    added: Vec<Added>,
    /// The directories among them.
    placed: BTreeMap<u32, Link>,
    /// The directories that have an entry which is left out, and must be read again next time.
    incomplete: BTreeSet<u32>,
    /// Why the first entry that the disk can never hold was left out, and how many were.
    pub skipped: Option<(String, u64)>,
    /// The directories that the commit works in.
    changed: BTreeSet<u32>,
    needed_bytes: u64,
    slots: u64,
    pub has_detaches: bool,
}

impl<'p, 'a, 'j> Plan<'p, 'a, 'j> {
    /// Gives the journal every step, and fills the `next` index. All that has changed in `now` was read.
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
            entries: Vec::new(),
            added: Vec::new(),
            placed: BTreeMap::new(),
            incomplete: BTreeSet::new(),
            skipped: None,
            changed: BTreeSet::new(),
            slots: 0,
            has_detaches: false,
        };
        plan.size_new_files()?;
        plan.find_added()?;
        plan.staging.queue.journal.sync()?;
        plan.attach_directories()?;
        plan.attach_files()?;
        plan.detach()?;
        plan.finish_directories()?;
        plan.check_room()?;
        plan.write_index(next).map(|()| plan)
    }

    fn item(&self, number: u32) -> anyhow::Result<Option<Row<Item>>> {
        self.now
            .get(number)
            .map_or(Ok(None), |inode| self.staging.item(inode))
    }

    /// Whether an inode of the index still exists, and its copy is of use.
    fn is_kept(&self, inode: &Inode) -> bool {
        self.now.has(inode) && !self.staging.audit.lost.contains(&inode.number)
    }

    fn is_kept_directory(&self, number: u32) -> bool {
        let directory = self.staging.index.directories.get(&number);
        number == ROOT_INODE || directory.is_some_and(|(inode, _)| self.is_kept(inode))
    }

    fn hash(&self, parent: u32, name: &OsStr, child: u32) -> u64 {
        let numbers = u64::from(parent) << 32 | u64::from(child);
        xxh3_64_with_seed(name.as_bytes(), self.staging.index.seed ^ numbers)
    }

    /// Whether a name of the index stays as it is. So does one whose inode damage has taken.
    fn survives(&self, inode: &Inode, link: &Link) -> bool {
        let is_listed = || {
            self.entries
                .binary_search(&self.hash(link.parent, &link.name, inode.number))
                .is_ok()
        };
        (self.is_kept(inode) || self.now.get(inode.number).is_none())
            && self.is_kept_directory(link.parent)
            && (!self.listed.contains_key(&link.parent) || is_listed())
    }

    /// Where a directory is in the new tree.
    fn link_of(&self, number: u32) -> Option<&Link> {
        let old = self.staging.index.directories.get(&number);
        let old = old.filter(|(inode, link)| self.survives(inode, link));
        self.placed.get(&number).or(old.map(|(_, link)| link))
    }

    /// How far below the top a directory is in the new tree. `None` if it is not in there.
    fn depth(&self, number: u32) -> Option<usize> {
        if number == ROOT_INODE {
            return Some(0);
        }
        let links = ancestry(self.link_of(number)?, |number| self.link_of(number));
        // The bound also ends a cycle in a damaged file system.
        let above = links
            .take(self.now.0.len())
            .position(|link| link.parent == ROOT_INODE);
        above.map(|above| above + 1)
    }

    fn path_of(&self, link: &Link) -> OsString {
        path_of(link, |number| self.link_of(number))
    }

    fn path_of_directory(&self, number: u32) -> OsString {
        self.link_of(number)
            .map(|link| self.path_of(link))
            .unwrap_or_default()
    }

    fn link(&self, added: &Added) -> anyhow::Result<Link> {
        let name = self
            .staging
            .items
            .bytes_at(added.name >> 8, usize::from(added.name as u8))?;
        Ok(Link {
            parent: added.parent,
            name: OsString::from_vec(name),
        })
    }

    fn added_for(&self, number: u32) -> &[Added] {
        let start = self.added.partition_point(|added| added.child < number);
        let rest = &self.added[start..];
        &rest[..rest.partition_point(|added| added.child == number)]
    }

    /// An inode's names in the new tree.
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

    /// A listed directory's copy, before anything has moved.
    fn open_listed(&self, number: u32) -> anyhow::Result<Rc<OwnedFd>> {
        Ok(
            match self.now.get(number).filter(|_| !self.listed[&number]) {
                Some(inode) => Rc::new(self.staging.queue.find_slot(inode)?),
                None => self.staging.queue.copies.directory(number)?,
            },
        )
    }

    fn new_slot(&mut self) -> String {
        self.slots += 1;
        self.slots.to_string()
    }

    /// Overwriting takes room too, in a hole or on a file system that copies on write.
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

    fn write_index(&mut self, next: &mut Table<Synced>) -> anyhow::Result<()> {
        let (index, items) = (self.staging.index, &self.staging.items);
        for inode in &self.now.0 {
            let synced = index
                .table
                .get(inode.number)?
                .filter(|row| self.is_kept(&row.inode));
            let links = self.links_of(inode.number, synced.as_ref())?;
            if links.is_empty() && inode.number != ROOT_INODE {
                if self.skipped.is_none() && self.staging.damage.is_none() {
                    let why = "a pass-through directory has files in RAM, written while its mount was missing; move them out of it";
                    self.skipped = Some((why.into(), 1));
                }
                continue;
            }
            let is_done = !self.incomplete.contains(&inode.number)
                && !self.staging.unreadable.contains(&inode.number);
            let inode = Inode {
                stamp: if is_done { inode.stamp } else { 0 },
                ..*inode
            };
            match (self.staging.item(&inode)?, synced) {
                (Some(row), _) => {
                    let mut tail = Vec::new();
                    if row.value.shape.is_file() {
                        let mut contents = Contents::decode(&items.tail(&row)?)?;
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
