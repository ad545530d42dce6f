//! Keeping a swap area to what the device can hold whatever the data.
//!
//! The kernel turns to an area of lower priority only when ours is full. If RAM runs out first, a
//! program is killed while the disk has room. So beside such an area, ours is no larger than what fits
//! uncompressed, unless the user chose its size. The kernel's OOM killer also waits for swap to be full,
//! so the same holds for a device that has no way to start it.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Status, Usage, client, launch, swap_area};
use crate::daemon::record::Record;
use crate::daemon::shared_state::{Field, SharedState};
use crate::size::{self, MIB};
use crate::store::{SharedRegion, TRAINING_BYTES};
use crate::sys::swap;

/// Pages that do not compress may take this fraction of RAM, as on zram with its usual size.
const OF_RAM: u64 = 2;
/// Slots, slab records and page tables take under this fraction of the room in a limit.
const TABLES_OF_LIMIT: u64 = 32;
/// Garbage collection needs under this fraction of a backing store, and these bytes more.
const KEPT_OF_BACKING: (u64, u64) = (4, 3 * MIB);

/// An active swap area that is not in RAM.
fn other_swap() -> Option<PathBuf> {
    let areas = swap::areas()
        .ok()?
        .into_iter()
        .filter(|area| !area.is_zram());
    let ours = Vec::from_iter(client::records().map(|record| PathBuf::from(record.device)));
    // A device of ours loses its node before its record.
    areas
        .map(|area| area.path)
        .find(|path| !ours.contains(path) && path.exists())
}

/// The bytes that the device can hold whatever they are.
fn sure_capacity(status: &Status) -> u64 {
    let fixed = status.memory_plan.map_or(0, |plan| plan.least_limit()) + TRAINING_BYTES;
    let room = status.limit_bytes.unwrap_or(u64::MAX).saturating_sub(fixed);
    let in_ram = (room - room / TABLES_OF_LIMIT).min(size::total_ram() / OF_RAM);
    let backing = status.backing_size_bytes;
    let on_flash = (backing - backing / KEPT_OF_BACKING.0).saturating_sub(KEPT_OF_BACKING.1);
    ((in_ram + on_flash) / MIB).max(1) * MIB
}

/// The most bytes that the device's swap area may have now.
pub fn largest_area(record: &Record) -> anyhow::Result<u64> {
    let cannot_kill = record.kills() && record.fds.sysrq.is_none();
    match cannot_kill || record.swap.has_default_size && other_swap().is_some() {
        true => Ok(sure_capacity(&client::ask_status(&record.entry())?)),
        false => Ok(u64::MAX),
    }
}

/// Cuts a live swap area that has become too large, since other swap was turned on or the limit lowered.
pub fn fit_area(record: &Record) -> anyhow::Result<()> {
    let Usage::Swap { priority, .. } = record.usage else {
        return Ok(());
    };
    let (device, largest) = (Path::new(&record.device), largest_area(record)?);
    let state = SharedState(SharedRegion::attach(record.region)?);
    let area = swap::area_of(&fs::metadata(device)?)?;
    let is_due = match &area {
        Some(area) => area.size_bytes > largest,
        None => state.is_set(Field::IsAreaBeingCut),
    };
    if !is_due {
        state.set(Field::IsAreaBeingCut, 0);
        return Ok(());
    }
    let status = client::ask_status(&record.entry())?;
    state.set(Field::IsAreaBeingCut, 1);
    if let Some(area) = area {
        swap_area::turn_off(record, &area, status.memory_bytes)?;
    }
    let has_probe = status.free_slots.is_some_and(|way| way == "probe");
    let largest = largest.min(status.size_bytes);
    swap_area::turn_on_area(record, largest, priority, has_probe)?;
    state.set(Field::IsAreaBeingCut, 0);
    let bytes = size::format(largest);
    launch::log(
        record,
        format_args!("the swap area was cut to {bytes}, which fits uncompressed"),
    );
    Ok(())
}

/// What a user should know of swap that has an area on a disk beside it.
pub fn warning(record: &Record, status: &Status) -> Option<String> {
    let area = swap::area_of(&fs::metadata(&record.device).ok()?).ok()??;
    let (other, sure) = (other_swap()?, sure_capacity(status));
    let (other, shown) = (other.display(), size::format(sure));
    let advice = "turn that swap off, give its room to --backing, and create this device anew";
    if area.size_bytes > sure {
        return Some(format!(
            "it may run out of RAM before it is full, and a program is then killed while {other} has \
             room; keep its size to {shown}, or {advice}"
        ));
    }
    (record.swap.has_default_size && sure < status.size_bytes).then(|| {
        format!("only {shown} of it is swap, so that {other} takes over in time; to use all of it, {advice}")
    })
}
