//! What a device says about itself. This is `status --json`, so fields are only ever added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::memory_plan::MemoryPlan;
use crate::serve::Traffic;

/// A device's state at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The device's name.
    pub name: String,
    /// The release that serves it.
    pub version: String,
    /// The version of its store's format. A release that knows only the first gives none.
    pub format: Option<u64>,
    /// The block device's path, or the NBD URI.
    pub device: String,
    /// `ublk`, `nbd-device`, `fuse` or `nbd`.
    pub attach: String,
    /// `bare`, `swap`, `mount` or `nbd`: what it was created for.
    pub usage: String,
    /// Where it was mounted at creation.
    pub mount_point: Option<String>,
    /// Only while the file system that was made for it is mounted.
    pub space: Option<SpaceStatus>,
    /// Only for a kept directory.
    pub persist: Option<PersistStatus>,
    /// As `--algorithm` takes it.
    pub algorithm: String,
    /// Its capacity.
    pub size_bytes: u64,
    /// What a mounted disk can grow to.
    pub largest_size_bytes: Option<u64>,
    /// Live data, uncompressed, wherever it is.
    pub data_bytes: u64,
    /// The compressed objects in RAM.
    pub compressed_bytes: u64,
    /// All the RAM that the device costs, its processes included.
    pub memory_bytes: u64,
    /// What it costs besides its data. A release that makes no plan gives none.
    pub memory_plan: Option<MemoryPlan>,
    /// The highest `memory_bytes` seen.
    pub peak_memory_bytes: u64,
    /// The bound on `memory_bytes`.
    pub limit_bytes: Option<u64>,
    /// How the limit follows the machine's RAM, if it does.
    pub limit_formula: Option<String>,
    /// Pages and stored bytes in each of [`TIERS`].
    pub tiers: BTreeMap<String, TierStatus>,
    /// Trained dictionaries in use.
    pub dictionaries: u64,
    /// Objects that slab compaction has moved.
    pub moved_objects: u64,
    /// Times that a page failed its check.
    pub damaged_reads: u64,
    /// The backing store's path.
    pub backing: Option<String>,
    /// Its capacity.
    pub backing_size_bytes: u64,
    /// Live records in it.
    pub backing_bytes: u64,
    /// All that this device has written to it.
    pub backing_written_bytes: u64,
    /// The part of that which garbage collection wrote.
    pub backing_collected_bytes: u64,
    /// Charged to today's budget, earlier devices on the same backing store included.
    pub backing_written_today_bytes: u64,
    /// The cap on that figure.
    pub write_budget_bytes: Option<u64>,
    /// Pages read from the backing store.
    pub backing_read_pages: u64,
    /// Its failed reads and writes.
    pub backing_errors: u64,
    /// For swap: `probe` if every freed slot is noticed, else `discard`.
    pub free_slots: Option<String>,
    /// Times that the device started the OOM killer.
    pub oom_kills: u64,
    /// Threads that serve requests.
    pub threads: u64,
    /// Connected NBD clients.
    pub clients: u64,
    /// The process that serves I/O.
    pub worker_pid: u32,
    /// The process that replaces it.
    pub keeper_pid: u32,
    /// The process that replaces the keeper; 0 if there is none.
    pub standby_pid: u32,
    /// The cgroup v2 of keeper and worker, as `/proc/PID/cgroup` has it.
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

/// How a kept directory stands with the one underneath.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistStatus {
    /// Between syncs; 0 if there are none but on request.
    pub interval_seconds: u64,
    /// When the two were last alike, in seconds since 1970.
    pub last_sync: u64,
    /// Syncs that succeeded, and the bytes of files that they wrote.
    pub syncs: u64,
    pub synced_bytes: u64,
    /// Why the last one failed.
    pub error: Option<String>,
    /// The files and directories that were made, changed or deleted since, and the bytes that the
    /// next sync would write. Not known while a sync runs.
    pub unsynced_files: Option<u64>,
    pub unsynced_bytes: Option<u64>,
    /// What in the directory stays underneath.
    pub passed_through: Vec<String>,
}

/// How full a mounted disk is, as `df` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpaceStatus {
    /// What its files take.
    pub used_bytes: u64,
    /// What more it accepts.
    pub available_bytes: u64,
    /// The most files and directories that it can have, and how many more.
    pub inodes: u64,
    pub available_inodes: u64,
}

/// The keys of [`Status::tiers`], in the order to show them.
pub const TIERS: [&str; 7] = ["same", "duplicate", "hot", "warm", "cold", "raw", "flash"];

/// What one tier holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TierStatus {
    /// Pages of 4 KiB.
    pub pages: u64,
    /// What they take there.
    pub bytes: u64,
}
