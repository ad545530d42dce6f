//! Creates a temporary zram device. Existing zram devices may be in use as swap, and are never touched.

use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::mount::{self, MountPoint};
use super::prepared::Prepared;

const CONTROL: &str = "/sys/class/zram-control";

/// How denseram formats and mounts ext4. zram gets the same, so that only the devices differ.
pub struct Ext4Recipe {
    /// Formats a device of so many bytes.
    pub make: fn(&Path, u64) -> Result<()>,
    pub mount_options: &'static str,
}

pub struct PreparedZram {
    mount_point: MountPoint,
    /// The N of `/dev/zramN`, which the kernel allocated for this new device.
    number: u32,
    exists: bool,
}

impl PreparedZram {
    pub fn new(bytes: u64, ext4: &Ext4Recipe) -> Result<Self> {
        // Do not load the module here: it would stay loaded afterwards, along with the zram0 that it creates.
        ensure!(
            Path::new(CONTROL).exists(),
            "the kernel's zram module is not loaded; run modprobe zram"
        );
        let mount_point = MountPoint::new()?;
        let number = fs::read_to_string(format!("{CONTROL}/hot_add"));
        let mut prepared = Self {
            mount_point,
            number: number.context("cannot add a zram device")?.trim().parse()?,
            exists: true,
        };
        fs::write(prepared.attribute("disksize"), bytes.to_string())
            .context("cannot size the zram device")?;
        let device = PathBuf::from(format!("/dev/zram{}", prepared.number));
        (ext4.make)(&device, bytes)?;
        let options = CString::new(ext4.mount_options)?;
        prepared.mount_point.mount(&device, "ext4", &options)?;
        Ok(prepared)
    }

    fn attribute(&self, name: &str) -> String {
        format!("/sys/block/zram{}/{name}", self.number)
    }
}

impl Prepared for PreparedZram {
    fn directory(&self) -> &Path {
        self.mount_point.path()
    }

    fn description(&self) -> Option<String> {
        let algorithms = fs::read_to_string(self.attribute("comp_algorithm")).ok()?;
        let chosen = algorithms.split(['[', ']']).nth(1)?;
        Some(format!(
            "ext4 on a new zram device, with the kernel's default {chosen}"
        ))
    }

    /// Reads `mem_used_total`, the third field of `mm_stat`.
    fn memory_bytes(&self) -> Result<u64> {
        let statistics = fs::read_to_string(self.attribute("mm_stat"))?;
        let used = statistics.split_whitespace().nth(2);
        used.and_then(|it| it.parse().ok())
            .context("cannot read zram's mm_stat")
    }

    fn take_down(&mut self) -> Result<()> {
        self.mount_point.remove()?;
        if std::mem::take(&mut self.exists) {
            let number = self.number.to_string();
            mount::while_busy(|| fs::write(format!("{CONTROL}/hot_remove"), &number))
                .with_context(|| format!("cannot remove /dev/zram{number}"))?;
        }
        Ok(())
    }
}

impl Drop for PreparedZram {
    fn drop(&mut self) {
        mount::report(self.take_down());
    }
}
