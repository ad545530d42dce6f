//! Reports how full a mounted disk is.

use denseram_size::{self as size, MIB};

use super::mount::open_mounts;
use crate::daemon::record::Record;
use crate::{SpaceStatus, Status};

/// A disk is nearly full when under 1/N of its capacity, or of its inodes, is left.
const LOW_SPACE_DIVISOR: u64 = 10;
/// If neither the disk's size nor its limit explains a lack of space, the machine's RAM is blamed once fewer
/// than this many bytes are left.
const LOW_SPACE_BYTES: u64 = 8 * MIB;

/// The file system's used and free space. `None` if the device is not a mounted disk, or is mounted nowhere.
pub fn space(record: &Record) -> Option<SpaceStatus> {
    let (_, top) = open_mounts(record).into_iter().next()?;
    let facts = rustix::fs::fstatvfs(top).ok()?;
    Some(SpaceStatus {
        used_bytes: (facts.f_blocks - facts.f_bfree) * facts.f_frsize,
        available_bytes: facts.f_bavail * facts.f_frsize,
        inodes: facts.f_files,
        available_inodes: facts.f_favail,
    })
}

/// A warning that names the cause and the remedy if the disk is nearly full. `None` otherwise.
pub fn space_warning(status: &Status) -> Option<String> {
    let space = status.space?;
    let (capacity, name) = (
        status
            .size_bytes
            .min(status.limit_bytes.unwrap_or(u64::MAX)),
        &status.name,
    );
    if space.available_inodes < space.inodes / LOW_SPACE_DIVISOR {
        return Some(format!(
            "it has only {} of its {} inodes left; delete files, or create it anew with a larger size",
            space.available_inodes, space.inodes
        ));
    }
    let cause = match status.limit_bytes {
        _ if space.used_bytes > status.size_bytes / 4 * 3 => {
            format!("raise its size with `denseram set {name} --size`")
        }
        Some(limit) if status.memory_bytes > limit / 2 => {
            format!("raise its limit with `denseram set {name} --limit`")
        }
        _ if space.available_bytes < LOW_SPACE_BYTES => "free some of the machine's RAM".into(),
        _ => return None,
    };
    (space.available_bytes < capacity / LOW_SPACE_DIVISOR).then(|| {
        format!(
            "it is nearly full, with {} left; delete files, or {cause}",
            size::format(space.available_bytes)
        )
    })
}
