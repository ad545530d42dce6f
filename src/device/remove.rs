//! Ending a device. It needs no help from the device's processes, so it also clears up after a
//! `create` that failed, and after processes that were all killed.
//!
//! While the device holds data, any check that cannot be made counts as "in use".

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{Usage, client, usage};
use crate::daemon::PROGRAM;
use crate::daemon::record::Record;
use crate::daemon::registry::Entry;
use crate::serve::Teardown;
use crate::sys::{cgroup, machine, swap};

const PAUSE: Duration = Duration::from_millis(5);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// Ends a device and its data, unless someone else is using it.
pub fn remove(name: &str) -> anyhow::Result<()> {
    remove_after(name, |entry, record| {
        match record.route.frontend().is_block_device() {
            true => Ok(()),
            false => wait_for_no_clients(entry),
        }
    })
}

/// Like [`remove`], but hangs up on NBD clients.
pub fn end(name: &str) -> anyhow::Result<()> {
    remove_after(name, |_, _| Ok(()))
}

/// Like [`remove`], but waits for others to unmount the device or to turn its swap off.
pub fn remove_once_unused(name: &str) -> anyhow::Result<()> {
    let is_released = |record: &Record| -> anyhow::Result<bool> {
        let Ok(node) = fs::metadata(&record.device) else {
            return Ok(true);
        };
        Ok(machine::mounts_of(node.rdev())?.is_empty() && swap::usage_of(&node)?.is_none())
    };
    while let Some(record) = Entry::new(name)?.load()? {
        if is_released(&record)? && remove(name).is_ok() {
            break;
        }
        sleep(BETWEEN_LOOKS);
    }
    Ok(())
}

fn remove_after(
    name: &str,
    check: impl Fn(&Entry, &Record) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (entry, _command) = client::lock(name)?;
    if !entry.is_damaged_remnant() {
        let record = client::load(&entry)?;
        check(&entry, &record)?;
        let status = record
            .is_swap()
            .then(|| client::ask_status(&entry).ok())
            .flatten();
        tear_down(
            &entry,
            &record,
            status.map_or(0, |status| status.memory_bytes),
        )?;
    }
    // The lock is free once the processes are gone.
    for _ in 0..2000 {
        if let Some(_lock) = entry.lock()? {
            entry.erase();
            return Ok(());
        }
        sleep(PAUSE);
    }
    bail!(
        "{name} is gone, but some process still holds {}",
        entry.path("lock").display()
    )
}

/// A client that has just closed its socket is counted for a moment longer.
fn wait_for_no_clients(entry: &Entry) -> anyhow::Result<()> {
    let (name, mut clients) = (&entry.name, 0);
    for _ in 0..100 {
        clients = match client::ask_status(entry) {
            Err(_) if entry.has_ended() => 0,
            status => {
                status
                    .with_context(|| format!("cannot tell whether {name} is in use"))?
                    .clients
            }
        };
        if clients == 0 {
            break;
        }
        sleep(2 * PAUSE);
    }
    ensure!(
        clients == 0,
        "{name} is in use: it has {clients} NBD connections open; disconnect them first"
    );
    Ok(())
}

/// Takes down everything in `record` but the runtime files.
pub(super) fn tear_down(entry: &Entry, record: &Record, held_bytes: u64) -> anyhow::Result<()> {
    let (device, name) = (Path::new(&record.device), &record.name);
    let has_data = !entry.has_ended();
    // Stopping a ublk device takes its node away.
    let node = fs::metadata(device);
    let teardown = Teardown {
        name,
        address: device,
        has_data,
        release: &|| match &node {
            Ok(facts) => usage::release(record, facts, held_bytes, has_data),
            Err(_) if !has_data => Ok(()),
            Err(error) => bail!(
                "cannot tell whether {name} is in use, so it stays: {}: {error}",
                device.display()
            ),
        },
        end_processes: &|| end_processes(entry),
    };
    record.route.frontend().tear_down(&teardown)?;
    if let Usage::Mount(directory) = &record.usage {
        for made in directory.ancestors().take(record.made_directories) {
            let _ = fs::remove_dir(made);
        }
    }
    record
        .cgroup
        .as_deref()
        .inspect(|directory| remove_cgroup(directory));
    Ok(())
}

/// A process that has closed its files takes a moment more to leave its cgroup.
pub(super) fn remove_cgroup(directory: &Path) {
    for _ in 0..1000 {
        match cgroup::leave_and_remove(directory) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => sleep(PAUSE),
            _ => return,
        }
    }
}

/// Keeper and worker replace each other, so all are stopped before any is killed, until none is left.
fn end_processes(entry: &Entry) -> anyhow::Result<()> {
    let mut clear_rounds = 0;
    for _ in 0..6000 {
        let holders = entry.processes()?;
        for signal in [Signal::STOP, Signal::KILL] {
            for holder in holders.iter().filter(|holder| holder.program == PROGRAM) {
                let _ = kill_process(
                    Pid::from_raw(holder.pid).context("a process has no id")?,
                    signal,
                );
            }
        }
        clear_rounds = if holders.is_empty() {
            clear_rounds + 1
        } else {
            0
        };
        if clear_rounds == 2 {
            return Ok(());
        }
        sleep(PAUSE);
    }
    bail!("the processes of {} do not end", entry.name)
}
