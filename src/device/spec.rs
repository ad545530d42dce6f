//! What a user asks of a new device.

use std::path::PathBuf;
use std::time::Duration;

use super::Usage;
use crate::daemon::record::Record;
use crate::serve::Route;
use crate::store::{Algorithm, MAX_SIZE, SharedRegion};

/// The priority of swap unless one is given: above any disk's, as is usual for zram.
pub const DEFAULT_PRIORITY: i16 = 100;
/// A smaller write has to decompress its page and compress it again.
pub const DEFAULT_SECTOR_BYTES: u32 = 4096;
/// The most that a power cut costs a kept directory, unless another is given.
pub const DEFAULT_SYNC_INTERVAL: Duration = Duration::from_secs(3600);

/// A mounted disk can grow to this many times its first size.
pub const GROWTH: u64 = 8;

/// The size of a mounted disk unless one is given, as for a tmpfs.
pub const DEFAULT_MOUNT_SIZE: &str = "50%";

/// The size of swap unless one is given. Full of typical heaps, it costs half of RAM. Without the
/// free-slot probe, dead slots may fill the whole device, so it is kept smaller.
pub fn default_swap_size(has_probe: bool) -> &'static str {
    match has_probe {
        true => "min(ram * 2, 32G)",
        false => "min(ram, 16G)",
    }
}

/// A device to create.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// Its name, accepted by [`parse_name`](super::parse_name).
    pub name: String,
    /// Its capacity in bytes. A block device's is rounded up to whole pages at creation.
    pub size: u64,
    /// Whether nobody chose that size.
    pub has_default_size: bool,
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

impl Spec {
    /// What would be asked for to get an existing device as it is now, at the same address.
    pub(super) fn of(record: &Record, region: &SharedRegion) -> Self {
        let usage = match (&record.usage, record.route.socket_path()) {
            (Usage::Nbd(_), Some(path)) => Usage::Nbd(path.display().to_string()),
            (Usage::Nbd(_), None) => Usage::Nbd(record.device.replace("nbd://", "")),
            _ if record.swap.is_expected => Usage::Swap {
                priority: -1,
                oom_kill: true,
            },
            (usage, _) => usage.clone(),
        };
        Self {
            name: record.name.clone(),
            size: region.size(),
            has_default_size: record.swap.has_default_size,
            limit: region.limit(),
            limit_formula: None,
            supervised: record.supervised,
            algorithm: region.algorithm(),
            usage,
            attach: match record.route {
                Route::Ublk(_) => Attach::Ublk,
                Route::NbdDevice(_) => Attach::NbdDevice,
                Route::Fuse(_) => Attach::Fuse,
                Route::Nbd(_) => Attach::Auto,
            },
            sector_bytes: Some(record.sector_bytes)
                .filter(|&bytes| bytes > 0)
                .unwrap_or(DEFAULT_SECTOR_BYTES),
            file_system: FileSystem {
                mount_options: record.mount.options.clone(),
                mkfs_options: String::new(),
                pass_through: Vec::new(),
                persist: record.kept.as_ref().map(|_| record.mount.sync_interval),
                ends_when_unmounted: record.mount.ends_when_unmounted,
            },
            backing: record.backing.clone().map(|path| Backing {
                path,
                size: Some(region.backing_bytes()),
                write_budget: None,
                force: false,
            }),
        }
    }

    /// The same with the size of the whole block device, in which a file system has room to grow.
    pub(super) fn whole(&self) -> Self {
        let growth = if matches!(self.usage, Usage::Mount(_)) {
            GROWTH
        } else {
            1
        };
        Self {
            size: self.size.saturating_mul(growth).min(MAX_SIZE),
            ..self.clone()
        }
    }

    pub(super) fn is_swap(&self) -> bool {
        matches!(self.usage, Usage::Swap { .. })
    }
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
    /// For a kept directory: the subdirectories that stay underneath.
    pub pass_through: Vec<PathBuf>,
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
