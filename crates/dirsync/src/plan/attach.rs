//! Plans the steps that bring entries into the tree underneath, and gives copies their sizes and attributes.
//!
//! A *copy* is the entry underneath that corresponds to an inode in RAM. A new copy waits in a *slot*, a
//! temporary name in the journal's directory. To *attach* it is to move it from there into the tree, which
//! happens after the commit. So does a *patch*, which overwrites or cuts off bytes that a copy already has.
//!
//! A directory is *placed* if it is new or has moved, and *listed* if this sync has read it.

use std::os::fd::OwnedFd;

use anyhow::Context;
use denseram_linux::inode_table::Inode;
use rustix::fs::{AtFlags, OFlags, linkat, renameat};

use super::{BYTES_PER_DIRECTORY, BYTES_PER_NAME, Plan};
use crate::contents::Contents;
use crate::index::Link;
use crate::inode::Attributes;
use crate::staging::{Capture, CopyKind};
use crate::steps::{Patch, Step};
use crate::table::Row;
use crate::tree::{Node, reopen};
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    /// Adds the step that moves the entry in `slot` to `link` after the commit.
    fn attach(&mut self, slot: String, link: &Link) -> anyhow::Result<()> {
        let is_first = self.changed.insert(link.parent);
        self.needed_bytes += BYTES_PER_NAME + u64::from(is_first) * BYTES_PER_DIRECTORY;
        let path = self.path_of(link);
        self.staging.queue.journal.add(&Step::Attach { slot, path })
    }

    /// The placed directories, with parents before their children.
    fn placed_from_top(&self) -> Vec<u32> {
        let mut numbers = Vec::from_iter(self.placed.keys().copied());
        numbers.sort_by_cached_key(|&number| self.depth(number));
        numbers
    }

    /// True if a placed directory and its parent are both new. The directory then needs no step: it moves
    /// into its parent before the commit, while the parent is still in a slot.
    fn is_nested(&self, number: u32) -> bool {
        [number, self.placed[&number].parent]
            .iter()
            .all(|it| self.listed.get(it) == Some(&false))
    }

    pub(super) fn attach_directories(&mut self) -> anyhow::Result<()> {
        for number in self.placed_from_top() {
            if let Some(inode) = self.now.get(number).filter(|_| !self.is_nested(number)) {
                self.attach(slot(inode), &self.placed[&number].clone())?;
            }
        }
        Ok(())
    }

    /// Gives everything except directories its added names, its size and its attributes.
    pub(super) fn attach_files(&mut self) -> anyhow::Result<()> {
        for inode in self.now.0.iter().filter(|inode| !inode.is_directory()) {
            let (capture, added) = (
                self.staging.capture(inode)?,
                self.added_for(inode.number).to_vec(),
            );
            if capture.is_none() && added.is_empty() {
                continue;
            }
            let synced = self
                .staging
                .index
                .table
                .get(inode.number)?
                .filter(|row| self.reuses_copy(&row.inode));
            let Some(first) = self
                .links_of(inode.number, synced.as_ref())?
                .into_iter()
                .next()
            else {
                continue;
            };
            let old = synced.and_then(|row| row.value.links.into_iter().next());
            let mut write = || {
                // `count` is how many added names follow this one. Each name becomes a hard link, except that
                // a new copy moves from its slot to the last name.
                for (count, added) in (1..)
                    .zip(&added)
                    .map(|(count, it)| (added.len() - count, it))
                {
                    if old.is_some() || count > 0 {
                        self.add_link(inode, old.as_ref(), &self.link(added)?)?;
                    }
                }
                // Do this after making the links. On an overlay, making a link copies the file to the upper
                // layer.
                if let Some(capture) = &capture {
                    self.finish_file(capture, &first)?;
                }
                match added.last().filter(|_| old.is_none()) {
                    Some(last) => self.move_in(slot(inode), &self.link(last)?),
                    None => Ok(()),
                }
            };
            write().with_context(|| format!("cannot write {:?}", self.path_of(&first)))?;
        }
        Ok(())
    }

    /// Gives a copy the further name `link`, as a hard link in a new slot. The copy is at `old`, or in the
    /// inode's own slot if `old` is `None`.
    fn add_link(&mut self, inode: &Inode, old: Option<&Link>, link: &Link) -> anyhow::Result<()> {
        let (new, slots) = (self.new_slot(), &self.staging.queue.journal.slots);
        match old {
            Some(old) => linkat(
                &*self.staging.queue.copies.directory(old.parent)?,
                &old.name,
                slots,
                &new,
                AtFlags::empty(),
            )?,
            None => linkat(slots, slot(inode), slots, &new, AtFlags::empty())?,
        }
        self.move_in(new, link)
    }

    /// Moves the entry in `slot` to `link`. If the parent is already in the tree, the move is a step after
    /// the commit. A new parent is still in its own slot, where nobody sees it, so the entry moves at once.
    fn move_in(&mut self, slot: String, link: &Link) -> anyhow::Result<()> {
        if self.listed[&link.parent] {
            return self.attach(slot, link);
        }
        Ok(renameat(
            &self.staging.queue.journal.slots,
            slot,
            &*self.open_listed(link.parent)?,
            &link.name,
        )?)
    }

    /// Gives a copy its attributes and lengthens it, both of which can be undone. Overwriting and shortening
    /// become a patch. `link` is the copy's name in the new tree.
    fn finish_file(&mut self, row: &Row<Capture>, link: &Link) -> anyhow::Result<()> {
        let capture = &row.value;
        let CopyKind::Existing {
            link: old,
            old_size,
            patches,
            ..
        } = &capture.copy
        else {
            return self.apply(
                &capture.attributes,
                &self.staging.queue.find_slot(&row.inode)?,
                Some(link),
            );
        };
        let found = self.staging.queue.find_copy(old.as_ref())?;
        if capture.shape.is_file() {
            let size_until_commit = capture.size.max(*old_size);
            let is_patched = !patches.is_empty() || size_until_commit != capture.size;
            // Opening the file also proves that the patch will be allowed. A running program, for one, cannot
            // be opened for writing.
            if is_patched || Node::of(&found)?.size != size_until_commit {
                reopen(&found, OFlags::WRONLY)?.set_len(size_until_commit)?;
            }
            if is_patched {
                let (path, seed) = (self.path_of(link), self.staging.index.seed);
                // These are the blocks that the patch cuts off. Recovery must recognise them as ours.
                let hashes =
                    Contents::decode(&self.staging.captures.tail(row)?)?.hashes_from(capture.size);
                let journal = &mut self.staging.queue.journal;
                journal.add(&Step::KnownBlocks { seed, hashes })?;
                journal.add(&Step::Patch(Patch {
                    path: path.clone(),
                    edits: patches.clone(),
                    size: capture.size,
                }))?;
                journal.add(&Step::Attributes {
                    path,
                    attributes: capture.attributes.clone(),
                })?;
            }
        }
        self.apply(&capture.attributes, &found, Some(link))
    }

    /// Sets the attributes of the copy `found`, and warns of each extended attribute that the disk cannot
    /// store. `link` is only for the warning.
    fn apply(
        &mut self,
        attributes: &Attributes,
        found: &OwnedFd,
        link: Option<&Link>,
    ) -> anyhow::Result<()> {
        for why in attributes.apply(found)? {
            let path = link.map(|link| self.path_of(link)).unwrap_or_default();
            self.notes
                .add(format!("{path:?} is stored underneath without {why}"));
        }
        Ok(())
    }

    /// Sets the attributes of the listed directories, and moves nested new directories into their parents.
    ///
    /// This comes last and goes from the bottom up, because moving an entry in or out changes a directory's
    /// times.
    pub(super) fn finish_directories(&mut self) -> anyhow::Result<()> {
        let mut numbers = self.placed_from_top();
        numbers.extend(
            self.listed
                .keys()
                .filter(|number| !self.placed.contains_key(number)),
        );
        for number in numbers.into_iter().rev() {
            let Some(row) = self
                .capture(number)?
                .filter(|_| self.listed.contains_key(&number) && self.depth(number).is_some())
            else {
                continue;
            };
            let (attributes, link) = (row.value.attributes, self.link_of(number).cloned());
            let mut finish = || {
                self.apply(&attributes, &*self.open_listed(number)?, link.as_ref())?;
                match &link {
                    Some(link) if self.placed.contains_key(&number) && self.is_nested(number) => {
                        self.move_in(slot(&row.inode), link)
                    }
                    _ => Ok(()),
                }
            };
            finish()
                .with_context(|| format!("cannot write {:?}", self.path_of_directory(number)))?;
            // A placed directory needs this too, because f2fs changes the mtime of a directory that moves.
            if self.changed.contains(&number) || self.placed.contains_key(&number) {
                let path = self.path_of_directory(number);
                self.staging
                    .queue
                    .journal
                    .add(&Step::Attributes { path, attributes })?;
            }
        }
        Ok(())
    }
}
