//! What a user asks of a new device.

use std::path::PathBuf;
use std::time::Duration;

use super::Usage;

use crate::store::Algorithm;

/// The priority of swap unless one is given: above any disk's, as is usual for zram.
pub const DEFAULT_PRIORITY: i16 = 100;
/// A smaller write has to decompress its page and compress it again.
pub const DEFAULT_SECTOR_BYTES: u32 = 4096;
/// The most that a power cut costs a kept directory, unless another is given.
pub const DEFAULT_SYNC_INTERVAL: Duration = Duration::from_secs(3600);

/// A device to create.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// Its name, accepted by [`parse_name`](super::parse_name).
    pub name: String,
    /// Its capacity in bytes. A block device's is rounded up to whole pages at creation.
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
    /// The block device's smallest request.
    pub sector_bytes: u32,
    /// For [`Usage::Mount`].
    pub file_system: FileSystem,
    /// Where it spills.
    pub backing: Option<Backing>,
}

/// How a disk is made and mounted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileSystem {
    /// Accepted by [`check_mount_options`](super::check_mount_options).
    pub mount_options: String,
    /// Accepted by [`check_mkfs_options`](super::check_mkfs_options).
    pub mkfs_options: String,
    /// For a kept directory: the time between syncs, or zero for none but on request.
    pub persist: Option<Duration>,
    /// Whether unmounting it removes the device.
    pub ends_when_unmounted: bool,
}

/// How a store becomes a block device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Attach {
    /// ublk where the kernel has it, else its NBD driver, else FUSE
    #[default]
    Auto,
    /// The kernel's driver for block devices in user space
    Ublk,
    /// The kernel's NBD driver
    NbdDevice,
    /// A loop device over a FUSE file, which cannot be swap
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
