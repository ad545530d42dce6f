//! Swap areas.

use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use super::checked;
use super::machine::unescape;

const PREFER: i32 = 0x8000;
/// Discard clusters as they are freed, and nothing at the start.
const DISCARD_PAGES: i32 = 0x10000 | 0x40000;

/// Makes the first `bytes` of `device` a swap area.
pub fn write_header(device: &File, bytes: u64, label: &str) -> io::Result<()> {
    let page = rustix::param::page_size();
    let last_page = u32::try_from(bytes / page as u64 - 1).unwrap_or(u32::MAX);
    let mut header = vec![0; page];
    header[1024..1028].copy_from_slice(&1_u32.to_ne_bytes());
    header[1028..1032].copy_from_slice(&last_page.to_ne_bytes());
    fastrand::fill(&mut header[1036..1052]);
    let label = &label.as_bytes()[..label.len().min(15)];
    header[1052..][..label.len()].copy_from_slice(label);
    header[page - 10..].copy_from_slice(b"SWAPSPACE2");
    device.write_all_at(&header, 0)?;
    device.sync_all()
}

/// Turns swap on. A negative priority leaves the choice to the kernel.
pub fn turn_on(device: &Path, priority: i16, discards: bool) -> io::Result<()> {
    let path = CString::new(device.as_os_str().as_bytes())?;
    let flags = if discards { DISCARD_PAGES } else { 0 }
        | if priority < 0 {
            0
        } else {
            PREFER | i32::from(priority)
        };
    // SAFETY: the path is a valid C string.
    checked(unsafe { libc::swapon(path.as_ptr(), flags) }).map(drop)
}

pub fn turn_off(device: &Path) -> io::Result<()> {
    let path = CString::new(device.as_os_str().as_bytes())?;
    // SAFETY: the path is a valid C string.
    checked(unsafe { libc::swapoff(path.as_ptr()) }).map(drop)
}

/// Whether two paths' metadata are of one block device, or of one file.
pub fn is_same(one: &Metadata, other: &Metadata) -> bool {
    if one.file_type().is_block_device() {
        return other.file_type().is_block_device() && one.rdev() == other.rdev();
    }
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// The size of `area` and how much of it is used, in bytes, if it is active swap.
pub fn usage_of(area: &Metadata) -> io::Result<Option<(u64, u64)>> {
    let table = match fs::read("/proc/swaps") {
        // This kernel cannot swap.
        Err(error) if error.kind() == io::ErrorKind::NotFound && fs::exists("/proc/self")? => {
            Vec::new()
        }
        table => table?,
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .skip(1)
        .find_map(|line| {
            let [path, _, size, used, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            is_same(area, &fs::metadata(unescape(path.as_bytes())).ok()?).then_some(())?;
            Some((
                size.parse::<u64>().ok()? << 10,
                used.parse::<u64>().ok()? << 10,
            ))
        }))
}
