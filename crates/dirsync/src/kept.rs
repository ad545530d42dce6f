//! Identifies the directory underneath. This is a part of the stored device record.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The directory on disk that lies underneath a kept directory's mount, and receives its syncs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    /// The directory's path, with symbolic links resolved.
    pub directory: PathBuf,
    /// The directory's `st_dev`. Together with `inode`, it identifies the directory even while a mount hides
    /// it.
    pub device: u64,
    /// The directory's inode number on disk.
    pub inode: u64,
    /// The pass-through paths, relative to `directory`. They stay on disk, and are visible through bind
    /// mounts.
    #[serde(default)]
    pub passed: Vec<PathBuf>,
}
