//! Changes a live device: its settings, its mount options, or the program that serves it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_store::SharedRegion;

use crate::client::{ask, load};
use crate::command_lock::{lock, lock_served};
use crate::daemon::protocol::{Changes, ControlRequest, UNBOUNDED};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::file_system::{self, options};
use crate::hand_over::{hand_over, hand_over_unless_ours};
use crate::swap_share;

/// Changes a live device.
pub fn set(name: &str, changes: &Changes) -> anyhow::Result<()> {
    let request = ControlRequest::Set {
        limit: changes.limit.map(|limit| limit.unwrap_or(UNBOUNDED)),
        limit_formula: changes.limit_formula.clone(),
        algorithm: changes.algorithm.map(|algorithm| algorithm.to_string()),
        write_budget: changes
            .write_budget
            .map(|budget| budget.unwrap_or(UNBOUNDED)),
    };
    let (entry, _command) = lock_served(name)?;
    let record = load(&entry)?;
    ensure!(
        changes.sync_interval.is_none() || record.kept.is_some(),
        "{name} is not a kept directory, so it has no syncs"
    );
    changes
        .size
        .map(|bytes| file_system::check_growth(&record, bytes))
        .transpose()?;
    ask(&entry, &request)?;
    changes
        .size
        .map(|bytes| file_system::grow(&record, bytes))
        .transpose()?;
    changes
        .sync_interval
        .map(|interval| set_sync_interval(&entry, interval))
        .transpose()?;
    // A lower limit may call for a smaller swap area. If shrinking the area fails, the new limit still holds.
    if let Err(error) = swap_share::fit_area(&load(&entry)?) {
        denseram_linux::warn(format_args!("its swap area keeps its size: {error:#}"));
    }
    Ok(())
}

/// Fails, with the reason, unless the disk could be given this size.
pub fn check_resize(name: &str, bytes: u64) -> anyhow::Result<()> {
    file_system::check_growth(&load(&RegistryEntry::new(name)?)?, bytes).map(drop)
}

/// Sets the time between syncs, and restarts the countdown to the next sync.
fn set_sync_interval(entry: &RegistryEntry, interval: Duration) -> anyhow::Result<()> {
    // A keeper from an earlier release would not notice the new interval.
    hand_over_unless_ours(entry)?;
    let mut record = load(entry)?;
    record.mount.sync_interval = interval;
    entry.save(&record)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    state.set(StateField::SyncInterval, interval.as_secs() + 1);
    state.set(StateField::NextSync, 0);
    state.alert_keeper();
    Ok(())
}

/// Changes the options of a device's mount on `directory`.
pub fn remount(
    name: &str,
    directory: &Path,
    options: &str,
    is_read_only: bool,
) -> anyhow::Result<()> {
    let (entry, _command) = lock(name)?;
    let mut record = load(&entry)?;
    record.mount.options = match &record.kept {
        Some(kept) => {
            options::with_restrictions_of(&denseram_dirsync::open_underneath(kept)?, options)?
        }
        None => options.into(),
    };
    let (flags, own) = options::for_remount(&record.mount.options, is_read_only);
    rustix::mount::mount_remount(directory, flags, own.join(","))
        .context("cannot remount it; `dmesg` may say why")?;
    entry.save(&record)
}

/// Makes this program's executable take over serving a live device.
pub fn upgrade(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = lock_served(name)?;
    hand_over(&entry)
}
