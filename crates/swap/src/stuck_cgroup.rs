//! Ends the livelock of a cgroup that is at its memory limit while swap refuses pages.
//!
//! The kernel still sees free swap slots, so the cgroup's reclaim tries every page again and again, and its
//! programs neither run nor die. The machine-wide OOM killer is no answer, because it could pick a victim
//! in any cgroup. So we set the cgroup's `memory.swap.max` to 0 for a while. The kernel then acts as if
//! swap were full: it reclaims other memory, or kills one of the cgroup's own programs.
//!
//! This runs in a separate, short-lived process, because it allocates, and because it must restore the
//! setting even if the worker dies.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use denseram_linux::{cgroup, log};

/// The time between two readings of a cgroup's counters.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(300);
/// Reclaim counts as stuck if it scans more than this many pages for each page that it frees.
const MAX_SCANS_PER_PAGE: u64 = 16;
/// The most sample intervals for which the cgroup's swap stays off. It is turned on earlier if the cgroup
/// falls below its limit.
const MAX_SWAP_OFF_SAMPLES: u32 = 30;

/// Turns swap off for a while in one stuck cgroup: the one that uses the most swap.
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
    for _ in 0..MAX_SWAP_OFF_SAMPLES {
        sleep(SAMPLE_INTERVAL);
        if !is_at_limit(&directory) {
            break;
        }
    }
    // The cgroup may be gone, or its owner may have changed the setting meanwhile.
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
    sleep(SAMPLE_INTERVAL);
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
    // One charge can be as large as a huge page, so a cgroup can be stuck slightly below its limit.
    limit
        .zip(current)
        .is_some_and(|(limit, current)| current + (4 << 20).min(limit / 8) >= limit)
}
