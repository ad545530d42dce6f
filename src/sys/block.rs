//! Block devices and files that stand in for them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, major, minor};

use super::checked;

const BLKDISCARD: libc::Ioctl = 0x1277;

/// Tells the storage that a range is of no more use. A file keeps its space.
pub fn discard(file: &File, offset: u64, length: u64) -> io::Result<()> {
    if file.metadata()?.file_type().is_block_device() {
        // SAFETY: the request reads two words.
        return checked(unsafe { libc::ioctl(file.as_raw_fd(), BLKDISCARD, &[offset, length]) })
            .map(drop);
    }
    fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        offset,
        length,
    )?;
    Ok(fallocate(file, FallocateFlags::KEEP_SIZE, offset, length)?)
}

/// A block device's directory in sysfs.
pub fn by_number(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// The same for a whole disk.
pub fn by_name(disk: impl AsRef<Path>) -> PathBuf {
    Path::new("/sys/block").join(disk)
}

/// A disk's request queue, in sysfs.
pub struct Queue(PathBuf);

impl Queue {
    pub fn of(disk: impl AsRef<Path>) -> Self {
        Self(by_name(disk).join("queue"))
    }

    /// With "none", `requests` is how many the driver gets at once. A scheduler that is set after
    /// it keeps that number, and holds the rest of its own `requests` back.
    pub fn set_scheduler(&self, scheduler: &str, requests: usize) -> io::Result<()> {
        self.set("scheduler", scheduler)?;
        self.set("nr_requests", requests)
    }

    pub fn set(&self, attribute: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.0.join(attribute), value.to_string())
    }
}
