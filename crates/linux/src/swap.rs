//! Formats swap areas, turns them on and off, and reads `/proc/swaps`.

use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::checked;
use super::files::is_same_file;
use super::fstab::unescape;

/// The last bytes of a swap area's first page.
pub const SIGNATURE: &[u8; 10] = b"SWAPSPACE2";
const PREFER: i32 = 0x8000;
/// `SWAP_FLAG_DISCARD | SWAP_FLAG_DISCARD_PAGES`: discard each swap cluster when it is freed, but do not
/// discard the whole area at swapon.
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
    header[page - SIGNATURE.len()..].copy_from_slice(SIGNATURE);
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

/// A row of `/proc/swaps`.
pub struct Area {
    pub path: PathBuf,
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub priority: i32,
}

impl Area {
    pub fn is_zram(&self) -> bool {
        self.path.as_os_str().as_bytes().starts_with(b"/dev/zram")
    }
}

/// The areas in the text of `/proc/swaps`.
fn parse_areas(table: &[u8]) -> Vec<Area> {
    let parse = |line: &[u8]| {
        let mut fields = line
            .split(u8::is_ascii_whitespace)
            .filter(|it| !it.is_empty());
        let path = unescape(fields.next()?);
        let mut numbers = fields
            .skip(1)
            .map(|it| str::from_utf8(it).ok()?.parse::<i64>().ok());
        Some(Area {
            path,
            size_bytes: (numbers.next()?? as u64) << 10,
            used_bytes: (numbers.next()?? as u64) << 10,
            priority: numbers.next()?? as i32,
        })
    };
    table
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect()
}

/// The active swap areas of the system whose `/proc` is under `root`. An unreadable table counts as empty.
pub fn areas_under(root: &Path) -> Vec<Area> {
    parse_areas(&fs::read(root.join("proc/swaps")).unwrap_or_default())
}

/// The active swap areas.
pub fn areas() -> io::Result<Vec<Area>> {
    match fs::read("/proc/swaps") {
        // A kernel without swap support has no such file.
        Err(error) if error.kind() == io::ErrorKind::NotFound && fs::exists("/proc/self")? => {
            Ok(Vec::new())
        }
        table => Ok(parse_areas(&table?)),
    }
}

/// The active swap area on the device or file `node`. `None` if that is not in use as swap.
pub fn area_of(node: &Metadata) -> io::Result<Option<Area>> {
    let is_it =
        |area: &Area| fs::metadata(&area.path).is_ok_and(|facts| is_same_file(node, &facts));
    Ok(areas()?.into_iter().find(is_it))
}
