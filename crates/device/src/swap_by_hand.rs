//! Handles a device that someone else has made into swap, with `mkswap` and `swapon`.
//!
//! When a swap header is written to a bare device, its processes restart in swap mode, so that they are ready
//! before `swapon` can run. The kernel settings, the ban on hibernation and the right to kill programs apply
//! only while the device is listed in `/proc/swaps`, which its keeper watches.
//!
//! Swap that we cannot protect would hang the machine, so it is turned off again. Examples are swap on the
//! FUSE route, in a file or on another device on top of ours, or on a device whose limit is too low.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, ensure};
use denseram_linux::{block, memory, process, swap};
use denseram_store::SharedRegion;
use denseram_swap::probe::{Kernel, self_test};

use super::sysctls::LockedSysctls;
use super::{
    Attach, Force, Spec, Usage, backing, client, create, dead_route, kill, late_discard, launch,
    remove, revive, route,
};
use crate::daemon::record::{Record, STATE_CHANGED_SIGNAL};
use crate::daemon::shared_state::{SharedState, StateField};
use crate::sleep::ban;

/// Makes the device's processes and the kernel's settings match whether the device is swap.
pub fn follow(record: &Record) -> anyhow::Result<()> {
    if matches!(record.usage, Usage::Swap { .. } | Usage::Nbd(_)) {
        return Ok(());
    }
    let node = fs::metadata(&record.device)?;
    let mut record = record.clone();
    let mut obstacle = "only a bare device on ublk or the NBD driver can be swap".to_string();
    let mut discard = Ok(());
    if record.may_become_swap() {
        let state = SharedState(SharedRegion::attach(record.region)?);
        if let Err(error) = follow_header(&mut record, &state, swap::area_of(&node)?.is_some()) {
            obstacle = format!("{error:#}");
            launch::log(&record, format_args!("it cannot be swap: {obstacle}"));
        }
        let is_on = record.swap.is_expected && swap::area_of(&node)?.is_some();
        if is_on && !state.is_set(StateField::IsSwappedOn) && record.fds.probe.is_none() {
            late_discard::request(&state, &node)?;
        }
        follow_use(&record, &state, is_on)?;
        if record.swap.is_expected {
            discard = late_discard::turn_on(&record, &state, &node);
        }
    }
    for area in swap::areas()? {
        let Ok(facts) = fs::metadata(&area.path) else {
            continue;
        };
        let is_device = facts.file_type().is_block_device();
        let is_protected =
            record.swap.is_expected && denseram_linux::files::is_same_file(&facts, &node);
        if !is_protected
            && block::is_on(
                if is_device { facts.rdev() } else { facts.dev() },
                node.rdev(),
            )
        {
            let shown = area.path.display();
            swap::turn_off(&area.path)
                .with_context(|| format!("cannot turn off the swap on {shown}"))?;
            launch::log(
                &record,
                format_args!(
                    "swap on {shown} would hang the machine, and was turned off: {obstacle}; \
                     `denseram create --swap` makes swap"
                ),
            );
        }
    }
    discard
}

/// Restarts the device's processes in swap mode if it has gained a swap header, or in normal mode if it has
/// lost one. `is_on` says whether the device is active swap.
fn follow_header(record: &mut Record, state: &SharedState, is_on: bool) -> anyhow::Result<()> {
    // An earlier release did not record the header, so assume that active swap has one.
    let has_header = state.raise(StateField::HasSwapHeader, is_on.into()) != 0;
    let is_due = is_on || state.is_set(StateField::SwapHeaderIsNew);
    let wanted = (is_due && has_header != record.swap.is_expected)
        .then(|| record_for(record, state, has_header, is_on))
        .transpose();
    let Ok(Some(wanted)) = wanted else {
        state.set(StateField::SwapHeaderIsNew, 0);
        return wanted.map(drop);
    };
    if is_on {
        // This process must not be swapped out to a device that nothing serves.
        memory::lock_touched_pages()?;
    }
    let entry = record.entry();
    let restart = |record: &Record| {
        entry.save(record)?;
        kill::end_processes(&entry)?;
        state.set(StateField::SwapHeaderIsNew, 0);
        revive::start_processes(&entry)
    };
    let outcome = restart(&wanted).or_else(|error| restart(record).and(Err(error)));
    if entry.has_ended() {
        dead_route::fail_requests(record);
    }
    *record = client::load(&entry)?;
    outcome
}

fn record_for(
    record: &Record,
    state: &SharedState,
    is_swap: bool,
    is_on: bool,
) -> anyhow::Result<Record> {
    backing::check_reopens(record, state.get(StateField::KeeperPid))?;
    let mut wanted = record.clone();
    wanted.swap.is_expected = is_swap;
    if is_swap {
        wanted.plan(&state.0).check_limit(state.0.limit())?;
        launch::open_sysrq_trigger().context("cannot open /proc/sysrq-trigger")?;
        // The self-test takes a moment. Skip it if swap is already on, since that needs protection at once.
        wanted.swap.is_probe_proven |=
            !is_on && test_probe_on_temporary_device(&Spec::of(&wanted, &state.0)).is_ok();
    }
    Ok(wanted)
}

/// Runs the probe's self-test on a small temporary device, because the test needs a swap area of its own.
fn test_probe_on_temporary_device(like: &Spec) -> anyhow::Result<()> {
    ensure!(Kernel::examine()?.follows_device());
    let spec = Spec {
        name: format!("self-test-{}", std::process::id()),
        size: self_test::SLOTS * rustix::param::page_size() as u64,
        usage: Usage::Swap {
            priority: -1,
            oom_kill: false,
        },
        attach: Attach::Auto,
        supervised: true,
        limit: None,
        backing: None,
        ..like.clone()
    };
    create(&spec)?;
    let status = crate::status::status(&spec.name);
    remove::remove(&spec.name, Force::No)?;
    ensure!(status?.free_slots.is_some_and(|way| way == "probe"));
    Ok(())
}

/// Applies swap's machine-wide settings (the sysctls and the ban on hibernation), or restores the old ones.
fn follow_use(record: &Record, state: &SharedState, is_on: bool) -> anyhow::Result<()> {
    let was_on = state.replace(StateField::IsSwappedOn, is_on.into()) != 0;
    if !is_on && !was_on {
        return Ok(());
    }
    process::signal(
        state.get(StateField::KeeperPid) as i32,
        STATE_CHANGED_SIGNAL,
    );
    let sysctls = LockedSysctls::lock(&record.directory)?;
    if !is_on {
        return ban::allow(&record.name).and(sysctls.restore_after(&record.name));
    }
    let margin = record.route.frontend().swap_margin().unwrap_or_default();
    if let Err(why) = sysctls.prepare_with_margin(margin) {
        launch::log(record, route::unprepared(&why));
    }
    ban::forbid(&record.name)
}
