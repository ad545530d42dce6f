//! Reads facts about the CPUs, the kernel and this process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use procfs::process::{MMPermissions, MMapPath, Process};

/// `/proc/loadavg`, kept open so that reading it allocates nothing.
pub struct RunQueue(File);

impl RunQueue {
    pub fn open() -> io::Result<Self> {
        let queue = Self(File::open("/proc/loadavg")?);
        queue.threads();
        Ok(queue)
    }

    /// How many threads are running or waiting for a CPU, including the caller. `None` if the read fails.
    pub fn threads(&self) -> Option<usize> {
        let mut text = [0; 128];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let (before, _) = str::from_utf8(&text[..length]).ok()?.split_once('/')?;
        before.rsplit(' ').next()?.parse().ok()
    }
}

/// How many CPUs this process may use, or 1 if that is unknown.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit());
    let mut next = || {
        numbers
            .next()
            .and_then(|number| number.parse().ok())
            .unwrap_or(0)
    };
    (next(), next())
}

/// Whether reclaim uses the multi-generational LRU, and not the classic active and inactive lists.
pub fn has_multi_gen_lru() -> bool {
    let features = std::fs::read_to_string("/sys/kernel/mm/lru_gen/enabled").unwrap_or_default();
    u32::from_str_radix(features.trim().trim_start_matches("0x"), 16).is_ok_and(|set| set & 1 != 0)
}

/// The bytes of this process's read-only file mappings: the code and constants of the program and its
/// libraries.
pub fn mapped_file_bytes() -> u64 {
    let maps = Process::myself().and_then(|process| process.maps());
    let is_text = |map: &procfs::process::MemoryMap| {
        matches!(map.pathname, MMapPath::Path(_))
            && map.perms.contains(MMPermissions::READ)
            && !map.perms.contains(MMPermissions::WRITE)
    };
    let text = maps.into_iter().flatten().filter(is_text);
    text.map(|map| map.address.1 - map.address.0).sum()
}
