//! Finding the names that the new tree has and the old has not, and leaving out those that cannot be made.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;

use anyhow::{Context, ensure};
use denseram_linux::inode_table::{Inode, ROOT_INODE};
use rustix::fs::OFlags;

use super::{Added, MOST_LEVELS, Plan};
use crate::inode::is_unrepresentable;
use crate::listing::Listing;
use crate::staging::Copy;
use crate::table::Row;
use crate::tree::{JOURNAL_DIRECTORY, Node, examine, reopen};
use crate::underneath::Domain;
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    /// It comes first, since a size may be more than the disk can hold.
    pub(super) fn size_new_files(&mut self) -> anyhow::Result<()> {
        for inode in &self.now.0 {
            let Some(Row { value: item, .. }) = self.staging.item(inode)? else {
                continue;
            };
            let is_staged = matches!(item.copy, Copy::Staged { .. });
            if self.staging.queue.refused.contains_key(&slot(inode)) {
                continue;
            } else if item.shape.is_directory() {
                self.listed.insert(inode.number, !is_staged);
            } else if is_staged && item.shape.is_file() {
                let found = self.staging.queue.find_slot(inode)?;
                if Node::of(&found)?.size != item.size {
                    let sized = reopen(&found, OFlags::WRONLY)?.set_len(item.size);
                    self.staging.queue.refuse_if_unrepresentable(inode, sized)?;
                }
            }
        }
        Ok(())
    }

    /// Calls `take` with each listed directory, where its listing is, and that.
    fn each_listing(
        &mut self,
        mut take: impl FnMut(&mut Self, u32, u64, &Listing) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for number in Vec::from_iter(self.listed.keys().copied()) {
            let row = self.item(number)?.context("a directory was not read")?;
            take(
                self,
                number,
                row.tail.0,
                &Listing(self.staging.items.tail(&row)?),
            )?;
        }
        Ok(())
    }

    pub(super) fn find_added(&mut self) -> anyhow::Result<()> {
        self.each_listing(|plan, parent, _, listing| {
            for entry in listing
                .entries()
                .filter(|entry| plan.staging.index.table.has(entry.number))
            {
                plan.entries
                    .push(plan.hash(parent, entry.name, entry.number));
            }
            Ok(())
        })?;
        self.entries.sort_unstable();
        let mut surviving = Vec::new();
        for row in self.staging.index.table.rows() {
            let Row { inode, value, .. } = row?;
            let links = value.links.iter().filter(|link| {
                self.listed.contains_key(&link.parent) && self.survives(&inode, link)
            });
            surviving.extend(links.map(|link| self.hash(link.parent, &link.name, inode.number)));
        }
        surviving.sort_unstable();
        // From here on, only a surviving name is asked for.
        self.entries = surviving;

        let (top, mut left_out) = (Domain::of(&self.staging.queue.disk.root.0)?, Vec::new());
        self.each_listing(|plan, parent, start, listing| {
            let directory = plan.open_listed(parent)?;
            let mut is_checked = !plan.listed[&parent];
            for entry in listing.entries() {
                if plan.entries.binary_search(&plan.hash(parent, entry.name, entry.number)).is_ok() {
                    continue;
                }
                if !std::mem::replace(&mut is_checked, true) {
                    ensure!(
                        Domain::of(&directory)? == top,
                        "{:?} has got a project quota, encryption or a subvolume of its own underneath; undo that, and \
                         set it again once the device is removed",
                        plan.staging.index.link_of(parent).map(|link| plan.staging.index.path_of(link)).unwrap_or_default()
                    );
                }
                let name = (start + entry.offset as u64) << 8 | entry.name.len() as u64;
                let added = Added { child: entry.number, parent, name };
                match plan.obstacle(&added, &directory, entry.name)? {
                    Some(why) => left_out.push((added, why)),
                    None => plan.added.push(added),
                }
            }
            Ok(())
        })?;
        self.added.sort_unstable();
        self.place_directories(&mut left_out)?;
        left_out
            .into_iter()
            .try_for_each(|(added, why)| self.leave_out(&added, why))
    }

    /// Why a name cannot be made in `directory`. It is empty for an inode that cannot be read.
    fn obstacle(
        &self,
        added: &Added,
        directory: &OwnedFd,
        name: &OsStr,
    ) -> anyhow::Result<Option<String>> {
        let has_copy = || {
            let synced = self.staging.index.table.get(added.child)?;
            anyhow::Ok(
                synced.is_some_and(|row| self.is_kept(&row.inode))
                    || self.item(added.child)?.is_some(),
            )
        };
        let refusal = self
            .now
            .get(added.child)
            .and_then(|inode| self.staging.queue.refused.get(&slot(inode)));
        let error = examine(directory, name)
            .err()
            .map(std::io::Error::from)
            .filter(is_unrepresentable);
        Ok(
            match (
                has_copy()?,
                added.parent == ROOT_INODE && name == JOURNAL_DIRECTORY,
            ) {
                (false, _) => Some(String::new()),
                (_, true) => Some("the journal needs that name".into()),
                _ => refusal.cloned().or(error.map(|error| error.to_string())),
            },
        )
    }

    /// Finds where the new and moved directories are, and drops what is in one that is left out.
    fn place_directories(&mut self, left_out: &mut Vec<(Added, String)>) -> anyhow::Result<()> {
        let is_directory =
            |added: &&Added| self.now.get(added.child).is_some_and(Inode::is_directory);
        let directories = Vec::from_iter(self.added.iter().filter(is_directory).copied());
        for added in &directories {
            self.placed.insert(added.child, self.link(added)?);
        }
        let too_deep = directories
            .iter()
            .filter(|added| self.depth(added.child) == Some(MOST_LEVELS + 1));
        for added in Vec::from_iter(too_deep) {
            self.placed.remove(&added.child);
            left_out.push((*added, format!("it is more than {MOST_LEVELS} levels deep")));
        }
        let reached = self
            .listed
            .keys()
            .copied()
            .filter(|&number| self.depth(number).is_some());
        let reached = BTreeSet::from_iter(reached);
        self.placed.retain(|_, link| reached.contains(&link.parent));
        let (placed, now) = (&self.placed, self.now);
        let is_placed = |number| {
            placed.contains_key(&number) || !now.get(number).is_some_and(Inode::is_directory)
        };
        self.added
            .retain(|added| reached.contains(&added.parent) && is_placed(added.child));
        left_out.retain(|(added, _)| reached.contains(&added.parent));
        Ok(())
    }

    fn leave_out(&mut self, added: &Added, why: String) -> anyhow::Result<()> {
        self.incomplete.insert(added.parent);
        let path = self.path_of(&self.link(added)?);
        if why.is_empty() {
            ensure!(self.staging.damage.is_some(), "{path:?} was not read");
            self.notes.add(format!("{path:?} cannot be read"));
            return Ok(());
        }
        let note = format!("{path:?} cannot be stored underneath: {why}");
        denseram_linux::warn(&note);
        self.skipped.get_or_insert((note, 0)).1 += 1;
        Ok(())
    }
}
