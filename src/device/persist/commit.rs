//! The second half of a sync: working out the steps that turn the old tree into the new.
//!
//! Whatever can fail for a reason of its own, such as an attribute that the disk cannot store, is
//! tried before the commit, so that the steps after it only rename, delete and overwrite.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::fs::OFlags;

use super::damage::{Damage, rescued_path};
use super::index::{Index, Synced};
use super::inode::{self, Attributes, Template};
use super::journal::{Commit, Patch};
use super::staging::{Item, Staging};
use super::tree::{Root, Tree, reopen, split};
use crate::size;

/// More than a directory grows by for one name.
const BYTES_PER_NAME: u64 = 512;
const BYTES_PER_DIRECTORY: u64 = 4096;

impl Staging<'_, '_> {
    /// Stages the rest of `new`, all of whose changed inodes have been read. An inode underneath that
    /// no sync made is somebody else's, and stays unless it is in the way or `all_are_copies`.
    pub fn prepare(
        &mut self,
        new: &Tree,
        all_are_copies: bool,
        damage: Option<&Damage>,
    ) -> anyhow::Result<Commit> {
        let mut commit = Commit {
            removals: self.removals(new, all_are_copies),
            ..Commit::default()
        };
        if let Some(damage) = damage {
            self.spare_what_may_be_lost(new, damage, &mut commit)?;
        }
        for (path, node) in new.iter().filter(|(_, node)| node.is_directory()) {
            let copy = if self.old.get(path).is_some_and(|old| old.is_directory()) {
                let present = Attributes::of(&self.disk.find(path)?)?;
                if !self.item(node.id)?.attributes.is_like(&present) {
                    self.will_change(path);
                }
                path.clone()
            } else {
                self.stage(Template::DIRECTORY)
            };
            self.item(node.id)?.path = copy;
        }
        self.flush()?;
        let mut finished = BTreeSet::new();
        for (path, node) in new {
            let is_first = finished.insert(node.id);
            let item = self.items.get_mut(&node.id);
            let copy = match item {
                Some(item) if is_first => {
                    let done = finish(self.disk, path, item, &mut commit);
                    done.with_context(|| format!("cannot write {path:?}"))?;
                    item.path.clone()
                }
                Some(item) => item.path.clone(),
                None => self
                    .old_copy(node.id)
                    .context("a file was not read")?
                    .into(),
            };
            let staged = match self.old.get(&copy) {
                Some(old) if self.old.get(path).is_some_and(|there| there.id == old.id) => continue,
                None if is_first => copy,
                _ => {
                    let name = self.new_name();
                    let linked = inode::link(self.disk, &copy, &name);
                    linked.with_context(|| format!("cannot make a link for {path:?}"))?;
                    name
                }
            };
            commit.renames.push((staged, path.clone()));
        }
        self.restore_directories(new, &mut commit)?;
        Ok(commit)
    }

    /// What is in a directory comes before that.
    fn removals(&self, new: &Tree, all_are_copies: bool) -> Vec<(OsString, bool)> {
        let (copies, mut removed) = (self.index.copies(), BTreeSet::<&OsStr>::new());
        for (path, old) in self.old {
            let goes = match new.get(path) {
                // A rename replaces anything but a directory.
                Some(new) => new.is_directory() != old.is_directory(),
                None => {
                    all_are_copies || copies.contains(&old.id) || removed.contains(split(path).0)
                }
            };
            if goes {
                removed.insert(path);
            }
        }
        let with_kind = |path: &OsStr| (path.into(), self.old[path].is_directory());
        removed.into_iter().rev().map(with_kind).collect()
    }

    /// Takes out of the removals what the `damage` may have hidden or lost.
    fn spare_what_may_be_lost(
        &mut self,
        new: &Tree,
        damage: &Damage,
        commit: &mut Commit,
    ) -> anyhow::Result<()> {
        commit.removals.retain(|(path, _)| !damage.hides(path));
        if !damage.is_new {
            return Ok(());
        }
        // A copy whose file is still there under another name is not lost.
        let copies = new
            .values()
            .filter(|node| !self.suspects.contains(&node.id))
            .filter_map(|node| self.index.inodes.get(&node.id));
        let in_use = BTreeSet::from_iter(copies.map(|synced| synced.copy));
        let is_in_the_way = |path: &OsStr| {
            let mut ancestors = Path::new(path).ancestors().map(Path::as_os_str);
            ancestors.any(|it| new.get(it).is_some_and(|node| !node.is_directory()))
        };
        commit
            .removals
            .retain(|(path, is_directory)| !is_directory || is_in_the_way(path));
        let replaced = new
            .keys()
            .filter(|&path| self.old.get(path).is_some_and(|old| old.is_file()));
        let removed = commit
            .removals
            .iter()
            .filter(|(_, is_directory)| !is_directory);
        for path in BTreeSet::from_iter(replaced.chain(removed.map(|(path, _)| path))) {
            if !is_in_the_way(split(path).0) && !in_use.contains(&self.old[path].id) {
                let staged = self.new_name();
                let linked = inode::link(self.disk, path, &staged);
                linked.with_context(|| format!("cannot keep the copy of {path:?}"))?;
                commit.renames.push((staged, rescued_path(path)));
            }
        }
        Ok(())
    }

    /// The commit changes the times of the directories that it works in, and may need room there.
    fn restore_directories(&mut self, new: &Tree, commit: &mut Commit) -> anyhow::Result<()> {
        let removed = commit.removals.iter().map(|(path, _)| path);
        let made = commit.renames.iter().map(|(_, path)| path);
        let parents = removed.chain(made.clone()).map(|path| split(path).0);
        let grown = BTreeSet::from_iter(made.clone().map(|path| split(path).0));
        for path in BTreeSet::from_iter(parents.chain(made.map(|path| &**path))) {
            if let Some(node) = new.get(path).filter(|node| node.is_directory()) {
                let attributes = self.item(node.id)?.attributes.clone();
                commit.attributes.push((path.into(), attributes));
            }
        }
        // Overwriting takes room too, in a hole or on a file system that copies on write.
        let edits = commit.patches.iter().flat_map(|patch| &patch.edits);
        let needed = edits
            .filter(|(_, source)| source.is_some())
            .map(|(range, _)| range.end - range.start)
            .sum::<u64>()
            + commit.renames.len() as u64 * BYTES_PER_NAME
            + grown.len() as u64 * BYTES_PER_DIRECTORY;
        let space = rustix::fs::fstatvfs(&self.disk.0)?;
        ensure!(
            space.f_blocks == 0 || space.f_bfree * space.f_frsize >= needed,
            "the disk underneath is full: it needs {} free to finish",
            size::format(needed)
        );
        Ok(())
    }

    /// The index once the commit is done.
    pub fn into_index(mut self, new: &Tree) -> anyhow::Result<Index> {
        let mut index = Index {
            seed: self.index.seed,
            ..Index::default()
        };
        let copies = self.disk.scan()?;
        for (path, node) in new {
            let read = self.items.remove(&node.id).map(|item| item.contents);
            let earlier = self.index.inodes.remove(&node.id);
            // Both are gone at an inode's second name.
            let Some(contents) = read.or(earlier.map(|synced| synced.contents)) else {
                continue;
            };
            let copy = copies.get(path);
            let copy =
                copy.with_context(|| format!("{path:?} is gone from the disk underneath"))?;
            let synced = Synced {
                changed: node.changed,
                copy: copy.id,
                copy_changed: copy.changed,
                contents,
            };
            index.inodes.insert(node.id, synced);
        }
        Ok(index)
    }
}

/// Gives a copy its size and attributes, as far as that can be undone.
fn finish(disk: &Root, path: &OsStr, item: &mut Item, commit: &mut Commit) -> anyhow::Result<()> {
    let (found, size) = (disk.find(&item.path)?, item.node.size);
    if item.node.is_file() {
        let for_now = size.max(item.old_size.unwrap_or(0));
        let is_patched = !item.patches.is_empty() || for_now != size;
        // Opening also shows that a patch will be allowed: a program that runs is not writable.
        if is_patched || rustix::fs::fstat(&found)?.st_size as u64 != for_now {
            reopen(&found, OFlags::WRONLY)?.set_len(for_now)?;
        }
        item.contents.truncate(size);
        if is_patched {
            commit.patches.push(Patch {
                path: path.into(),
                edits: std::mem::take(&mut item.patches),
                size,
            });
            let attributes = item.attributes.clone();
            commit.attributes.push((path.into(), attributes));
        }
    }
    Ok(item.attributes.apply(&found)?)
}
