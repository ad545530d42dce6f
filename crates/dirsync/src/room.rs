//! Makes room on a full disk underneath, by deleting early the *copies* (files underneath) that the sync
//! would delete or truncate anyway.
//!
//! This breaks the rule of all or nothing. So it is done only after a sync has failed for lack of room, and
//! only if the freed space should let the whole sync succeed.

use std::os::unix::ffi::OsStrExt;

use denseram_linux::inode_table::InodeSnapshot;
use rustix::fs::{AtFlags, unlinkat};

use super::audit;
use super::index::{Index, Synced};
use super::ram::Ram;
use super::table::Row;
use super::tree::{Node, examine};
use super::underneath::{Copies, Disk};

/// The name endings of databases' journals, which are never deleted early. A database may need its journal
/// until the sync has updated the database file itself.
const JOURNAL_SUFFIXES: [&str; 4] = ["-journal", "-wal", ".wal", "-shm"];
/// The bytes that a changed file needs besides its data: the rest of its last block, its name, and its steps
/// in the journal.
const BYTES_PER_FILE: u64 = 4608;
/// A copy may be deleted early if its file in RAM has shrunk to under 1/N of the copy's size, as a rotated
/// log does. The sync then writes the file anew.
const SHRUNK_DIVISOR: u64 = 16;

/// Deletes copies if that frees enough room for the sync. True if it has deleted any.
pub fn make_room(ram: &Ram, disk: &Disk, index: &Index) -> anyhow::Result<bool> {
    let (now, copies) = (ram.inodes()?, Copies::new(disk, index));
    let unsynced = ram.unsynced(index, &now)?;
    let needed = unsynced.bytes + unsynced.overwritten_bytes + unsynced.files * BYTES_PER_FILE;
    let (mut freed, mut victims) = (0, Vec::new());
    for row in index.table.rows() {
        let row = row?;
        if let Some(bytes) = freeable_bytes(ram, &now, &copies, &row)? {
            freed += bytes;
            victims.push(row.inode.number);
        }
    }
    // On an overlay, a sync that deletes a file of the lower layer first copies that file up.
    let copied_up = if disk.is_overlay() { freed } else { 0 };
    // Delete nothing if there is enough room, since the failure then had another cause. Also delete nothing
    // if that would not free enough.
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

/// The bytes that deleting the copy of the index's `row` would free. `None` if that copy must stay.
fn freeable_bytes(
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
    // If a new file has taken the deleted file's name, the old copy is the only durable version under that
    // name.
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
    let is_spare = left.is_none_or(|left| left.size < copy.size / SHRUNK_DIVISOR);
    Ok((is_spare && audit::is_intact(copies, row)?).then_some(copy.allocated))
}
