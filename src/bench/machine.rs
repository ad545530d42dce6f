//! Describes the machine and the file system that a run measured.

use std::fs;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::size;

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
            processor: ["model name", "Model", "Hardware"]
                .into_iter()
                .find_map(|key| proc_value("/proc/cpuinfo", key)),
            processors: crate::sys::machine::processors(),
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
    size::parse(&proc_value("/proc/meminfo", "MemAvailable")?).ok()
}

/// The value of the first `key: value` line in the file at `path`. `None` if there is no such line.
fn proc_value(path: &str, key: &str) -> Option<String> {
    fs::read_to_string(path).ok()?.lines().find_map(|line| {
        let (name, value) = line.split_once(':')?;
        (name.trim() == key).then(|| value.trim().into())
    })
}

/// The type, source and options of the mount that holds `directory`. `None` if they cannot be found.
fn mount_of(directory: &Path) -> Option<[String; 3]> {
    let status = rustix::fs::statx(CWD, directory, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
    let prefix = format!("{} ", status.stx_mnt_id);
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let line = mounts.lines().find(|line| line.starts_with(&prefix))?;
    let fields = line.split_once(" - ")?.1.splitn(3, ' ');
    fields.map(String::from).collect::<Vec<_>>().try_into().ok()
}
