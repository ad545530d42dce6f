//! Plans the steps that take entries out of the tree underneath.
//!
//! To *detach* an entry is to move it to a *slot*, a temporary name in the journal's directory. This happens
//! before the commit, because it can be undone. After the commit, the entry is moved to its new place, *set
//! aside* under another name, or deleted with the remaining slots.
//!
//! A *link* is one name of an inode, and *survives* if both the old and the new tree have it. A *copy* is the
//! entry underneath that corresponds to an inode in RAM. An entry is *foreign* if no sync wrote it.

use anyhow::ensure;
use denseram_linux::inode_table::ROOT_INODE;

use super::{LinkKey, Plan};
use crate::damage;
use crate::index::{Link, Synced, ancestry};
use crate::steps::Step;
use crate::table::Row;
use crate::tree::names_in;
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    /// Detaches every link that does not survive. Files go first, and then directories from the bottom up, so
    /// that each entry is still at its old path when its turn comes.
    pub(super) fn detach(&mut self) -> anyhow::Result<()> {
        let index = self.staging.index;
        let mut removed = Removals::default();
        for row in index.table.rows() {
            let row = row?;
            self.report_if_unreadable(&row)?;
            self.remove_names(&row, &mut removed)?;
        }
        let Removals {
            mut directories,
            mut in_deleted_directories,
        } = removed;
        in_deleted_directories.sort_unstable();
        for (&number, (inode, link)) in &index.directories {
            let is_deleted = !self.now.has(inode) && !self.survives(inode, link);
            if is_deleted
                && !self.has_new_damage()
                && !self.staging.audit.unusable.contains(&number)
            {
                directories.extend(self.foreign_in(number, &in_deleted_directories)?);
            }
        }
        if self.staging.queue.disk.is_overlay() && !directories.is_empty() {
            self.note_directory_attributes()?;
        }
        directories.sort_by_cached_key(|(link, _)| {
            std::cmp::Reverse(ancestry(link, |it| index.link_of(it)).count())
        });
        directories
            .into_iter()
            .try_for_each(|(link, fate)| self.detach_link(&link, fate))
    }

    fn has_new_damage(&self) -> bool {
        self.staging.damage.is_some_and(|damage| damage.is_new)
    }

    /// Warns of an inode that cannot be read, or that is missing although a directory still names it. Either
    /// means damage, so a sync that expected none fails with [`damage::Found`].
    fn report_if_unreadable(&mut self, row: &Row<Synced>) -> anyhow::Result<()> {
        let (inode, links) = (&row.inode, &row.value.links);
        let is_missing =
            !self.now.has(inode) && links.iter().any(|link| self.survives(inode, link));
        if is_missing || self.staging.unreadable.contains(&inode.number) {
            ensure!(self.staging.damage.is_some(), damage::Found);
            let path = links
                .first()
                .map(|link| self.staging.index.path_of(link))
                .unwrap_or_default();
            self.notes.add(format!(
                "{path:?} cannot be read, and keeps its last synced copy"
            ));
        }
        Ok(())
    }

    /// Decides the fate of each of an inode's links that does not survive. A file's links are detached at
    /// once, and a directory's link is added to `removed` for later.
    fn remove_names(&mut self, row: &Row<Synced>, removed: &mut Removals) -> anyhow::Result<()> {
        let (inode, links) = (&row.inode, &row.value.links);
        let gone = Vec::from_iter(links.iter().filter(|link| !self.survives(inode, link)));
        // The copy must not be deleted if it may be the only good version. That is so if the inode's new name
        // was left out of the sync, or if RAM has new damage.
        let is_needed = match self.reuses_copy(inode) {
            true => gone.len() == links.len() && self.added_for(inode.number).is_empty(),
            false => self.has_new_damage(),
        };
        let is_moved = row.value.shape.is_directory() && self.reuses_copy(inode) && !is_needed;
        for link in gone {
            // True if the copy of the parent directory goes away too.
            let is_inside = !self.reuses_directory_copy(link.parent);
            // Pass-through and foreign entries are not ours to delete.
            if !is_moved && (row.value.is_passed || self.staging.audit.foreign.contains(link)) {
                if !is_inside && !self.now.has(inode) {
                    let path = self.staging.index.path_of(link);
                    self.notes.add(format!(
                        "{path:?} was deleted in RAM and written underneath, where it stays"
                    ));
                }
                continue;
            }
            if is_inside {
                removed
                    .in_deleted_directories
                    .push(self.key(link.parent, &link.name, 0));
            }
            let fate = match (is_moved, is_needed) {
                (true, _) => Fate::Moved(slot(inode)),
                // The entry stays in its parent, and is deleted or set aside with it.
                _ if is_inside && (self.has_new_damage() || !is_needed) => continue,
                (_, true) => Fate::SetAside { is_lost: true },
                _ => Fate::Deleted,
            };
            match row.value.shape.is_directory() {
                true => {
                    // f2fs changes a directory's mtime when the directory moves to another parent.
                    if !self.staging.audit.unusable.contains(&inode.number) && !row.value.is_passed
                    {
                        self.staging.queue.note_restore(Some(link))?;
                    }
                    removed.directories.push((link.clone(), fate));
                }
                false => self.detach_link(link, fate)?,
            }
        }
        Ok(())
    }

    /// Records in the journal how to restore the attributes of every directory's copy.
    ///
    /// On an overlay a directory may have to move one entry at a time, which changes the attributes of the
    /// directories inside it. An undo must be able to restore those attributes.
    fn note_directory_attributes(&mut self) -> anyhow::Result<()> {
        for (number, (_, link)) in &self.staging.index.directories {
            // Staging has already recorded each listed directory that reuses its old copy. A listed directory
            // with a new copy has only reused the inode number, so the old copy still needs a record.
            let is_noted = self.listed.get(number) == Some(&true);
            if !self.staging.audit.unusable.contains(number) && !is_noted {
                self.staging.queue.note_restore(Some(link))?;
            }
        }
        Ok(())
    }

    /// Lists the foreign entries in the copy of a deleted directory, so that they are set aside and not
    /// deleted. `ours` has the sorted keys of the names that syncs have written.
    fn foreign_in(&self, number: u32, ours: &[LinkKey]) -> anyhow::Result<Vec<(Link, Fate)>> {
        let mut foreign = Vec::new();
        let is_passed = self
            .staging
            .index
            .table
            .get(number)?
            .is_some_and(|row| row.value.is_passed);
        for name in names_in(&*self.staging.queue.copies.directory(number)?)?.filter(|_| !is_passed)
        {
            let name = name?;
            if ours.binary_search(&self.key(number, &name, 0)).is_err() {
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

    /// Adds the step that detaches `link`, and the step that sets it aside if that is its fate.
    fn detach_link(&mut self, link: &Link, fate: Fate) -> anyhow::Result<()> {
        let index = self.staging.index;
        let slot = match &fate {
            Fate::Moved(slot) => slot.clone(),
            _ => self.new_slot(),
        };
        // Find the nearest directory above that stays in the tree. An entry that is set aside goes there.
        let mut above = ancestry(link, |number| index.link_of(number)).map(|link| link.parent);
        let parent = above
            .find(|&number| self.reuses_directory_copy(number) && self.depth(number).is_some());
        let parent = parent.unwrap_or(ROOT_INODE);
        self.changed.insert(parent);
        self.has_detaches = true;
        self.staging.queue.journal.add(&Step::Detach {
            path: index.path_of(link),
            slot: slot.clone(),
        })?;
        if let Fate::SetAside { is_lost } = fate {
            let path = self.path_of(&Link {
                parent,
                name: link.name.clone(),
            });
            self.staging.queue.journal.add(&Step::SetAside {
                slot,
                path,
                is_lost,
            })?;
        }
        Ok(())
    }
}

/// What [`Plan::remove_names`] collects over all inodes.
#[derive(Default)]
struct Removals {
    /// The directories that are still to be detached.
    directories: Vec<(Link, Fate)>,
    /// The keys of the synced names whose parent directory goes away too. Their `child` is 0.
    in_deleted_directories: Vec<LinkKey>,
}

/// What happens to a detached entry after the commit.
enum Fate {
    /// The entry is deleted along with its slot.
    Deleted,
    /// The entry is a renamed directory, which waits in this slot to be attached at its new path.
    Moved(String),
    /// The entry is kept under another name. `is_lost` is as in [`Step::SetAside`].
    SetAside { is_lost: bool },
}
