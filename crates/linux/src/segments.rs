//! Finds and destroys System V shared memory segments that outlive their processes.
//!
//! The kernel reuses segment ids, so each of our segments also has a random key. The key's top byte tells our
//! segments from other programs'.

use std::{fs, io, ptr};

use super::checked;

const KEY_PREFIX: i32 = 0x5d << 24;
const KEY_MASK: i32 = 0x00ff_ffff;

/// A row of `/proc/sysvipc/shm`.
pub struct Segment {
    pub key: i32,
    pub id: i32,
    pub is_attached: bool,
    pub resident_bytes: u64,
}

/// A random key, with our prefix, that no segment has at the moment.
pub fn free_key() -> i32 {
    loop {
        let key = KEY_PREFIX | fastrand::i32(..) & KEY_MASK;
        if id_of(key).is_err() {
            return key;
        }
    }
}

/// The id of the segment with `key`. Fails if there is none.
pub fn id_of(key: i32) -> io::Result<i32> {
    // SAFETY: takes no pointer.
    checked(unsafe { libc::shmget(key, 0, 0) })
}

/// Marks a segment for removal, which also clears its key. The kernel frees the segment once no process has
/// it attached.
pub fn destroy(id: i32) -> io::Result<()> {
    // SAFETY: IPC_RMID reads no buffer.
    checked(unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) }).map(drop)
}

/// The segments whose key has our prefix, and so may have come from [`free_key`].
pub fn lasting() -> Vec<Segment> {
    let parse = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        Some(Segment {
            key: fields.first()?.parse().ok()?,
            id: fields.get(1)?.parse().ok()?,
            is_attached: *fields.get(6)? != "0",
            resident_bytes: fields.get(14)?.parse().ok()?,
        })
    };
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let segments = table.lines().filter_map(parse);
    segments
        .filter(|segment| segment.key & !KEY_MASK == KEY_PREFIX)
        .collect()
}
