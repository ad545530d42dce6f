//! Defines the journal's steps, and applies them to the tree underneath.
//!
//! Before the commit, a sync does only what it can undo. It lengthens files, sets attributes, and *detaches*
//! entries, which moves them from the tree to *slots* (temporary names in the journal's directory). After the
//! commit, it does only what it can repeat. It *attaches* entries, which moves them from slots into the tree.
//! It also applies *patches*, which overwrite or cut off a file's old bytes.
//!
//! So new and appended data is written once, and only overwritten data twice. No step destroys bytes that no
//! sync wrote. Such bytes are *set aside*, which means kept under another name.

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

use super::contents::{Edit, has_only_known_blocks};
use super::history::Notes;
use super::inode::{Attributes, Template};
use super::tree::{Node, examine, find_in, is_absent, join, names_in, reopen, split};
use super::underneath::Disk;

/// Added to the name of an entry that another program wrote underneath, when that entry is set aside.
pub const CONFLICT_SUFFIX: &str = ".denseram-conflict";
/// Added to the name of an old copy that is set aside because it may be the only good version of its file.
pub const LOST_SUFFIX: &str = ".denseram-lost";
/// The name of the file in the journal's directory that holds the data of [patches](Step::Patch).
pub const PATCHES: &str = "patches";
/// The most bytes in a file name.
const LONGEST_NAME: usize = 255;
/// The slot in which a file is duplicated before the duplicate is set aside.
const COPY_SLOT: &str = "0";

/// One entry in the journal. This is a stored format, so the order of variants and fields must not change.
///
/// Paths are relative to the top. `Restore` and `Detach` have paths in the old tree, and the other steps have
/// paths in the new tree.
#[derive(Serialize, Deserialize)]
pub enum Step {
    /// Used only by an undo, to give a copy its old size and attributes back.
    Restore(Restore),
    /// Before the commit, moves the entry at `path` to `slot`. An undo moves it back.
    Detach { path: OsString, slot: String },
    /// The hashes of the blocks that the sync replaces or writes. After a crash, a block with any other hash
    /// must have been written by another program.
    KnownBlocks { seed: u64, hashes: Vec<u64> },
    /// After the commit, moves the entry in `slot` to `path`. Anything already at `path` is set aside.
    Attach { slot: String, path: OsString },
    /// After the commit, moves the entry in `slot` to `path` plus a suffix. The suffix is [`LOST_SUFFIX`] if
    /// `is_lost`, and otherwise [`CONFLICT_SUFFIX`].
    SetAside {
        slot: String,
        path: OsString,
        is_lost: bool,
    },
    /// After the commit, overwrites parts of a file and sets its length.
    Patch(Patch),
    /// After the commit, sets the attributes that a patch or a move has disturbed.
    Attributes {
        path: OsString,
        attributes: Attributes,
    },
    /// The last step. A journal that has it is finished after a crash, and any other journal is undone.
    Commit,
}

/// A copy's size and attributes before the sync.
#[derive(Serialize, Deserialize)]
pub struct Restore {
    pub path: OsString,
    /// The length in bytes. `None` unless the copy is a regular file.
    pub size: Option<u64>,
    pub attributes: Attributes,
}

/// The changes to the bytes that a file had before the sync.
#[derive(Serialize, Deserialize)]
pub struct Patch {
    pub path: OsString,
    /// Each byte range to overwrite, with the offset of its data in [`PATCHES`]. A range without an offset
    /// becomes a hole.
    pub edits: Vec<(Range<u64>, Option<u64>)>,
    /// The file's final length in bytes.
    pub size: u64,
}

/// An open directory, and a name in it.
type EntryLocation<'a> = (&'a OwnedFd, &'a OsStr);

/// Applies or undoes steps. Every action is safe to repeat after a crash.
pub struct Replay<'a> {
    disk: &'a Disk,
    slots: OwnedFd,
    notes: &'a mut Notes,
    /// The seed and hashes from all [`Step::KnownBlocks`]. `None` if bytes may be destroyed without a check,
    /// because the sync that planned the steps is still running.
    known: Option<(u64, BTreeSet<u64>)>,
    /// True if the disk may have changes that have not been flushed.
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

    /// Makes the replay check bytes before it destroys them, in case another program wrote them. The caller
    /// must then pass every step to [`scan`](Self::scan) first.
    pub fn check_before_destroying(&mut self) {
        self.known = Some(Default::default());
    }

    /// Looks at a step before the replay begins, to collect the known hashes.
    pub fn scan(&mut self, step: Step) {
        // An earlier attempt may have applied every step and died before its flush. So flush even if nothing
        // is left to do.
        self.has_changed = true;
        if let (Step::KnownBlocks { seed, hashes }, Some(known)) = (step, &mut self.known) {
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

    /// Applies a [`Step::Detach`], and ignores any other step.
    pub fn detach(&mut self, step: Step) -> anyhow::Result<()> {
        let Step::Detach { path, slot } = step else {
            return Ok(());
        };
        let parent = self.disk.root.parent(&path);
        let moved = parent.and_then(|(parent, name)| {
            self.rename_entry((&parent, name), (&self.slots, slot.as_ref()))
        });
        unless_absent(moved).with_context(|| format!("cannot delete or move {path:?}"))
    }

    /// Undoes a step from before the commit, and ignores any other step.
    pub fn undo(&mut self, step: Step) -> anyhow::Result<()> {
        let (outcome, path) = match step {
            Step::Detach { path, slot } => (self.attach(&slot, &path, true), path),
            Step::Restore(restore) => (self.restore(&restore), restore.path),
            _ => return Ok(()),
        };
        unless_absent(outcome).with_context(|| format!("cannot restore {path:?}"))
    }

    /// Applies a step that follows the commit, and ignores any other step.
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

    /// Moves the entry in `slot` to `path`, or sets it aside if the directory of `path` is gone.
    ///
    /// If an earlier attempt has already moved the entry, this fails with `ENOENT`, which the callers ignore.
    fn attach(&mut self, slot: &str, path: &OsStr, is_undoing: bool) -> io::Result<()> {
        examine(&self.slots, slot.as_ref())?;
        let (parent, name) = match self.disk.root.parent(path) {
            Err(error) if is_absent(&error) => return self.set_aside(slot, path, false),
            found => found?,
        };
        let may_be_split = is_undoing && self.disk.is_overlay();
        self.move_into_place(
            (&self.slots.try_clone()?, slot.as_ref()),
            (&parent, name),
            path,
            may_be_split,
        )
    }

    /// Moves an entry to `to`, whose path is `path`. Whatever is already there is set aside.
    ///
    /// If `may_be_split`, an interrupted [`rename_entry`](Self::rename_entry) may have left a part of a
    /// directory in each place. Two directories are then merged instead.
    fn move_into_place(
        &mut self,
        from: EntryLocation,
        to: EntryLocation,
        path: &OsStr,
        may_be_split: bool,
    ) -> io::Result<()> {
        let is_directory = |(parent, name): EntryLocation| {
            examine(parent, name).map(|it| Node::from(it).is_directory())
        };
        match is_directory(to) {
            Ok(true) if may_be_split && is_directory(from)? => {
                return move_children(from, to, |from, to| {
                    self.move_into_place(from, to, &join(path, to.1), true)
                });
            }
            Ok(_) => self.move_aside(to, path, false)?,
            Err(_) => {}
        }
        self.rename_entry(from, to)
    }

    fn set_aside(&mut self, slot: &str, path: &OsStr, is_lost: bool) -> io::Result<()> {
        examine(&self.slots, slot.as_ref())?;
        self.move_aside((&self.slots.try_clone()?, slot.as_ref()), path, is_lost)
    }

    /// Moves an entry to an unused name made of `path` and a suffix, and tells the user. If the directory of
    /// `path` is gone, the entry goes to the top.
    fn move_aside(&mut self, from: EntryLocation, path: &OsStr, is_lost: bool) -> io::Result<()> {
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
        self.rename_entry(from, (&parent, &free))?;
        let kept = join(directory, free);
        self.notes
            .add(format!("{path:?} {why} is kept underneath as {kept:?}"));
        Ok(())
    }

    /// Renames an entry to an unused name. An overlay cannot rename a directory of its lower layer, so such a
    /// directory moves one entry at a time.
    fn rename_entry(&self, from: EntryLocation, to: EntryLocation) -> io::Result<()> {
        match fs::renameat(from.0, from.1, to.0, to.1) {
            Err(Errno::XDEV) if self.disk.is_overlay() => {}
            renamed => return Ok(renamed?),
        }
        fs::mkdirat(to.0, to.1, Mode::RWXU)?;
        move_children(from, to, |from, to| self.rename_entry(from, to))
    }

    fn restore(&mut self, restore: &Restore) -> io::Result<()> {
        let found = self.disk.root.find(&restore.path)?;
        let present = Node::of(&found)?;
        if let Some(size) = restore
            .size
            .filter(|&size| present.is_file() && present.size > size)
        {
            let file = reopen(&found, OFlags::RDWR)?;
            self.set_aside_if_foreign(&found, &restore.path, Some(size..present.size))?;
            file.set_len(size)?;
        }
        restore.attributes.apply(&found).map(drop)
    }

    fn patch(&mut self, patch: &Patch) -> io::Result<()> {
        let found = self.disk.root.find(&patch.path)?;
        // Since the crash, someone has deleted the file and given its name to something else.
        if !Node::of(&found)?.is_file() {
            return Ok(());
        }
        let file = reopen(&found, OFlags::WRONLY)?;
        let replaced = patch.edits.iter().map(|(range, _)| range.clone());
        let cut = patch.size..Node::of(&found)?.size;
        self.set_aside_if_foreign(&found, &patch.path, replaced.chain([cut]))?;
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

    /// Sets aside a duplicate of the file `found` if another program has written to the byte `ranges`, which
    /// are about to be destroyed.
    fn set_aside_if_foreign(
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
            is_ours &= has_only_known_blocks(&file, range, *seed, known)?;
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

/// Moves every entry of the directory `from` into the directory `to` with `move_entry`. Then gives `to` the
/// attributes of `from`, and deletes `from`.
fn move_children(
    from: EntryLocation,
    to: EntryLocation,
    mut move_entry: impl FnMut(EntryLocation, EntryLocation) -> io::Result<()>,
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

/// Ignores an error which says that an entry is missing. An earlier attempt has then moved the entry, or
/// another program has deleted it.
pub fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| {
        if is_absent(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })
}
