//! Reads the inodes that have changed in RAM, and queues those writes underneath that can be undone.
//!
//! This is the first half of a sync, and `plan/` is the second. Each inode that is read gets a *capture*,
//! which is a row in a temporary table. What happens to its data depends on its *copy*, the file underneath:
//!
//! - A new inode has no copy. One is created and filled in a *slot*, a temporary name in the journal's
//!   directory.
//! - Data past the end of an existing copy is appended in place. Truncating the copy undoes that.
//! - Data that overwrites an existing copy is a *patch*. It is stored beside the journal until the commit.
//!
//! An inode may be read several times in one sync. Each pass then writes only what differs from the pass
//! before.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use anyhow::Context;
use denseram_linux::inode_table::{Inode, InodeSnapshot, ROOT_INODE};
use serde::{Deserialize, Serialize};

use super::audit::Audit;
use super::contents::{BLOCK, Contents, Edit};
use super::damage::Damage;
use super::freeze::Frozen;
use super::index::{Index, Link, Synced};
use super::inode::{Attributes, Shape, Template};
use super::leases::BrokenLeases;
use super::listing::Listing;
use super::ram::Ram;
use super::table::{Row, Table};
use super::tree::Node;
use super::write_queue::{QueuedWrite, WriteQueue};

/// The most hard links that ext4 allows for one file. XFS and btrfs allow more.
const MOST_LINKS: u64 = 65_000;

/// An inode in RAM as this sync last read it. The tail of its row holds a regular file's [`Contents`], or a
/// directory's [`Listing`].
#[derive(Serialize, Deserialize)]
pub struct Capture {
    pub shape: Shape,
    pub size: u64,
    pub attributes: Attributes,
    pub copy: CopyKind,
}

/// Which copy receives an inode's data.
#[derive(Serialize, Deserialize)]
pub enum CopyKind {
    /// A new copy in the inode's slot. It inherits its `chattr` flags from the copy of the directory
    /// `flags_from`, which is normally the nearest directory above it that already has a copy in the tree.
    Staged { flags_from: u32 },
    /// The copy from the last sync, which is updated in place.
    Existing {
        /// The copy's name in the old tree. `None` for the top directory.
        link: Option<Link>,
        /// The copy's length in bytes before this sync.
        old_size: u64,
        /// Changes before this byte offset become patches, and changes from it on are written at once. It is
        /// `old_size`, rounded up to a whole block if the last block is patched.
        append_from: u64,
        /// The ranges to overwrite after the commit, as in [`Patch::edits`](crate::steps::Patch::edits).
        patches: Vec<(Range<u64>, Option<u64>)>,
    },
}

pub struct Staging<'a, 'j> {
    pub index: &'a Index,
    pub queue: WriteQueue<'a, 'j>,
    pub audit: Audit,
    pub damage: Option<Damage>,
    pub captures: Table<Capture>,
    /// The inodes that could not be read from a damaged file system.
    pub unreadable: BTreeSet<u32>,
    /// The bytes of file data that this sync writes underneath.
    pub bytes: u64,
    /// How many of `bytes` belong to patches. This is also the offset of the next patch's data in the patch
    /// file.
    pub patch_bytes: u64,
    leases: BrokenLeases,
}

impl<'a, 'j> Staging<'a, 'j> {
    pub fn new(
        queue: WriteQueue<'a, 'j>,
        audit: Audit,
        damage: Option<Damage>,
        scratch: File,
    ) -> io::Result<Self> {
        Ok(Self {
            index: queue.copies.index,
            queue,
            audit,
            damage,
            captures: Table::open(scratch)?,
            unreadable: BTreeSet::new(),
            bytes: 0,
            patch_bytes: 0,
            leases: BrokenLeases::default(),
        })
    }

    /// The capture of an inode. `None` if this sync has not read the inode.
    pub fn capture(&self, inode: &Inode) -> anyhow::Result<Option<Row<Capture>>> {
        Ok((self.captures.get(inode.number)?)
            .filter(|row| row.inode.generation == inode.generation))
    }

    /// Reads the `pending` inodes of the snapshot `now`. Unless the file system is `frozen`, an inode may
    /// change during the read, and the next pass will read that inode again. A lease may end the freeze.
    pub fn read_all(
        &mut self,
        ram: &Ram,
        now: &InodeSnapshot,
        mut pending: BTreeSet<u32>,
        frozen: &mut Option<Frozen>,
    ) -> anyhow::Result<()> {
        // Start at the directories that are already known, and go down. A new inode is then reached through
        // its parent, and so can inherit the parent's flags.
        let is_known = |number| self.index.table.has(number) || self.captures.has(number);
        let directories = now
            .0
            .iter()
            .filter(|inode| inode.is_directory())
            .map(|inode| inode.number);
        let known = directories.filter(|&number| pending.contains(&number) && is_known(number));
        let mut next = Vec::from_iter(known.map(|number| (number, ROOT_INODE)));
        while let Some((number, flags_from)) =
            next.pop().or(pending.first().map(|&it| (it, ROOT_INODE)))
        {
            let Some(inode) = now.get(number).filter(|_| pending.contains(&number)) else {
                pending.remove(&number);
                continue;
            };
            pending.remove(&number);
            self.queue.is_frozen = frozen.is_some();
            let listed = self.read(ram, inode, flags_from, &mut pending, frozen)?;
            if let Some((listing, flags_from)) = listed {
                let children = listing.entries().map(|entry| entry.number);
                next.extend(
                    children
                        .filter(|it| pending.contains(it))
                        .map(|it| (it, flags_from)),
                );
            }
        }
        Ok(())
    }

    /// Captures one inode, and queues the writes to its copy. For a directory that was read, returns its
    /// listing and the `flags_from` for its new entries.
    fn read(
        &mut self,
        ram: &Ram,
        inode: &Inode,
        flags_from: u32,
        pending: &mut BTreeSet<u32>,
        frozen: &mut Option<Frozen>,
    ) -> anyhow::Result<Option<(Listing, u32)>> {
        let indexed = self.index.table.get(inode.number)?;
        // The top directory can get no new copy, even if `chattr -v` has changed its generation.
        let synced = (indexed.as_ref())
            .filter(|row| row.inode.generation == inode.generation || inode.number == ROOT_INODE);
        let earlier = self.capture(inode)?;
        if synced.is_some_and(|row| row.value.is_passed)
            || !self.check_readable(ram, inode, synced, earlier.is_none(), frozen)
        {
            return Ok(None);
        }
        let Some(found) = ram.find(inode)? else {
            anyhow::ensure!(
                frozen.is_none(),
                "a file has gone while the file system was frozen"
            );
            return Ok(None);
        };
        let node = Node::of(&found)?;
        if let (None, Some(row)) = (&earlier, &indexed) {
            self.plan_for_new_copy(inode, &node, row, pending);
        }
        let template = Template::of(&found, &node)?;
        let shape = template.shape();
        // Compare with this sync's earlier capture if there is one, and otherwise with the index. With
        // neither, or with an unusable copy, start a new copy.
        let (mut copy, tail) = match (earlier, synced) {
            (Some(row), _) => {
                let tail = node
                    .is_file()
                    .then(|| self.captures.tail(&row))
                    .transpose()?;
                (row.value.copy, tail)
            }
            (None, Some(row)) if !self.audit.unusable.contains(&inode.number) => {
                let tail = node
                    .is_file()
                    .then(|| self.index.table.tail(row))
                    .transpose()?;
                let old_size = tail
                    .as_deref()
                    .map(Contents::decode)
                    .transpose()?
                    .map_or(0, |it| it.length());
                let link = row.value.links.first().cloned();
                self.queue.add_restore(link.clone());
                (
                    CopyKind::Existing {
                        link,
                        old_size,
                        append_from: old_size,
                        patches: Vec::new(),
                    },
                    tail,
                )
            }
            _ => {
                self.queue.push(
                    QueuedWrite::Create {
                        inode: *inode,
                        template,
                        flags_from,
                    },
                    0,
                )?;
                (CopyKind::Staged { flags_from }, None)
            }
        };
        let attributes = Attributes::of(&found)?;
        let listing = node
            .is_directory()
            .then(|| Listing::read(&found, inode.number))
            .transpose()?;
        let mut contents = Vec::new();
        if node.is_file() {
            let file = self.leases.open(&found, frozen)?;
            let mut hashes = tail
                .as_deref()
                .map(Contents::decode)
                .transpose()?
                .unwrap_or_default();
            hashes.update(&file, node.size, self.index.seed, |edit, known| {
                self.edit(inode, &mut copy, edit, known)
            })?;
            contents = hashes.encode()?;
        }
        let flags_from = match copy {
            CopyKind::Staged { flags_from } => flags_from,
            CopyKind::Existing { .. } => inode.number,
        };
        let capture = Capture {
            shape,
            size: node.size,
            attributes,
            copy,
        };
        let tail = listing.as_ref().map_or(&contents, |listing| &listing.0);
        self.captures.put(*inode, 0, &capture, tail)?;
        self.queue.flush_if_full()?;
        Ok(listing.map(|listing| (listing, flags_from)))
    }

    /// If the copy that `row` describes cannot be updated, adds the directories with its names to `pending`. They
    /// must get the new copy, although they may not have changed in RAM.
    fn plan_for_new_copy(
        &mut self,
        inode: &Inode,
        node: &Node,
        row: &Row<Synced>,
        pending: &mut BTreeSet<u32>,
    ) {
        let links = &row.value.links;
        // A copy gets its new names before it loses its old ones.
        if !node.is_directory() && links.len() as u64 + node.links > MOST_LINKS {
            self.audit.unusable.insert(inode.number);
        }
        // `chattr -v` changes the generation of an inode that keeps its names.
        if row.inode.generation != inode.generation || self.audit.unusable.contains(&inode.number) {
            let parents = links.iter().map(|link| link.parent);
            pending.extend(parents.filter(|&parent| !self.captures.has(parent)));
        }
    }

    /// True if the inode can be read. On a damaged file system this reads the whole inode as a trial, so that
    /// a read error cannot leave a copy half updated.
    ///
    /// After new damage, a file that no longer starts with its copy's bytes may be garbled. Its copy is then
    /// marked unusable, so that the copy is set aside and not overwritten. That is decided only at this
    /// sync's first read of the inode, when `is_first` is true.
    fn check_readable(
        &mut self,
        ram: &Ram,
        inode: &Inode,
        synced: Option<&Row<Synced>>,
        is_first: bool,
        frozen: &mut Option<Frozen>,
    ) -> bool {
        let Some(damage) = &self.damage else {
            return true;
        };
        let mut has_other_bytes = || {
            let found = ram.find(inode)?.context("it is gone")?;
            let node = Node::of(&found)?;
            Attributes::of(&found)?;
            node.is_directory()
                .then(|| Listing::read(&found, inode.number))
                .transpose()?;
            let mut differs = synced.is_some_and(|row| {
                Template::of(&found, &node).is_ok_and(|it| it.shape() != row.value.shape)
            });
            if node.is_file() {
                let old = synced
                    .filter(|_| !differs)
                    .map(|row| self.index.contents(row));
                let mut contents = old.transpose()?.unwrap_or_default();
                let old_size = contents.length();
                differs |= node.size < old_size;
                contents.update(
                    &self.leases.open(&found, frozen)?,
                    node.size,
                    self.index.seed,
                    |edit, _| {
                        differs |= edit.range.start < old_size;
                        Ok(())
                    },
                )?;
            }
            anyhow::Ok(differs)
        };
        let outcome = has_other_bytes();
        match outcome {
            Ok(true) if damage.is_new && is_first => _ = self.audit.unusable.insert(inode.number),
            Ok(_) => _ = self.unreadable.remove(&inode.number),
            Err(_) => _ = self.unreadable.insert(inode.number),
        }
        outcome.is_ok()
    }

    /// Queues one edit of a file's copy: as a write to a new copy, or as a patch and an append to an existing
    /// one. `known` has the old and new hashes of the blocks that the edit touches.
    fn edit(
        &mut self,
        inode: &Inode,
        copy: &mut CopyKind,
        edit: Edit,
        known: Vec<u64>,
    ) -> anyhow::Result<()> {
        let length = |edit: &Edit| edit.data.as_ref().map_or(0, Vec::len);
        self.bytes += length(&edit) as u64;
        let CopyKind::Existing {
            link: Some(link),
            append_from,
            patches,
            ..
        } = copy
        else {
            let bytes = length(&edit);
            return self.queue.push(QueuedWrite::Fill(*inode, edit), bytes);
        };
        // If the edit overwrites a part of the copy's last block, make all of that block a patch. A block
        // that was both patched and appended to could be left half done, with a hash that the journal does
        // not know.
        if edit.range.start < *append_from && edit.range.end > *append_from / BLOCK * BLOCK {
            *append_from = append_from.next_multiple_of(BLOCK);
        }
        self.queue.add_known(known);
        let (old, new) = edit.split(*append_from);
        if let Some(Edit { range, data }) = old {
            patches.push((range, data.is_some().then_some(self.patch_bytes)));
            if let Some(data) = data {
                let (offset, bytes) = (self.patch_bytes, data.len());
                self.patch_bytes += bytes as u64;
                self.queue
                    .push(QueuedWrite::PatchData { data, offset }, bytes)?;
            }
        }
        new.map_or(Ok(()), |new| {
            let bytes = length(&new);
            self.queue
                .push(QueuedWrite::Append(link.clone(), new), bytes)
        })
    }
}
