//! Attaches and detaches the loop device that turns our FUSE file into a block device.
//!
//! The *label* is the FUSE file's name. It is unique to one denseram device, and so shows whether a loop
//! device is still ours.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use denseram_linux::{block, loop_device};
use rustix::fs::{Mode, OFlags};

use super::mount::{LOOP_CONTROL, open_driver};

/// How many times to try for a free loop device, or to check that one has been freed. Another program can
/// take a free device before we do, and udev can have a device open at any time.
const ATTEMPTS: usize = 200;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(5);

/// Attaches a loop device to the file `label` in the FUSE file system at `root`, and returns the device's
/// path. No other device may ever have the same label.
///
/// The FUSE server must run in another process. If a server were killed inside this call, it would wait for
/// its own reply for ever.
pub fn attach_loop(root: BorrowedFd, label: &str, sector_bytes: u32) -> anyhow::Result<PathBuf> {
    let control = open_driver(LOOP_CONTROL, "loop")?;
    let flags = OFlags::RDWR | OFlags::DIRECT | OFlags::CLOEXEC;
    let file = rustix::fs::openat(root, label, flags, Mode::empty())
        .context("cannot open the file behind the loop device")?;
    for _ in 0..ATTEMPTS {
        let number = loop_device::find_free(control.as_fd()).context("no loop device is free")?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let bound = File::options().read(true).write(true).open(&path);
        let bound =
            bound.and_then(|device| loop_device::bind(device.as_fd(), file.as_fd(), sector_bytes));
        let Err(error) = bound else {
            return Ok(path);
        };
        let advice = match error.raw_os_error() {
            Some(libc::EBUSY | libc::ENXIO) => {
                thread::sleep(BETWEEN_ATTEMPTS);
                continue;
            }
            Some(libc::ENOENT) => "; in a container, share the host's /dev",
            Some(libc::EINVAL | libc::ENOTTY) => "; this needs Linux 5.10 or later",
            _ => "",
        };
        bail!("cannot set up {}: {error}{advice}", path.display());
    }
    bail!("other programs took every free loop device first; try again")
}

/// Frees the loop device at `path`, if it is still attached to the file `label`. If another process has the
/// device open, it is freed when that process closes it. This works whether or not the FUSE server is
/// running.
pub fn detach_loop(path: &Path, label: &str) -> anyhow::Result<()> {
    detach(path, label).with_context(|| format!("cannot detach {}", path.display()))
}

fn detach(path: &Path, label: &str) -> anyhow::Result<()> {
    // While we hold the device open, it cannot be freed and reused by another program.
    let device = match File::open(path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO)) => {
            return Ok(());
        }
        opened => opened?,
    };
    let facts = block::by_number(device.metadata()?.rdev());
    ensure!(facts.exists(), "{} is missing; mount /sys", facts.display());
    if !has_label(&facts, label)? {
        return Ok(());
    }
    loop_device::unbind(device.as_fd())?;
    drop(device);
    for _ in 0..ATTEMPTS {
        if !has_label(&facts, label)? {
            break;
        }
        thread::sleep(BETWEEN_ATTEMPTS);
    }
    Ok(())
}

/// Cancels a [`detach_loop`] that could not free the device at once. Returns true if the device is still
/// attached. The FUSE server must be running.
pub fn cancel_detach(path: &Path, label: &str) -> anyhow::Result<bool> {
    if !is_attached(path, label)? {
        return Ok(false);
    }
    let kept = File::options()
        .read(true)
        .write(true)
        .open(path)
        .and_then(|device| loop_device::cancel_unbind(device.as_fd()));
    // Check again, because the device's last user may have closed it just now.
    let attached = is_attached(path, label)?;
    if attached {
        kept.with_context(|| format!("{} is in use, and ends when it is closed", path.display()))?;
    }
    Ok(attached)
}

/// True if the loop device at `path` is still attached to the file `label`.
pub fn is_attached(path: &Path, label: &str) -> anyhow::Result<bool> {
    let Some(name) = path.file_name() else {
        return Ok(false);
    };
    Ok(has_label(
        &block::checked_sysfs_directory("/sys/block")?.join(name),
        label,
    )?)
}

/// True if the loop device whose sysfs directory is `facts` is attached to the file `label`. This reads
/// sysfs, because `LOOP_GET_STATUS` would send a request to the FUSE server, which may be dead.
fn has_label(facts: &Path, label: &str) -> io::Result<bool> {
    match fs::read(facts.join("loop/backing_file")) {
        Ok(name) => {
            let name = name.trim_ascii_end();
            let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
            Ok(name.strip_prefix(b"/") == Some(label.as_bytes()))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        // The device was freed between our open and our read.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
        Err(error) => Err(error),
    }
}
