//! Reads the journal and the index in format 1, which earlier releases wrote.
//!
//! The *index* describes the tree at the last sync. A *copy* is the file underneath that corresponds to an
//! inode in RAM.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};

use anyhow::Context;
use denseram_linux::inode_table::{Inode, ROOT_INODE};
use denseram_linux::runtime_files::RuntimeFiles;
use rustix::fs::{AtFlags, OFlags, renameat, unlinkat};
use serde::Deserialize;

use super::contents::Contents;
use super::index::{self, Index, Link, Synced};
use super::inode::{Attributes, Template};
use super::ram::Ram;
use super::steps::{Patch, Replay, Restore, Step, unless_absent};
use super::tree::{Time, Visit, examine, find_in, time, walk};
use super::underneath::Disk;

pub const VERSION: u8 = 1;

/// The body of one record in the journal.
#[derive(Deserialize)]
enum Format1Record {
    Undo(Vec<Restore>),
    Commit {
        /// The paths to delete, each with true if it is a directory.
        removals: Vec<(OsString, bool)>,
        /// Each staged entry's temporary path, and its final path.
        renames: Vec<(OsString, OsString)>,
        patches: Vec<Patch>,
        attributes: Vec<(OsString, Attributes)>,
    },
}

/// An inode's number and its creation time.
type Format1Id = (u64, Time);
/// For each inode in RAM: its ctime, its copy's identity, its copy's ctime, and its contents.
type Format1Inodes = BTreeMap<Format1Id, (Time, Format1Id, Time, Contents)>;

/// Finishes the sync whose records have these `bodies` if it was committed, and otherwise undoes it.
pub fn settle(bodies: &[Vec<u8>], disk: &Disk, replay: &mut Replay) -> anyhow::Result<()> {
    let mut restores = Vec::new();
    for body in bodies {
        let (removals, renames, patches, attributes) = match postcard::from_bytes(body)? {
            Format1Record::Undo(entries) => {
                restores.extend(entries);
                continue;
            }
            Format1Record::Commit {
                removals,
                renames,
                patches,
                attributes,
            } => (removals, renames, patches, attributes),
        };
        for (path, is_directory) in removals {
            let flags = if is_directory {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            };
            let removed = disk
                .root
                .parent(&path)
                .and_then(|(parent, name)| Ok(unlinkat(parent, name, flags)?));
            // If a directory has taken the file's place, an earlier attempt has already got past this step.
            if !removed
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::IsADirectory)
            {
                unless_absent(removed)?;
            }
        }
        for (staged, path) in renames {
            let ((from, old), (to, new)) = (disk.root.parent(&staged)?, disk.root.parent(&path)?);
            unless_absent(renameat(from, old, to, new).map_err(io::Error::from))?;
        }
        let attributes = attributes
            .into_iter()
            .map(|(path, attributes)| Step::Attributes { path, attributes });
        return patches
            .into_iter()
            .map(Step::Patch)
            .chain(attributes)
            .try_for_each(|step| replay.redo(step));
    }
    restores
        .into_iter()
        .try_for_each(|restore| replay.undo(Step::Restore(restore)))
}

/// True if the device's index is in format 1.
pub fn has_index(files: &RuntimeFiles) -> bool {
    let mut version = [0];
    let read =
        File::open(files.path(index::FILE)).and_then(|mut file| file.read_exact(&mut version));
    read.is_ok() && version == [VERSION]
}

/// Rewrites the index in the current format. Format 1 has no file names, so they come from a walk over the
/// copies. Every row gets a stamp of 0, so the next sync reads every inode.
pub fn migrate_index(files: &RuntimeFiles, ram: &Ram, disk: &Disk) -> anyhow::Result<()> {
    let (_, seed, inodes): (u8, u64, Format1Inodes) =
        postcard::from_bytes(&fs::read(files.path(index::FILE))?)?;
    let by_copy = BTreeMap::from_iter(
        inodes
            .iter()
            .map(|(id, (_, copy, changed, contents))| (*copy, (id, changed, contents))),
    );
    let (now, mut next) = (ram.inodes()?, Index::next(files, seed)?);
    let root = Inode {
        stamp: 0,
        ..*now.get(ROOT_INODE).context("there is no top directory")?
    };
    next.put(root, 0, &Synced::top(), &[])?;
    // The inode numbers in RAM of the directories that the walk is inside.
    let mut above = vec![ROOT_INODE];
    walk(&disk.root.0, |visit, _| {
        let Visit::Entry { parent, name, node } = visit else {
            return Ok(above.pop().is_some());
        };
        let facts = examine(parent, name)?;
        let Some(&(&(number, born), &changed, contents)) =
            by_copy.get(&(facts.stx_ino, time(facts.stx_btime)))
        else {
            return Ok(false);
        };
        let mut inode = Inode {
            number: number as u32,
            ..now.get(number as u32).copied().unwrap_or_default()
        };
        let found = now
            .has(&inode)
            .then(|| ram.find(&inode))
            .transpose()?
            .flatten();
        if found.is_none_or(|it| {
            examine(&it, "".as_ref()).is_ok_and(|facts| time(facts.stx_btime) != born)
        }) {
            // The inode was deleted, and its number may have been reused. Record a generation that cannot
            // match.
            inode.generation = !inode.generation;
        }
        let mut links = next
            .get(inode.number)?
            .map(|row| row.value.links)
            .unwrap_or_default();
        links.push(Link {
            parent: above[above.len() - 1],
            name: name.into(),
        });
        let shape = Template::of(&find_in(parent, name, OFlags::empty())?, node)?.shape();
        let copy_stamp = if node.changed == changed {
            node.stamp()
        } else {
            0
        };
        let tail = node
            .is_file()
            .then(|| contents.encode())
            .transpose()?
            .unwrap_or_default();
        next.put(
            Inode { stamp: 0, ..inode },
            copy_stamp,
            &Synced {
                shape,
                links,
                is_passed: false,
            },
            &tail,
        )?;
        above.extend(node.is_directory().then_some(inode.number));
        Ok(node.is_directory())
    })?;
    Ok(Index::promote(files, true)?)
}
