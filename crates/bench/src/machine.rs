//! Describes the machine and the file system that a run measured.

use std::path::Path;

use denseram_size as size;
use procfs::{CpuInfo, Current, Meminfo};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineInfo {
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    pub processor: Option<String>,
    pub processors: usize,
    pub ram_bytes: u64,
    pub directory: String,
    pub file_system: Option<String>,
    pub mount_source: Option<String>,
    pub mount_options: Option<String>,
}

impl MachineInfo {
    /// Describes this machine and the file system of `directory`. Anything that cannot be read is left out,
    /// so that the description never fails a run.
    pub fn describe(directory: &Path) -> Self {
        let uname = rustix::system::uname();
        let [file_system, mount_source, mount_options] =
            mount_of(directory).map_or_else(Default::default, |mount| mount.map(Some));
        let absolute = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        Self {
            host: host_name(),
            kernel: uname.release().to_string_lossy().into(),
            architecture: uname.machine().to_string_lossy().into(),
            processor: processor_name(),
            processors: denseram_linux::machine::processors(),
            ram_bytes: size::total_ram(),
            directory: absolute.display().to_string(),
            file_system,
            mount_source,
            mount_options,
        }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// `MemAvailable` in bytes: the RAM that can be used without swapping. `None` if it cannot be read.
pub fn available_ram() -> Option<u64> {
    Meminfo::current().ok()?.mem_available
}

/// The CPU's model, or on a board that reports none, the board's name.
fn processor_name() -> Option<String> {
    let cpus = CpuInfo::current().ok()?;
    let keys = ["model name", "Model", "Hardware"];
    let field = |key| {
        (0..cpus.num_cores())
            .find_map(|cpu| cpus.get_field(cpu, key))
            .or(cpus.fields.get(key).map(String::as_str))
    };
    keys.into_iter().find_map(field).map(String::from)
}

/// The type, source and options of the mount that holds `directory`. `None` if they cannot be found.
fn mount_of(directory: &Path) -> Option<[String; 3]> {
    let status = rustix::fs::statx(CWD, directory, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
    let mut mounts = denseram_linux::mounts::all().ok()?.into_iter();
    let mount = mounts.find(|mount| u64::from(mount.id) == status.stx_mnt_id)?;
    Some([
        mount.kind,
        mount.source.display().to_string(),
        mount.options,
    ])
}
