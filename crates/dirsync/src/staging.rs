//! The first half of a sync: reading the inodes that changed in RAM, and queueing the writes to the
//! directory underneath that can be undone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use anyhow::Context;
use denseram_linux::inode_table::{Inode, InodeSnapshot, ROOT_INODE};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::audit::Audit;
use super::contents::{BLOCK, Contents, Edit};
use super::damage::Damage;
use super::index::{Index, Link, Synced};
use super::inode::{Attributes, Shape, Template};
use super::listing::Listing;
use super::ram::Ram;
use super::table::{Row, Table};
use super::tree::{Node, reopen};
use super::write_queue::{Write, WriteQueue};

/// An inode in RAM as this sync last read it. Its row's tail is its [`Contents`] or its [`Listing`].
#[derive(Serialize, Deserialize)]
pub struct Item {
    pub shape: Shape,
    pub size: u64,
    pub attributes: Attributes,
    pub copy: Copy,
}

#[derive(Serialize, Deserialize)]
pub enum Copy {
    /// A new inode in its slot. It has the flags that the copy of the directory `like` hands on.
    Staged { like: u32 },
    /// The last sync's, at `link` unless it is the top. Its bytes before `fixed` stay as they are until
    /// the commit, and the patches say what becomes of them.
    Kept {
        link: Option<Link>,
        old_size: u64,
        fixed: u64,
        patches: Vec<(Range<u64>, Option<u64>)>,
    },
}

pub struct Staging<'a, 'j> {
    pub index: &'a Index,
    pub queue: WriteQueue<'a, 'j>,
    pub audit: Audit,
    pub damage: Option<Damage>,
    pub items: Table<Item>,
    /// The inodes that could not be read from a damaged file system.
    pub unreadable: BTreeSet<u32>,
    /// The bytes of files that the sync carries over, and how many of those bytes are patches.
    pub bytes: u64,
    pub patch_bytes: u64,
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
            items: Table::open(scratch)?,
            unreadable: BTreeSet::new(),
            bytes: 0,
            patch_bytes: 0,
        })
    }

    /// What this sync has read of an inode.
    pub fn item(&self, inode: &Inode) -> anyhow::Result<Option<Row<Item>>> {
        Ok((self.items.get(inode.number)?).filter(|row| row.inode.generation == inode.generation))
    }

    /// Reads the `pending` inodes, which were as in `now` while the file system was frozen. If it no
    /// longer is, the next pass sees which have changed since.
    pub fn read_all(
        &mut self,
        ram: &Ram,
        now: &InodeSnapshot,
        mut pending: BTreeSet<u32>,
        is_frozen: bool,
    ) -> anyhow::Result<()> {
        self.queue.is_frozen = is_frozen;
        // From the known directories down, so that a new inode can be made like its parent.
        let is_known = |number| self.index.table.has(number) || self.items.has(number);
        let directories = now
            .0
            .iter()
            .filter(|inode| inode.is_directory())
            .map(|inode| inode.number);
        let known = directories.filter(|&number| pending.contains(&number) && is_known(number));
        let mut next = Vec::from_iter(known.map(|number| (number, ROOT_INODE)));
        while let Some((number, like)) = next.pop().or(pending.first().map(|&it| (it, ROOT_INODE)))
        {
            let Some(inode) = now.get(number).filter(|_| pending.contains(&number)) else {
                pending.remove(&number);
                continue;
            };
            pending.remove(&number);
            if let Some((listing, like)) = self.read(ram, inode, like)? {
                let children = listing.entries().map(|entry| entry.number);
                next.extend(
                    children
                        .filter(|it| pending.contains(it))
                        .map(|it| (it, like)),
                );
            }
        }
        Ok(())
    }

    /// For a directory, returns what is in it, and the directory whose flags those inherit.
    fn read(
        &mut self,
        ram: &Ram,
        inode: &Inode,
        like: u32,
    ) -> anyhow::Result<Option<(Listing, u32)>> {
        let synced = self.index.table.get(inode.number)?;
        let synced = synced.filter(|row| row.inode.generation == inode.generation);
        let earlier = self.item(inode)?;
        if synced.as_ref().is_some_and(|row| row.value.is_passed)
            || !self.is_sound(ram, inode, synced.as_ref(), earlier.is_none())
        {
            return Ok(None);
        }
        let Some(found) = ram.find(inode)? else {
            anyhow::ensure!(
                !self.queue.is_frozen,
                "a file has gone while the file system was frozen"
            );
            return Ok(None);
        };
        let node = Node::of(&found)?;
        let template = Template::of(&found, &node)?;
        let shape = template.shape();
        let (mut copy, tail) = match (earlier, synced) {
            (Some(row), _) => {
                let tail = node.is_file().then(|| self.items.tail(&row)).transpose()?;
                (row.value.copy, tail)
            }
            (None, Some(row)) if !self.audit.lost.contains(&inode.number) => {
                let tail = node
                    .is_file()
                    .then(|| self.index.table.tail(&row))
                    .transpose()?;
                let old_size = tail
                    .as_deref()
                    .map(Contents::decode)
                    .transpose()?
                    .map_or(0, |it| it.length());
                let link = row.value.links.into_iter().next();
                self.queue.add_restore(link.clone());
                (
                    Copy::Kept {
                        link,
                        old_size,
                        fixed: old_size,
                        patches: Vec::new(),
                    },
                    tail,
                )
            }
            _ => {
                self.queue.push(
                    Write::Make {
                        inode: *inode,
                        template,
                        like,
                    },
                    0,
                )?;
                (Copy::Staged { like }, None)
            }
        };
        let attributes = Attributes::of(&found)?;
        let listing = node
            .is_directory()
            .then(|| Listing::read(&found, inode.number))
            .transpose()?;
        let mut contents = Vec::new();
        if node.is_file() {
            let (file, seed) = (reopen(&found, OFlags::RDONLY)?, self.index.seed);
            let mut hashes = tail
                .as_deref()
                .map(Contents::decode)
                .transpose()?
                .unwrap_or_default();
            hashes.update(&file, node.size, seed, |edit, known| {
                self.edit(inode, &mut copy, edit, known)
            })?;
            contents = hashes.encode()?;
        }
        let like = match copy {
            Copy::Staged { like } => like,
            Copy::Kept { .. } => inode.number,
        };
        let item = Item {
            shape,
            size: node.size,
            attributes,
            copy,
        };
        let tail = listing.as_ref().map_or(&contents, |listing| &listing.0);
        self.items.put(*inode, 0, &item, tail)?;
        self.queue.flush_if_full()?;
        Ok(listing.map(|listing| (listing, like)))
    }

    /// On a damaged file system, reads an inode once to find out whether that can be done. After new
    /// damage, a file that no longer starts with its copy's bytes may not change that copy.
    fn is_sound(
        &mut self,
        ram: &Ram,
        inode: &Inode,
        synced: Option<&Row<Synced>>,
        is_first: bool,
    ) -> bool {
        let Some(damage) = &self.damage else {
            return true;
        };
        let has_other_bytes = || {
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
                    &reopen(&found, OFlags::RDONLY)?,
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
            Ok(true) if damage.is_new && is_first => _ = self.audit.lost.insert(inode.number),
            Ok(_) => _ = self.unreadable.remove(&inode.number),
            Err(_) => _ = self.unreadable.insert(inode.number),
        }
        outcome.is_ok()
    }

    fn edit(
        &mut self,
        inode: &Inode,
        copy: &mut Copy,
        edit: Edit,
        known: Vec<u64>,
    ) -> anyhow::Result<()> {
        let length = |edit: &Edit| edit.data.as_ref().map_or(0, Vec::len);
        self.bytes += length(&edit) as u64;
        let Copy::Kept {
            link: Some(link),
            fixed,
            patches,
            ..
        } = copy
        else {
            let bytes = length(&edit);
            return self.queue.push(Write::Fill(*inode, edit), bytes);
        };
        // No block is both patched and appended to, so each is always one that the journal knows.
        if edit.range.start < *fixed && edit.range.end > *fixed / BLOCK * BLOCK {
            *fixed = fixed.next_multiple_of(BLOCK);
        }
        self.queue.add_known(known);
        let (old, new) = edit.split(*fixed);
        if let Some(Edit { range, data }) = old {
            patches.push((range, data.is_some().then_some(self.patch_bytes)));
            if let Some(data) = data {
                let (offset, bytes) = (self.patch_bytes, data.len());
                self.patch_bytes += bytes as u64;
                self.queue.push(Write::Keep { data, offset }, bytes)?;
            }
        }
        new.map_or(Ok(()), |new| {
            let bytes = length(&new);
            self.queue.push(Write::Append(link.clone(), new), bytes)
        })
    }
}
