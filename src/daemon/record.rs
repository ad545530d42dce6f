//! What a device is. Every keeper is started with it, and `remove` reads it from
//! the runtime directory. Other releases read it too, so fields are only ever added.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::memory_plan::{Inputs, MemoryPlan};
use super::registry::Entry;
use crate::serve::{Route, Wanted};
use crate::store::{Algorithm, PAGE, SharedRegion};
use crate::sys::{machine, segments};

/// The version of the record, the shared state and the keeper's arguments.
pub const FORMAT: u32 = 1;

/// Asks for the device to be removed as soon as nothing uses it.
pub const SHUTDOWN_SIGNAL: i32 = libc::SIGPWR;
/// Has a keeper look at the shared state. A process that does not expect it ignores it.
pub const LOOK_SIGNAL: i32 = libc::SIGURG;

/// The context of an error about a record that cannot be read at all.
#[derive(Clone, Copy, Debug)]
pub struct Damaged;

impl std::fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the device's record is damaged")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub name: String,
    pub usage: Usage,
    /// The block device's path or the NBD URI; empty until it is known.
    pub device: String,
    /// The block device's number, which outlasts its node; 0 if it is not known.
    #[serde(default)]
    pub device_number: u64,
    pub route: Route,
    /// The System V id of the store's region.
    pub region: i32,
    /// Its System V key. A region without one ends with the device's processes.
    #[serde(default)]
    pub region_key: Option<i32>,
    /// 0 if it is not known.
    #[serde(default)]
    pub sector_bytes: u32,
    /// Whether it was created to stay in its creator's cgroup.
    #[serde(default)]
    pub supervised: bool,
    #[serde(default)]
    pub swap: Swap,
    pub backing: Option<PathBuf>,
    /// The runtime directory.
    pub directory: PathBuf,
    /// How many directories, from the mount point up, were made for the device and go with it.
    pub made_directories: usize,
    /// RAM to keep ready for swap-outs.
    pub reserve_bytes: u64,
    /// The plan's [`process_bytes`](MemoryPlan::process_bytes), for releases that make no plan.
    pub overhead_bytes: u64,
    pub warnings: Vec<String>,
    /// A cgroup that was made for the device, and is ours to remove. systemd removes its own.
    #[serde(default)]
    pub cgroup: Option<PathBuf>,
    /// Whether systemd sends the keeper [`SHUTDOWN_SIGNAL`] when the machine shuts down.
    #[serde(default)]
    pub ends_at_shutdown: bool,
    #[serde(default)]
    pub mount: Mount,
    /// Set only once the directory's files are all in RAM.
    #[serde(default)]
    pub kept: Option<Kept>,
    /// The device as it was on a route that has died, until its mounts have moved to this one.
    #[serde(default)]
    pub replaced: Option<Box<Record>>,
    pub fds: Fds,
}

/// More about a device that is swap, or may become swap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Swap {
    /// A bare device that holds a swap header: its processes run as those of swap do.
    pub is_expected: bool,
    /// Whether nobody chose its size, so that the swap area may be cut beside other swap.
    pub has_default_size: bool,
    /// Whether a probe has passed the self-test on this kernel.
    pub is_probe_proven: bool,
    /// A thread of this name arms the probe when it turns swap on.
    pub arming_thread: String,
}

/// More about a [`Usage::Mount`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    /// As `--mount-options` takes them.
    pub options: String,
    /// The time between a kept directory's syncs; 0 for none.
    pub sync_interval: Duration,
    pub ends_when_unmounted: bool,
}

/// The directory underneath a kept one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    /// Its path without symbolic links.
    pub directory: PathBuf,
    pub device: u64,
    pub inode: u64,
    /// What in it stays underneath, and shows through a bind mount.
    #[serde(default)]
    pub passed: Vec<PathBuf>,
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

impl Usage {
    /// Its name in `status`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Bare => "bare",
            Self::Swap { .. } => "swap",
            Self::Mount(_) => "mount",
            Self::Nbd(_) => "nbd",
        }
    }
}

/// The descriptors that keeper and worker inherit, under the same numbers in each.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fds {
    /// The listening control socket.
    pub control: RawFd,
    /// The ublk driver, the NBD driver's socket, the FUSE connection or the listening NBD socket.
    pub front: RawFd,
    /// A socket pair in which NBD clients wait for the next worker.
    pub mailbox: [RawFd; 2],
    pub backing: Option<RawFd>,
    /// The free-slot probe's array and ring.
    pub probe: Option<[RawFd; 2]>,
    /// An array with a bit for each slot whose page was swept. The first release made none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swept: Option<RawFd>,
    /// `/proc/sysrq-trigger`, if the OOM killer may be started.
    pub sysrq: Option<RawFd>,
    /// Every descriptor to hand on: those above, and those that work by being open.
    pub all: Vec<RawFd>,
}

impl Record {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = serde_json::from_str(text).context(Damaged)?;
        ensure!(
            format == FORMAT,
            "the device's record has format {format}, and this denseram reads only format {FORMAT}"
        );
        serde_json::from_str(text).context(Damaged)
    }

    pub fn entry(&self) -> Entry {
        Entry {
            directory: self.directory.clone(),
            name: self.name.clone(),
        }
    }

    pub fn to_json(&self) -> anyhow::Result<String> {
        serde_json::to_string(self).context("paths must be valid UTF-8")
    }

    /// The plan for a device of `size` bytes on this machine, with this program.
    pub fn plan_for(
        &self,
        size: u64,
        limit: Option<u64>,
        algorithm: Algorithm,
        backing_bytes: u64,
    ) -> MemoryPlan {
        let is_swap = self.is_swap();
        let wanted = Wanted {
            name: &self.name,
            size,
            sector_bytes: PAGE as u32,
            limit,
            is_swap,
            has_real_time: is_swap,
        };
        MemoryPlan::new(Inputs {
            ram: crate::size::total_ram(),
            frontend: self.route.frontend().footprint(wanted),
            has_journal: self.route.frontend().journal().is_some(),
            program_bytes: machine::mapped_file_bytes(),
            size,
            limit,
            is_swap,
            writes_zstd: matches!(algorithm, Algorithm::Zstd(_)),
            backing_bytes,
        })
    }

    /// The plan for the live device, which keeps the reserve that it was created with.
    pub fn plan(&self, region: &SharedRegion) -> MemoryPlan {
        let plan = self.plan_for(
            region.size(),
            region.limit(),
            region.algorithm(),
            region.backing_bytes(),
        );
        MemoryPlan {
            reserve: self.reserve_bytes,
            ..plan
        }
    }

    /// Whether it may have programs killed when nothing more can be stored.
    pub fn kills(&self) -> bool {
        self.swap.is_expected || matches!(self.usage, Usage::Swap { oom_kill: true, .. })
    }

    /// Whether its processes run as those of swap must.
    pub fn is_swap(&self) -> bool {
        self.swap.is_expected || matches!(self.usage, Usage::Swap { .. })
    }

    /// Whether someone may make it swap by hand, and it can then be protected.
    pub fn may_become_swap(&self) -> bool {
        self.usage == Usage::Bare && self.route.frontend().swap_margin().is_some()
    }

    /// Whether its region still exists, even if its processes do not.
    pub fn has_lasting_region(&self) -> bool {
        let id = self.region_key.and_then(|key| segments::id_of(key).ok());
        id == Some(self.region)
    }

    /// Lets the region end with the last process that has it attached.
    pub fn destroy_region(&self) {
        if self.has_lasting_region() {
            let _ = segments::destroy(self.region);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One record of each route, as format 1 was released.
    const RELEASED: &str = include_str!("../../tests/fixtures/formats/records-1.jsonl");

    #[test]
    fn released_records_keep_every_field() {
        let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        for line in RELEASED.lines() {
            let again = value(&Record::parse(line).unwrap().to_json().unwrap());
            for (field, released) in value(line).as_object().unwrap() {
                assert_eq!(&again[field], released, "{field}");
            }
        }
        let later = RELEASED.replacen("\"format\":1", "\"format\":99", 1);
        let refusal = Record::parse(later.lines().next().unwrap()).unwrap_err();
        assert!(refusal.to_string().contains("format 99"));
    }
}
