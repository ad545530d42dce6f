//! Defines the targets of a comparison, and sets each one up and takes it down.

use std::ffi::{CString, OsStr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use denseram_linux::mounts::is_tmpfs;
use denseram_size::{self as size, KIB, MIB};

use super::mount::{self, MountPoint};
use super::prepared::Prepared;
use super::zram::{Ext4Recipe, PreparedZram};
use crate::engine::BenchPlan;
use crate::machine;

/// The tmpfs to use if we may not mount our own.
const SHARED_MEMORY: &str = "/dev/shm";

pub enum CompareTarget {
    Directory { name: String, path: PathBuf },
    Denseram,
    Zram(Ext4Recipe),
    Tmpfs,
}

impl CompareTarget {
    pub fn name(&self) -> &str {
        match self {
            Self::Directory { name, .. } => name,
            Self::Denseram => "denseram",
            Self::Zram(_) => "zram",
            Self::Tmpfs => "tmpfs",
        }
    }

    pub(super) fn set_up(&self, plan: &BenchPlan) -> Result<Box<dyn Prepared>> {
        let content = plan.space_needed(4 * KIB);
        let files = plan.small_files.map_or(0, |it| it.count + it.directories);
        // Allow 20 KiB of capacity for each file, as a large disk has one inode for every 16 KiB. Capacity
        // that is never written costs almost no RAM.
        let capacity = (content + content / 4).max(files * 20 * KIB) + 64 * MIB;
        let capacity = capacity.next_multiple_of(MIB);
        if !matches!(self, Self::Directory { .. }) {
            check_ram(content + files * KIB)?;
        }
        let is_root = rustix::process::geteuid().is_root();
        let prepared: Box<dyn Prepared> = match self {
            Self::Directory { path, .. } => Box::new(PreparedDirectory::existing(path)?),
            Self::Tmpfs => Box::new(PreparedDirectory::tmpfs(capacity)?),
            _ if !is_root => anyhow::bail!("making a block device needs root; run it with sudo"),
            Self::Denseram => Box::new(PreparedDenseram::new(capacity)?),
            Self::Zram(ext4) => Box::new(PreparedZram::new(capacity, ext4)?),
        };
        plan.check_room(prepared.directory())?;
        Ok(prepared)
    }
}

/// Fails unless `content_bytes` fit in RAM uncompressed. The data may not compress, and a RAM device that
/// outgrows RAM brings the machine down.
fn check_ram(content_bytes: u64) -> Result<()> {
    let needed = content_bytes + content_bytes / 4 + 32 * MIB;
    let available = machine::available_ram().unwrap_or_else(size::total_ram);
    ensure!(
        needed <= available,
        "it may need {} of RAM, and {} is available; lower -s",
        size::format(needed),
        size::format(available)
    );
    Ok(())
}

/// A directory on a disk or on tmpfs.
struct PreparedDirectory {
    path: PathBuf,
    own_mount: Option<MountPoint>,
    /// The bytes in use on the tmpfs before the run. `None` if the directory is not on tmpfs.
    ram_before: Option<u64>,
}

impl PreparedDirectory {
    fn existing(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            own_mount: None,
            ram_before: tmpfs_bytes(path)?,
        })
    }

    fn tmpfs(bytes: u64) -> Result<Self> {
        let mut mount_point = MountPoint::new()?;
        let options = CString::new(format!("size={bytes},nr_inodes=0,mode=0700"))?;
        if let Err(refusal) = mount_point.mount(Path::new("tmpfs"), "tmpfs", &options) {
            let shared = Self::existing(Path::new(SHARED_MEMORY)).ok();
            return (shared.filter(|prepared| prepared.ram_before.is_some()))
                .with_context(|| format!("{refusal:#}, and {SHARED_MEMORY} is not one"));
        }
        let mut prepared = Self::existing(mount_point.path())?;
        prepared.own_mount = Some(mount_point);
        Ok(prepared)
    }
}

fn tmpfs_bytes(path: &Path) -> Result<Option<u64>> {
    let status =
        rustix::fs::statfs(path).with_context(|| format!("cannot use {}", path.display()))?;
    let used = (status.f_blocks - status.f_bfree) * status.f_bsize as u64;
    Ok(is_tmpfs(&status).then_some(used))
}

impl Prepared for PreparedDirectory {
    fn directory(&self) -> &Path {
        &self.path
    }

    fn description(&self) -> Option<String> {
        self.own_mount.as_ref().map(|_| "a new tmpfs".into())
    }

    /// The growth of the tmpfs, or 0 for a disk, whose page cache the kernel can reclaim.
    fn memory_bytes(&self) -> Result<u64> {
        let now_and_before = tmpfs_bytes(&self.path)?.zip(self.ram_before);
        Ok(now_and_before.map_or(0, |(now, before)| now.saturating_sub(before)))
    }

    fn take_down(&mut self) -> Result<()> {
        self.own_mount.as_mut().map_or(Ok(()), MountPoint::remove)
    }
}

/// A temporary denseram device. It is created with `denseram create`, so that it is exactly what a user gets.
struct PreparedDenseram {
    name: String,
    mount_point: MountPoint,
    exists: bool,
}

impl PreparedDenseram {
    fn new(bytes: u64) -> Result<Self> {
        let name = format!("compare-{:08x}", fastrand::u32(..));
        let mount_point = MountPoint::new()?;
        let (size, directory) = (bytes.to_string(), mount_point.path());
        denseram(&[&"create", &name, &"--size", &size, &"--mount", &directory])?;
        Ok(Self {
            name,
            mount_point,
            exists: true,
        })
    }
}

fn denseram(arguments: &[&dyn AsRef<OsStr>]) -> Result<String> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    mount::run(Command::new(program).args(arguments))
}

impl Prepared for PreparedDenseram {
    fn directory(&self) -> &Path {
        self.mount_point.path()
    }

    fn description(&self) -> Option<String> {
        Some("ext4 on a new denseram device".into())
    }

    fn memory_bytes(&self) -> Result<u64> {
        let status = denseram(&[&"status", &self.name, &"--json"])?;
        let status: serde_json::Value = serde_json::from_str(&status)?;
        (status["memory_bytes"].as_u64()).context("denseram status gave no memory_bytes")
    }

    fn take_down(&mut self) -> Result<()> {
        if std::mem::take(&mut self.exists) {
            denseram(&[&"remove", &self.name]).with_context(|| {
                format!(
                    "the temporary device was not removed; run denseram remove {}",
                    self.name
                )
            })?;
        }
        self.mount_point.remove()
    }
}

impl Drop for PreparedDenseram {
    fn drop(&mut self) {
        mount::report(self.take_down());
    }
}
