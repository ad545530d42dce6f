//! Discarding ranges of block devices and files, and finding block devices in sysfs.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, major, minor};

use super::checked;

const BLKDISCARD: libc::Ioctl = 0x1277;

/// Tells the storage that a range's data is no longer needed. In a file, the range stays allocated.
pub fn discard(file: &File, offset: u64, length: u64) -> io::Result<()> {
    if file.metadata()?.file_type().is_block_device() {
        // SAFETY: the kernel reads two 64-bit numbers, the offset and the length.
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

/// The sysfs directory of the block device with this device number.
pub fn by_number(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// The sysfs directory of a whole disk with this name, such as `nbd0`.
pub fn by_name(disk: impl AsRef<Path>) -> PathBuf {
    Path::new("/sys/block").join(disk)
}

/// Returns `directory` after checking that it really is on sysfs. A sandbox may cover it with an empty
/// directory, in which every device would seem to be gone.
pub fn checked_sysfs_directory(directory: &str) -> io::Result<&Path> {
    match rustix::fs::statfs(directory) {
        Ok(facts) if facts.f_type == libc::SYSFS_MAGIC as rustix::fs::FsWord => {
            Ok(Path::new(directory))
        }
        _ => Err(io::Error::other(format!(
            "{directory} is missing or hidden; mount /sys"
        ))),
    }
}

/// True if block device `upper` is `lower`, a partition of `lower`, or a mapped device on top of either.
pub fn is_on(upper: u64, lower: u64) -> bool {
    fn reaches(upper: &Path, lower: &Path) -> bool {
        let below = fs::read_dir(upper.join("slaves")).into_iter().flatten();
        upper.canonicalize().is_ok_and(|it| it.starts_with(lower))
            || below.flatten().any(|below| reaches(&below.path(), lower))
    }
    let lower_path = by_number(lower).canonicalize();
    upper == lower || lower_path.is_ok_and(|lower| reaches(&by_number(upper), &lower))
}

/// The settings of a disk's request queue, in sysfs.
pub struct SysfsQueue(PathBuf);

impl SysfsQueue {
    pub fn of(disk: impl AsRef<Path>) -> Self {
        Self(by_name(disk).join("queue"))
    }

    /// Sets the I/O scheduler and the queue's length. With the scheduler "none", `requests` is how many
    /// requests the driver gets at once. If a real scheduler is set afterwards, the driver keeps that number,
    /// and the rest of the new `requests` wait in the scheduler.
    pub fn set_scheduler(&self, scheduler: &str, requests: usize) -> io::Result<()> {
        self.set("scheduler", scheduler)?;
        self.set("nr_requests", requests)
    }

    pub fn set(&self, attribute: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.0.join(attribute), value.to_string())
    }
}
