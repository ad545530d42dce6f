//! The steps that take entries out of the tree.

use anyhow::ensure;

use super::Plan;
use crate::device::persist::damage;
use crate::device::persist::index::{Link, ancestry};
use crate::device::persist::staging::slot;
use crate::device::persist::steps::Step;
use crate::device::persist::tree::names_in;
use crate::sys::inode_table::ROOT_INODE;

impl Plan<'_, '_, '_> {
    /// Takes out of the tree the names that do not survive. Files go first, and then directories from
    /// the bottom up, so that each is still at its old path.
    pub(super) fn detach(&mut self) -> anyhow::Result<()> {
        let index = self.staging.index;
        let is_damaged = self
            .staging
            .damage
            .as_ref()
            .is_some_and(|damage| damage.is_new);
        let (mut directories, mut ours) = (Vec::new(), Vec::new());
        for row in index.table.rows() {
            let row = row?;
            let (inode, links) = (&row.inode, &row.value.links);
            if self.staging.unreadable.contains(&inode.number)
                || links
                    .iter()
                    .any(|link| self.survives(inode, link) && !self.now.has(inode))
            {
                ensure!(self.staging.damage.is_some(), damage::Found);
                let path = links
                    .first()
                    .map(|link| index.path_of(link))
                    .unwrap_or_default();
                self.notes.add(format!(
                    "{path:?} cannot be read, and keeps its last synced copy"
                ));
            }
            let has_name = || {
                !self.added_for(inode.number).is_empty()
                    || links.iter().any(|link| self.survives(inode, link))
            };
            // Its new name is left out, or its file may be damaged.
            let is_needed = match self.is_kept(inode) {
                true => !has_name(),
                false => is_damaged,
            };
            let removed = Vec::from_iter(links.iter().filter(|link| !self.survives(inode, link)));
            for link in removed {
                let is_moved = row.value.shape.is_directory() && self.is_kept(inode) && !is_needed;
                let is_inside = !self.is_kept_directory(link.parent);
                if !is_moved && (row.value.is_passed || self.staging.audit.foreign.contains(link)) {
                    if !is_inside && !self.now.has(inode) {
                        let path = index.path_of(link);
                        self.notes.add(format!(
                            "{path:?} was deleted in RAM and written underneath, where it stays"
                        ));
                    }
                    continue;
                }
                if is_inside {
                    ours.push(self.hash(link.parent, &link.name, 0));
                }
                let fate = match (is_moved, is_needed) {
                    (true, _) => Fate::Moved(slot(inode)),
                    _ if is_inside && (is_damaged || !is_needed) => continue,
                    (_, true) => Fate::SetAside { is_lost: true },
                    _ => Fate::Deleted,
                };
                match row.value.shape.is_directory() {
                    true => directories.push((link.clone(), fate)),
                    false => self.take_out(link, fate)?,
                }
            }
        }
        ours.sort_unstable();
        for (&number, (inode, link)) in index.directories.iter().filter(|_| !is_damaged) {
            if !self.now.has(inode)
                && !self.survives(inode, link)
                && !self.staging.audit.lost.contains(&number)
            {
                directories.extend(self.foreign_in(number, &ours)?);
            }
        }
        if self.staging.disk.is_overlay() && !directories.is_empty() {
            // They may move in parts, which changes their times.
            for (_, link) in index
                .directories
                .values()
                .filter(|(inode, _)| {
                    !self.staging.audit.lost.contains(&inode.number)
                        && !self.listed.contains_key(&inode.number)
                })
                .collect::<Vec<_>>()
            {
                self.staging.note_restore(Some(link))?;
            }
        }
        directories.sort_by_cached_key(|(link, _)| {
            std::cmp::Reverse(ancestry(link, |it| index.link_of(it)).count())
        });
        directories
            .into_iter()
            .try_for_each(|(link, fate)| self.take_out(&link, fate))
    }

    /// What no sync has put in the copy of a directory that was deleted.
    fn foreign_in(&self, number: u32, ours: &[u64]) -> anyhow::Result<Vec<(Link, Fate)>> {
        let mut foreign = Vec::new();
        let is_passed = self
            .staging
            .index
            .table
            .get(number)?
            .is_some_and(|row| row.value.is_passed);
        for name in names_in(&*self.staging.copies.directory(number)?)?.filter(|_| !is_passed) {
            let name = name?;
            if ours.binary_search(&self.hash(number, &name, 0)).is_err() {
                foreign.push((
                    Link {
                        parent: number,
                        name,
                    },
                    Fate::SetAside { is_lost: false },
                ));
            }
        }
        Ok(foreign)
    }

    fn take_out(&mut self, link: &Link, fate: Fate) -> anyhow::Result<()> {
        let index = self.staging.index;
        let slot = match &fate {
            Fate::Moved(slot) => slot.clone(),
            _ => self.new_slot(),
        };
        // The nearest directory above that stays.
        let mut above = ancestry(link, |number| index.link_of(number)).map(|link| link.parent);
        let parent =
            above.find(|&number| self.is_kept_directory(number) && self.depth(number).is_some());
        let parent = parent.unwrap_or(ROOT_INODE);
        self.changed.insert(parent);
        self.has_detaches = true;
        self.staging.journal.add(&Step::Detach {
            path: index.path_of(link),
            slot: slot.clone(),
        })?;
        if let Fate::SetAside { is_lost } = fate {
            let path = self.path_of(&Link {
                parent,
                name: link.name.clone(),
            });
            self.staging.journal.add(&Step::SetAside {
                slot,
                path,
                is_lost,
            })?;
        }
        Ok(())
    }
}

/// What becomes of a name that is taken out of the tree.
enum Fate {
    Deleted,
    /// A directory, which waits in this slot.
    Moved(String),
    SetAside {
        is_lost: bool,
    },
}
