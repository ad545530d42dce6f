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

/// Checks that a `directory` of sysfs is the kernel's own. A sandbox may hide it behind an empty one,
/// in which every device would seem to be gone.
pub fn facts_in(directory: &str) -> io::Result<&Path> {
    match rustix::fs::statfs(directory) {
        Ok(facts) if facts.f_type == libc::SYSFS_MAGIC as rustix::fs::FsWord => {
            Ok(Path::new(directory))
        }
        _ => Err(io::Error::other(format!(
            "{directory} is missing or hidden; mount /sys"
        ))),
    }
}

/// Whether block device `upper` is `lower`, a partition of it, or a mapping on top of either.
pub fn is_on(upper: u64, lower: u64) -> bool {
    fn reaches(upper: &Path, lower: &Path) -> bool {
        let below = fs::read_dir(upper.join("slaves")).into_iter().flatten();
        upper.canonicalize().is_ok_and(|it| it.starts_with(lower))
            || below.flatten().any(|below| reaches(&below.path(), lower))
    }
    let lower_path = by_number(lower).canonicalize();
    upper == lower || lower_path.is_ok_and(|lower| reaches(&by_number(upper), &lower))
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
