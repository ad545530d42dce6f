//! Asking a device's worker.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};

use super::sysctls::Sysctls;
use super::{Status, Usage, persist, remove, route};
use crate::daemon::protocol::{self, Changes, CheckReport, MAX_REPLY, Reply, Request, UNBOUNDED};
use crate::daemon::record::Record;
use crate::daemon::registry::{self, CommandLock, Entry};
use crate::sys::{cgroup, swap};

/// A worker that is being replaced answers well within this.
/// Longer than a keeper waits for a new program, so that the client hears how an upgrade ended.
const REPLY_TIMEOUT: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(50);
const LOOK_FOR_DEATH: Duration = Duration::from_secs(1);

/// The devices that are not known to have ended, in order.
pub fn names() -> anyhow::Result<Vec<String>> {
    let mut names = registry::names()?;
    names.retain(|name| Entry::new(name).is_ok_and(|entry| !entry.has_ended()));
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

pub(super) fn load(entry: &Entry) -> anyhow::Result<Record> {
    entry.load()?.ok_or_else(|| no_such_device(&entry.name))
}

/// Waits until no other command is changing the device, and keeps them off it.
pub(super) fn lock(name: &str) -> anyhow::Result<(Entry, CommandLock)> {
    let entry = Entry::new(name)?;
    if !entry.directory.exists() {
        return Err(no_such_device(name));
    }
    let lock = wait_for_turn(&entry, || Ok(()))?;
    Ok((entry, lock))
}

/// Takes the command lock. A sync that has it may be waiting for a device that has died.
pub(super) fn wait_for_turn(
    entry: &Entry,
    may_wait: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<CommandLock> {
    let looked = Cell::new(Instant::now());
    entry.lock_commands(|| {
        if looked.get().elapsed() >= LOOK_FOR_DEATH {
            looked.set(Instant::now());
            let kept = entry.load().ok().flatten().filter(|it| it.kept.is_some());
            kept.filter(|_| entry.has_ended())
                .inspect(remove::fail_requests);
        }
        may_wait()
    })
}

/// What a device was created for, even if its processes have ended.
pub fn usage(name: &str) -> anyhow::Result<Usage> {
    Ok(load(&Entry::new(name)?)?.usage)
}

pub(super) fn ended(name: &str) -> anyhow::Error {
    anyhow!(
        "the processes of {name} have ended, and its data with them; `denseram remove {name}` clears what is left"
    )
}

/// Every request is harmless to repeat, so one that a dying worker dropped is sent again.
fn ask(entry: &Entry, request: &Request) -> anyhow::Result<Reply> {
    let name = &entry.name;
    let mut tries = 0;
    loop {
        let stream = entry.connect().map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => ended(name),
            _ => anyhow!(error).context(format!("cannot reach {name}")),
        })?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        tries += 1;
        match protocol::send(&stream, request).and_then(|()| protocol::receive(&stream, MAX_REPLY))
        {
            Ok(Reply::Failed(why)) => bail!("{name}: {why}"),
            Err(error) if tries < 5 && error.kind() != ErrorKind::WouldBlock => sleep(POLL),
            reply => return reply.with_context(|| format!("{name} does not answer")),
        }
    }
}

pub(super) fn ask_status(entry: &Entry) -> anyhow::Result<Status> {
    match ask(entry, &Request::Status)? {
        Reply::Status(status) => Ok(*status),
        _ => bail!("{} gave an unexpected answer", entry.name),
    }
}

/// Has the worker tell its file system now how much room there is. It does so for every status.
pub(super) fn update_free_space(entry: &Entry) -> anyhow::Result<()> {
    ask_status(entry).map(drop)
}

/// The state of a device. It waits for no other command, so that monitoring goes on beside a long
/// `remove`, unless the device turns out to be in mid-creation or mid-removal.
pub fn status(name: &str) -> anyhow::Result<Status> {
    let entry = Entry::new(name)?;
    let read = || anyhow::Ok((load(&entry)?, ask_status(&entry)?));
    let (record, mut status) = match read() {
        Err(_) if entry.path("command").exists() || entry.has_ended() => {
            lock(name).and_then(|_command| read())?
        }
        read => read?,
    };
    let is_swap = || {
        let device = std::fs::metadata(&record.device);
        matches!(
            device.and_then(|device| swap::usage_of(&device)),
            Ok(Some(_))
        )
    };
    if record.usage == Usage::Bare && is_swap() {
        status.warnings.push("it is used as swap but was not created with --swap, so it can hang the machine when memory runs out".into());
    }
    status.persist = record.kept.as_ref().map(|_| persist::status(&record));
    let failure = status.persist.as_ref().and_then(|it| it.error.as_ref());
    status
        .warnings
        .extend(failure.map(|why| format!("the last sync failed: {why}")));
    status.cgroup = cgroup::path_of(&status.keeper_pid.to_string());
    status.device = record.device;
    Ok(status)
}

/// Changes a live device.
pub fn set(name: &str, changes: &Changes) -> anyhow::Result<()> {
    let request = Request::Set {
        limit: changes.limit.map(|limit| limit.unwrap_or(UNBOUNDED)),
        limit_formula: changes.limit_formula.clone(),
        algorithm: changes.algorithm.map(|algorithm| algorithm.to_string()),
        write_budget: changes
            .write_budget
            .map(|budget| budget.unwrap_or(UNBOUNDED)),
    };
    let (entry, _command) = lock(name)?;
    load(&entry)?;
    ask(&entry, &request).map(drop)
}

/// Makes a device as dense as it gets, reporting progress in thousandths.
pub fn compact(name: &str, progress: impl Fn(u32)) -> anyhow::Result<()> {
    follow(name, &Request::Compact, progress).map(drop)
}

/// Has a device check its invariants and read every page, reporting progress in thousandths.
pub fn check(name: &str, progress: impl Fn(u32)) -> anyhow::Result<CheckReport> {
    match follow(name, &Request::Check, progress)? {
        Reply::Checked(report) => Ok(report),
        _ => bail!("{name} gave an unexpected answer"),
    }
}

/// Moves the pages that have been `idle` to flash, reporting progress in thousandths.
pub fn write_back(name: &str, idle: Duration, progress: impl Fn(u32)) -> anyhow::Result<()> {
    follow(
        name,
        &Request::WriteBack {
            idle_seconds: idle.as_secs(),
        },
        progress,
    )
    .map(drop)
}

/// The worker does one job at a time. Other commands may come between the requests.
fn follow(name: &str, job: &Request, progress: impl Fn(u32)) -> anyhow::Result<Reply> {
    let (mut request, region) = (job.clone(), load(&Entry::new(name)?)?.region);
    loop {
        let (entry, command) = lock(name)?;
        ensure!(
            load(&entry)?.region == region,
            "{name} was removed meanwhile"
        );
        let reply = ask(&entry, &request)?;
        drop(command);
        request = match reply {
            Reply::Underway {
                ticket,
                thousandths,
            } => {
                progress(thousandths);
                Request::Progress { ticket }
            }
            Reply::AskAgain => job.clone(),
            last => return Ok(last),
        };
        sleep(POLL);
    }
}

/// Hands a live device to this program.
pub fn upgrade(name: &str) -> anyhow::Result<()> {
    let (entry, _command) = lock(name)?;
    let is_swap = load(&entry)?.is_swap();
    let before = ask_status(&entry)?;
    // An older release has not set them.
    let prepare = || Sysctls::lock(&entry.directory)?.prepare();
    if let Some(Err(why)) = is_swap.then(prepare) {
        super::warn(route::unprepared(&why));
    }
    ask(&entry, &Request::Upgrade)?;
    // The old worker takes no further request, so the answer comes from its successor.
    let after = ask_status(&entry)?;
    ensure!(
        after.keeper_pid != before.keeper_pid,
        "this denseram could not serve {name}, so the old one goes on; the device's log has the reason"
    );
    // The keeper raises the format in a moment. Until then the lock keeps an older release away.
    for _ in 0..100 {
        if ask_status(&entry)?.format == Some(crate::store::FORMAT_VERSION) {
            break;
        }
        sleep(POLL);
    }
    Ok(())
}

/// Returns once a device's processes have all ended, and fails unless it was removed.
pub fn wait_until_gone(name: &str) -> anyhow::Result<()> {
    let entry = Entry::new(name)?;
    if let Ok(lock) = File::open(entry.path("lock")) {
        lock.lock_shared()?;
    }
    // `remove` erases the record just after it has ended the processes.
    let _command = lock(name);
    match entry.load()? {
        Some(_) if entry.has_ended() => Err(ended(name)),
        _ => Ok(()),
    }
}
