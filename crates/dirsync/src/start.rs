//! Starts a kept directory: checks that nothing uses the directory, and loads its files into RAM.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use denseram_linux::runtime_files::RuntimeFiles;
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};

use crate::history::{History, Notes, now};
use crate::index::Index;
use crate::journal::Journal;
use crate::kept::Kept;
use crate::load::Loader;
use crate::ram::Ram;
use crate::survey::Survey;
use crate::underneath::Disk;
use crate::users;

/// The directory underneath has this extended attribute while its device is near its limit, or past it.
const WAS_FULL: &str = "trusted.denseram.full";

/// Refuses a directory that a program is using. The path `real` has no symbolic link. The subdirectories in
/// `pass_through` stay underneath, and so may be in use.
pub fn check(real: &Path, pass_through: &[PathBuf]) -> anyhow::Result<()> {
    users::check(real, &passed(real, pass_through)?)
}

/// The bytes that [`load`] would copy from the directory `real`, before compression.
pub fn bytes_to_load(real: &Path, pass_through: &[PathBuf]) -> anyhow::Result<u64> {
    let top = fs::File::open(real)?.into();
    Ok(Survey::of(&top, &passed(real, pass_through)?)?.bytes)
}

/// The paths in `real` that stay underneath: those that the user asked for, and all mount points.
fn passed(real: &Path, pass_through: &[PathBuf]) -> anyhow::Result<BTreeSet<PathBuf>> {
    let mut passed = users::mount_points_in(real)?;
    passed.extend(pass_through.iter().cloned());
    Ok(passed)
}

/// Copies the files of `directory` to an empty file system in RAM, which is not yet mounted on that
/// directory.
///
/// When the file system seems full, its dirty data is written out and `recount_room` is called. Its argument
/// is true if the device may then go past its limit.
pub fn load(
    files: &RuntimeFiles,
    ram: &Ram,
    directory: &Path,
    pass_through: &[PathBuf],
    recount_room: &dyn Fn(bool) -> anyhow::Result<()>,
) -> anyhow::Result<Kept> {
    ram.check_features()?;
    let path = directory.canonicalize()?;
    for part in pass_through.iter().map(|part| path.join(part)) {
        fs::create_dir_all(&part)
            .with_context(|| format!("cannot make {part:?} a directory to pass through"))?;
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
    let (disk, mut notes) = (Disk::open(&kept)?, Notes::default());
    // Opening the journal finishes or undoes a sync that a crash has interrupted.
    if Journal::exists(&disk) {
        Journal::open(&disk, files, &mut notes)?;
    }
    // Overwrites can take a device past its limit, and that must not keep the directory from starting again.
    let may_exceed = was_full(&disk);
    let make_room = |is_last_try: bool| {
        rustix::fs::syncfs(&ram.top)?;
        recount_room(is_last_try && may_exceed)
    };
    let seed = fastrand::u64(..);
    let mut loader = Loader {
        disk: &disk,
        ram,
        seed,
        index: Index::next(files, seed)?,
        passed: passed(&kept.directory, pass_through)?,
        make_room: &make_room,
    };
    if let Err(error) = loader.load() {
        let is_full = error.root_cause().downcast_ref().map(io::Error::kind)
            == Some(io::ErrorKind::StorageFull);
        ensure!(
            !is_full,
            Survey::of(&disk.root.0, &loader.passed)?.too_large_message()
        );
        return Err(error);
    }
    Index::promote(files, true)?;
    // A passed directory inside another needs no bind mount of its own.
    let is_outermost = |path: &&PathBuf| {
        !path
            .ancestors()
            .skip(1)
            .any(|above| loader.passed.contains(above))
    };
    kept.passed = loader.passed.iter().filter(is_outermost).cloned().collect();
    // Create the journal now. A disk that cannot be written then shows at once, and a disk that fills up later
    // already has a journal.
    Journal::open(&disk, files, &mut notes)?;
    let mut history = History {
        last_sync: now(),
        ..History::default()
    };
    history.add_notes(notes);
    history.save(files).map(|()| kept)
}

fn was_full(disk: &Disk) -> bool {
    fgetxattr(&disk.root.0, WAS_FULL, &mut [0; 0]).is_ok()
}

/// Records underneath whether the next start may need more RAM than the limit.
pub fn note_fullness(disk: &Disk, is_full: bool) {
    let _ = match (is_full, was_full(disk)) {
        (true, false) => fsetxattr(&disk.root.0, WAS_FULL, &[], XattrFlags::empty()),
        (false, true) => fremovexattr(&disk.root.0, WAS_FULL),
        _ => Ok(()),
    };
}
