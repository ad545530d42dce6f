//! Builds the reply to a `status` request. Doing so changes nothing.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use denseram_block::Server;
use denseram_size as size;
use denseram_store::{DAY, PAGE, PageKind};
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::state::WorkerState;
use crate::daemon::record::Usage;
use crate::daemon::shared_state::StateField;
use crate::daemon::status::{Status, TierStatus};

pub(super) fn status(device: &WorkerState, server: &dyn Server) -> Status {
    let WorkerState {
        record,
        state,
        store,
        ..
    } = device;
    let memory_bytes = device.monitor.memory_bytes();
    // Record this reading, so that no later status shows a lower peak.
    state.raise(StateField::PeakBytes, memory_bytes);
    let (stats, flash) = (store.stats(), store.flash_figures(today()));
    let refusals = device.refusals.load(SeqCst);
    let [reads, writes, discards] = device.io_stats.totals();
    let mount_point = match &record.usage {
        Usage::Mount(directory) => Some(directory.display().to_string()),
        _ => None,
    };
    let is_probing = device.marks.as_ref().is_some_and(|marks| marks.is_armed());
    let (backlog_bytes, backlog_seconds) = device.backlog.of(store);
    let mut status = Status {
        name: record.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        device: record.device.clone(),
        format: state.0.format(),
        attach: record.route.frontend().name().into(),
        memory_plan: device.plan,
        usage: record.usage.name().into(),
        mount_point,
        algorithm: store.algorithm().to_string(),
        size_bytes: state.capacity(),
        largest_size_bytes: matches!(record.usage, Usage::Mount(_)).then(|| store.size()),
        data_bytes: stats.data_bytes,
        compressed_bytes: stats.compressed_bytes,
        memory_bytes,
        peak_memory_bytes: state.get(StateField::PeakBytes),
        limit_bytes: device.monitor.limit.current(),
        limit_formula: state.limit_formula(),
        cgroup: None,
        persist: None,
        space: None,
        tiers: tiers(device, stats.data_bytes).collect(),
        backlog_bytes,
        backlog_seconds,
        dictionaries: store.dictionaries(),
        moved_objects: store.moved_objects(),
        damaged_reads: store.damaged_reads(),
        backing: record
            .backing
            .as_ref()
            .map(|path| path.display().to_string()),
        backing_size_bytes: state.0.backing_bytes(),
        backing_bytes: store.usage_of(PageKind::Flash).1,
        backing_written_bytes: flash.written,
        backing_collected_bytes: flash.collected,
        backing_written_today_bytes: flash.written_today,
        write_budget_bytes: flash.budget,
        backing_read_pages: flash.pages_read,
        backing_errors: flash.errors,
        free_slots: record
            .is_swap()
            .then(|| if is_probing { "probe" } else { "discard" }.into()),
        oom_kills: state.get(StateField::OomKills),
        threads: server.threads() as u64,
        clients: server.clients() as u64,
        worker_pid: std::process::id(),
        keeper_pid: state.get(StateField::KeeperPid) as u32,
        standby_pid: state.get(StateField::StandbyPid) as u32,
        restarts: state.get(StateField::WorkersServed).saturating_sub(1),
        reads,
        writes,
        discards,
        warnings: record.warnings.clone(),
    };
    let troubles = [
        (device.marks.is_some() && !is_probing).then(|| {
            "the probe is off, so freed swap slots stay in RAM: it failed its self-test, or swap was turned off by hand; remove the device and create it again".into()
        }),
        flash.last_error.map(|error| format!("the backing store is failing ({error}); what cannot be written stays in RAM")),
        store.backing().filter(|file| is_deleted(file)).map(|_| {
            "the backing store's path is gone; the deleted file still works, but its count of today's writes will be lost when the device is removed".into()
        }),
        flash.budget.filter(|&budget| flash.written_today > budget).map(|budget| {
            format!("today's write budget is exceeded by {}: with RAM full, the alternative is to refuse writes", size::format(flash.written_today - budget))
        }),
        (status.damaged_reads > 0).then(|| format!("{} found a damaged page; check the RAM and the backing store", size::counted(status.damaged_reads, "read", "reads"))),
        status.limit_bytes.filter(|&limit| memory_bytes > limit && device.monitor.quota().is_some()).map(|_| {
            "the device is past its limit, to avoid losing data that its file system had already accepted; raise the limit, or delete some files".into()
        }),
        (refusals > 0).then(|| {
            let full = if store.has_flash() { "RAM was full and the backing store could take no more" } else { "RAM was full" };
            let writes = size::counted(refusals, "write was", "writes were");
            format!("{writes} refused: {full}; raise the limit, or free some data")
        }),
    ];
    status.warnings.extend(troubles.into_iter().flatten());
    status
}

/// True if `file` has been deleted. It uses only cached attributes, because the file system may hang.
fn is_deleted(file: &File) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    statx(file, "", flags, StatxFlags::NLINK).is_ok_and(|facts| facts.stx_nlink == 0)
}

fn today() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
        / DAY
}

fn tiers(device: &WorkerState, data_bytes: u64) -> impl Iterator<Item = (String, TierStatus)> {
    let stored = PageKind::ALL.map(|kind| {
        let (pages, bytes) = device.store.usage_of(kind);
        let name = match kind {
            PageKind::Same => "same",
            PageKind::Hot => "hot",
            PageKind::Warm => "warm",
            PageKind::Cold => "cold",
            PageKind::Difference => "difference",
            PageKind::Raw => "raw",
            PageKind::Flash => "flash",
        };
        (name.to_string(), TierStatus { pages, bytes })
    });
    let pages =
        (data_bytes / PAGE as u64).saturating_sub(stored.iter().map(|(_, tier)| tier.pages).sum());
    stored
        .into_iter()
        .chain([("duplicate".into(), TierStatus { pages, bytes: 0 })])
}
