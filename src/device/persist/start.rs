//! Starting a kept directory.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};

use super::history::{History, Notes};
use super::index::Index;
use super::journal::Journal;
use super::load::Loader;
use super::ram::Ram;
use super::underneath::Disk;
use super::users;
use crate::daemon::record::{Kept, Record};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::device::client;
use crate::size;
use crate::sys::machine::ProcFile;

/// On the directory underneath, while its device is about at its limit or past it.
const WAS_FULL: &str = "trusted.denseram.full";
/// That is from this fraction below the limit.
const NEAR_LIMIT: u64 = 4;
/// A load past the limit leaves this fraction of the machine's RAM available.
const SPARED_RAM: u64 = 8;

/// Refuses a directory that is in use. Its path has no symbolic link. `named` is to be passed through.
pub fn check(real: &Path, named: &[PathBuf]) -> anyhow::Result<()> {
    users::check(real, &passed(real, named)?)
}

fn passed(real: &Path, named: &[PathBuf]) -> anyhow::Result<BTreeSet<PathBuf>> {
    let mut passed = users::mount_points_in(real)?;
    passed.extend(named.iter().cloned());
    Ok(passed)
}

/// Copies the directory's files to the device's empty file system, which is not yet mounted on it.
pub fn load(
    record: &Record,
    state: &SharedState,
    directory: &Path,
    named: &[PathBuf],
) -> anyhow::Result<Kept> {
    let (entry, path) = (&record.entry(), directory.canonicalize()?);
    for part in named.iter().map(|part| path.join(part)) {
        fs::create_dir_all(&part).with_context(|| format!("cannot make {part:?}"))?;
        ensure!(
            part.canonicalize()? == part,
            "{part:?} cannot be passed through, since a symbolic link leads there"
        );
    }
    let facts = fs::metadata(&path)?;
    let mut kept = Kept {
        directory: path,
        device: facts.dev(),
        inode: facts.ino(),
        passed: Vec::new(),
    };
    let (disk, ram, mut notes) = (Disk::open(&kept)?, Ram::open(record)?, Notes::default());
    if Journal::exists(&disk) {
        Journal::open(&disk, entry, &mut notes)?;
    }
    // Overwrites can take a directory past its limit, and that must not keep it from starting again.
    let may_exceed = fgetxattr(&disk.root.0, WAS_FULL, &mut [0; 0]).is_ok();
    let data_blocks = state.get(StateField::DataBlocks);
    let make_room = |is_full: bool| {
        rustix::fs::syncfs(&ram.top)?;
        if is_full && may_exceed {
            let free = ProcFile::open("/proc/meminfo")?.available_ram();
            let spare =
                free.saturating_sub(size::total_ram() / SPARED_RAM) / 2 / crate::store::PAGE as u64;
            // The quota holds back no block of those that it does not know of.
            state.set(
                StateField::DataBlocks,
                state.get(StateField::DataBlocks).saturating_sub(spare),
            );
        }
        client::update_free_space(entry)
    };
    let seed = fastrand::u64(..);
    let mut loader = Loader {
        disk: &disk,
        ram: &ram,
        seed,
        index: Index::next(entry, seed)?,
        passed: passed(&kept.directory, named)?,
        make_room: &make_room,
    };
    if let Err(error) = loader.load() {
        let is_full = error.root_cause().downcast_ref().map(io::Error::kind)
            == Some(io::ErrorKind::StorageFull);
        ensure!(!is_full, loader.too_large()?);
        return Err(error);
    }
    state.set(StateField::DataBlocks, data_blocks);
    client::update_free_space(entry)?;
    Index::promote(entry, true)?;
    // One that is inside another comes with that.
    let is_outermost = |path: &&PathBuf| {
        !path
            .ancestors()
            .skip(1)
            .any(|above| loader.passed.contains(above))
    };
    kept.passed = loader.passed.iter().filter(is_outermost).cloned().collect();
    // Made now, so that a disk that cannot be written shows at once, and a full one has a journal.
    Journal::open(&disk, entry, &mut notes)?;
    let mut history = History {
        last_sync: super::now(),
        ..History::default()
    };
    history.add_notes(notes);
    history.save(entry).map(|()| kept)
}

/// Leaves word underneath of whether the next start may need more than the limit.
pub fn note_fullness(entry: &RegistryEntry, disk: &Disk) {
    let Ok(status) = client::ask_status(entry) else {
        return;
    };
    let is_full = status
        .limit_bytes
        .is_some_and(|limit| status.memory_bytes > limit - limit / NEAR_LIMIT);
    let _ = match (
        is_full,
        fgetxattr(&disk.root.0, WAS_FULL, &mut [0; 0]).is_ok(),
    ) {
        (true, false) => fsetxattr(&disk.root.0, WAS_FULL, &[], XattrFlags::empty()),
        (false, true) => fremovexattr(&disk.root.0, WAS_FULL),
        _ => Ok(()),
    };
}
