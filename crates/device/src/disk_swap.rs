//! Finds the swap that is on disks.

use std::path::PathBuf;

use denseram_linux::swap::{self, Area};

use super::client;

/// The active swap areas that are neither ours nor zram, and so are on a disk.
pub fn other_areas() -> Vec<Area> {
    let mut areas = swap::areas().unwrap_or_default();
    let ours = Vec::from_iter(client::records().map(|record| PathBuf::from(record.device)));
    // The path must exist, to rule out a device of ours that is being removed: its node goes before its
    // record.
    areas.retain(|area| !area.is_zram() && !ours.contains(&area.path) && area.path.exists());
    areas
}

/// The path of one of the [`other_areas`].
pub fn other_swap() -> Option<PathBuf> {
    other_areas().into_iter().next().map(|area| area.path)
}

/// The bytes that are free in the [`other_areas`].
pub fn free_on_disks() -> u64 {
    other_areas()
        .iter()
        .map(|it| it.size_bytes.saturating_sub(it.used_bytes))
        .sum()
}
