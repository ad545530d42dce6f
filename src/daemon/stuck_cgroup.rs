//! Ending the livelock of a cgroup that is at its `memory.max` while swap refuses pages.
//!
//! The kernel still sees free swap, so the cgroup's reclaim offers every page again and again, and
//! its programs neither run nor die. The machine's OOM killer would pick its victim anywhere. But
//! with `memory.swap.max` at 0 the cgroup is treated as with any full swap: it reclaims what else
//! it can, or has one of its own programs killed.
//!
//! This runs in a short-lived process, since it allocates, and must put the setting back even if
//! the worker dies.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use super::log;
use crate::sys::cgroup;

const SAMPLE: Duration = Duration::from_millis(300);
/// Reclaim is stuck if it frees less than one page in this many that it scans.
const MAX_SCANS_PER_PAGE: u64 = 16;
/// Swap stays off for the cgroup until it is under its limit, or for this many samples.
const LONGEST_HOLD: u32 = 30;

/// Deals with one cgroup: of those that are stuck, the one that holds most swap.
pub fn relieve(device: &str) -> anyhow::Result<()> {
    let Some(directory) = find_stuck() else {
        return Ok(());
    };
    let setting = directory.join("memory.swap.max");
    let before = fs::read_to_string(&setting)?;
    log(
        device,
        format_args!(
            "swap is full and {} is stuck at its memory limit; turning its swap off for a moment",
            directory.display()
        ),
    );
    fs::write(&setting, "0")?;
    for _ in 0..LONGEST_HOLD {
        sleep(SAMPLE);
        if !is_at_limit(&directory) {
            break;
        }
    }
    // The cgroup may be gone, or its owner may have set something else meanwhile.
    if cgroup::read_number(&directory, "memory.swap.max") == Some(0) {
        fs::write(&setting, before)?;
    }
    Ok(())
}

fn find_stuck() -> Option<PathBuf> {
    let reclaim = |directory: &Path| cgroup::memory_stat(directory, ["pgscan", "pgsteal"]);
    let mut candidates = cgroup::descendants(&cgroup::root().ok()?);
    candidates.retain(|directory| {
        is_at_limit(directory) && cgroup::read_number(directory, "memory.swap.max") != Some(0)
    });
    let before = Vec::from_iter(candidates.iter().map(|directory| reclaim(directory)));
    sleep(SAMPLE);
    let stuck = candidates
        .into_iter()
        .zip(before)
        .filter(|(directory, [scanned, freed])| {
            let [scanned_now, freed_now] = reclaim(directory);
            scanned_now.saturating_sub(*scanned)
                > MAX_SCANS_PER_PAGE * freed_now.saturating_sub(*freed)
        });
    let stuck = stuck.map(|(directory, _)| directory);
    stuck.max_by_key(|directory| cgroup::read_number(directory, "memory.swap.current"))
}

fn is_at_limit(directory: &Path) -> bool {
    let limit = ["memory.max", "memory.high"]
        .iter()
        .filter_map(|file| cgroup::read_number(directory, file))
        .min();
    let current = cgroup::read_number(directory, "memory.current");
    // A charge takes up to a huge page at once.
    limit
        .zip(current)
        .is_some_and(|(limit, current)| current + (4 << 20).min(limit / 8) >= limit)
}
