//! Decides whether another swap area's pages can move to ours.

use std::path::Path;

use denseram_linux::meminfo::ProcFile;
use denseram_linux::swap::Area;

/// True if `swapoff` of an area that holds `held` bytes cannot get a program killed. The pages must fit in half
/// of the available RAM, and in the free space of our `own` areas. `/proc` is under `root`.
pub fn can_read_back(root: &Path, held: u64, own: &[Area]) -> bool {
    let free = |area: &Area| area.size_bytes.saturating_sub(area.used_bytes);
    let available =
        ProcFile::open(root.join("proc/meminfo")).map_or(0, |file| file.available_ram());
    held <= own.iter().map(free).sum::<u64>().min(available / 2)
}
