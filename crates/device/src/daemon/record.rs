//! The device record, which describes one device. Each keeper gets it as an argument, and commands read it
//! from the runtime directory.
//!
//! Other releases read it too, so a field may be added, but never changes its meaning.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_block::{Route, RouteParameters};
use denseram_dirsync::Kept;
use denseram_linux::{machine, segments};
use denseram_store::{Algorithm, PAGE, SharedRegion};
use serde::{Deserialize, Serialize};

use super::memory_plan::{Inputs, MemoryPlan};

/// The format version of the record, the shared state and the keeper's arguments.
pub const FORMAT: u32 = 1;

/// The signal that asks a keeper to remove its device as soon as nothing uses it.
pub const SHUTDOWN_SIGNAL: i32 = libc::SIGPWR;
/// The signal that makes a keeper read the shared state again. A process without a handler ignores SIGURG.
pub const STATE_CHANGED_SIGNAL: i32 = libc::SIGURG;

/// The error context that marks a record as impossible to parse.
#[derive(Clone, Copy, Debug)]
pub struct DamagedRecord;

impl std::fmt::Display for DamagedRecord {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the device's record is damaged")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub name: String,
    pub usage: Usage,
    /// The block device's path, or the NBD URI. It is empty until the device exists.
    pub device: String,
    /// The block device's number, which still identifies it if its node is deleted. 0 if it is not known.
    #[serde(default)]
    pub device_number: u64,
    pub route: Route,
    /// The System V shared memory id of the store's region.
    pub region: i32,
    /// The region's System V key. A region without a key is freed when the device's processes end.
    #[serde(default)]
    pub region_key: Option<i32>,
    /// The device's sector size, or 0 if it is not known.
    #[serde(default)]
    pub sector_bytes: u32,
    /// True if the device's processes stay in the cgroup of whoever created the device.
    #[serde(default)]
    pub supervised: bool,
    #[serde(default)]
    pub swap: Swap,
    pub backing: Option<PathBuf>,
    /// The runtime directory.
    pub directory: PathBuf,
    /// How many directories were created for the mount point, counted from the mount point upwards. They
    /// are removed with the device.
    pub made_directories: usize,
    /// The RAM that is kept ready for swap-outs.
    pub reserve_bytes: u64,
    pub warnings: Vec<String>,
    /// The cgroup that we created for the device, and must remove. `None` if systemd created it.
    #[serde(default)]
    pub cgroup: Option<PathBuf>,
    /// True if systemd sends the keeper [`SHUTDOWN_SIGNAL`] when the machine shuts down.
    #[serde(default)]
    pub ends_at_shutdown: bool,
    #[serde(default)]
    pub mount: MountSettings,
    /// For a kept directory. It is set only once all of the directory's files are loaded into RAM.
    #[serde(default)]
    pub kept: Option<Kept>,
    /// The previous record, if the device's front end died and was replaced. It stays until the mounts have
    /// moved to the new block device.
    #[serde(default)]
    pub replaced: Option<Box<Record>>,
    pub fds: Fds,
}

/// The record's fields for a device that is swap, or may become swap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Swap {
    /// True for a bare device on which someone has written a swap header. Its processes run in swap mode
    /// (locked in RAM and real-time), so that they are ready for a `swapon`.
    pub is_expected: bool,
    /// True if the user chose no size. The swap area may then be shrunk while other swap is on.
    pub has_default_size: bool,
    /// True if the probe has passed its self-test on this kernel.
    pub is_probe_proven: bool,
    /// The thread name that marks a `swapon` as ours, and so arms the probe.
    pub arming_thread: String,
    /// True if the keeper forbids hibernation, except while swap is paused. False if the kernel has no way to
    /// forbid it. `None` for a bare device, and if an earlier release started the processes: any ban is then
    /// among the descriptors that they all inherit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub can_pause: Option<bool>,
}

/// The record's fields for a [`Usage::Mount`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MountSettings {
    /// The mount options, in the syntax of `--mount-options`.
    pub options: String,
    /// The time between a kept directory's syncs. Zero turns periodic syncs off.
    pub sync_interval: Duration,
    pub ends_when_unmounted: bool,
}

/// What a device was created for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Usage {
    /// A block device that we neither format nor mount.
    Bare,
    /// A swap area that we turn on.
    Swap {
        /// The swap priority, from -1 (the kernel chooses) to 32767.
        priority: i16,
        /// Whether to start the OOM killer when nothing more can be stored.
        oom_kill: bool,
    },
    /// A new ext4 file system, mounted on this directory.
    Mount(PathBuf),
    /// An NBD export at this socket path or HOST:PORT.
    Nbd(String),
}

impl Usage {
    /// The name that `status` shows.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Bare => "bare",
            Self::Swap { .. } => "swap",
            Self::Mount(_) => "mount",
            Self::Nbd(_) => "nbd",
        }
    }
}

/// The file descriptors that the keeper and the worker inherit. The numbers are the same in each process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fds {
    /// The listening control socket.
    pub control: RawFd,
    /// The front end's descriptor: the ublk driver, the NBD driver's socket, the FUSE connection or the
    /// listening NBD socket.
    pub front: RawFd,
    /// A socket pair that holds the connections of NBD clients until the next worker takes them.
    pub mailbox: [RawFd; 2],
    pub backing: Option<RawFd>,
    /// The probe's BPF array and ring buffer.
    pub probe: Option<[RawFd; 2]>,
    /// A BPF array with one bit for each swap slot whose page was swept. Devices of the first release have
    /// none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swept: Option<RawFd>,
    /// `/proc/sysrq-trigger`, if the OOM killer may be started.
    pub sysrq: Option<RawFd>,
    /// Every descriptor that a new keeper must inherit: those above, and those that only have to stay open.
    pub all: Vec<RawFd>,
}

impl Record {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct RecordVersion {
            format: u32,
        }
        let RecordVersion { format } = serde_json::from_str(text).context(DamagedRecord)?;
        ensure!(
            format == FORMAT,
            "the device's record has format {format}, and this denseram reads only format {FORMAT}"
        );
        serde_json::from_str(text).context(DamagedRecord)
    }

    pub fn to_json(&self) -> anyhow::Result<String> {
        serde_json::to_string(self).context("paths must be valid UTF-8")
    }

    /// The memory plan for a device of `size` bytes, on this machine and with this executable.
    /// `arena_bytes` is `None` until the store has been created.
    pub fn plan_for(
        &self,
        size: u64,
        arena_bytes: Option<u64>,
        limit: Option<u64>,
        algorithm: Algorithm,
        backing_bytes: u64,
    ) -> MemoryPlan {
        let is_swap = self.is_swap();
        let wanted = RouteParameters {
            name: &self.name,
            size,
            sector_bytes: PAGE as u32,
            limit,
            is_swap,
            has_real_time: is_swap,
            real_time_margin: denseram_swap::watermarks::real_time_margin,
        };
        MemoryPlan::new(Inputs {
            ram: denseram_size::total_ram(),
            processors: machine::processors() as u64,
            frontend: self.route.frontend().footprint(wanted),
            has_journal: self.route.frontend().journal().is_some(),
            program_bytes: machine::mapped_file_bytes(),
            size,
            arena_bytes,
            limit,
            is_swap,
            writes_zstd: matches!(algorithm, Algorithm::Zstd(_)),
            backing_bytes,
        })
    }

    /// The memory plan for the running device. The reserve keeps the size that it was created with.
    pub fn plan(&self, region: &SharedRegion) -> MemoryPlan {
        let plan = self.plan_for(
            region.size(),
            Some(region.arena_bytes()),
            region.limit(),
            region.algorithm(),
            region.backing_bytes(),
        );
        MemoryPlan {
            reserve: self.reserve_bytes,
            ..plan
        }
    }

    /// True if the device may have programs killed when nothing more can be stored.
    pub fn kills(&self) -> bool {
        self.swap.is_expected || matches!(self.usage, Usage::Swap { oom_kill: true, .. })
    }

    /// True if the device's processes run in swap mode: locked in RAM, and at real-time priority.
    pub fn is_swap(&self) -> bool {
        self.swap.is_expected || matches!(self.usage, Usage::Swap { .. })
    }

    /// True for a bare device whose front end is safe for swap, so that someone may run `mkswap` on it.
    pub fn may_become_swap(&self) -> bool {
        self.usage == Usage::Bare && self.route.frontend().swap_margin().is_some()
    }

    /// True if the device's region still exists, even if its processes are gone.
    pub fn has_lasting_region(&self) -> bool {
        let id = self.region_key.and_then(|key| segments::id_of(key).ok());
        id == Some(self.region)
    }

    /// Marks the region for deletion. The kernel frees it when the last process detaches.
    pub fn destroy_region(&self) {
        if self.has_lasting_region() {
            let _ = segments::destroy(self.region);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One record for each route, as the release that introduced format 1 wrote them.
    const RELEASED: &str = include_str!("../../../../tests/fixtures/formats/records-1.jsonl");

    #[test]
    fn released_records_keep_every_field() {
        let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        for line in RELEASED.lines() {
            let again = value(&Record::parse(line).unwrap().to_json().unwrap());
            for (field, released) in value(line).as_object().unwrap() {
                // Nothing ever read this field.
                if field != "overhead_bytes" {
                    assert_eq!(&again[field], released, "{field}");
                }
            }
        }
        let later = RELEASED.replacen("\"format\":1", "\"format\":99", 1);
        let refusal = Record::parse(later.lines().next().unwrap()).unwrap_err();
        assert!(refusal.to_string().contains("format 99"));
    }
}
