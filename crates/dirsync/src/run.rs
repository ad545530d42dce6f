//! The entry points for a running kept directory. The main one runs a sync, tries again after damage or a
//! full disk, and records the result.
//!
//! The *index* describes the tree at the last sync. A *copy* is the file underneath that corresponds to an
//! inode in RAM.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use denseram_linux::runtime_files::RuntimeFiles;
use denseram_linux::{ext4, warn};

use crate::damage::{self, Damage};
use crate::history::{History, Notes, now};
use crate::index::Index;
use crate::journal::Journal;
use crate::kept::Kept;
use crate::ram::{Ram, Unsynced};
use crate::steps::LOST_SUFFIX;
use crate::sync::{Outcome, Syncer};
use crate::tree::Node;
use crate::underneath::Disk;
use crate::{format_1, room, start};

/// What a sync needs from the device that holds the file system in RAM.
pub trait RamDevice {
    /// Opens the file system in RAM.
    fn open(&self) -> anyhow::Result<Ram>;

    /// True if the device's processes have died, so that reads from the file system may have failed.
    fn has_ended(&self) -> bool;

    /// Whether the device is near its memory limit, or past it. `None` if the device does not answer.
    fn is_nearly_full(&self) -> Option<bool>;

    /// Makes sure that no older release will sync this directory again, because the index is about to be
    /// rewritten in a format which that release cannot read.
    fn before_migration(&self) -> anyhow::Result<()>;

    /// A command that runs [`thaw::watch`](crate::thaw::watch) in a new process.
    fn thaw_command(&self) -> Command;
}

/// Marks the error of a sync that wrote everything except entries which the disk underneath can never hold.
#[derive(Debug)]
pub struct Incomplete;

impl std::fmt::Display for Incomplete {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("everything else was synced")
    }
}

/// Writes the changes in RAM to the directory underneath. `has_writers` is false if no program can reach the file
/// system in RAM, so that it need not be frozen.
pub fn sync(
    device: &dyn RamDevice,
    files: &RuntimeFiles,
    kept: &Kept,
    has_writers: bool,
) -> anyhow::Result<()> {
    let (mut history, mut notes, began) = (History::load(files)?, Notes::default(), now());
    let outcome = try_twice(device, files, kept, has_writers, &mut notes);
    let outcome = outcome.with_context(|| format!("{} was not synced", kept.directory.display()));
    let outcome = outcome.and_then(|Outcome { bytes, skipped }| {
        history.last_sync = began;
        history.syncs += 1;
        history.written_bytes += bytes;
        match skipped {
            None => Ok(()),
            Some((why, 1)) => Err(anyhow!(why).context(Incomplete)),
            Some((why, count)) => Err(anyhow!("{why}, and {} more", count - 1).context(Incomplete)),
        }
    });
    history.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    history.add_notes(notes);
    outcome.and(history.save(files))
}

/// Makes a second attempt if the first finds damage in RAM, or if room can be made on a full disk.
fn try_twice(
    device: &dyn RamDevice,
    files: &RuntimeFiles,
    kept: &Kept,
    has_writers: bool,
    notes: &mut Notes,
) -> anyhow::Result<Outcome> {
    let ram = &device.open()?;
    // An earlier sync may have been killed along with its watchdog, and left the file system frozen.
    let _ = ext4::thaw(ram.top.as_fd());
    let (disk, device_number) = (&Disk::open(kept)?, Node::of(&ram.top)?.device);
    if format_1::has_index(files) {
        device.before_migration()?;
        Journal::is_in_use(disk)
            .then(|| Journal::open(disk, files, notes))
            .transpose()?;
        format_1::migrate_index(files, ram, disk)?;
    }
    let mut attempt = |damage: Option<Damage>| {
        let check_intact = || {
            ensure!(
                (damage.is_some() || ext4::errors(device_number)? == 0) && !device.has_ended(),
                "the file system in RAM failed during the sync; try again"
            );
            Ok(())
        };
        let syncer = Syncer {
            files,
            ram,
            disk,
            has_writers,
            damage,
            check_intact: &check_intact,
            thaw_command: &|| device.thaw_command(),
        };
        let outcome = syncer.run(notes)?;
        if damage.is_some_and(|damage| damage.is_new) {
            damage_warning(files).iter().for_each(warn);
        }
        Ok(outcome)
    };
    let outcome = attempt(Damage::of(files, device_number)?).or_else(|error: anyhow::Error| {
        let kind = error.root_cause().downcast_ref().map(io::Error::kind);
        let is_full = kind == Some(io::ErrorKind::StorageFull);
        if error.is::<damage::Found>() {
            damage::note(files)?;
        }
        match Damage::of(files, device_number)? {
            // The first attempt may itself have been the first to read the damaged part.
            // No room is made after damage, because a file that the damage took would pass for a deleted one.
            Some(damage) => attempt(Some(damage)),
            None if is_full && room::make_room(ram, disk, &Index::open(files)?)? => attempt(None),
            None => Err(error),
        }
    })?;
    device
        .is_nearly_full()
        .inspect(|&is_full| start::note_fullness(disk, is_full));
    Ok(outcome)
}

/// Opens the directory underneath, even while a mount covers it.
pub fn open_underneath(kept: &Kept) -> anyhow::Result<OwnedFd> {
    Ok(Disk::open(kept)?.root.0)
}

/// What a user should know if the file system in RAM has been damaged. `None` if it has not.
pub fn damage_warning(files: &RuntimeFiles) -> Option<String> {
    damage::is_noted(files).then(|| {
        format!(
            "its file system in RAM may have been damaged, so check the files that changed lately; the copies \
             of files that went missing or were overwritten are kept underneath as *{LOST_SUFFIX}. Remove it and create it anew"
        )
    })
}

/// Finishes or undoes an interrupted sync, and deletes the journal. Call this once the device has ended.
pub fn tidy(files: &RuntimeFiles, kept: &Kept) -> anyhow::Result<()> {
    let disk = Disk::open(kept)?;
    match Journal::exists(&disk) {
        true => Journal::open(&disk, files, &mut Notes::default())?.delete(),
        false => Ok(()),
    }
}

/// Counts what the next sync would write. This reads the changed files.
pub fn count_unsynced(files: &RuntimeFiles, ram: &Ram) -> anyhow::Result<Unsynced> {
    ram.unsynced(&Index::open(files)?, &ram.inodes()?)
}
