//! What a user asks of a new device.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::store::Algorithm;

/// The priority of swap unless one is given: above any disk's, as is usual for zram.
pub const DEFAULT_PRIORITY: i16 = 100;
const MAX_NAME_BYTES: usize = 32;

/// A device to create.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// Its name, accepted by [`parse_name`].
    pub name: String,
    /// Its capacity in bytes, rounded up to whole pages at creation.
    pub size: u64,
    /// The most RAM that it may cost.
    pub limit: Option<u64>,
    /// The limit as it was written, if it is to follow the machine's RAM.
    pub limit_formula: Option<String>,
    /// Whether it stays in its creator's cgroup, for a supervisor to watch.
    pub supervised: bool,
    /// How it compresses.
    pub algorithm: Algorithm,
    /// What it is for.
    pub usage: Usage,
    /// How it becomes a block device.
    pub attach: Attach,
    /// Where it spills.
    pub backing: Option<Backing>,
}

/// What a device is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Usage {
    /// A block device with nothing on it.
    Bare,
    /// Swap, turned on.
    Swap {
        /// From -1 (the kernel chooses) to 32767.
        priority: i16,
        /// Whether to start the OOM killer when nothing more can be stored.
        oom_kill: bool,
    },
    /// A new ext4 file system, mounted on this directory.
    Mount(PathBuf),
    /// An NBD export at this socket path or HOST:PORT.
    Nbd(String),
}

/// How a store becomes a block device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Attach {
    /// ublk where the kernel has it, else FUSE
    #[default]
    Auto,
    /// The kernel's driver for block devices in user space
    Ublk,
    /// A loop device over a FUSE file
    Fuse,
}

/// A flash tier.
#[derive(Clone, Debug, PartialEq)]
pub struct Backing {
    /// A file, created if missing, or a block device.
    pub path: PathBuf,
    /// How much of it to use.
    pub size: Option<u64>,
    /// The most bytes to write in a day.
    pub write_budget: Option<u64>,
    /// Whether to overwrite foreign contents.
    pub force: bool,
}

/// Accepts a device's name. Names become file names and metric labels, so they are plain.
pub fn parse_name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.chars().all(plain)
        && !text.starts_with(['.', '-'])
    {
        return Ok(text.into());
    }
    Err(format!(
        "{text:?} is not a device name; use 1 to {MAX_NAME_BYTES} letters, digits, '_', '.' or \
         '-', and start with neither '.' nor '-'"
    ))
}
