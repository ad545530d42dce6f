//! The steps that take entries out of the tree.

use anyhow::ensure;
use denseram_linux::inode_table::ROOT_INODE;

use super::Plan;
use crate::damage;
use crate::index::{Link, Synced, ancestry};
use crate::steps::Step;
use crate::table::Row;
use crate::tree::names_in;
use crate::write_queue::slot;

impl Plan<'_, '_, '_> {
    /// Takes out of the tree the names that do not survive. Files go first, and then directories from
    /// the bottom up, so that each is still at its old path.
    pub(super) fn detach(&mut self) -> anyhow::Result<()> {
        let index = self.staging.index;
        let mut removed = Removed::default();
        for row in index.table.rows() {
            let row = row?;
            self.report_if_unreadable(&row)?;
            self.remove_names(&row, &mut removed)?;
        }
        let Removed {
            mut directories,
            mut in_deleted_directories,
        } = removed;
        in_deleted_directories.sort_unstable();
        for (&number, (inode, link)) in &index.directories {
            let is_deleted = !self.now.has(inode) && !self.survives(inode, link);
            if is_deleted && !self.has_new_damage() && !self.staging.audit.lost.contains(&number) {
                directories.extend(self.foreign_in(number, &in_deleted_directories)?);
            }
        }
        if self.staging.queue.disk.is_overlay() && !directories.is_empty() {
            self.note_directory_times()?;
        }
        directories.sort_by_cached_key(|(link, _)| {
            std::cmp::Reverse(ancestry(link, |it| index.link_of(it)).count())
        });
        directories
            .into_iter()
            .try_for_each(|(link, fate)| self.take_out(&link, fate))
    }

    fn has_new_damage(&self) -> bool {
        self.staging.damage.is_some_and(|damage| damage.is_new)
    }

    /// An inode that cannot be read, or is missing although a directory still names it, shows damage.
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

    /// Decides the fate of each name of an inode that does not survive. Files are taken out at once.
    fn remove_names(&mut self, row: &Row<Synced>, removed: &mut Removed) -> anyhow::Result<()> {
        let (inode, links) = (&row.inode, &row.value.links);
        let gone = Vec::from_iter(links.iter().filter(|link| !self.survives(inode, link)));
        // The copy is the only good one if the inode's new name was left out, or if RAM may be damaged.
        let is_needed = match self.is_kept(inode) {
            true => gone.len() == links.len() && self.added_for(inode.number).is_empty(),
            false => self.has_new_damage(),
        };
        let is_moved = row.value.shape.is_directory() && self.is_kept(inode) && !is_needed;
        for link in gone {
            let is_inside = !self.is_kept_directory(link.parent);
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
                    .push(self.hash(link.parent, &link.name, 0));
            }
            let fate = match (is_moved, is_needed) {
                (true, _) => Fate::Moved(slot(inode)),
                _ if is_inside && (self.has_new_damage() || !is_needed) => continue,
                (_, true) => Fate::SetAside { is_lost: true },
                _ => Fate::Deleted,
            };
            match row.value.shape.is_directory() {
                true => removed.directories.push((link.clone(), fate)),
                false => self.take_out(link, fate)?,
            }
        }
        Ok(())
    }

    /// On an overlay a directory may move one entry at a time, which changes the attributes of the
    /// directories in it. An undo must be able to restore those attributes.
    fn note_directory_times(&mut self) -> anyhow::Result<()> {
        for (number, (_, link)) in &self.staging.index.directories {
            // A listed directory that has its old copy was noted when it was read. Without its old copy, it is a
            // new directory that has reused the inode's number.
            let is_noted = self.listed.get(number) == Some(&true);
            if !self.staging.audit.lost.contains(number) && !is_noted {
                self.staging.queue.note_restore(Some(link))?;
            }
        }
        Ok(())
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
        for name in names_in(&*self.staging.queue.copies.directory(number)?)?.filter(|_| !is_passed)
        {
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

#[derive(Default)]
struct Removed {
    /// The directories that are still to be taken out.
    directories: Vec<(Link, Fate)>,
    /// The hashes of the synced names whose parent directory goes too.
    in_deleted_directories: Vec<u64>,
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
