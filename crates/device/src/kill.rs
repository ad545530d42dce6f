//! Kills the processes that belong to a device.

use std::io;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail};
use denseram_linux::holders::Holder;
use rustix::process::{Pid, Signal, kill_process};

use crate::daemon::registry::RegistryEntry;

const PAUSE: Duration = Duration::from_millis(5);

/// Kills the keeper, the worker and their helpers, and waits until none is left.
pub fn end_processes(entry: &RegistryEntry) -> anyhow::Result<()> {
    kill_until_gone(entry, RegistryEntry::processes)
}

/// Like [`end_processes`], but also kills the commands that the device's keepers have started. Otherwise such a
/// command would outlive the device, and make the command lock's file again.
///
/// The caller holds the command lock, so none of these commands is in the middle of a sync or a mount.
pub fn end_processes_and_commands(entry: &RegistryEntry) -> anyhow::Result<()> {
    kill_until_gone(entry, |entry| {
        let mut holders = entry.processes()?;
        holders.extend(entry.keeper_commands()?);
        Ok(holders)
    })
}

/// A device's processes restart each other, so all of them get SIGSTOP before any gets SIGKILL.
fn kill_until_gone(
    entry: &RegistryEntry,
    find: fn(&RegistryEntry) -> io::Result<Vec<Holder>>,
) -> anyhow::Result<()> {
    let mut clear_rounds = 0;
    for _ in 0..6000 {
        let holders = find(entry)?;
        for signal in [Signal::STOP, Signal::KILL] {
            // A process without a program name is exiting, or shows its name in a later round.
            for holder in holders.iter().filter(|holder| !holder.program.is_empty()) {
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
