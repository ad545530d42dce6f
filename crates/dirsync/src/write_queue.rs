//! Queues the writes that a sync makes underneath before its commit, until the journal says how to undo them.
//!
//! Batching lets one flush of the journal cover many writes. A write goes to one of three places:
//!
//! - An existing *copy*, which is the file underneath that corresponds to an inode in RAM.
//! - A new copy in its *slot*, which is a temporary name in the journal's directory.
//! - The file that holds the data of *patches*, which are the overwrites that wait for the commit.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::Context;
use denseram_linux::inode_table::{Inode, ROOT_INODE};
use rustix::fs::OFlags;

use super::contents::Edit;
use super::index::{Index, Link};
use super::inode::{Attributes, Template, is_unrepresentable};
use super::journal::Journal;
use super::steps::{Restore, Step};
use super::tree::{Node, find_in, reopen};
use super::underneath::{Copies, Disk, inherit_flags, inherited_flags};

/// The queue is flushed at this many bytes. The first limit is the usual one. The second applies while the
/// file system is frozen, because its writers should not have to wait for the disk underneath.
const QUEUE_BYTES: [usize; 2] = [2 << 20, 16 << 20];
/// About how many bytes of memory a queued write takes besides its data.
const BYTES_PER_WRITE: usize = 256;

/// The name of the slot for an inode's new copy, or for its copy while that is being moved.
pub fn slot(inode: &Inode) -> String {
    format!("{}-{}", inode.number, inode.generation)
}

/// A write that is still in memory.
pub enum QueuedWrite {
    /// Creates an empty copy in the inode's slot, with the flags that the copy of the directory `flags_from`
    /// passes on.
    Create {
        inode: Inode,
        template: Template,
        flags_from: u32,
    },
    /// Writes to the new copy in the inode's slot.
    Fill(Inode, Edit),
    /// Writes past the old end of an existing copy.
    Append(Link, Edit),
    /// Stores a patch's data at `offset` in the patch file.
    PatchData { data: Vec<u8>, offset: u64 },
}

pub struct WriteQueue<'a, 'j> {
    pub disk: &'a Disk,
    pub copies: Copies<'a>,
    pub journal: &'a mut Journal<'j>,
    /// The slots of the new inodes that the disk can never hold, each with the error's text.
    pub refused: BTreeMap<String, String>,
    /// True while the file system in RAM is frozen, so that its writers are waiting for this sync.
    pub is_frozen: bool,
    writes: Vec<QueuedWrite>,
    queued_bytes: usize,
    /// The existing copies whose size and attributes the next flush records in the journal. `None` is the
    /// top.
    restores: Vec<Option<Link>>,
    /// The hashes of the blocks that the queued writes replace or add.
    known: Vec<u64>,
}

impl<'a, 'j> WriteQueue<'a, 'j> {
    pub fn new(disk: &'a Disk, index: &'a Index, journal: &'a mut Journal<'j>) -> Self {
        Self {
            disk,
            copies: Copies::new(disk, index),
            journal,
            refused: BTreeMap::new(),
            is_frozen: false,
            writes: Vec::new(),
            queued_bytes: 0,
            restores: Vec::new(),
            known: Vec::new(),
        }
    }

    /// Makes the next flush record the size and attributes of the copy at `link`, before that copy changes.
    pub fn add_restore(&mut self, link: Option<Link>) {
        self.restores.push(link);
        self.queued_bytes += BYTES_PER_WRITE;
    }

    /// Makes the next flush record these block hashes in a [`Step::KnownBlocks`].
    pub fn add_known(&mut self, hashes: Vec<u64>) {
        self.queued_bytes += hashes.len() * size_of::<u64>();
        self.known.extend(hashes);
    }

    /// Queues a write that has `bytes` bytes of data, and flushes the queue if it is full.
    pub fn push(&mut self, write: QueuedWrite, bytes: usize) -> anyhow::Result<()> {
        self.writes.push(write);
        self.queued_bytes += bytes + BYTES_PER_WRITE;
        self.flush_if_full()
    }

    pub fn flush_if_full(&mut self) -> anyhow::Result<()> {
        match self.queued_bytes >= QUEUE_BYTES[usize::from(self.is_frozen)] {
            true => self.flush(),
            false => Ok(()),
        }
    }

    /// Opens the copy at `link` with `O_PATH`. If `link` is `None`, returns the top directory.
    pub fn find_copy(&self, link: Option<&Link>) -> io::Result<OwnedFd> {
        link.map_or_else(
            || self.disk.root.0.try_clone(),
            |link| self.copies.find(link),
        )
    }

    /// Opens the new copy in the inode's slot with `O_PATH`.
    pub fn find_slot(&self, inode: &Inode) -> io::Result<OwnedFd> {
        find_in(&self.journal.slots, slot(inode).as_ref(), OFlags::empty())
    }

    /// Adds the undo steps to the journal, and then makes the queued writes.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        for link in std::mem::take(&mut self.restores) {
            self.note_restore(link.as_ref())?;
        }
        let hashes = std::mem::take(&mut self.known);
        if !hashes.is_empty() {
            self.journal.add(&Step::KnownBlocks {
                seed: self.copies.index.seed,
                hashes,
            })?;
        }
        // Only an append changes the visible tree, so only an append must wait until its undo step is on
        // disk.
        if self
            .writes
            .iter()
            .any(|write| matches!(write, QueuedWrite::Append(..)))
        {
            self.journal.sync()?;
        }
        let mut cache = FlushCache::default();
        for write in std::mem::take(&mut self.writes) {
            let written = self.write(write, &mut cache);
            written.context("cannot write to the disk underneath")?;
        }
        self.queued_bytes = 0;
        let closed = cache.file.map_or(Ok(()), |(_, file)| self.disk.close(file));
        closed.context("cannot write to the disk underneath")
    }

    /// Adds the step that restores the present size and attributes of the copy at `link`.
    pub fn note_restore(&mut self, link: Option<&Link>) -> anyhow::Result<()> {
        let path = link
            .map(|link| self.copies.index.path_of(link))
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

    fn write(&mut self, write: QueuedWrite, cache: &mut FlushCache) -> io::Result<()> {
        match write {
            QueuedWrite::PatchData { data, offset } => self.journal.store_patch_data(&data, offset),
            QueuedWrite::Append(link, edit) => {
                edit.apply(cache.open(self.disk, link.clone(), || self.copies.find(&link))?)
            }
            QueuedWrite::Fill(inode, _) if self.refused.contains_key(&slot(&inode)) => Ok(()),
            QueuedWrite::Fill(inode, edit) => {
                let key = Link {
                    parent: 0,
                    name: OsString::from(slot(&inode)),
                };
                let file = cache.open(self.disk, key, || self.find_slot(&inode))?;
                self.refuse_if_unrepresentable(&inode, edit.apply(file))
            }
            QueuedWrite::Create {
                inode,
                template,
                flags_from,
            } => {
                match template.create(&self.journal.slots, slot(&inode).as_ref()) {
                    Err(error) if template.is_refused(&error) => {
                        self.refused.insert(slot(&inode), error.to_string());
                        return Ok(());
                    }
                    made => made?,
                }
                // The slot has inherited the top's flags, through the journal's directory. The real parent's
                // may differ.
                if template.shape().has_flags() && flags_from != ROOT_INODE {
                    let [top, wanted] =
                        [ROOT_INODE, flags_from].map(|it| cache.flags_of(&self.copies, it));
                    let wanted = wanted?;
                    if wanted != top? {
                        inherit_flags(&self.find_slot(&inode)?, wanted)?;
                    }
                }
                Ok(())
            }
        }
    }

    /// Passes on `outcome`, unless its error means that the disk can never hold this new inode. The inode is
    /// then added to `refused`, so that it is left out and the rest of the sync goes on.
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

/// What one flush remembers from one write to the next.
#[derive(Default)]
struct FlushCache {
    /// The file that was written last, and its name. For a slot, the name's `parent` is 0.
    file: Option<(Link, File)>,
    /// The `chattr` flags that each directory's copy passes on, by inode number.
    flags: BTreeMap<u32, u32>,
}

impl FlushCache {
    /// Returns the open file named `key`. If that is not the last one used, closes the last one and calls
    /// `find`.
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
