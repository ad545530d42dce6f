//! Syncing from a file system in RAM that has had an error, or that was repaired after a crash.
//!
//! What cannot be read keeps its old copy underneath. A file that is missing may have been lost, and one
//! with other bytes may have been garbled. So the first sync after new damage keeps their copies too.

use std::fs;
use std::io::{self, Write};

use denseram_linux::ext4;
use denseram_linux::runtime_files::RuntimeFiles;

/// Exists once there was damage, and holds ext4's count of errors at the last sync since then.
const FILE: &str = "damaged";

/// Notes that files may have gone missing, although ext4 counts no error.
pub fn note(files: &RuntimeFiles) -> io::Result<()> {
    files.create(FILE)?.set_len(0)
}

/// The error of a sync that expected no damage, and found a name without an inode.
#[derive(Debug)]
pub struct Found;

impl std::fmt::Display for Found {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the file system in RAM is damaged")
    }
}

/// Whether any sync has met damage, or will.
pub fn is_noted(files: &RuntimeFiles) -> bool {
    files.path(FILE).exists()
}

/// What one sync knows of the damage.
#[derive(Clone, Copy)]
pub struct Damage {
    device: u64,
    /// Whether any has come since the last sync that wrote something.
    pub is_new: bool,
}

impl Damage {
    /// `None` if the file system on `device` is sound.
    pub fn of(files: &RuntimeFiles, device: u64) -> io::Result<Option<Self>> {
        let errors = ext4::errors(device)?;
        let noted = fs::read_to_string(files.path(FILE)).ok();
        Ok((errors > 0 || noted.is_some()).then(|| Self {
            device,
            is_new: noted != Some(errors.to_string()),
        }))
    }

    /// Call it once a sync has written what it found. The errors that its own reads met are not new.
    pub fn note_synced(&self, files: &RuntimeFiles) -> io::Result<()> {
        note(files)?;
        write!(files.create(FILE)?, "{}", ext4::errors(self.device)?)
    }
}
