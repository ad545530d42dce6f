//! Finds the *added* links, which are the names that only the new tree has. Leaves out those that the disk
//! underneath cannot store.
//!
//! Only a *listed* directory, one that this sync has read, can have added links. Its listing is the *tail*
//! (the long part) of its row in the table of captures. A link that both trees have *survives*. A new inode's
//! copy waits in a *slot*, a temporary name in the journal's directory.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;

use anyhow::{Context, ensure};
use denseram_linux::inode_table::{Inode, ROOT_INODE};
use rustix::fs::OFlags;

use super::{AddedLink, MAX_TREE_DEPTH, Plan};
use crate::inode::is_unrepresentable;
use crate::listing::Listing;
use crate::staging::CopyKind;
use crate::table::Row;
use crate::tree::{JOURNAL_DIRECTORY, Node, examine, reopen};
use crate::underneath::RenameDomain;
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    /// Gives each new regular file its final size, and fills `listed`.
    ///
    /// This is the plan's first phase, because the disk may refuse a size. The file's names must then be left
    /// out.
    pub(super) fn size_new_files(&mut self) -> anyhow::Result<()> {
        for inode in &self.now.0 {
            let Some(Row { value: capture, .. }) = self.staging.capture(inode)? else {
                continue;
            };
            let is_staged = matches!(capture.copy, CopyKind::Staged { .. });
            if self.staging.queue.refused.contains_key(&slot(inode)) {
                continue;
            } else if capture.shape.is_directory() {
                self.listed.insert(inode.number, !is_staged);
            } else if is_staged && capture.shape.is_file() {
                let found = self.staging.queue.find_slot(inode)?;
                if Node::of(&found)?.size != capture.size {
                    let sized = reopen(&found, OFlags::WRONLY)?.set_len(capture.size);
                    self.staging.queue.refuse_if_unrepresentable(inode, sized)?;
                }
            }
        }
        Ok(())
    }

    /// Calls `take` for each listed directory, with its inode number, its listing's offset in the file of
    /// captures, and the listing.
    fn each_listing(
        &mut self,
        mut take: impl FnMut(&mut Self, u32, u64, &Listing) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for number in Vec::from_iter(self.listed.keys().copied()) {
            let row = self.capture(number)?.context("a directory was not read")?;
            take(
                self,
                number,
                row.tail.0,
                &Listing(self.staging.captures.tail(&row)?),
            )?;
        }
        Ok(())
    }

    /// Fills `added` and `placed`, and reports the links that are left out.
    pub(super) fn find_added(&mut self) -> anyhow::Result<()> {
        // Collect the current links of the inodes that the index knows, which `survives` needs.
        self.each_listing(|plan, parent, _, listing| {
            for entry in listing
                .entries()
                .filter(|entry| plan.staging.index.table.has(entry.number))
            {
                plan.surviving
                    .push(plan.key(parent, entry.name, entry.number));
            }
            Ok(())
        })?;
        self.surviving.sort_unstable();
        let mut surviving = Vec::new();
        for row in self.staging.index.table.rows() {
            let Row { inode, value, .. } = row?;
            let links = value.links.iter().filter(|link| {
                self.listed.contains_key(&link.parent) && self.survives(&inode, link)
            });
            surviving.extend(links.map(|link| self.key(link.parent, &link.name, inode.number)));
        }
        surviving.sort_unstable();
        // Keep only the surviving links. Any other entry in a listing is then an added link.
        self.surviving = surviving;

        let (top, mut left_out) = (
            RenameDomain::of(&self.staging.queue.disk.root.0)?,
            Vec::new(),
        );
        self.each_listing(|plan, parent, start, listing| {
            let directory = plan.open_listed(parent)?;
            // An entry can move from its slot only into a directory of the same rename domain. Check that
            // once for each old copy that gains a name. A new copy was itself created in a slot.
            let mut is_checked = !plan.listed[&parent];
            for entry in listing.entries() {
                if plan.surviving.binary_search(&plan.key(parent, entry.name, entry.number)).is_ok() {
                    continue;
                }
                if !std::mem::replace(&mut is_checked, true) {
                    ensure!(
                        RenameDomain::of(&directory)? == top,
                        "{:?} has got a project quota, encryption or a subvolume of its own underneath; undo that, and \
                         set it again once the device is removed",
                        plan.staging.index.link_of(parent).map(|link| plan.staging.index.path_of(link)).unwrap_or_default()
                    );
                }
                let name = (start + entry.offset as u64) << 8 | entry.name.len() as u64;
                let added = AddedLink { child: entry.number, parent, name };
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

    /// Says why `name` cannot be created in `directory`, or returns `None` if it can. The reason is an empty
    /// string if the inode could not be read from RAM.
    fn obstacle(
        &self,
        added: &AddedLink,
        directory: &OwnedFd,
        name: &OsStr,
    ) -> anyhow::Result<Option<String>> {
        let has_copy = || {
            // The index comes last, because its row has all of the inode's names, which may be thousands.
            let synced = || self.staging.index.table.get(added.child);
            anyhow::Ok(
                self.capture(added.child)?.is_some()
                    || synced()?.is_some_and(|row| self.reuses_copy(&row.inode)),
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

    /// Fills `placed`, and leaves out the directories that are too deep. Then drops every added link whose
    /// directory cannot be reached from the top.
    fn place_directories(&mut self, left_out: &mut Vec<(AddedLink, String)>) -> anyhow::Result<()> {
        let is_directory =
            |added: &&AddedLink| self.now.get(added.child).is_some_and(Inode::is_directory);
        let directories = Vec::from_iter(self.added.iter().filter(is_directory).copied());
        for added in &directories {
            self.placed.insert(added.child, self.link(added)?);
        }
        let too_deep = directories
            .iter()
            .filter(|added| self.depth(added.child) == Some(MAX_TREE_DEPTH + 1));
        for added in Vec::from_iter(too_deep) {
            self.placed.remove(&added.child);
            left_out.push((
                *added,
                format!("it is more than {MAX_TREE_DEPTH} levels deep"),
            ));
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

    /// Reports a link that is left out, and has the next sync try it again. `why` is from
    /// [`obstacle`](Self::obstacle).
    fn leave_out(&mut self, added: &AddedLink, why: String) -> anyhow::Result<()> {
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
