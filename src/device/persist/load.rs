//! Filling a new disk with the files of the directory that it will cover.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;

use anyhow::Context;
use rustix::fs::OFlags;

use super::contents::Contents;
use super::freeze::wait_for_tick;
use super::index::{Index, Synced};
use super::inode::{self, Attributes, Template};
use super::tree::{Node, Root, Tree, reopen};

/// A step that finds no room this often will find none.
const TRIES: usize = 4;

pub struct Loader<'a> {
    pub disk: &'a Root,
    pub ram: &'a Root,
    /// Has what is written compressed, and the free space counted anew.
    pub make_room: &'a dyn Fn() -> anyhow::Result<()>,
}

impl Loader<'_> {
    pub fn load(&self, tree: &Tree) -> anyhow::Result<Index> {
        let seed = fastrand::u64(..);
        let (mut first_paths, mut contents) = (BTreeMap::new(), BTreeMap::new());
        for (path, node) in tree.iter().skip(1) {
            let first = *first_paths.entry(node.id).or_insert(path);
            let copied = match first == path {
                true => self.copy(path, node, seed).map(Some),
                false => self
                    .retrying(|| inode::link(self.ram, first, path))
                    .map(|()| None),
            };
            let copied = copied.with_context(|| format!("cannot copy {path:?}"))?;
            contents.extend(copied.map(|copied| (path, copied)));
        }
        // Last, so that no file inherits a default ACL and no directory's time changes again.
        for path in tree.keys() {
            let copy = || Attributes::of(&self.disk.find(path)?)?.apply(&self.ram.find(path)?);
            self.retrying(copy)
                .with_context(|| format!("cannot copy the attributes of {path:?}"))?;
        }
        rustix::fs::syncfs(&self.ram.0).context("the disk in RAM gave an error")?;
        let mut inodes = BTreeMap::new();
        for (path, copy) in tree {
            let node = Node::of(self.ram.find(path)?)?;
            inodes.entry(node.id).or_insert_with(|| Synced {
                changed: node.changed,
                copy: copy.id,
                copy_changed: copy.changed,
                contents: contents.remove(path).unwrap_or_default(),
            });
        }
        wait_for_tick();
        Ok(Index { seed, inodes })
    }

    fn copy(&self, path: &OsStr, node: &Node, seed: u64) -> anyhow::Result<Contents> {
        let (found, mut contents) = (self.disk.find(path)?, Contents::default());
        let template = Template::of(&found, node)?;
        self.retrying(|| template.create(self.ram, path))?;
        if node.is_file() {
            let file = reopen(&found, OFlags::RDONLY)?;
            let copy = self.ram.file(path, OFlags::WRONLY)?;
            contents.update(&file, node.size, seed, |edit| {
                self.retrying(|| edit.apply(&copy))
            })?;
            copy.set_len(node.size)?;
        }
        Ok(contents)
    }

    /// Data counts in full until it is compressed, so a disk that seems full may not be.
    fn retrying(&self, step: impl Fn() -> io::Result<()>) -> anyhow::Result<()> {
        for _ in 0..TRIES {
            match step() {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => (self.make_room)()?,
                done => return Ok(done?),
            }
        }
        Ok(step()?)
    }
}
