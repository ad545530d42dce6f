//! Creates temporary mount points, and runs the programs that set up devices.

use std::ffi::CStr;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, UnmountFlags};

/// A temporary directory, which is unmounted and removed when dropped.
pub struct MountPoint {
    path: PathBuf,
    is_mounted: bool,
    exists: bool,
}

impl MountPoint {
    pub fn new() -> Result<Self> {
        let name = format!("denseram-compare-{:08x}", fastrand::u32(..));
        let path = std::env::temp_dir().join(name);
        (DirBuilder::new().mode(0o700).create(&path))
            .with_context(|| format!("cannot create {}; set TMPDIR", path.display()))?;
        Ok(Self {
            path,
            is_mounted: false,
            exists: true,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn mount(&mut self, source: &Path, kind: &str, options: &CStr) -> Result<()> {
        let flags = MountFlags::NOATIME | MountFlags::NODEV | MountFlags::NOSUID;
        rustix::mount::mount(source, &self.path, kind, flags, options)
            .with_context(|| format!("cannot mount {kind}"))?;
        self.is_mounted = true;
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        let shown = self.path.display();
        if std::mem::take(&mut self.is_mounted) {
            while_busy(|| Ok(rustix::mount::unmount(&self.path, UnmountFlags::empty())?))
                .with_context(|| format!("cannot unmount {shown}"))?;
        }
        if std::mem::take(&mut self.exists) && self.path.exists() {
            fs::remove_dir(&self.path).with_context(|| format!("cannot remove {shown}"))?;
        }
        Ok(())
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        report(self.remove());
    }
}

/// Prints a clean-up error. This is for `Drop`, which cannot return one.
pub fn report(outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("denseram: {error:#}");
    }
}

/// Retries `attempt` for up to 5 s while it fails with EBUSY. udev and desktop programs briefly open every
/// new device.
pub fn while_busy(mut attempt: impl FnMut() -> std::io::Result<()>) -> std::io::Result<()> {
    for _ in 0..50 {
        match attempt() {
            Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {
                std::thread::sleep(Duration::from_millis(100));
            }
            outcome => return outcome,
        }
    }
    attempt()
}

/// Runs `command` and returns its standard output. If it fails, the error holds its standard error.
pub fn run(command: &mut Command) -> Result<String> {
    // Use a separate process group, so that Ctrl-C cannot stop the program with a device half created.
    let output = command
        .stdin(Stdio::null())
        .process_group(0)
        .output()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "{complaint} ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
