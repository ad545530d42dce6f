//! Limits a swap area to what the device can hold even if no page compresses.
//!
//! The kernel uses a swap area of lower priority only when ours has no free slot. It does not send a page
//! there when a write to ours fails. So if RAM ran out before our area was full, a program would be killed
//! while swap on a disk still had room. While such an area is on, ours is therefore no larger than what fits
//! uncompressed, unless the user chose its size.
//!
//! We could instead offer the whole area, and occupy its unused slots when RAM runs low. That would keep more
//! of the gain from compression, but it needs allocations at the very moment that memory runs out.
//!
//! The kernel's OOM killer also waits until swap is full. So the same limit applies to a device that should
//! start the OOM killer but cannot.

use std::fs;
use std::path::Path;

use denseram_linux::swap::{self, Area};
use denseram_size::{self as size, MIB};
use denseram_store::{SharedRegion, TRAINING_BYTES};

use super::disk_swap::other_swap;
use super::{Spec, Status, Usage, client, launch, swap_area};
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};

/// Incompressible pages may take 1/2 of RAM, as on zram with its usual size.
const INCOMPRESSIBLE_RAM_DIVISOR: u64 = 2;
/// Slots, slab records and page tables take less than 1/32 of the room under a memory limit.
const TABLES_LIMIT_DIVISOR: u64 = 32;
/// Garbage collection on flash needs less than 1/4 of the backing store plus 3 MiB.
const FLASH_COLLECTION_OVERHEAD: (u64, u64) = (4, 3 * MIB);

/// The bytes of incompressible pages that swap may hold on a machine with `ram` bytes.
pub fn uncompressed_swap_in(ram: u64) -> u64 {
    ram / INCOMPRESSIBLE_RAM_DIVISOR
}

/// The bytes that the device can hold even if nothing compresses.
fn uncompressed_capacity(status: &Status) -> u64 {
    let fixed = status.memory_plan.least_limit() + TRAINING_BYTES;
    let room = status.limit_bytes.unwrap_or(u64::MAX).saturating_sub(fixed);
    let in_ram = (room - room / TABLES_LIMIT_DIVISOR).min(uncompressed_swap_in(size::total_ram()));
    let backing = status.backing_size_bytes;
    let on_flash = (backing - backing / FLASH_COLLECTION_OVERHEAD.0)
        .saturating_sub(FLASH_COLLECTION_OVERHEAD.1);
    ((in_ram + on_flash) / MIB).max(1) * MIB
}

/// The most bytes that the device's swap area may have at present, or `u64::MAX` if there is no bound.
pub fn largest_area(record: &Record) -> anyhow::Result<u64> {
    let cannot_kill = record.kills() && record.fds.sysrq.is_none();
    match cannot_kill || record.swap.has_default_size && other_swap().is_some() {
        true => Ok(uncompressed_capacity(&client::ask_status(&record.entry())?)),
        false => Ok(u64::MAX),
    }
}

/// Turns the device's swap `area` off, in such a way that the next [`fit_area`] turns it on again.
pub fn turn_off_for_now(
    record: &Record,
    state: &SharedState,
    area: &Area,
    held_bytes: u64,
) -> anyhow::Result<()> {
    state.set(StateField::IsOffForNow, 1);
    // Left set, the flag would undo the administrator's next `swapoff`.
    swap_area::turn_off(record, area, held_bytes)
        .inspect_err(|_| state.set(StateField::IsOffForNow, 0))
}

/// Shrinks an active swap area that has become too large, because other swap was turned on or the limit was
/// lowered. Shrinking means turning swap off and on again. This also turns on swap that is
/// [off for now](turn_off_for_now), unless it is paused.
pub fn fit_area(record: &Record) -> anyhow::Result<()> {
    let Usage::Swap { priority, .. } = record.usage else {
        return Ok(());
    };
    let (device, largest) = (Path::new(&record.device), largest_area(record)?);
    let state = SharedState(SharedRegion::attach(record.region)?);
    if state.is_set(StateField::IsPaused) {
        return Ok(());
    }
    let area = swap::area_of(&fs::metadata(device)?)?;
    let is_due = match &area {
        Some(area) => area.size_bytes > largest,
        None => state.is_set(StateField::IsOffForNow),
    };
    if !is_due {
        state.set(StateField::IsOffForNow, 0);
        return Ok(());
    }
    let status = client::ask_status(&record.entry())?;
    if let Some(area) = &area {
        turn_off_for_now(record, &state, area, status.memory_bytes)?;
    }
    let has_probe = status.free_slots.is_some_and(|way| way == "probe");
    let bytes = largest.min(match has_probe {
        true => status.size_bytes,
        false => swap_area::bytes_without_probe(&Spec::of(record, &state.0)),
    });
    swap_area::turn_on_area(record, bytes, priority, has_probe)?;
    state.set(StateField::IsOffForNow, 0);
    let bytes = size::format(bytes);
    let message = match area {
        Some(_) => format!("the swap area was cut to {bytes}, which fits uncompressed"),
        None => format!("swap is on again, with {bytes}"),
    };
    launch::log(record, message);
    Ok(())
}

/// A warning if swap on a disk is also active, and our area is either too large to be safe or was made
/// smaller than the device. `None` otherwise.
pub fn warning(record: &Record, status: &Status) -> Option<String> {
    let area = swap::area_of(&fs::metadata(&record.device).ok()?).ok()??;
    let (other, sure) = (other_swap()?, uncompressed_capacity(status));
    let (other, shown) = (other.display(), size::format(sure));
    let advice = "turn that swap off, give its space to --backing, and recreate this device";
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
