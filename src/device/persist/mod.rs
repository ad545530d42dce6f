//! Kept directories: a disk that starts with the files of the directory that it covers, and writes
//! its changes back there. `docs/persist.md` has the design.
//!
//! All of this runs in a command that holds the device's command lock. The worker never touches
//! its own file system: it could not die while it waited for itself.

mod commit;
mod contents;
mod damage;
mod freeze;
mod index;
mod inode;
mod journal;
mod load;
mod staging;
mod sync;
mod tree;
mod underneath;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{Context, bail, ensure};
use rustix::fs::OFlags;

pub use self::damage::note as note_damage;
use self::damage::{Damage, RESCUED_SUFFIX};
use self::index::{History, Index};
use self::journal::Journal;
use self::load::Loader;
use self::sync::{Syncer, scan_underneath};
use self::tree::{Node, Root};
use super::file_system::Unattached;
use super::{client, revive};
use crate::daemon::record::{Kept, Record};
use crate::daemon::registry::Entry;
use crate::daemon::status::PersistStatus;
use crate::size;
use crate::sys::{ext4, machine, process};

/// Refuses a directory whose files could not all be kept. Its path has no symbolic link.
pub fn check(real: &Path) -> anyhow::Result<()> {
    let shown = real.display();
    let mounts = machine::mounts()?;
    let is_inside = |path: &Path| path != real && path.starts_with(real);
    if let Some(mount) = mounts.iter().find(|it| is_inside(&it.directory)) {
        bail!(
            "{shown} cannot be kept while something is mounted on {}; unmount that first",
            mount.directory.display()
        );
    }
    if let Some(holder) = machine::holders(real, fs::Metadata::is_file)?.first() {
        bail!(
            "{holder} has a file in {shown} open, and would go on with the hidden copy. Stop it \
             first, or put the directory in the configuration and reboot"
        );
    }
    Ok(())
}

/// Copies the directory's files to the device's empty file system, which is not yet mounted on it.
pub fn load(record: &Record, directory: &Path) -> anyhow::Result<Kept> {
    let entry = &record.entry();
    let path = directory.canonicalize()?;
    let facts = fs::metadata(&path)?;
    let kept = Kept {
        directory: path,
        device: facts.dev(),
        inode: facts.ino(),
    };
    let (disk, ram) = (underneath::open(&kept)?, open_in_ram(record)?);
    ensure!(
        Node::of(&ram.0)?.id.has_birth_time(),
        "its inodes are too small to tell files apart; take -I out of the mkfs options"
    );
    if Journal::exists(&disk) {
        Journal::open(&disk)?;
    }
    let tree = scan_underneath(&disk)?;
    let make_room = || {
        rustix::fs::syncfs(&ram.0)?;
        client::update_free_space(entry)
    };
    let loader = Loader {
        disk: &disk,
        ram: &ram,
        make_room: &make_room,
    };
    let index = loader.load(&tree).map_err(|error| {
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind != Some(io::ErrorKind::StorageFull) {
            return error;
        }
        let mut seen = BTreeSet::new();
        let inodes = tree.values().filter(|node| seen.insert(node.id));
        let bytes = size::format(inodes.map(|node| node.allocated).sum());
        anyhow::anyhow!(
            "its {} files of {bytes} do not fit; raise the size or the limit, or delete some. \
             Nothing was changed",
            tree.len() - 1
        )
    })?;
    // Made now, so that a disk that cannot be written shows at once, and a full one has a journal.
    Journal::open(&disk)?;
    index.save(entry)?;
    let history = History {
        last_sync: now(),
        ..History::default()
    };
    history.save(entry).map(|()| kept)
}

/// Writes a kept directory's changes back, and returns their bytes.
pub fn sync(name: &str) -> anyhow::Result<u64> {
    let (entry, _command) = client::lock(name)?;
    let record = client::load(&entry)?;
    let kept = record.kept.as_ref().with_context(|| {
        format!("{name} is not a kept directory; create it with --mount DIR --persist")
    })?;
    revive::ensure_served(&entry)?;
    write_back(&client::load(&entry)?, kept, true)
}

/// [`sync`], for one who has the lock.
pub fn write_back(record: &Record, kept: &Kept, has_writers: bool) -> anyhow::Result<u64> {
    let entry = &record.entry();
    // A sync that the keeper starts inherits this, and may well wait for I/O.
    let _ = process::set_io_flusher(false);
    // Ctrl-Z would hold the writers too.
    process::ignore_signals(&[libc::SIGTSTP]);
    let run = |history: &mut History| {
        let ram = open_in_ram(record)?;
        // An earlier sync may have been killed along with its watchdog.
        let _ = ext4::thaw(ram.0.as_fd());
        let device = Node::of(&ram.0)?.device;
        let disk = &underneath::open(kept)?;
        let mut attempt = |damage: Option<Damage>| {
            let expects_damage = damage.is_some();
            let check_intact = || {
                ensure!(
                    (expects_damage || ext4::errors(device)? == 0) && !entry.has_ended(),
                    "the file system in RAM failed during the sync; try again"
                );
                Ok(())
            };
            let mut syncer = Syncer {
                entry,
                ram: &ram,
                disk,
                has_writers,
                damage,
                check_intact: &check_intact,
            };
            let bytes = syncer.run(history)?;
            for path in syncer.damage.iter().flat_map(|damage| &damage.unreadable) {
                super::warn(format_args!(
                    "{path:?} cannot be read, and keeps its last synced copy"
                ));
            }
            if syncer.damage.is_some_and(|damage| damage.is_new) {
                damage_warning(entry).iter().for_each(super::warn);
            }
            anyhow::Ok(bytes)
        };
        // The sync itself may be the first to meet the damage.
        attempt(Damage::of(entry, device)?).or_else(|error| match Damage::of(entry, device)? {
            Some(damage) => attempt(Some(damage)),
            None => Err(error),
        })
    };
    let noting = || {
        let (mut history, began) = (History::load(entry)?, now());
        let outcome = run(&mut history);
        history.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(bytes) = outcome {
            history.last_sync = began;
            history.syncs += 1;
            history.written_bytes += bytes;
        }
        let saved = history.save(entry);
        outcome.and_then(|bytes| saved.map(|()| bytes))
    };
    noting().with_context(|| format!("{} was not synced", kept.directory.display()))
}

/// What a user should know of a kept directory whose file system in RAM has been damaged.
pub fn damage_warning(entry: &Entry) -> Option<String> {
    damage::is_noted(entry).then(|| {
        format!(
            "its file system in RAM has been damaged, so check the files that changed lately; the copies \
             of files that went missing or were overwritten are kept underneath as *{RESCUED_SUFFIX}. Remove it and create it anew"
        )
    })
}

/// Once the device has ended: settles a sync that was interrupted, and deletes the journal.
pub fn tidy(kept: &Kept) -> anyhow::Result<()> {
    let disk = underneath::open(kept)?;
    match Journal::exists(&disk) {
        true => Journal::open(&disk)?.delete(),
        false => Ok(()),
    }
}

/// What the syncs so far have done.
pub fn status(record: &Record) -> PersistStatus {
    let history = History::load(&record.entry()).unwrap_or_else(|error| History {
        error: Some(format!("{error:#}")),
        ..History::default()
    });
    PersistStatus {
        interval_seconds: record.mount.sync_interval.as_secs(),
        last_sync: history.last_sync,
        syncs: history.syncs,
        synced_bytes: history.written_bytes,
        error: history.error,
        ..PersistStatus::default()
    }
}

/// How many files and directories were made, changed or deleted since the last sync, and the bytes
/// that the next would carry over. It reads the changed files. It fails while a sync runs.
pub fn count_unsynced(name: &str) -> anyhow::Result<(u64, u64)> {
    let entry = Entry::new(name)?;
    let _command = entry.try_lock_commands()?;
    let ram = open_in_ram(&client::load(&entry)?)?;
    let mut index = Index::load(&entry)?;
    let (mut seen, mut files, mut bytes) = (BTreeSet::new(), 0, 0);
    for (path, node) in ram.scan()?.iter().filter(|(_, node)| seen.insert(node.id)) {
        let is_changed = !index.has(node);
        files += u64::from(is_changed);
        match index.inodes.remove(&node.id) {
            _ if !is_changed || !node.is_file() => {}
            None => bytes += node.allocated,
            Some(mut synced) => {
                // It may have been deleted just now.
                let Ok(file) = ram.file(path, OFlags::RDONLY) else {
                    continue;
                };
                synced
                    .contents
                    .update(&file, node.size, index.seed, |edit| {
                        bytes += edit.data.map_or(0, |data| data.len() as u64);
                        Ok(())
                    })?;
            }
        }
    }
    Ok((files + index.inodes.len() as u64, bytes))
}

fn open_in_ram(record: &Record) -> anyhow::Result<Root> {
    Ok(Root(Unattached::new(record)?.open()?))
}

fn now() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}
