//! The client side of a device's control socket: the commands that query or change a running device.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use denseram_linux::{cgroup, process};
use denseram_store::SharedRegion;

use super::sysctls::LockedSysctls;
use super::{Status, Usage, file_system, hibernation, persist, revive, route, swap_share};
use crate::daemon::protocol::{
    self, Changes, CheckReport, ControlReply, ControlRequest, MAX_REPLY, UNBOUNDED,
};
use crate::daemon::record::{Record, STATE_CHANGED_SIGNAL};
use crate::daemon::registry::{self, CommandLock, RegistryEntry};
use crate::daemon::shared_state::{SharedState, StateField};

/// How long to wait for the worker's reply. It covers the replacement of a worker. It is also longer than a
/// keeper waits for a new program, so that the client learns how an upgrade ended.
const REPLY_TIMEOUT: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(50);
/// While waiting for the command lock, how often to check whether the device's processes have died.
const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The sorted names of all devices, except those whose processes are known to have ended.
pub fn names() -> anyhow::Result<Vec<String>> {
    let mut names = registry::names()?;
    names.retain(|name| RegistryEntry::new(name).is_ok_and(|entry| !entry.has_ended()));
    Ok(names)
}

fn no_such_device(name: &str) -> anyhow::Error {
    let whose = if rustix::process::geteuid().is_root() {
        ""
    } else {
        " (root's need sudo)"
    };
    anyhow!("there is no device named {name}; `denseram list` shows yours{whose}")
}

pub(super) fn load(entry: &RegistryEntry) -> anyhow::Result<Record> {
    entry.load()?.ok_or_else(|| no_such_device(&entry.name))
}

/// Takes the device's command lock, which lets only one command at a time change the device.
pub(super) fn lock(name: &str) -> anyhow::Result<(RegistryEntry, CommandLock)> {
    let entry = RegistryEntry::new(name)?;
    if !entry.directory.exists() {
        return Err(no_such_device(name));
    }
    let lock = wait_for_turn(&entry, || Ok(()))?;
    Ok((entry, lock))
}

/// Like [`lock`], for a command that needs the worker. If the device's processes have died, restarts them.
pub(super) fn lock_served(name: &str) -> anyhow::Result<(RegistryEntry, CommandLock)> {
    let (entry, command) = lock(name)?;
    revive::ensure_served(&entry).map(|()| (entry, command))
}

/// Waits for the command lock, and gives up if `may_wait` fails. A sync that holds the lock may be blocked on
/// a device whose processes have died, so this restarts such a device while it waits.
pub(super) fn wait_for_turn(
    entry: &RegistryEntry,
    may_wait: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<CommandLock> {
    let looked = Cell::new(Instant::now());
    entry.lock_commands(|| {
        if looked.get().elapsed() >= LIVENESS_CHECK_INTERVAL {
            looked.set(Instant::now());
            let may_hold_sync = |it: Record| it.kept.is_some() && it.route.outlasts_processes();
            if entry.load().ok().flatten().is_some_and(may_hold_sync) && entry.has_ended() {
                let _ = revive::serve_again(entry);
            }
        }
        may_wait()
    })
}

/// Every device record that can be read, including those of devices whose processes have died.
pub(super) fn records() -> impl Iterator<Item = Record> {
    let names = registry::names().unwrap_or_default().into_iter();
    names.filter_map(|name| RegistryEntry::new(&name).ok()?.load().ok()?)
}

/// What a device was created for, even if its processes have ended.
pub fn usage(name: &str) -> anyhow::Result<Usage> {
    Ok(load(&RegistryEntry::new(name)?)?.usage)
}

/// The error for a device that has no process.
pub(super) fn ended(entry: &RegistryEntry) -> anyhow::Error {
    let name = &entry.name;
    match entry
        .load()
        .ok()
        .flatten()
        .as_ref()
        .and_then(revive::lasting_state)
    {
        Some(_) => anyhow!(
            "the processes of {name} have died, and its data waits in RAM; `denseram recover {name}` serves it again, and `denseram remove {name}` frees it"
        ),
        None => anyhow!(
            "the processes of {name} have ended, and its data with them; `denseram remove {name}` clears what is left"
        ),
    }
}

/// Sends a request to the worker, and returns the reply. If a dying worker drops the request, it is sent
/// again. Every request is harmless to repeat.
fn ask(entry: &RegistryEntry, request: &ControlRequest) -> anyhow::Result<ControlReply> {
    let name = &entry.name;
    let mut tries = 0;
    loop {
        let stream = entry.connect().map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => ended(entry),
            _ => anyhow!(error).context(format!("cannot reach {name}")),
        })?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        tries += 1;
        match protocol::send(&stream, request).and_then(|()| protocol::receive(&stream, MAX_REPLY))
        {
            Ok(ControlReply::Failed(why)) => bail!("{name}: {why}"),
            Err(error) if tries < 5 && error.kind() != ErrorKind::WouldBlock => sleep(POLL),
            reply => return reply.with_context(|| format!("{name} does not answer")),
        }
    }
}

pub(super) fn ask_status(entry: &RegistryEntry) -> anyhow::Result<Status> {
    match ask(entry, &ControlRequest::Status)? {
        ControlReply::Status(status) => Ok(*status),
        _ => bail!("{} gave an unexpected answer", entry.name),
    }
}

/// Makes the worker update the free space that its file system reports.
pub(super) fn update_free_space(entry: &RegistryEntry) -> anyhow::Result<()> {
    ask(entry, &ControlRequest::UpdateFreeSpace).map(drop)
}

/// The status of a device. This normally takes no lock, so that monitoring works during a long `remove`. It
/// waits for the command lock only if the device seems to be half created or half removed.
pub fn status(name: &str) -> anyhow::Result<Status> {
    let entry = RegistryEntry::new(name)?;
    let read = || anyhow::Ok((load(&entry)?, ask_status(&entry)?));
    let (record, mut status) = match read() {
        Err(_) if entry.path("command").exists() || entry.has_ended() => {
            lock(name).and_then(|_command| read())?
        }
        read => read?,
    };
    status
        .warnings
        .extend(swap_share::warning(&record, &status));
    status.space = file_system::space(&record);
    status.warnings.extend(file_system::space_warning(&status));
    status.warnings.extend(record.replaced.as_ref().map(|_| {
        format!(
            "its file system refuses writes until `denseram recover {name}` has mounted it again"
        )
    }));
    if record.kept.is_some() {
        let (persist, warnings) = persist::status(&record);
        status.persist = Some(persist);
        status.warnings.extend(warnings);
    }
    status.cgroup = cgroup::path_of(&status.keeper_pid.to_string());
    status.device = record.device;
    Ok(status)
}

/// Restarts the device's processes if they have died.
pub fn ensure_served(name: &str) -> anyhow::Result<()> {
    lock_served(name).map(drop)
}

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
    process::signal(
        state.get(StateField::KeeperPid) as i32,
        STATE_CHANGED_SIGNAL,
    );
    Ok(())
}

/// The name of the device that was created to be mounted on `directory`, a path without symbolic links.
pub fn mounted_on(directory: &Path) -> Option<String> {
    let is_it = |record: &Record| matches!(&record.usage, Usage::Mount(own) if own == directory || own.canonicalize().is_ok_and(|it| it == directory));
    records().find(is_it).map(|record| record.name)
}

/// Compresses a device's data as densely as possible, reporting progress in thousandths.
pub fn compact(name: &str, progress: impl Fn(u32)) -> anyhow::Result<()> {
    run_worker_job(name, &ControlRequest::Compact, progress).map(drop)
}

/// Has a device check its invariants and read every page, reporting progress in thousandths.
pub fn check(name: &str, progress: impl Fn(u32)) -> anyhow::Result<CheckReport> {
    match run_worker_job(name, &ControlRequest::Check, progress)? {
        ControlReply::Checked(report) => Ok(report),
        _ => bail!("{name} gave an unexpected answer"),
    }
}

/// Moves the pages that have been unused for `idle` to flash, reporting progress in thousandths.
pub fn write_back(name: &str, idle: Duration, progress: impl Fn(u32)) -> anyhow::Result<()> {
    run_worker_job(
        name,
        &ControlRequest::WriteBack {
            idle_seconds: idle.as_secs(),
        },
        progress,
    )
    .map(drop)
}

/// Starts `job`, and polls until it has finished. The worker runs one job at a time. The command lock is
/// released between polls, so other commands can run meanwhile.
fn run_worker_job(
    name: &str,
    job: &ControlRequest,
    progress: impl Fn(u32),
) -> anyhow::Result<ControlReply> {
    let (mut request, region) = (job.clone(), load(&lock_served(name)?.0)?.region);
    loop {
        let (entry, command) = lock(name)?;
        ensure!(
            load(&entry)?.region == region,
            "{name} was removed meanwhile"
        );
        let reply = ask(&entry, &request)?;
        drop(command);
        request = match reply {
            ControlReply::Underway {
                ticket,
                thousandths,
            } => {
                progress(thousandths);
                ControlRequest::Progress { ticket }
            }
            ControlReply::AskAgain => job.clone(),
            last => return Ok(last),
        };
        sleep(POLL);
    }
}

/// Makes this program's executable take over serving a live device.
pub fn upgrade(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = lock_served(name)?;
    hand_over(&entry)
}

/// Upgrades the device, unless this executable already serves it. The caller holds the command lock.
pub(super) fn hand_over_unless_ours(entry: &RegistryEntry) -> anyhow::Result<()> {
    let program = |process: &str| std::fs::metadata(format!("/proc/{process}/exe"));
    let keeper = ask_status(entry)?.keeper_pid.to_string();
    match denseram_linux::files::is_same_file(&program(&keeper)?, &program("self")?) {
        true => Ok(()),
        false => hand_over(entry),
    }
}

fn hand_over(entry: &RegistryEntry) -> anyhow::Result<()> {
    let (name, before) = (&entry.name, ask_status(entry)?);
    let is_swap = matches!(load(entry)?.usage, Usage::Swap { .. });
    // An older release may not have forbidden hibernation, or set the kernel's settings for swap.
    let prepare =
        || hibernation::forbid(name).and(LockedSysctls::lock(&entry.directory)?.prepare());
    if let Some(Err(why)) = is_swap.then(prepare) {
        denseram_linux::warn(route::unprepared(&why));
    }
    ask(entry, &ControlRequest::Upgrade)?;
    // The old worker takes no further request, so this status comes from the next worker.
    let after = ask_status(entry)?;
    ensure!(
        after.keeper_pid != before.keeper_pid,
        "this denseram could not serve {name}, so the old one goes on; the device's log has the reason"
    );
    // The new keeper soon converts the region to the current format. Until then, keep the command lock, so
    // that an older release cannot take the device over.
    for _ in 0..100 {
        if ask_status(entry)?.format == denseram_store::FORMAT_VERSION {
            break;
        }
        sleep(POLL);
    }
    Ok(())
}

/// Waits until a device has been removed. If all of its processes die meanwhile, restarts them.
pub fn wait_until_gone(name: &str) -> anyhow::Result<()> {
    let entry = RegistryEntry::new(name)?;
    let region = || anyhow::Ok(entry.load()?.map(|record| record.region));
    let ours = region()?;
    loop {
        if let Ok(lock) = File::open(entry.path("lock")) {
            lock.lock_shared()?;
        }
        // Wait for any `remove` to finish: it erases the record just after it has ended the processes.
        let _command = lock(name);
        if ours.is_none() || region()? != ours {
            return Ok(());
        }
        revive::ensure_served(&entry)?;
        sleep(POLL);
    }
}
