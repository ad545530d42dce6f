//! The first half of a sync: reading the inodes that changed, and writing to the directory
//! underneath what can be undone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use anyhow::Context;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::audit::Audit;
use super::contents::{BLOCK, Contents, Edit};
use super::damage::Damage;
use super::index::{Index, Link, Synced};
use super::inode::{Attributes, Shape, Template, is_unrepresentable};
use super::journal::Journal;
use super::listing::Listing;
use super::ram::Ram;
use super::steps::{Restore, Step};
use super::table::{Row, Table};
use super::tree::{Node, find_in, reopen};
use super::underneath::{Copies, Disk, inherit_flags, inherited_flags};
use crate::sys::inode_table::{Inode, Inodes, ROOT_INODE};

/// Writes wait in memory up to this size: much while writers are held, since they must not wait for
/// the disk underneath, and little otherwise.
const QUEUE_BYTES: [usize; 2] = [2 << 20, 16 << 20];
/// About what a queued write costs besides its data.
const BYTES_PER_WRITE: usize = 256;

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
    /// A new inode in its [`slot`]. It has the flags that the copy of the directory `like` hands on.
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

pub fn slot(inode: &Inode) -> String {
    format!("{}-{}", inode.number, inode.generation)
}

/// What is not yet on the disk.
enum Write {
    Make {
        inode: Inode,
        template: Template,
        like: u32,
    },
    Fill(Inode, Edit),
    Append(Link, Edit),
    Keep {
        data: Vec<u8>,
        offset: u64,
    },
}

pub struct Staging<'a, 'j> {
    pub disk: &'a Disk,
    pub index: &'a Index,
    pub copies: Copies<'a>,
    pub journal: &'a mut Journal<'j>,
    pub audit: Audit,
    pub damage: Option<Damage>,
    pub items: Table<Item>,
    /// The slots that the disk cannot fill, each with the reason.
    pub refused: BTreeMap<String, String>,
    /// The inodes that could not be read from a damaged file system.
    pub unreadable: BTreeSet<u32>,
    /// The bytes of files that the sync carries over, and those of them that are patches.
    pub bytes: u64,
    pub patch_bytes: u64,
    is_frozen: bool,
    queue: Vec<Write>,
    queued_bytes: usize,
    /// The copies that the queue changes for the first time, and the hashes of the blocks that it changes.
    restores: Vec<Option<Link>>,
    known: Vec<u64>,
}

impl<'a, 'j> Staging<'a, 'j> {
    pub fn new(
        (disk, index): (&'a Disk, &'a Index),
        journal: &'a mut Journal<'j>,
        audit: Audit,
        damage: Option<Damage>,
        scratch: File,
    ) -> io::Result<Self> {
        Ok(Self {
            disk,
            index,
            copies: Copies::new(disk, index),
            journal,
            audit,
            damage,
            items: Table::open(scratch)?,
            refused: BTreeMap::new(),
            unreadable: BTreeSet::new(),
            bytes: 0,
            patch_bytes: 0,
            is_frozen: false,
            queue: Vec::new(),
            queued_bytes: 0,
            restores: Vec::new(),
            known: Vec::new(),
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
        now: &Inodes,
        mut pending: BTreeSet<u32>,
        is_frozen: bool,
    ) -> anyhow::Result<()> {
        self.is_frozen = is_frozen;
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
                !self.is_frozen,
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
                self.restores.push(link.clone());
                self.queued_bytes += BYTES_PER_WRITE;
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
                self.push(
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
        self.flush_if_full()?;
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
            return self.push(Write::Fill(*inode, edit), bytes);
        };
        // No block is both patched and appended to, so each is always one that the journal knows.
        if edit.range.start < *fixed && edit.range.end > *fixed / BLOCK * BLOCK {
            *fixed = fixed.next_multiple_of(BLOCK);
        }
        self.queued_bytes += known.len() * size_of::<u64>();
        self.known.extend(known);
        let (old, new) = edit.split(*fixed);
        if let Some(Edit { range, data }) = old {
            patches.push((range, data.is_some().then_some(self.patch_bytes)));
            if let Some(data) = data {
                let (offset, bytes) = (self.patch_bytes, data.len());
                self.patch_bytes += bytes as u64;
                self.push(Write::Keep { data, offset }, bytes)?;
            }
        }
        new.map_or(Ok(()), |new| {
            let bytes = length(&new);
            self.push(Write::Append(link.clone(), new), bytes)
        })
    }

    fn push(&mut self, write: Write, bytes: usize) -> anyhow::Result<()> {
        self.queue.push(write);
        self.queued_bytes += bytes + BYTES_PER_WRITE;
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> anyhow::Result<()> {
        match self.queued_bytes >= QUEUE_BYTES[usize::from(self.is_frozen)] {
            true => self.flush(),
            false => Ok(()),
        }
    }

    /// The copy at `link`, or with none the top.
    pub fn find_copy(&self, link: Option<&Link>) -> io::Result<OwnedFd> {
        link.map_or_else(
            || self.disk.root.0.try_clone(),
            |link| self.copies.find(link),
        )
    }

    pub fn find_slot(&self, inode: &Inode) -> io::Result<OwnedFd> {
        find_in(&self.journal.slots, slot(inode).as_ref(), OFlags::empty())
    }

    /// Writes what is queued, once the journal has how to undo it.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        for link in std::mem::take(&mut self.restores) {
            self.note_restore(link.as_ref())?;
        }
        let hashes = std::mem::take(&mut self.known);
        if !hashes.is_empty() {
            self.journal.add(&Step::Known {
                seed: self.index.seed,
                hashes,
            })?;
        }
        if self
            .queue
            .iter()
            .any(|write| matches!(write, Write::Append(..)))
        {
            self.journal.sync()?;
        }
        let mut writer = Writer::default();
        for write in std::mem::take(&mut self.queue) {
            let written = self.write(write, &mut writer);
            written.context("cannot write to the disk underneath")?;
        }
        self.queued_bytes = 0;
        let closed = writer
            .file
            .map_or(Ok(()), |(_, file)| self.disk.close(file));
        closed.context("cannot write to the disk underneath")
    }

    pub fn note_restore(&mut self, link: Option<&Link>) -> anyhow::Result<()> {
        let path = link
            .map(|link| self.index.path_of(link))
            .unwrap_or_default();
        let found = self
            .find_copy(link)
            .with_context(|| format!("cannot find the copy of {path:?}"))?;
        let node = Node::of(&found)?;
        anyhow::ensure!(
            !node.is_locked,
            "{path:?} is immutable or append-only underneath; clear that with `chattr -ia`"
        );
        let (size, attributes) = (node.is_file().then_some(node.size), Attributes::of(&found)?);
        self.journal.add(&Step::Restore(Restore {
            path,
            size,
            attributes,
        }))
    }

    fn write(&mut self, write: Write, writer: &mut Writer) -> io::Result<()> {
        match write {
            Write::Keep { data, offset } => self.journal.keep(&data, offset),
            Write::Append(link, edit) => {
                edit.apply(writer.open(self.disk, link.clone(), || self.copies.find(&link))?)
            }
            Write::Fill(inode, _) if self.refused.contains_key(&slot(&inode)) => Ok(()),
            Write::Fill(inode, edit) => {
                let key = Link {
                    parent: 0,
                    name: OsString::from(slot(&inode)),
                };
                let file = writer.open(self.disk, key, || self.find_slot(&inode))?;
                self.refuse_if_unrepresentable(&inode, edit.apply(file))
            }
            Write::Make {
                inode,
                template,
                like,
            } => {
                let made = template.create(&self.journal.slots, slot(&inode).as_ref());
                if made.is_ok() && template.shape().has_flags() && like != ROOT_INODE {
                    let [top, wanted] =
                        [ROOT_INODE, like].map(|it| writer.flags_of(&self.copies, it));
                    let wanted = wanted?;
                    if wanted != top? {
                        inherit_flags(&self.find_slot(&inode)?, wanted)?;
                    }
                }
                self.refuse_if_unrepresentable(&inode, made)
            }
        }
    }

    /// A new inode that the disk can never hold is left out, and holds up no other.
    pub fn refuse_if_unrepresentable(
        &mut self,
        inode: &Inode,
        outcome: io::Result<()>,
    ) -> io::Result<()> {
        match outcome {
            Err(error) if is_unrepresentable(&error) => {
                _ = self.refused.insert(slot(inode), error.to_string())
            }
            outcome => outcome?,
        }
        Ok(())
    }
}

/// What one flush has open, or has looked up.
#[derive(Default)]
struct Writer {
    /// A slot has 0 for a parent.
    file: Option<(Link, File)>,
    flags: BTreeMap<u32, u32>,
}

impl Writer {
    fn open(
        &mut self,
        disk: &Disk,
        key: Link,
        find: impl Fn() -> io::Result<OwnedFd>,
    ) -> io::Result<&File> {
        let file = match self.file.take() {
            Some((last, file)) if last == key => file,
            last => {
                last.map(|(_, file)| disk.close(file)).transpose()?;
                reopen(&find()?, OFlags::WRONLY)?
            }
        };
        Ok(&self.file.insert((key, file)).1)
    }

    fn flags_of(&mut self, copies: &Copies, directory: u32) -> io::Result<u32> {
        if let Some(&flags) = self.flags.get(&directory) {
            return Ok(flags);
        }
        let flags = inherited_flags(&*copies.directory(directory)?)?;
        Ok(*self.flags.entry(directory).or_insert(flags))
    }
}
