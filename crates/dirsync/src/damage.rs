//! Tracks whether the file system in RAM is damaged: ext4 has reported an error, or it was repaired after a
//! crash.
//!
//! Damage makes a sync more careful with the *copies*, which are the files underneath. A file that cannot be
//! read keeps its old copy. A missing file may have been lost and not deleted, and a file with other bytes
//! may have been garbled. So the first sync after new damage also keeps the old copies of those files, under
//! other names.

use std::fs;
use std::io::{self, Write};

use denseram_linux::ext4;
use denseram_linux::runtime_files::RuntimeFiles;

/// This runtime file exists once there has been damage. It holds ext4's error count at the end of the last
/// sync, or is empty if the damage was noted after that sync.
const FILE: &str = "damaged";

/// Records that files may have gone missing, even if ext4 counts no error. The next sync treats this as new
/// damage.
pub fn note(files: &RuntimeFiles) -> io::Result<()> {
    files.create(FILE)?.set_len(0)
}

/// The error of a sync that expected no damage, but found a name whose inode is missing.
#[derive(Debug)]
pub struct Found;

impl std::fmt::Display for Found {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the file system in RAM is damaged")
    }
}

/// True if damage has ever been recorded for this device.
pub fn is_noted(files: &RuntimeFiles) -> bool {
    files.path(FILE).exists()
}

/// What one sync knows about the damage.
#[derive(Clone, Copy)]
pub struct Damage {
    device: u64,
    /// True if there has been more damage since the last sync that wrote something.
    pub is_new: bool,
}

impl Damage {
    /// `None` if the file system on the block device `device` has never been damaged.
    pub fn of(files: &RuntimeFiles, device: u64) -> io::Result<Option<Self>> {
        let errors = ext4::errors(device)?;
        let noted = fs::read_to_string(files.path(FILE)).ok();
        Ok((errors > 0 || noted.is_some()).then(|| Self {
            device,
            is_new: noted != Some(errors.to_string()),
        }))
    }

    /// Records that a sync has dealt with all damage so far. That includes the errors that the sync's own
    /// reads caused, so they do not count as new damage next time.
    pub fn note_synced(&self, files: &RuntimeFiles) -> io::Result<()> {
        note(files)?;
        write!(files.create(FILE)?, "{}", ext4::errors(self.device)?)
    }
}
