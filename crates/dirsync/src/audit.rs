//! The *audit*, which finds out whether another program has changed anything underneath since the last sync.
//!
//! Each *row* of the *index* describes an inode in RAM as it was last synced. The row's *links* are the names
//! of its *copy* underneath. The row also has the copy's *stamp*, a hash of its inode number, size and ctime.
//! Only a copy whose stamp has changed is read and compared with the index.

use std::collections::BTreeSet;
use std::io;

use anyhow::Context;
use rustix::fs::OFlags;

use super::contents::Contents;
use super::index::{Index, Link, Synced};
use super::inode::Template;
use super::table::Row;
use super::tree::{Node, examine, is_absent, reopen};
use super::underneath::{Copies, Disk};

/// The result of an audit. The numbers are those of inodes in RAM.
#[derive(Default)]
pub struct Audit {
    /// The inodes whose copies cannot be updated, and must be written anew.
    pub unusable: BTreeSet<u32>,
    /// The part of `unusable` whose copies were deleted or emptied.
    pub gone: BTreeSet<u32>,
    /// The inodes that the sync must read even if they have not changed in RAM.
    pub must_read: BTreeSet<u32>,
    /// The names underneath that hold something which no sync wrote. The sync must not destroy it.
    pub foreign: BTreeSet<Link>,
}

/// What the audit found at one name of a copy.
enum CopyState {
    /// The copy is as the last sync left it. The value is its inode number underneath.
    Unchanged(u64),
    /// The copy has the same bytes, but its attributes may have changed. The value is its inode number
    /// underneath.
    Touched(u64),
    /// The copy has the same bytes, but has gained hard links. A write to it would also change those other
    /// names, which may be the copies of other files.
    Relinked,
    /// The copy is missing, or has been emptied.
    Gone,
    /// The name has other bytes, or another type of file.
    Foreign,
}

impl Audit {
    pub fn of(disk: &Disk, index: &Index) -> anyhow::Result<Self> {
        let (copies, mut audit) = (Copies::new(disk, index), Self::default());
        for row in index.table.rows() {
            let row = row?;
            let (number, links) = (row.inode.number, &row.value.links);
            // The hard links of a file in an overlay's lower layer become separate files at its first change.
            // The load marks such a file with a copy stamp of 0, so that it is written anew.
            let mut is_unusable = disk.is_overlay() && links.len() > 1 && row.copy_stamp == 0;
            // All names of the row must still lead to one inode underneath.
            let mut first = None;
            for link in links.iter().filter(|_| !row.value.is_passed) {
                let path = || index.path_of(link);
                let verdict = examine_copy(&copies, &row, link);
                match verdict.with_context(|| format!("cannot read the copy of {:?}", path()))? {
                    CopyState::Unchanged(copy) => is_unusable |= *first.get_or_insert(copy) != copy,
                    CopyState::Touched(copy) => {
                        is_unusable |= *first.get_or_insert(copy) != copy;
                        audit.must_read.insert(number);
                    }
                    CopyState::Relinked => is_unusable = true,
                    CopyState::Gone => {
                        audit.gone.insert(number);
                        is_unusable = true;
                    }
                    CopyState::Foreign => {
                        audit.foreign.insert(link.clone());
                        is_unusable = true;
                    }
                }
            }
            if is_unusable {
                audit.unusable.insert(number);
                audit
                    .must_read
                    .extend(links.iter().map(|link| link.parent).chain([number]));
            }
        }
        Ok(audit)
    }
}

/// The facts about the entry at `link` underneath. `None` if there is no such entry.
fn look_up(copies: &Copies, link: &Link) -> io::Result<Option<Node>> {
    let facts =
        (copies.directory(link.parent)).and_then(|parent| Ok(examine(&*parent, &link.name)?));
    match facts {
        Err(error) if is_absent(&error) => Ok(None),
        facts => Ok(Some(facts?.into())),
    }
}

/// True if every name of the row's copy still has the bytes that were synced.
pub fn is_intact(copies: &Copies, row: &Row<Synced>) -> anyhow::Result<bool> {
    for link in &row.value.links {
        if matches!(
            examine_copy(copies, row, link)?,
            CopyState::Gone | CopyState::Foreign
        ) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn examine_copy(copies: &Copies, row: &Row<Synced>, link: &Link) -> anyhow::Result<CopyState> {
    let index = copies.index;
    let Some(copy) = look_up(copies, link)? else {
        return Ok(CopyState::Gone);
    };
    if copy.is_directory() && row.value.shape.is_directory() || copy.stamp() == row.copy_stamp {
        return Ok(CopyState::Unchanged(copy.number));
    }
    let found = copies.find(link)?;
    if Template::of(&found, &copy)?.shape() != row.value.shape {
        return Ok(CopyState::Foreign);
    }
    if copy.is_file()
        && Contents::of(&reopen(&found, OFlags::RDONLY)?, copy.size, index.seed)?
            != index.contents(row)?
    {
        return Ok(if copy.size == 0 {
            CopyState::Gone
        } else {
            CopyState::Foreign
        });
    }
    Ok(match copy.links > row.value.links.len() as u64 {
        true => CopyState::Relinked,
        false => CopyState::Touched(copy.number),
    })
}

/// Records in the index the stamps of the copies that a sync has just written, so that the next audit need
/// not read those copies.
pub fn note_stamps(disk: &Disk, index: &Index) -> anyhow::Result<()> {
    let copies = Copies::new(disk, index);
    for row in index.table.rows() {
        let Row {
            inode,
            copy_stamp,
            value,
            ..
        } = row?;
        if let (0, Some(link), false) =
            (copy_stamp, value.links.first(), value.shape.is_directory())
            && let Some(copy) = look_up(&copies, link)?
        {
            index
                .table
                .set_stamps(inode.number, inode.stamp, copy.stamp())?;
        }
    }
    Ok(())
}
