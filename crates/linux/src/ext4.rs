//! Controls a mounted ext4 file system, through its ioctls and its files in sysfs.
//!
//! A parameter named `inside` is any open file or directory in the file system. One named `device` is the
//! number of its block device.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{block, checked};

const FIFREEZE: libc::Ioctl = libc::_IOWR::<libc::c_int>(b'X' as u32, 119);
const FITHAW: libc::Ioctl = libc::_IOWR::<libc::c_int>(b'X' as u32, 120);
const EXT4_IOC_SHUTDOWN: libc::Ioctl = libc::_IOR::<u32>(b'X' as u32, 125);
const EXT4_IOC_RESIZE_FS: libc::Ioctl = libc::_IOW::<u64>(b'f' as u32, 16);
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

/// Writes out all dirty data, and makes every writer wait until some process calls [`thaw`].
pub fn freeze(inside: BorrowedFd) -> io::Result<()> {
    // SAFETY: the argument is not used.
    checked(unsafe { libc::ioctl(inside.as_raw_fd(), FIFREEZE, 0) }).map(drop)
}

/// Lets writers go on. Fails if the file system was not frozen.
pub fn thaw(inside: BorrowedFd) -> io::Result<()> {
    // SAFETY: the argument is not used.
    checked(unsafe { libc::ioctl(inside.as_raw_fd(), FITHAW, 0) }).map(drop)
}

/// Makes every later operation on the file system fail. Dirty data is not written out.
pub fn shut_down(inside: BorrowedFd) -> io::Result<()> {
    let flags = &EXT4_GOING_FLAGS_NOLOGFLUSH;
    // SAFETY: the kernel reads one 32-bit number.
    checked(unsafe { libc::ioctl(inside.as_raw_fd(), EXT4_IOC_SHUTDOWN, flags) }).map(drop)
}

/// Grows the file system to `blocks` blocks in all. This needs `CAP_SYS_RESOURCE`.
pub fn resize(inside: BorrowedFd, blocks: u64) -> io::Result<()> {
    // SAFETY: the kernel reads one 64-bit number.
    checked(unsafe { libc::ioctl(inside.as_raw_fd(), EXT4_IOC_RESIZE_FS, &blocks) }).map(drop)
}

/// How many errors ext4 has recorded for the file system on `device`.
pub fn errors(device: u64) -> io::Result<u64> {
    let count = fs::read_to_string(attribute(device, "errors_count")?)?;
    count.trim().parse().map_err(io::Error::other)
}

fn attribute(device: u64, name: &str) -> io::Result<PathBuf> {
    let disk = fs::read_link(block::by_number(device))?;
    let disk = disk.file_name().unwrap_or_default();
    Ok(Path::new("/sys/fs/ext4").join(disk).join(name))
}

fn open_setting(path: PathBuf) -> io::Result<File> {
    File::options().write(true).open(path)
}

fn set(setting: &File, value: u64) -> io::Result<()> {
    setting.write_at(value.to_string().as_bytes(), 0).map(drop)
}

/// The setting for how many free blocks no program may use, not even root's. After an unmount the handle
/// stops working, and must be opened again.
pub struct ReservedBlocks(File);

impl ReservedBlocks {
    pub fn open(device: u64) -> io::Result<Self> {
        open_setting(attribute(device, "reserved_clusters")?).map(Self)
    }

    pub fn set(&self, blocks: u64) -> io::Result<()> {
        set(&self.0, blocks)
    }
}

/// The count of blocks that programs have written and that ext4 has not yet sent to the device.
pub struct DelayedBlocks(File);

impl DelayedBlocks {
    pub fn open(device: u64) -> io::Result<Self> {
        File::open(attribute(device, "delayed_allocation_blocks")?).map(Self)
    }

    pub fn get(&self) -> io::Result<u64> {
        let mut text = [0; 24];
        let length = self.0.read_at(&mut text, 0)?;
        let count = str::from_utf8(&text[..length])
            .ok()
            .and_then(|text| text.trim().parse().ok());
        count.ok_or(io::ErrorKind::InvalidData.into())
    }
}

/// The setting for how much of a disk's page cache may be dirty before its writers wait. It needs Linux 6.2.
pub struct DirtyLimit {
    max_bytes: File,
    max_ratio: File,
    strict_limit: File,
}

impl DirtyLimit {
    pub fn open(device: u64) -> io::Result<Self> {
        let open = |name| open_setting(block::by_number(device).join("bdi").join(name));
        Ok(Self {
            max_bytes: open("max_bytes")?,
            max_ratio: open("max_ratio")?,
            strict_limit: open("strict_limit")?,
        })
    }

    /// Limits the dirty data to `bytes`. If that is above the machine's dirty threshold, only the machine's
    /// threshold applies.
    pub fn set(&self, bytes: u64) {
        match set(&self.max_bytes, bytes) {
            Ok(()) => _ = set(&self.strict_limit, 1),
            Err(_) => self.clear(),
        }
    }

    /// Restores the kernel's default, so that only the machine's threshold applies.
    pub fn clear(&self) {
        let _ = set(&self.max_ratio, 100);
        let _ = set(&self.strict_limit, 0);
    }
}
