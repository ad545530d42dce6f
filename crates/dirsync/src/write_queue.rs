//! The writes that a sync makes to the directory underneath before its commit. They wait in memory
//! until the journal says how to undo them.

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

/// Writes wait in memory up to this size: much while writers are held, since they must not wait for
/// the disk underneath, and little otherwise.
const QUEUE_BYTES: [usize; 2] = [2 << 20, 16 << 20];
/// About what a queued write costs besides its data.
const BYTES_PER_WRITE: usize = 256;

pub fn slot(inode: &Inode) -> String {
    format!("{}-{}", inode.number, inode.generation)
}

/// What is not yet on the disk.
pub enum Write {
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

pub struct WriteQueue<'a, 'j> {
    pub disk: &'a Disk,
    pub copies: Copies<'a>,
    pub journal: &'a mut Journal<'j>,
    /// The slots that the disk cannot fill, each with the reason.
    pub refused: BTreeMap<String, String>,
    /// Whether writers are waiting for this sync.
    pub is_frozen: bool,
    writes: Vec<Write>,
    queued_bytes: usize,
    /// The copies that the queued writes change for the first time.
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

    /// Has the next flush record the size and attributes of the copy at `link`, before it changes.
    pub fn add_restore(&mut self, link: Option<Link>) {
        self.restores.push(link);
        self.queued_bytes += BYTES_PER_WRITE;
    }

    pub fn add_known(&mut self, hashes: Vec<u64>) {
        self.queued_bytes += hashes.len() * size_of::<u64>();
        self.known.extend(hashes);
    }

    pub fn push(&mut self, write: Write, bytes: usize) -> anyhow::Result<()> {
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
                seed: self.copies.index.seed,
                hashes,
            })?;
        }
        if self
            .writes
            .iter()
            .any(|write| matches!(write, Write::Append(..)))
        {
            self.journal.sync()?;
        }
        let mut writer = Writer::default();
        for write in std::mem::take(&mut self.writes) {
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
