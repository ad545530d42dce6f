//! What a user asks of a new device.

use std::path::PathBuf;

use super::Usage;

use crate::store::Algorithm;

/// The priority of swap unless one is given: above any disk's, as is usual for zram.
pub const DEFAULT_PRIORITY: i16 = 100;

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
    /// Where it spills.
    pub backing: Option<Backing>,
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
