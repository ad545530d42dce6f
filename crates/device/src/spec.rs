//! The settings that a user chooses for a new device, and their defaults.

use std::path::PathBuf;
use std::time::Duration;

use denseram_block::Route;
use denseram_store::{Algorithm, MAX_SIZE, SharedRegion};

use super::Usage;
use crate::daemon::record::Record;

/// The default swap priority. It is above that of any swap on a disk, as is usual for zram.
pub const DEFAULT_PRIORITY: i16 = 100;
/// The default sector size is a whole page, because a smaller write has to decompress its page and compress
/// it again.
pub const DEFAULT_SECTOR_BYTES: u32 = 4096;
/// The default time between a kept directory's syncs. A power cut loses at most this much of its changes.
pub const DEFAULT_SYNC_INTERVAL: Duration = Duration::from_secs(3600);

/// A mounted disk can grow to this many times its first size.
pub const GROWTH_FACTOR: u64 = 8;

/// The default size of a mounted disk: half of RAM, as for a tmpfs.
pub const DEFAULT_MOUNT_SIZE: &str = "50%";

/// The default size of swap. Typical heap data shrinks to a quarter, so RAM runs out at about the same time as
/// the swap slots. Without the probe, pages that the kernel has freed may fill the whole device, so the default is smaller.
pub fn default_swap_size(has_probe: bool) -> &'static str {
    match has_probe {
        true => "min(ram * 4, 64G)",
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
    /// True if `size` is the default, and not the user's choice.
    pub has_default_size: bool,
    /// The most bytes of RAM that it may use.
    pub limit: Option<u64>,
    /// The limit as the user wrote it, if it depends on the machine's RAM and must follow changes to that.
    pub limit_formula: Option<String>,
    /// Whether it stays in its creator's cgroup, for a supervisor to watch.
    pub supervised: bool,
    /// How it compresses.
    pub algorithm: Algorithm,
    /// What it is for.
    pub usage: Usage,
    /// How it becomes a block device.
    pub attach: Attach,
    /// The block device's logical block size in bytes, which is its smallest request.
    pub sector_bytes: u32,
    /// For [`Usage::Mount`].
    pub file_system: FileSystemSpec,
    /// The flash that it moves pages to when RAM is short.
    pub backing: Option<Backing>,
}

impl Spec {
    /// The spec that would recreate an existing device with its current settings, at the same address.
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
            file_system: FileSystemSpec {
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

    /// A copy with the size of the whole block device. For a mounted disk that is [`GROWTH_FACTOR`] times the file
    /// system's size, so that the file system can grow later.
    pub(super) fn whole(&self) -> Self {
        let growth = if matches!(self.usage, Usage::Mount(_)) {
            GROWTH_FACTOR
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
pub struct FileSystemSpec {
    /// Accepted by [`check_mount_options`](super::check_mount_options).
    pub mount_options: String,
    /// Accepted by [`check_mkfs_options`](super::check_mkfs_options).
    pub mkfs_options: String,
    /// For a kept directory: the time between syncs, or zero to sync only on request. `None` for other disks.
    pub persist: Option<Duration>,
    /// For a kept directory: the subdirectories that stay on the disk underneath, instead of moving to RAM.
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

/// The settings of a backing store.
#[derive(Clone, Debug, PartialEq)]
pub struct Backing {
    /// A file, created if missing, or a block device.
    pub path: PathBuf,
    /// How many bytes of it to use.
    pub size: Option<u64>,
    /// The most bytes to write in a day.
    pub write_budget: Option<u64>,
    /// Whether to overwrite data that is not denseram's.
    pub force: bool,
}
