//! What a sync does to the tree underneath, in steps that can be undone or repeated.
//!
//! Before the commit, a sync only lengthens files, sets attributes, and moves entries out of the tree
//! into slots. After it, entries move in and files are patched. So appended and new data is written
//! once, and only overwritten data twice. No step destroys bytes that no sync wrote: they are kept
//! under another name.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::contents::{Edit, has_only};
use super::history::Notes;
use super::inode::{Attributes, Template};
use super::tree::{Node, examine, find_in, is_absent, join, names_in, reopen, split};
use super::underneath::Disk;

/// Added to the name of what someone else wrote underneath.
pub const CONFLICT_SUFFIX: &str = ".denseram-conflict";
/// Added to the name of a copy whose file in RAM may have been damaged.
pub const LOST_SUFFIX: &str = ".denseram-lost";
/// Holds the data of [patches](Step::Patch).
pub const PATCHES: &str = "patches";
const LONGEST_NAME: usize = 255;
/// The slot in which a file is copied.
const COPY_SLOT: &str = "0";

/// This is the journal's format. Paths of the first two kinds are those of the old tree.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Restore(Restore),
    Detach {
        path: OsString,
        slot: String,
    },
    /// The hashes of the blocks that the sync replaces or writes.
    Known {
        seed: u64,
        hashes: Vec<u64>,
    },
    Attach {
        slot: String,
        path: OsString,
    },
    /// The same, but under a free name that starts like the path's.
    SetAside {
        slot: String,
        path: OsString,
        is_lost: bool,
    },
    Patch(Patch),
    Attributes {
        path: OsString,
        attributes: Attributes,
    },
    Commit,
}

/// How an inode was before the sync.
#[derive(Serialize, Deserialize)]
pub struct Restore {
    pub path: OsString,
    /// For a plain file.
    pub size: Option<u64>,
    pub attributes: Attributes,
}

/// The changes to a file's old bytes.
#[derive(Serialize, Deserialize)]
pub struct Patch {
    pub path: OsString,
    /// Each range, and where its data is in [`PATCHES`]. Without that it becomes a hole.
    pub edits: Vec<(Range<u64>, Option<u64>)>,
    pub size: u64,
}

/// A name in an open directory.
type Place<'a> = (&'a OwnedFd, &'a OsStr);

/// Takes steps. Each can be taken again after a crash.
pub struct Replay<'a> {
    disk: &'a Disk,
    slots: OwnedFd,
    notes: &'a mut Notes,
    /// The seed and hashes of all [`Step::Known`], if others may have written to the files.
    known: Option<(u64, BTreeSet<u64>)>,
    has_changed: bool,
}

impl<'a> Replay<'a> {
    pub fn new(disk: &'a Disk, slots: &OwnedFd, notes: &'a mut Notes) -> io::Result<Self> {
        Ok(Self {
            disk,
            slots: slots.try_clone()?,
            notes,
            known: None,
            has_changed: false,
        })
    }

    /// Has it check bytes before it destroys them. It must then [`learn`](Self::learn) every step.
    pub fn be_wary(&mut self) {
        self.known = Some(Default::default());
    }

    pub fn learn(&mut self, step: Step) {
        // An earlier try may have done all, and written out nothing.
        self.has_changed = true;
        if let (Step::Known { seed, hashes }, Some(known)) = (step, &mut self.known) {
            known.0 = seed;
            known.1.extend(hashes);
        }
    }

    pub fn flush(&self) -> anyhow::Result<()> {
        match self.has_changed {
            true => self.disk.flush(),
            false => Ok(()),
        }
    }

    pub fn detach(&mut self, step: Step) -> anyhow::Result<()> {
        let Step::Detach { path, slot } = step else {
            return Ok(());
        };
        let parent = self.disk.root.parent(&path);
        let moved = parent.and_then(|(parent, name)| {
            self.transfer((&parent, name), (&self.slots, slot.as_ref()))
        });
        unless_absent(moved).with_context(|| format!("cannot delete or move {path:?}"))
    }

    pub fn undo(&mut self, step: Step) -> anyhow::Result<()> {
        let (outcome, path) = match step {
            Step::Detach { path, slot } => (self.attach(&slot, &path, true), path),
            Step::Restore(restore) => (self.restore(&restore), restore.path),
            _ => return Ok(()),
        };
        unless_absent(outcome).with_context(|| format!("cannot restore {path:?}"))
    }

    pub fn redo(&mut self, step: Step) -> anyhow::Result<()> {
        let (outcome, path) = match step {
            Step::Attach { slot, path } => (self.attach(&slot, &path, false), path),
            Step::SetAside {
                slot,
                path,
                is_lost,
            } => (self.set_aside(&slot, &path, is_lost), path),
            Step::Patch(patch) => (self.patch(&patch), patch.path),
            Step::Attributes { path, attributes } => {
                let found = self.disk.root.find(&path);
                (
                    found.and_then(|found| attributes.apply(&found).map(drop)),
                    path,
                )
            }
            _ => return Ok(()),
        };
        self.has_changed = true;
        unless_absent(outcome).with_context(|| format!("cannot write {path:?}"))
    }

    /// An empty slot has been moved by an earlier try.
    fn attach(&mut self, slot: &str, path: &OsStr, is_undoing: bool) -> io::Result<()> {
        examine(&self.slots, slot.as_ref())?;
        let (parent, name) = match self.disk.root.parent(path) {
            Err(error) if is_absent(&error) => return self.set_aside(slot, path, false),
            found => found?,
        };
        let may_be_parted = is_undoing && self.disk.is_overlay();
        self.put(
            (&self.slots.try_clone()?, slot.as_ref()),
            (&parent, name),
            path,
            may_be_parted,
        )
    }

    /// Moves an entry to `path`, and keeps whatever is there under another name. A directory that
    /// `may_be_parted` by an interrupted [`transfer`](Self::transfer) is merged with its other part.
    fn put(&mut self, from: Place, to: Place, path: &OsStr, may_be_parted: bool) -> io::Result<()> {
        let is_directory =
            |(parent, name): Place| examine(parent, name).map(|it| Node::from(it).is_directory());
        match is_directory(to) {
            Ok(true) if may_be_parted && is_directory(from)? => {
                return move_children(from, to, |from, to| {
                    self.put(from, to, &join(path, to.1), true)
                });
            }
            Ok(_) => self.keep(to, path, false)?,
            Err(_) => {}
        }
        self.transfer(from, to)
    }

    fn set_aside(&mut self, slot: &str, path: &OsStr, is_lost: bool) -> io::Result<()> {
        examine(&self.slots, slot.as_ref())?;
        self.keep((&self.slots.try_clone()?, slot.as_ref()), path, is_lost)
    }

    /// Moves an entry to a free name beside `path`, or to the top if there is no such directory.
    fn keep(&mut self, from: Place, path: &OsStr, is_lost: bool) -> io::Result<()> {
        let ((mut directory, name), root) = (split(path), &self.disk.root);
        if root
            .open(directory, OFlags::PATH | OFlags::DIRECTORY)
            .is_err_and(|it| is_absent(&it))
        {
            directory = OsStr::new("");
        }
        let parent = root.find(directory)?;
        let (suffix, why) = match is_lost {
            true => (LOST_SUFFIX, "may have been damaged in RAM; its old copy"),
            false => (CONFLICT_SUFFIX, "was also written underneath; that version"),
        };
        let mut free = OsString::new();
        for count in 1.. {
            let suffix = if count == 1 {
                suffix.into()
            } else {
                format!("{suffix}-{count}")
            };
            let stem = &name.as_bytes()[..name.len().min(LONGEST_NAME - suffix.len())];
            free = OsStr::from_bytes(&[stem, suffix.as_bytes()].concat()).into();
            if examine(&parent, &free).is_err() {
                break;
            }
        }
        self.transfer(from, (&parent, &free))?;
        let kept = join(directory, free);
        self.notes
            .add(format!("{path:?} {why} is kept underneath as {kept:?}"));
        Ok(())
    }

    /// Renames an entry to a free name. An overlay cannot rename a directory of its lower layer, so
    /// such a directory moves one entry at a time.
    fn transfer(&self, from: Place, to: Place) -> io::Result<()> {
        match fs::renameat(from.0, from.1, to.0, to.1) {
            Err(Errno::XDEV) if self.disk.is_overlay() => {}
            renamed => return Ok(renamed?),
        }
        fs::mkdirat(to.0, to.1, Mode::RWXU)?;
        move_children(from, to, |from, to| self.transfer(from, to))
    }

    fn restore(&mut self, restore: &Restore) -> io::Result<()> {
        let found = self.disk.root.find(&restore.path)?;
        let present = Node::of(&found)?;
        if let Some(size) = restore
            .size
            .filter(|&size| present.is_file() && present.size > size)
        {
            let file = reopen(&found, OFlags::RDWR)?;
            self.keep_unless_ours(&found, &restore.path, Some(size..present.size))?;
            file.set_len(size)?;
        }
        restore.attributes.apply(&found).map(drop)
    }

    fn patch(&mut self, patch: &Patch) -> io::Result<()> {
        let found = self.disk.root.find(&patch.path)?;
        // After a crash, someone has deleted the file, and has given its name to something else.
        if !Node::of(&found)?.is_file() {
            return Ok(());
        }
        let file = reopen(&found, OFlags::WRONLY)?;
        let replaced = patch.edits.iter().map(|(range, _)| range.clone());
        let cut = patch.size..Node::of(&found)?.size;
        self.keep_unless_ours(&found, &patch.path, replaced.chain([cut]))?;
        let patches = (patch.edits.iter().any(|(_, source)| source.is_some()))
            .then(|| {
                reopen(
                    &find_in(&self.slots, PATCHES.as_ref(), OFlags::empty())?,
                    OFlags::RDONLY,
                )
            })
            .transpose()?;
        for (range, source) in patch.edits.iter().cloned() {
            let read = |(patches, offset): (&File, u64)| {
                let mut data = vec![0; (range.end - range.start) as usize];
                patches.read_exact_at(&mut data, offset).map(|()| data)
            };
            let data = patches.as_ref().zip(source).map(read).transpose()?;
            Edit { range, data }.apply(&file)?;
        }
        file.set_len(patch.size)?;
        self.disk.close(file)
    }

    /// Copies a file aside if someone else has written to the `ranges` that are about to be destroyed.
    fn keep_unless_ours(
        &mut self,
        found: &OwnedFd,
        path: &OsStr,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> io::Result<()> {
        let Some((seed, known)) = &self.known else {
            return Ok(());
        };
        let (mut file, mut is_ours) = (reopen(found, OFlags::RDONLY)?, true);
        for range in ranges {
            is_ours &= has_only(&file, range, *seed, known)?;
        }
        if is_ours {
            return Ok(());
        }
        let _ = fs::unlinkat(&self.slots, COPY_SLOT, AtFlags::empty());
        Template::FILE.create(&self.slots, COPY_SLOT.as_ref())?;
        let copy = find_in(&self.slots, COPY_SLOT.as_ref(), OFlags::empty())?;
        let mut written = reopen(&copy, OFlags::WRONLY)?;
        file.rewind()?;
        io::copy(&mut file, &mut written)?;
        Attributes::of(found)?.apply(&copy)?;
        written.sync_all()?;
        self.set_aside(COPY_SLOT, path, false)
    }
}

/// Empties one directory into another with `move_entry`, copies its attributes, and deletes it.
fn move_children(
    from: Place,
    to: Place,
    mut move_entry: impl FnMut(Place, Place) -> io::Result<()>,
) -> io::Result<()> {
    let source = find_in(from.0, from.1, OFlags::DIRECTORY)?;
    let target = find_in(to.0, to.1, OFlags::DIRECTORY)?;
    let attributes = Attributes::of(&source)?;
    for name in names_in(&source)? {
        let name = name?;
        move_entry((&source, &name), (&target, &name))?;
    }
    attributes.apply(&target)?;
    Ok(fs::unlinkat(from.0, from.1, AtFlags::REMOVEDIR)?)
}

/// What is absent was moved by an earlier try, or deleted by someone else.
pub fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| {
        if is_absent(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })
}
