//! A device's status. This is the output of `status --json`, so fields may be added but never changed.

use std::collections::BTreeMap;

use denseram_block::Traffic;
use serde::{Deserialize, Serialize};

use super::memory_plan::MemoryPlan;

/// A device's state at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The device's name.
    pub name: String,
    /// The release of denseram that serves the device.
    pub version: String,
    /// The format version of the device's store.
    pub format: u64,
    /// The block device's path, or the NBD URI.
    pub device: String,
    /// `ublk`, `nbd-device`, `fuse` or `nbd`.
    pub attach: String,
    /// What the device was created for: `bare`, `swap`, `mount` or `nbd`.
    pub usage: String,
    /// Where the device was mounted when it was created.
    pub mount_point: Option<String>,
    /// Present only while the file system that was created on the device is mounted.
    pub space: Option<SpaceStatus>,
    /// Present only for a kept directory.
    pub persist: Option<PersistStatus>,
    /// The compression algorithm, in the syntax of `--algorithm`.
    pub algorithm: String,
    /// The device's capacity.
    pub size_bytes: u64,
    /// The size that a mounted disk can grow to.
    pub largest_size_bytes: Option<u64>,
    /// The uncompressed size of all live data, in RAM and on flash.
    pub data_bytes: u64,
    /// The size of the compressed objects in RAM.
    pub compressed_bytes: u64,
    /// All the RAM that the device costs, its processes included.
    pub memory_bytes: u64,
    /// The RAM that the device needs besides its data.
    pub memory_plan: MemoryPlan,
    /// The highest `memory_bytes` seen.
    pub peak_memory_bytes: u64,
    /// The bound on `memory_bytes`.
    pub limit_bytes: Option<u64>,
    /// The formula by which the limit follows the machine's RAM, if there is one.
    pub limit_formula: Option<String>,
    /// Pages and stored bytes in each of [`TIERS`].
    pub tiers: BTreeMap<String, TierStatus>,
    /// The hot and warm data, before compression, that will be recompressed once it is idle.
    pub backlog_bytes: u64,
    /// About how long that recompression will take on the idle CPUs.
    pub backlog_seconds: u64,
    /// Trained dictionaries in use.
    pub dictionaries: u64,
    /// Objects that slab compaction has moved.
    pub moved_objects: u64,
    /// How many times a page has failed its checksum.
    pub damaged_reads: u64,
    /// The backing store's path.
    pub backing: Option<String>,
    /// The backing store's capacity.
    pub backing_size_bytes: u64,
    /// The size of the live records in the backing store.
    pub backing_bytes: u64,
    /// All the bytes that this device has written to the backing store.
    pub backing_written_bytes: u64,
    /// The part of `backing_written_bytes` that garbage collection wrote.
    pub backing_collected_bytes: u64,
    /// The bytes charged to today's write budget, including those of earlier devices on the same backing
    /// store.
    pub backing_written_today_bytes: u64,
    /// The daily write budget.
    pub write_budget_bytes: Option<u64>,
    /// Pages read from the backing store.
    pub backing_read_pages: u64,
    /// Failed reads and writes on the backing store.
    pub backing_errors: u64,
    /// For swap, how the device learns of freed slots: `probe` (every slot) or `discard` (whole clusters
    /// only).
    pub free_slots: Option<String>,
    /// Times that the device started the OOM killer.
    pub oom_kills: u64,
    /// Threads that serve requests.
    pub threads: u64,
    /// Connected NBD clients.
    pub clients: u64,
    /// The process that serves I/O.
    pub worker_pid: u32,
    /// The process that replaces a dead worker.
    pub keeper_pid: u32,
    /// The process that replaces a dead keeper, or 0 if there is none.
    pub standby_pid: u32,
    /// The cgroup v2 path of the keeper and the worker, as in `/proc/PID/cgroup`.
    pub cgroup: Option<String>,
    /// Times that the worker was replaced, upgrades included.
    pub restarts: u64,
    /// Reads since the worker started.
    pub reads: Traffic,
    /// Writes since the worker started.
    pub writes: Traffic,
    /// Discards since the worker started.
    pub discards: Traffic,
    /// What an administrator should know, one sentence each.
    pub warnings: Vec<String>,
}

/// The state of the syncs from a kept directory to the directory on disk underneath it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistStatus {
    /// The time between syncs. 0 if syncs happen only on request.
    pub interval_seconds: u64,
    /// When the two directories were last identical, in seconds since 1970.
    pub last_sync: u64,
    /// The number of successful syncs, and the bytes of file data that they wrote.
    pub syncs: u64,
    pub synced_bytes: u64,
    /// Why the last sync failed, if it did.
    pub error: Option<String>,
    /// The number of files and directories that were created, changed or deleted since the last sync, and
    /// the bytes that the next sync would write. Both are unknown while a sync runs.
    pub unsynced_files: Option<u64>,
    pub unsynced_bytes: Option<u64>,
    /// The paths in the directory that stay on disk.
    pub passed_through: Vec<String>,
}

/// How full a mounted disk is, as `df` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpaceStatus {
    /// The space that files use.
    pub used_bytes: u64,
    /// The space that can still be written.
    pub available_bytes: u64,
    /// The most files and directories that the disk can hold, and how many more can be created.
    pub inodes: u64,
    pub available_inodes: u64,
}

/// The keys of [`Status::tiers`], in the order to show them.
pub const TIERS: [&str; 8] = [
    "same",
    "duplicate",
    "hot",
    "warm",
    "cold",
    "difference",
    "raw",
    "flash",
];

/// What one tier holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TierStatus {
    /// The number of 4 KiB pages.
    pub pages: u64,
    /// The bytes that these pages take in the tier.
    pub bytes: u64,
}
