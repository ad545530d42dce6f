//! The steps that bring entries into the tree, and give copies their sizes and attributes.

use std::os::fd::OwnedFd;

use anyhow::Context;
use denseram_linux::inode_table::Inode;
use rustix::fs::{AtFlags, OFlags, linkat, renameat};

use super::{BYTES_PER_DIRECTORY, BYTES_PER_NAME, Plan};
use crate::contents::Contents;
use crate::index::Link;
use crate::inode::Attributes;
use crate::staging::{Copy, Item};
use crate::steps::{Patch, Step};
use crate::table::Row;
use crate::tree::{Node, reopen};
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    fn attach(&mut self, slot: String, link: &Link) -> anyhow::Result<()> {
        let is_first = self.changed.insert(link.parent);
        self.needed_bytes += BYTES_PER_NAME + u64::from(is_first) * BYTES_PER_DIRECTORY;
        let path = self.path_of(link);
        self.staging.queue.journal.add(&Step::Attach { slot, path })
    }

    /// The placed directories, each after those above it.
    fn placed_from_top(&self) -> Vec<u32> {
        let mut numbers = Vec::from_iter(self.placed.keys().copied());
        numbers.sort_by_cached_key(|&number| self.depth(number));
        numbers
    }

    /// Whether a placed directory is new, and in a new one. It then goes there before the commit.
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

    pub(super) fn attach_files(&mut self) -> anyhow::Result<()> {
        for inode in self.now.0.iter().filter(|inode| !inode.is_directory()) {
            let (item, added) = (
                self.staging.item(inode)?,
                self.added_for(inode.number).to_vec(),
            );
            if item.is_none() && added.is_empty() {
                continue;
            }
            let synced = self
                .staging
                .index
                .table
                .get(inode.number)?
                .filter(|row| self.is_kept(&row.inode));
            let Some(first) = self
                .links_of(inode.number, synced.as_ref())?
                .into_iter()
                .next()
            else {
                continue;
            };
            let old = synced.and_then(|row| row.value.links.into_iter().next());
            let mut write = || {
                for (count, added) in (1..)
                    .zip(&added)
                    .map(|(count, it)| (added.len() - count, it))
                {
                    if old.is_some() || count > 0 {
                        self.add_link(inode, old.as_ref(), &self.link(added)?)?;
                    }
                }
                // After the links, so that an overlay has copied the file up.
                if let Some(item) = &item {
                    self.finish_file(item, &first)?;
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

    /// Gives the copy at `old`, or else in the inode's slot, one more name.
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

    /// A new directory is still in its slot, so nobody sees what goes there now.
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

    /// Gives a copy its size and attributes, as far as that can be undone. It will be at `link`.
    fn finish_file(&mut self, row: &Row<Item>, link: &Link) -> anyhow::Result<()> {
        let item = &row.value;
        let Copy::Kept {
            link: old,
            old_size,
            patches,
            ..
        } = &item.copy
        else {
            return self.apply(
                &item.attributes,
                &self.staging.queue.find_slot(&row.inode)?,
                Some(link),
            );
        };
        let found = self.staging.queue.find_copy(old.as_ref())?;
        if item.shape.is_file() {
            let for_now = item.size.max(*old_size);
            let is_patched = !patches.is_empty() || for_now != item.size;
            // Opening also shows that a patch will be allowed: a program that runs is not writable.
            if is_patched || Node::of(&found)?.size != for_now {
                reopen(&found, OFlags::WRONLY)?.set_len(for_now)?;
            }
            if is_patched {
                let (path, seed) = (self.path_of(link), self.staging.index.seed);
                let hashes =
                    Contents::decode(&self.staging.items.tail(row)?)?.hashes_from(item.size);
                let journal = &mut self.staging.queue.journal;
                journal.add(&Step::Known { seed, hashes })?;
                journal.add(&Step::Patch(Patch {
                    path: path.clone(),
                    edits: patches.clone(),
                    size: item.size,
                }))?;
                journal.add(&Step::Attributes {
                    path,
                    attributes: item.attributes.clone(),
                })?;
            }
        }
        self.apply(&item.attributes, &found, Some(link))
    }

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

    /// Their attributes come last, since what moves in or out changes their times.
    pub(super) fn finish_directories(&mut self) -> anyhow::Result<()> {
        let mut numbers = self.placed_from_top();
        numbers.extend(
            self.listed
                .keys()
                .filter(|number| !self.placed.contains_key(number)),
        );
        for number in numbers.into_iter().rev() {
            let Some(row) = self
                .item(number)?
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
            if self.changed.contains(&number) {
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
