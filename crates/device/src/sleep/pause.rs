//! Turns our swap off for a hibernation, and on again afterwards.
//!
//! The devices keep running, so that coming back takes no more than a `swapon`. The keeper lets the kernel
//! hibernate only while [`StateField::IsPaused`] is set, which is set after the `swapoff` and cleared before the
//! `swapon`. If a command dies while the field is clear, the keeper's `recover` turns swap on.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use denseram_linux::meminfo::ProcFile;
use denseram_linux::swap::{self, Area};
use denseram_size as size;
use denseram_store::SharedRegion;

use super::power_files::kernel_can_hibernate;
use crate::daemon::record::{Record, Usage};
use crate::daemon::shared_state::{SharedState, StateField};
use crate::{client, command_lock, disk_swap, swap_area, swap_share};

/// How long a keeper may take to forbid or allow hibernation.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(5);
/// The kernel builds the image as a copy in RAM, so what stays in RAM must fit in 1/2 of it.
const IMAGE_RAM_DIVISOR: u64 = 2;

/// Moves every page out of our swap, and lets the kernel hibernate. After a failure, swap is on as before.
pub fn pause_swap() -> anyhow::Result<()> {
    let records = Vec::from_iter(client::records().filter(Record::is_swap));
    let paused = check(&records).and_then(|()| pause_all(&records));
    if paused.is_err()
        && let Err(error) = resume_swap()
    {
        denseram_linux::warn(format_args!("{error:#}"));
    }
    paused.context("the machine cannot hibernate")
}

/// Turns every paused swap device on again. This is harmless to repeat.
pub fn resume_swap() -> anyhow::Result<()> {
    let paused = client::records().filter(is_paused);
    let outcomes = Vec::from_iter(paused.map(|Record { name, .. }| {
        resume(&name).with_context(|| format!("the swap on {name} is still off"))
    }));
    outcomes.into_iter().collect()
}

pub(crate) fn is_paused(record: &Record) -> bool {
    record.is_swap()
        && client::lasting_state(record).is_some_and(|state| state.is_set(StateField::IsPaused))
}

fn active_area(record: &Record) -> anyhow::Result<Option<Area>> {
    let node = fs::metadata(&record.device).with_context(|| record.device.clone())?;
    Ok(swap::area_of(&node)?)
}

/// Fails, before any page has moved, if a device cannot pause or the pages would leave no room for an image.
fn check(records: &[Record]) -> anyhow::Result<()> {
    let (mut is_any_on, mut swapped, mut held) = (false, 0, 0);
    for record in records {
        let (Record { name, device, .. }, area) = (record, active_area(record)?);
        ensure!(
            area.is_none() || !record.swap.is_expected,
            "{name} was turned on as swap by hand; run `swapoff {device}` first"
        );
        ensure!(
            record.swap.is_expected || record.swap.can_pause == Some(true),
            "{name} cannot pause, and `denseram doctor` says why; stop or remove it first"
        );
        if let Some(area) = area {
            is_any_on = true;
            swapped += area.used_bytes;
            held += client::ask_status(&record.entry()).map_or(0, |it| it.memory_bytes);
        }
    }
    if !is_any_on {
        return Ok(());
    }
    ensure!(
        disk_swap::other_swap().is_some(),
        "no disk has swap to hold the image; turn on a swap partition or a swap file"
    );
    let room = ProcFile::open("/proc/meminfo")?.available_ram() + held + disk_swap::free_on_disks();
    let missing = (swapped + size::total_ram() / IMAGE_RAM_DIVISOR).saturating_sub(room);
    ensure!(
        missing == 0,
        "denseram holds {} of swap, and the swap on disk is at least {} too small to take that; \
         end some programs, or add swap on a disk",
        size::format(swapped),
        size::format(missing)
    );
    Ok(())
}

fn pause_all(records: &[Record]) -> anyhow::Result<()> {
    let names = records.iter().filter(|it| !it.swap.is_expected);
    let names = Vec::from_iter(names.map(|record| &record.name));
    names.iter().try_for_each(|name| pause(name))?;
    ensure!(
        names.is_empty() || await_kernel(true),
        "the kernel refuses even with denseram's swap off; the cause may be Secure Boot, the boot \
         option nohibernate, or another program that uses memfd_secret"
    );
    Ok(())
}

fn pause(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = command_lock::lock_served(name)?;
    let record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    if let (Usage::Swap { .. }, Some(area)) = (&record.usage, active_area(&record)?) {
        // Count on none of the device's RAM: without the probe, it is freed only by the discard below.
        swap_share::turn_off_for_now(&record, &state, &area, 0)?;
        // This keeps dead pages out of the image. It also erases the header, so no `swapon` can slip in.
        swap_area::discard(&record, state.0.size()).context("cannot empty the device")?;
    }
    state.set(StateField::IsPaused, 1);
    state.alert_keeper();
    Ok(())
}

fn resume(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = command_lock::lock_served(name)?;
    let record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    state.set(StateField::IsPaused, 0);
    state.alert_keeper();
    // A keeper that is late still forbids hibernation when it next runs, so that is no reason to go without swap.
    await_kernel(false);
    swap_share::fit_area(&record)
}

/// Waits until the kernel can hibernate, or until it cannot. False if the time ran out.
fn await_kernel(can_hibernate: bool) -> bool {
    let began = Instant::now();
    while kernel_can_hibernate() != can_hibernate && began.elapsed() < KEEPER_TIMEOUT {
        sleep(client::POLL);
    }
    kernel_can_hibernate() == can_hibernate
}
