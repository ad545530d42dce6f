//! Asking a device's worker.

use std::fs::File;
use std::io::ErrorKind;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};

use super::protocol::{self, Changes, MAX_REPLY, Reply, Request, UNBOUNDED};
use super::record::Record;
use super::registry::{self, Entry};
use super::{Status, Usage};

/// A worker that is being replaced answers well within this.
/// Longer than a keeper waits for a new program, so that the client hears how an upgrade ended.
const PATIENCE: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(50);

/// The live devices, in order.
pub fn names() -> anyhow::Result<Vec<String>> {
    let mut names = registry::names()?;
    names.retain(|name| Entry::new(name).is_ok_and(|entry| entry.connect().is_ok()));
    Ok(names)
}

pub(super) fn find(name: &str) -> anyhow::Result<(Entry, Record)> {
    let entry = Entry::new(name)?;
    let Some(record) = entry.load()? else {
        let whose = if rustix::process::geteuid().is_root() {
            ""
        } else {
            " (root's need sudo)"
        };
        bail!("there is no device named {name}; `denseram list` shows yours{whose}");
    };
    Ok((entry, record))
}

/// What a device was created for, even if its processes have ended.
pub fn usage(name: &str) -> anyhow::Result<Usage> {
    Ok(find(name)?.1.usage)
}

fn ended(name: &str) -> anyhow::Error {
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
        stream.set_read_timeout(Some(PATIENCE))?;
        tries += 1;
        match protocol::send(&stream, request).and_then(|()| protocol::receive(&stream, MAX_REPLY))
        {
            Ok(Reply::Failed(why)) => bail!("{name}: {why}"),
            Err(error) if tries < 5 && error.kind() != ErrorKind::WouldBlock => sleep(POLL),
            reply => return reply.with_context(|| format!("{name} does not answer")),
        }
    }
}

/// The state of a device.
pub fn status(name: &str) -> anyhow::Result<Status> {
    let (entry, record) = find(name)?;
    let Reply::Status(mut status) = ask(&entry, &Request::Status)? else {
        bail!("{name} gave an unexpected answer")
    };
    let is_swap = || {
        std::fs::metadata(&record.device)
            .ok()
            .and_then(|device| crate::sys::swap::usage_of(&device))
            .is_some()
    };
    if record.usage == Usage::Bare && is_swap() {
        status.warnings.push("it is used as swap but was not created with --swap, so it can hang the machine when memory runs out".into());
    }
    status.device = record.device;
    Ok(*status)
}

/// Changes a live device.
pub fn set(name: &str, changes: &Changes) -> anyhow::Result<()> {
    let request = Request::Set {
        limit: changes.limit.map(|limit| limit.unwrap_or(UNBOUNDED)),
        algorithm: changes.algorithm.map(|algorithm| algorithm.to_string()),
        write_budget: changes
            .write_budget
            .map(|budget| budget.unwrap_or(UNBOUNDED)),
    };
    ask(&find(name)?.0, &request).map(drop)
}

/// Makes a device as dense as it gets, reporting progress in thousandths.
pub fn compact(name: &str, progress: impl Fn(u32)) -> anyhow::Result<()> {
    follow(name, &Request::Compact, progress)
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
}

fn follow(name: &str, order: &Request, progress: impl Fn(u32)) -> anyhow::Result<()> {
    let (entry, mut request) = (find(name)?.0, order.clone());
    loop {
        request = match ask(&entry, &request)? {
            Reply::Underway {
                ticket,
                thousandths,
            } => {
                progress(thousandths);
                Request::Progress { ticket }
            }
            Reply::AskAgain => order.clone(),
            _ => return Ok(()),
        };
        sleep(POLL);
    }
}

/// Hands a live device to this program.
pub fn upgrade(name: &str) -> anyhow::Result<()> {
    let before = status(name)?;
    ask(&find(name)?.0, &Request::Upgrade)?;
    // The old worker takes no further request, so the answer comes from its successor.
    let after = status(name)?;
    ensure!(
        after.keeper_pid != before.keeper_pid,
        "this denseram could not serve {name}, so the old one goes on; the device's log has the reason"
    );
    Ok(())
}

/// Returns once a device's processes have all ended, and fails unless it was removed.
pub fn wait_until_gone(name: &str) -> anyhow::Result<()> {
    let entry = Entry::new(name)?;
    if let Ok(lock) = File::open(entry.path("lock")) {
        lock.lock_shared()?;
    }
    // `remove` erases the record just after it has ended the processes.
    for _ in 0..100 {
        if entry.load()?.is_none() || entry.connect().is_ok() {
            return Ok(());
        }
        sleep(POLL);
    }
    Err(ended(name))
}
