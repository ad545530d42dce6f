//! Connects a kept directory's device to the dirsync crate, which loads and syncs its files.
//!
//! All of this runs in a command that holds the device's command lock. The worker never touches its own file
//! system, because a worker that waited for itself could not even be killed.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use denseram_dirsync::{self as dirsync, History, Kept, Ram, RamDevice};
use denseram_linux::meminfo::ProcFile;
use denseram_linux::process;
use denseram_size as size;
use denseram_store::PAGE;

use crate::daemon::PROGRAM;
use crate::daemon::record::Record;
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::status::PersistStatus;
use crate::file_system::Unattached;
use crate::{client, command_lock, hand_over, revive};

/// A device counts as nearly full once less than 1/N of its limit is free.
const NEARLY_FULL_DIVISOR: u64 = 4;
/// A load that goes past the limit leaves 1/N of the machine's RAM available.
const SPARED_RAM_DIVISOR: u64 = 8;

/// The keeper takes the command lock for less than this time whenever the machine's mounts change.
const BRIEF_LOCK: Duration = Duration::from_millis(250);

impl RamDevice for Record {
    fn open(&self) -> anyhow::Result<Ram> {
        Ok(Ram::new(
            Unattached::new(self)?.open()?,
            File::open(&self.device)?,
        ))
    }

    fn has_ended(&self) -> bool {
        self.entry().has_ended()
    }

    fn is_nearly_full(&self) -> Option<bool> {
        let status = client::ask_status(&self.entry()).ok()?;
        Some(
            status
                .limit_bytes
                .is_some_and(|limit| status.memory_bytes > limit - limit / NEARLY_FULL_DIVISOR),
        )
    }

    /// The keeper starts the sync at shutdown from its own program, so the device must be upgraded.
    fn before_migration(&self) -> anyhow::Result<()> {
        hand_over::hand_over_unless_ours(&self.entry())
    }

    fn thaw_command(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(PROGRAM).arg("thaw");
        command
    }
}

/// Copies the files of `directory` to the device's empty file system. The subdirectories in `named` stay underneath.
pub fn load(
    record: &Record,
    state: &SharedState,
    directory: &Path,
    named: &[PathBuf],
) -> anyhow::Result<Kept> {
    let (entry, data_blocks) = (record.entry(), state.get(StateField::DataBlocks));
    let recount_room = |may_exceed_limit: bool| {
        if may_exceed_limit {
            let free = ProcFile::open("/proc/meminfo")?.available_ram();
            let spare =
                free.saturating_sub(size::total_ram() / SPARED_RAM_DIVISOR) / 2 / PAGE as u64;
            // The quota reserves only blocks that it knows of. So hiding blocks from it lets files use them.
            state.set(
                StateField::DataBlocks,
                state.get(StateField::DataBlocks).saturating_sub(spare),
            );
        }
        client::update_free_space(&entry)
    };
    let kept = dirsync::load(&entry, &record.open()?, directory, named, &recount_room)?;
    state.set(StateField::DataBlocks, data_blocks);
    client::update_free_space(&entry).map(|()| kept)
}

/// The names of the devices that are kept directories.
pub fn kept_names() -> Vec<String> {
    let kept = client::records().filter(|record| record.kept.is_some());
    kept.map(|record| record.name).collect()
}

/// Writes a kept directory's changes to the directory underneath.
pub fn sync(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = command_lock::lock(name)?;
    let record = client::load(&entry)?;
    let kept = record.kept.as_ref().with_context(|| {
        format!("{name} is not a kept directory; create it with --mount DIR --persist")
    })?;
    revive::ensure_served(&entry)?;
    write_back(&client::load(&entry)?, kept, true)
}

/// Like [`sync`], for a caller that has the command lock.
pub fn write_back(record: &Record, kept: &Kept, has_writers: bool) -> anyhow::Result<()> {
    // A sync that the keeper starts inherits the keeper's protections, and must drop them. A sync may wait for
    // I/O, and loses nothing if the OOM killer ends it.
    let _ = process::set_io_flusher(false);
    let _ = process::set_oom_score(0);
    // Ctrl-Z would stop the sync while the file system is frozen, and so stop its writers too.
    process::ignore_signals(&[libc::SIGTSTP]);
    dirsync::sync(record, &record.entry(), kept, has_writers)
}

/// What the syncs so far have done, and the warnings that they have left.
pub fn status(record: &Record) -> (PersistStatus, Vec<String>) {
    let history = History::load(&record.entry()).unwrap_or_else(|error| History {
        error: Some(format!("{error:#}")),
        ..History::default()
    });
    let failure = history
        .error
        .iter()
        .map(|why| format!("the last sync failed: {why}"));
    let warnings = dirsync::damage_warning(&record.entry())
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

/// How many files and directories were made, changed or deleted since the last sync, and the bytes that the next
/// sync would write. This reads the changed files, and fails while a sync runs.
pub fn count_unsynced(name: &str) -> anyhow::Result<(u64, u64)> {
    let entry = RegistryEntry::new(name)?;
    let began = Instant::now();
    let _command = entry.lock_commands(|| {
        ensure!(
            began.elapsed() < BRIEF_LOCK,
            "another command is changing {name}"
        );
        Ok(())
    })?;
    let record = client::load(&entry)?;
    ensure!(
        record.replaced.is_none(),
        "its file system has not been checked"
    );
    let unsynced = dirsync::count_unsynced(&entry, &record.open()?)?;
    Ok((unsynced.files, unsynced.bytes))
}
