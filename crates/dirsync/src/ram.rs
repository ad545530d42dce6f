//! Finds the inodes of a kept directory's file system in RAM, and tells which have changed.
//!
//! An inode has changed if its *stamp*, a hash of its ctime, differs from the one in the *index*, which
//! describes the last sync.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use denseram_linux::inode_table::{Inode, InodeSnapshot};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::index::Index;
use super::tree::{Node, reopen};

/// The ext4 file system in RAM.
pub struct Ram {
    /// The top directory, on a mount that only this process uses.
    pub top: OwnedFd,
    device: File,
}

/// What the next sync would do.
#[derive(Default)]
pub struct Unsynced {
    /// The count of inodes that were created, changed or deleted.
    pub files: u64,
    /// The bytes of file data to write.
    pub bytes: u64,
    /// How many of `bytes` overwrite old data. These are written twice, first beside the journal.
    pub overwritten_bytes: u64,
}

impl Ram {
    /// `device` is the block device that holds the file system.
    pub fn new(top: OwnedFd, device: File) -> Self {
        Self { top, device }
    }

    /// Refuses a new file system in which a sync could not find every file.
    pub(crate) fn check_features(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !denseram_linux::inode_table::has_inline_data(&self.device)?,
            "a kept directory cannot use ext4's inline_data; take it out of the mkfs options"
        );
        Ok(())
    }

    /// Takes a snapshot of all inodes, from ext4's inode tables.
    pub fn inodes(&self) -> anyhow::Result<InodeSnapshot> {
        InodeSnapshot::read(&self.device).context("cannot read the inodes in RAM")
    }

    /// Opens an inode with `O_PATH`. `None` if the inode has been deleted.
    pub fn find(&self, inode: &Inode) -> anyhow::Result<Option<OwnedFd>> {
        // The kernel answers `ENOMEM` while the inode's number is being given to a new file.
        let open = || match inode.open(self.top.as_fd()) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(error),
            settled => Ok(settled),
        };
        match denseram_linux::retry_briefly(open)? {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::STALE) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(error).context("a kept directory needs CAP_DAC_READ_SEARCH")
            }
            found => Ok(Some(found?)),
        }
    }

    /// Counts what a sync of the snapshot `now` would write. This reads the changed files.
    pub fn unsynced(&self, index: &Index, now: &InodeSnapshot) -> anyhow::Result<Unsynced> {
        let (changed, deleted) = changes(index, now)?;
        let mut sum = Unsynced {
            files: changed.len() as u64 + deleted,
            ..Unsynced::default()
        };
        for inode in changed.iter().filter_map(|&number| now.get(number)) {
            let Some(found) = self.find(inode)? else {
                continue;
            };
            let node = Node::of(&found)?;
            match index
                .table
                .get(inode.number)?
                .filter(|row| now.has(&row.inode))
            {
                _ if !node.is_file() => {}
                None => sum.bytes += node.allocated,
                Some(row) => {
                    let (file, mut contents) =
                        (reopen(&found, OFlags::RDONLY)?, index.contents(&row)?);
                    let old_size = contents.length();
                    contents.update(&file, node.size, index.seed, |edit, _| {
                        let bytes = edit.data.map_or(0, |data| data.len() as u64);
                        sum.bytes += bytes;
                        sum.overwritten_bytes +=
                            bytes.min(old_size.saturating_sub(edit.range.start));
                        Ok(())
                    })?;
                }
            }
        }
        Ok(sum)
    }
}

/// Returns the numbers of the inodes that are new or have changed since the last sync, and the count of
/// deleted inodes. Changes to the mount points of pass-through paths are ignored.
pub fn changes(index: &Index, now: &InodeSnapshot) -> anyhow::Result<(BTreeSet<u32>, u64)> {
    let new = now
        .0
        .iter()
        .map(|inode| inode.number)
        .filter(|&number| !index.table.has(number));
    let (mut changed, mut deleted) = (BTreeSet::from_iter(new), 0);
    for row in index.table.rows() {
        let row = row?;
        let inode = row.inode;
        deleted += u64::from(!now.has(&inode));
        let is_passed = row.value.is_passed && now.has(&inode);
        changed.extend(
            now.get(inode.number)
                .filter(|&&now| now != inode && !is_passed)
                .map(|now| now.number),
        );
    }
    Ok((changed, deleted))
}
