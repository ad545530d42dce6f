//! The first half of a sync: reading the inodes that changed, and writing to the directory
//! underneath what can be undone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;

use anyhow::Context;
use rustix::fs::OFlags;

use super::contents::{Contents, Edit};
use super::index::Index;
use super::inode::{Attributes, Template};
use super::journal::{Journal, Record, Undo};
use super::tree::{Id, Node, Root, Tree, is_absent, reopen};

/// Edits wait in RAM up to this size, so that writers do not wait for the disk underneath.
const QUEUE_BYTES: usize = 32 << 20;

/// An inode in RAM as this sync last read it, and its copy.
pub struct Item {
    pub node: Node,
    pub attributes: Attributes,
    pub contents: Contents,
    /// Where the copy is until the commit.
    pub path: OsString,
    /// The size of a copy that was there before. Its bytes stay as they are until the commit.
    pub old_size: Option<u64>,
    pub patches: Vec<(Range<u64>, Option<u64>)>,
}

pub struct Staging<'a, 'j> {
    pub disk: &'a Root,
    pub journal: &'a mut Journal<'j>,
    pub index: &'a mut Index,
    /// The directory underneath as the sync found it, and a name for each of its inodes.
    pub old: &'a Tree,
    old_paths: BTreeMap<Id, &'a OsStr>,
    pub items: BTreeMap<Id, Item>,
    /// The files in RAM that may have been damaged, and so must not change their copies.
    pub suspects: BTreeSet<Id>,
    /// The bytes of files that the sync carries over.
    pub bytes: u64,
    /// What is not yet on the disk, in the order to write it.
    undo: Vec<OsString>,
    new: Vec<(OsString, Template)>,
    edits: Vec<(Id, Edit)>,
    queued_bytes: usize,
    names: u64,
}

impl<'a, 'j> Staging<'a, 'j> {
    pub fn new(
        disk: &'a Root,
        journal: &'a mut Journal<'j>,
        index: &'a mut Index,
        old: &'a Tree,
    ) -> anyhow::Result<Self> {
        let old_paths = BTreeMap::from_iter(old.iter().map(|(path, node)| (node.id, &**path)));
        // Hashes hold only for a copy that nobody has touched, as undoing a sync does.
        for synced in index.inodes.values_mut() {
            if let Some(&path) = old_paths.get(&synced.copy)
                && old[path].is_file()
                && old[path].changed != synced.copy_changed
            {
                (synced.contents, synced.copy_changed) = (Contents::default(), old[path].changed);
                let mut read = || {
                    let (file, size) = (disk.file(path, OFlags::RDONLY)?, old[path].size);
                    synced.contents.update(&file, size, index.seed, |_| Ok(()))
                };
                read().with_context(|| format!("cannot read the copy of {path:?}"))?;
            }
        }
        Ok(Self {
            disk,
            journal,
            index,
            old,
            old_paths,
            items: BTreeMap::new(),
            suspects: BTreeSet::new(),
            bytes: 0,
            undo: Vec::new(),
            new: Vec::new(),
            edits: Vec::new(),
            queued_bytes: 0,
            names: 0,
        })
    }

    /// Where the last sync's copy of an inode is.
    pub fn old_copy(&self, id: Id) -> Option<&'a OsStr> {
        let synced = self
            .index
            .inodes
            .get(&id)
            .filter(|_| !self.suspects.contains(&id))?;
        self.old_paths.get(&synced.copy).copied()
    }

    /// After damage: notes each file that no longer starts with its copy's bytes, whatever its ctime.
    pub fn find_suspects(&mut self, ram: &Root, tree: &Tree) -> anyhow::Result<()> {
        for (path, node) in tree.iter().filter(|(_, node)| node.is_file()) {
            let Some(copy) = self.old_copy(node.id) else {
                continue;
            };
            let (old_size, seed) = (self.old[copy].size, self.index.seed);
            let mut contents = self.index.inodes[&node.id].contents.clone();
            let mut is_suspect = node.size < old_size;
            contents.update(&ram.file(path, OFlags::RDONLY)?, node.size, seed, |edit| {
                is_suspect |= edit.range.start < old_size;
                Ok(())
            })?;
            self.suspects.extend(is_suspect.then_some(node.id));
        }
        Ok(())
    }

    /// Whether an inode must be read.
    pub fn lacks(&self, node: &Node) -> bool {
        if let Some(item) = self.items.get(&node.id) {
            return item.node.changed != node.changed;
        }
        // A directory is matched by its path, and read every time.
        node.is_directory() || !self.index.has(node) || self.old_copy(node.id).is_none()
    }

    /// Reads an inode that was `node` while the file system was frozen. If it has changed since,
    /// its ctime tells the next pass so.
    pub fn read(&mut self, ram: &Root, path: &OsStr, node: &Node) -> anyhow::Result<()> {
        let found = match ram.find(path) {
            Err(error) if is_absent(&error) => return Ok(()),
            found => found?,
        };
        if Node::of(&found)?.id != node.id {
            return Ok(());
        }
        let attributes = Attributes::of(&found)?;
        if !self.items.contains_key(&node.id) {
            let mut item = Item {
                node: *node,
                attributes: attributes.clone(),
                contents: Contents::default(),
                path: OsString::new(),
                old_size: None,
                patches: Vec::new(),
            };
            let old = self.old_copy(node.id).filter(|_| !node.is_directory());
            if let Some((path, synced)) = old.zip(self.index.inodes.get_mut(&node.id)) {
                item.contents = std::mem::take(&mut synced.contents);
                (item.path, item.old_size) = (path.into(), Some(self.old[path].size));
                self.will_change(path);
            } else if !node.is_directory() {
                item.path = self.stage(Template::of(&found, node)?);
            }
            self.items.insert(node.id, item);
        }
        let mut contents = std::mem::take(&mut self.item(node.id)?.contents);
        if node.is_file() {
            let (file, seed) = (reopen(&found, OFlags::RDONLY)?, self.index.seed);
            contents.update(&file, node.size, seed, |edit| self.queue(node.id, edit))?;
        }
        let item = self.item(node.id)?;
        (item.node, item.attributes, item.contents) = (*node, attributes, contents);
        Ok(())
    }

    pub fn item(&mut self, id: Id) -> anyhow::Result<&mut Item> {
        self.items.get_mut(&id).context("a file was not read")
    }

    /// A free name beside the journal.
    pub fn new_name(&mut self) -> OsString {
        self.names += 1;
        Journal::beside(self.names)
    }

    /// Has the next flush make an inode, and returns its path.
    pub fn stage(&mut self, template: Template) -> OsString {
        let path = self.new_name();
        self.new.push((path.clone(), template));
        path
    }

    /// Has the next flush record how to restore an inode underneath.
    pub fn will_change(&mut self, path: &OsStr) {
        self.undo.push(path.into());
    }

    fn queue(&mut self, id: Id, edit: Edit) -> anyhow::Result<()> {
        let bytes = edit.data.as_ref().map_or(0, Vec::len);
        self.bytes += bytes as u64;
        self.queued_bytes += bytes + size_of::<(Id, Edit)>();
        self.edits.push((id, edit));
        if self.queued_bytes >= QUEUE_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes what is queued.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        let record = |path: OsString| {
            let node = self.old[&path];
            anyhow::Ok(Undo {
                attributes: Attributes::of(&self.disk.find(&path)?)?,
                size: node.is_file().then_some(node.size),
                path,
            })
        };
        let undo: Vec<_> = self.undo.drain(..).map(record).collect::<Result<_, _>>()?;
        if !undo.is_empty() {
            self.journal.write(&Record::Undo(undo))?;
        }
        for (path, template) in self.new.drain(..) {
            let made = template.create(self.disk, &path);
            made.context("cannot write to the disk underneath")?;
        }
        let mut open = None;
        for (id, edit) in std::mem::take(&mut self.edits) {
            let item = self.items.get_mut(&id).context("a file was not read")?;
            let write = || {
                let (old, new) = edit.split(item.old_size.unwrap_or(0));
                if let Some(Edit { range, data }) = old {
                    let kept = data.map(|data| self.journal.keep(&data)).transpose()?;
                    item.patches.push((range, kept));
                }
                let Some(new) = new else { return Ok(()) };
                let file = match open.take() {
                    Some((last, file)) if last == id => file,
                    _ => self.disk.file(&item.path, OFlags::WRONLY)?,
                };
                new.apply(&open.insert((id, file)).1)
            };
            write().context("cannot write to the disk underneath")?;
        }
        self.queued_bytes = 0;
        Ok(())
    }
}
