//! Making room on a full disk underneath, by deleting ahead of the sync what it would delete anyway.
//!
//! That is not all or nothing. So it is done only when the sync has failed for lack of room, and when it
//! should let the whole sync through.

use std::os::unix::ffi::OsStrExt;

use denseram_linux::inode_table::InodeSnapshot;
use rustix::fs::{AtFlags, unlinkat};

use super::audit;
use super::index::{Index, Synced};
use super::ram::Ram;
use super::table::Row;
use super::tree::{Node, examine};
use super::underneath::{Copies, Disk};

/// A database may need such a file until the sync has brought the database itself up to date.
const JOURNAL_SUFFIXES: [&str; 4] = ["-journal", "-wal", ".wal", "-shm"];
/// What a changed file costs besides its data: the rest of a block, its name and its steps.
const BYTES_PER_FILE: u64 = 4608;
/// A file that was cut to under this fraction, as a log is when it is rotated, is written anew.
const CUT_TO: u64 = 16;

/// True if it has deleted something.
pub fn make(ram: &Ram, disk: &Disk, index: &Index) -> anyhow::Result<bool> {
    let (now, copies) = (ram.inodes()?, Copies::new(disk, index));
    let unsynced = ram.unsynced(index, &now)?;
    let needed = unsynced.bytes + unsynced.overwritten_bytes + unsynced.files * BYTES_PER_FILE;
    let (mut freed, mut victims) = (0, Vec::new());
    for row in index.table.rows() {
        let row = row?;
        if let Some(bytes) = spare_bytes(ram, &now, &copies, &row)? {
            freed += bytes;
            victims.push(row.inode.number);
        }
    }
    // On an overlay, a sync that deletes a file of the lower layer first copies that file up.
    let copied_up = if disk.is_overlay() { freed } else { 0 };
    // With room enough, the failure had another cause.
    let free = disk.free_bytes()?.unwrap_or(u64::MAX);
    if free >= needed + copied_up || free + freed < needed {
        return Ok(false);
    }
    for number in victims {
        for link in index
            .table
            .get(number)?
            .iter()
            .flat_map(|row| &row.value.links)
        {
            unlinkat(
                &*copies.directory(link.parent)?,
                &link.name,
                AtFlags::empty(),
            )?;
        }
    }
    disk.flush().map(|()| true)
}

/// What deleting a row's copy would free, if that may be done.
fn spare_bytes(
    ram: &Ram,
    now: &InodeSnapshot,
    copies: &Copies,
    row: &Row<Synced>,
) -> anyhow::Result<Option<u64>> {
    let Synced {
        shape,
        links,
        is_passed,
    } = &row.value;
    let is_journal = |name: &[u8]| {
        JOURNAL_SUFFIXES
            .iter()
            .any(|suffix| name.ends_with(suffix.as_bytes()))
    };
    if !shape.is_file()
        || *is_passed
        || now.get(row.inode.number) == Some(&row.inode)
        || links.iter().any(|link| is_journal(link.name.as_bytes()))
    {
        return Ok(None);
    }
    let Some(Ok(copy)) = links.first().map(|link| Node::of(copies.find(link)?)) else {
        return Ok(None);
    };
    // A file that another has replaced is the only durable version of that one.
    for link in links.iter().filter(|_| !now.has(&row.inode)) {
        let parent = now
            .get(link.parent)
            .map(|parent| ram.find(parent))
            .transpose()?
            .flatten();
        if parent.is_some_and(|parent| examine(parent, &link.name).is_ok()) {
            return Ok(None);
        }
    }
    let left = ram
        .find(&row.inode)?
        .filter(|_| now.has(&row.inode))
        .map(Node::of)
        .transpose()?;
    let is_spare = left.is_none_or(|left| left.size < copy.size / CUT_TO);
    Ok((is_spare && audit::is_ours(copies, row)?).then_some(copy.allocated))
}
