//! Comparing the directory underneath with the index: has anyone else changed a copy?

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

/// The sets are of inodes in RAM.
#[derive(Default)]
pub struct Audit {
    /// Those whose copies are of no use, and must be made anew.
    pub lost: BTreeSet<u32>,
    /// Those of them whose copies were deleted or emptied.
    pub gone: BTreeSet<u32>,
    /// Those that must be read even if they have not changed.
    pub stale: BTreeSet<u32>,
    /// The names that now have bytes which no sync wrote.
    pub foreign: BTreeSet<Link>,
}

enum Verdict {
    /// With the copy's inode number.
    Ours(u64),
    /// The same bytes, but perhaps other attributes.
    Touched(u64),
    /// The same bytes, but someone has given it more names, perhaps those of other copies.
    Shared,
    /// Missing or emptied.
    Gone,
    Foreign,
}

impl Audit {
    pub fn of(disk: &Disk, index: &Index) -> anyhow::Result<Self> {
        let (copies, mut audit) = (Copies::new(disk, index), Self::default());
        for row in index.table.rows() {
            let row = row?;
            let (number, links) = (row.inode.number, &row.value.links);
            // The names of a file in an overlay's lower layer part at its first change.
            let mut is_lost = disk.is_overlay() && links.len() > 1 && row.copy_stamp == 0;
            let mut first = None;
            for link in links.iter().filter(|_| !row.value.is_passed) {
                let path = || index.path_of(link);
                let verdict = judge(&copies, &row, link);
                match verdict.with_context(|| format!("cannot read the copy of {:?}", path()))? {
                    Verdict::Ours(copy) => is_lost |= *first.get_or_insert(copy) != copy,
                    Verdict::Touched(copy) => {
                        is_lost |= *first.get_or_insert(copy) != copy;
                        audit.stale.insert(number);
                    }
                    Verdict::Shared => is_lost = true,
                    Verdict::Gone => {
                        audit.gone.insert(number);
                        is_lost = true;
                    }
                    Verdict::Foreign => {
                        audit.foreign.insert(link.clone());
                        is_lost = true;
                    }
                }
            }
            if is_lost {
                audit.lost.insert(number);
                audit
                    .stale
                    .extend(links.iter().map(|link| link.parent).chain([number]));
            }
        }
        Ok(audit)
    }
}

fn look_up(copies: &Copies, link: &Link) -> io::Result<Option<Node>> {
    let facts =
        (copies.directory(link.parent)).and_then(|parent| Ok(examine(&*parent, &link.name)?));
    match facts {
        Err(error) if is_absent(&error) => Ok(None),
        facts => Ok(Some(facts?.into())),
    }
}

/// Whether every name of a row still has the bytes that were synced.
pub fn is_ours(copies: &Copies, row: &Row<Synced>) -> anyhow::Result<bool> {
    for link in &row.value.links {
        if matches!(judge(copies, row, link)?, Verdict::Gone | Verdict::Foreign) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn judge(copies: &Copies, row: &Row<Synced>, link: &Link) -> anyhow::Result<Verdict> {
    let index = copies.index;
    let Some(copy) = look_up(copies, link)? else {
        return Ok(Verdict::Gone);
    };
    if copy.is_directory() && row.value.shape.is_directory() || copy.stamp() == row.copy_stamp {
        return Ok(Verdict::Ours(copy.number));
    }
    let found = copies.find(link)?;
    if Template::of(&found, &copy)?.shape() != row.value.shape {
        return Ok(Verdict::Foreign);
    }
    if copy.is_file()
        && Contents::of(&reopen(&found, OFlags::RDONLY)?, copy.size, index.seed)?
            != index.contents(row)?
    {
        return Ok(if copy.size == 0 {
            Verdict::Gone
        } else {
            Verdict::Foreign
        });
    }
    Ok(match copy.links > row.value.links.len() as u64 {
        true => Verdict::Shared,
        false => Verdict::Touched(copy.number),
    })
}

/// Notes the stamps of the copies that a sync has just written, so that the next need not read them.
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
