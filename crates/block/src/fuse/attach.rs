//! The loop device over the FUSE file.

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

/// Others can take a free device before we do, and udev looks into one at any time.
const ATTEMPTS: usize = 200;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(5);

/// Makes a block device of the file system at `root`, whose server runs in another process:
/// a server killed in here would wait for its own answer for ever.
///
/// `label` becomes the name of the backing file. No other device may ever have the same.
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

/// Frees the loop device at `path` if it still is the one attached with `label`. One that is
/// open elsewhere goes when it is closed. The server may be running or gone.
pub fn detach_loop(path: &Path, label: &str) -> anyhow::Result<()> {
    detach(path, label).with_context(|| format!("cannot detach {}", path.display()))
}

fn detach(path: &Path, label: &str) -> anyhow::Result<()> {
    // While we hold it open, it cannot be freed and become someone else's.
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

/// Keeps the loop device that [`detach_loop`] could not free at once, if it is still there.
/// Its server must be running.
pub fn cancel_detach(path: &Path, label: &str) -> anyhow::Result<bool> {
    if !is_attached(path, label)? {
        return Ok(false);
    }
    let kept = File::options()
        .read(true)
        .write(true)
        .open(path)
        .and_then(|device| loop_device::cancel_unbind(device.as_fd()));
    // Its last user may have closed it just now.
    let attached = is_attached(path, label)?;
    if attached {
        kept.with_context(|| format!("{} is in use, and ends when it is closed", path.display()))?;
    }
    Ok(attached)
}

/// Whether the loop device at `path` still is the one attached with `label`.
pub fn is_attached(path: &Path, label: &str) -> anyhow::Result<bool> {
    let Some(name) = path.file_name() else {
        return Ok(false);
    };
    Ok(has_label(
        &block::checked_sysfs_directory("/sys/block")?.join(name),
        label,
    )?)
}

/// Asks sysfs, because LOOP_GET_STATUS would ask the server.
fn has_label(facts: &Path, label: &str) -> io::Result<bool> {
    match fs::read(facts.join("loop/backing_file")) {
        Ok(name) => {
            let name = name.trim_ascii_end();
            let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
            Ok(name.strip_prefix(b"/") == Some(label.as_bytes()))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        // It was freed between our open and our read.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
        Err(error) => Err(error),
    }
}
