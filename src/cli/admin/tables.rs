//! Reads `/proc/swaps`, `/proc/self/mounts` and `/etc/fstab`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::sys::machine::unescape;
use crate::sys::swap::{Area, parse_areas};

/// A row of /proc/mounts or /etc/fstab.
pub struct MountEntry {
    pub source: String,
    pub directory: PathBuf,
    pub kind: String,
    pub options: String,
}

impl MountEntry {
    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|given| given == option)
    }
}

/// The active swap areas of the system at `root`.
pub fn swaps(root: &Path) -> Vec<Area> {
    parse_areas(&fs::read(root.join("proc/swaps")).unwrap_or_default())
}

/// The file systems that are currently mounted.
pub fn mounted() -> Vec<MountEntry> {
    file_systems(Path::new("/proc/self/mounts"))
}

/// The entries of `/etc/fstab`, or of the file in `SYSTEMD_FSTAB`, which systemd honours too.
pub fn fstab() -> Vec<MountEntry> {
    file_systems(Path::new(
        &std::env::var_os("SYSTEMD_FSTAB").unwrap_or("/etc/fstab".into()),
    ))
}

/// A block device's mount point, or `[SWAP]` as zramctl prints it. `None` if the device is neither mounted
/// nor swap.
pub fn use_of(device: &str) -> Option<PathBuf> {
    if swaps(Path::new("/"))
        .iter()
        .any(|swap| swap.path == Path::new(device))
    {
        return Some("[SWAP]".into());
    }
    mounted()
        .into_iter()
        .find(|mount| mount.source == device)
        .map(|mount| mount.directory)
}

fn file_systems(table: &Path) -> Vec<MountEntry> {
    rows(table, |fields| {
        Some(MountEntry {
            source: (*fields.first()?).into(),
            directory: unescape(fields.get(1)?.as_bytes()),
            kind: (*fields.get(2)?).into(),
            options: fields.get(3).copied().unwrap_or_default().into(),
        })
    })
}

/// Parses each line that is not a comment. A missing file counts as empty, as some systems have no fstab.
fn rows<T>(table: &Path, parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    let bytes = fs::read(table).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
        .filter_map(|line| parse(&Vec::from_iter(line.split_ascii_whitespace())))
        .collect()
}
