//! Kept directories: a disk that starts with the files of the directory that it covers, and writes
//! its changes back there. `docs/persist.md` has the design.
//!
//! All of this runs in a command that holds the device's command lock. The worker never touches
//! its own file system: it could not die while it waited for itself.

mod audit;
mod contents;
mod damage;
mod format_1;
mod freeze;
mod history;
mod index;
mod inode;
mod journal;
mod listing;
mod load;
mod plan;
mod ram;
mod room;
mod staging;
mod start;
mod steps;
mod sync;
mod table;
mod tree;
mod underneath;
mod users;
mod write_queue;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use anyhow::{Context, anyhow, ensure};

use self::damage::Damage;
pub use self::damage::note as note_damage;
use self::history::{History, Notes};
use self::index::Index;
use self::journal::Journal;
use self::ram::Ram;
pub use self::start::{check, load};
use self::steps::LOST_SUFFIX;
use self::sync::{Outcome, Syncer};
use self::underneath::Disk;
use super::{client, revive};
use crate::daemon::record::{Kept, Record};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::status::PersistStatus;
use crate::sys::{ext4, process};

/// The context of the error of a sync that has done all that it ever can.
#[derive(Debug)]
pub struct Incomplete;

impl std::fmt::Display for Incomplete {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("all else was synced")
    }
}

/// Writes a kept directory's changes back.
pub fn sync(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = client::lock(name)?;
    let record = client::load(&entry)?;
    let kept = record.kept.as_ref().with_context(|| {
        format!("{name} is not a kept directory; create it with --mount DIR --persist")
    })?;
    revive::ensure_served(&entry)?;
    write_back(&client::load(&entry)?, kept, true)
}

/// [`sync`], for one who has the lock.
pub fn write_back(record: &Record, kept: &Kept, has_writers: bool) -> anyhow::Result<()> {
    let entry = &record.entry();
    // A sync that the keeper starts inherits these. It may well wait for I/O, and loses nothing if killed.
    let _ = process::set_io_flusher(false);
    let _ = process::set_oom_score(0);
    // Ctrl-Z would hold the writers too.
    process::ignore_signals(&[libc::SIGTSTP]);
    let (mut history, mut notes, began) = (History::load(entry)?, Notes::default(), now());
    let outcome = run(record, kept, has_writers, &mut notes);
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
    outcome.and(history.save(entry))
}

fn run(
    record: &Record,
    kept: &Kept,
    has_writers: bool,
    notes: &mut Notes,
) -> anyhow::Result<Outcome> {
    let (entry, ram) = (&record.entry(), &Ram::open(record)?);
    // An earlier sync may have been killed along with its watchdog.
    let _ = ext4::thaw(ram.top.as_fd());
    let (disk, device) = (&Disk::open(kept)?, tree::Node::of(&ram.top)?.device);
    if format_1::has_index(entry) {
        // The release that serves it could not read the new index, and so could not sync at shutdown.
        client::hand_over_unless_ours(entry)?;
        Journal::is_in_use(disk)
            .then(|| Journal::open(disk, entry, notes))
            .transpose()?;
        format_1::migrate_index(entry, ram, disk)?;
    }
    let mut attempt = |damage: Option<Damage>| {
        let check_intact = || {
            ensure!(
                (damage.is_some() || ext4::errors(device)? == 0) && !entry.has_ended(),
                "the file system in RAM failed during the sync; try again"
            );
            Ok(())
        };
        let syncer = Syncer {
            entry,
            ram,
            disk,
            has_writers,
            damage,
            check_intact: &check_intact,
        };
        let outcome = syncer.run(notes)?;
        if damage.is_some_and(|damage| damage.is_new) {
            damage_warning(entry).iter().for_each(super::warn);
        }
        Ok(outcome)
    };
    let outcome = attempt(Damage::of(entry, device)?).or_else(|error: anyhow::Error| {
        let kind = error.root_cause().downcast_ref().map(io::Error::kind);
        let is_full = kind == Some(io::ErrorKind::StorageFull);
        if error.is::<damage::Found>() {
            damage::note(entry)?;
        }
        match Damage::of(entry, device)? {
            // The sync itself may be the first to meet the damage.
            Some(damage) => attempt(Some(damage)),
            None if is_full && room::make(ram, disk, &Index::open(entry)?)? => attempt(None),
            None => Err(error),
        }
    })?;
    start::note_fullness(entry, disk);
    Ok(outcome)
}

/// Opens the directory that a disk covers.
pub fn underneath(kept: &Kept) -> anyhow::Result<OwnedFd> {
    Ok(Disk::open(kept)?.root.0)
}

/// What a user should know of a kept directory whose file system in RAM has been damaged.
fn damage_warning(entry: &RegistryEntry) -> Option<String> {
    damage::is_noted(entry).then(|| {
        format!(
            "its file system in RAM has been damaged, so check the files that changed lately; the copies \
             of files that went missing or were overwritten are kept underneath as *{LOST_SUFFIX}. Remove it and create it anew"
        )
    })
}

/// Once the device has ended: settles a sync that was interrupted, and deletes the journal.
pub fn tidy(entry: &RegistryEntry, kept: &Kept) -> anyhow::Result<()> {
    let disk = Disk::open(kept)?;
    match Journal::exists(&disk) {
        true => Journal::open(&disk, entry, &mut Notes::default())?.delete(),
        false => Ok(()),
    }
}

/// What the syncs so far have done, and warnings about that.
pub fn status(record: &Record) -> (PersistStatus, Vec<String>) {
    let history = History::load(&record.entry()).unwrap_or_else(|error| History {
        error: Some(format!("{error:#}")),
        ..History::default()
    });
    let failure = history
        .error
        .iter()
        .map(|why| format!("the last sync failed: {why}"));
    let warnings = damage_warning(&record.entry())
        .into_iter()
        .chain(history.notes)
        .chain(failure)
        .collect();
    let passed = record.kept.iter().flat_map(|kept| &kept.passed);
    let status = PersistStatus {
        interval_seconds: record.mount.sync_interval.as_secs(),
        last_sync: history.last_sync,
        syncs: history.syncs,
        synced_bytes: history.written_bytes,
        error: history.error,
        passed_through: passed.map(|path| path.display().to_string()).collect(),
        ..PersistStatus::default()
    };
    (status, warnings)
}

/// How many files and directories were made, changed or deleted since the last sync, and the bytes
/// that the next would carry over. It reads the changed files. It fails while a sync runs.
pub fn count_unsynced(name: &str) -> anyhow::Result<(u64, u64)> {
    let entry = RegistryEntry::new(name)?;
    let _command = entry.try_lock_commands()?;
    let record = client::load(&entry)?;
    ensure!(
        record.replaced.is_none(),
        "its file system has not been checked"
    );
    let ram = Ram::open(&record)?;
    let unsynced = ram.unsynced(&Index::open(&entry)?, &ram.inodes()?)?;
    Ok((unsynced.files, unsynced.bytes))
}

fn now() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}
