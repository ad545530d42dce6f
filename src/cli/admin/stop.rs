//! `denseram stop`: removes the configured devices.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use denseram_device::{self as device, Usage};

use super::readings::sudo_hint;
use super::selection::Selection;
use crate::cli::output::{for_each_reporting, print};

const RETRY_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct StopArgs {
    #[command(flatten)]
    selection: Selection,
    /// Keep retrying a busy device for this long, such as 10s
    #[arg(long, value_name = "DURATION", value_parser = denseram_device::parse_duration)]
    wait: Option<Duration>,
    /// Stop a kept directory even if its changes cannot be synced
    #[arg(long)]
    force: bool,
}

pub fn run(args: &StopArgs) -> anyhow::Result<ExitCode> {
    // Stop mounts before swap. That frees RAM for the pages that swapoff reads back.
    let devices = args.selection.devices()?.into_iter().rev();
    let existing = device::recorded_names()?;
    Ok(for_each_reporting(devices, |device| {
        let name = &device.name;
        let outcome = if existing.contains(name) {
            // Guess whether someone else created this device. A mount or swap that differs from the file may
            // still be from `start`, as the file may have changed. But `start` never creates a bare device.
            let is_foreign = match device::usage(name) {
                Ok(export @ Usage::Nbd(_)) => export != device.spec().usage,
                usage => matches!(usage, Ok(Usage::Bare)),
            };
            if is_foreign && !args.selection.is_named() {
                return print(&format!(
                    "{name}: left running, since `start` did not make it; `denseram stop {name}` stops it\n"
                ));
            }
            remove(name, args).with_context(|| name.clone())?;
            "stopped"
        } else {
            sudo_hint().map_or(Ok("not running"), |hint| Err(anyhow!("{name}: {hint}")))?
        };
        print(&format!("{name}: {outcome}\n"))
    }))
}

/// Removes a device, retrying for as long as `--wait` allows. At shutdown systemd runs swapoff on the same
/// device, which is busy until swapoff finishes.
fn remove(name: &str, args: &StopArgs) -> anyhow::Result<()> {
    let (began, timeout) = (Instant::now(), args.wait.unwrap_or_default());
    loop {
        match device::remove(name, args.force.into()) {
            // The device is already gone: its keeper process may have removed it in the meantime.
            Err(_)
                if device::recorded_names()
                    .is_ok_and(|names| !names.iter().any(|other| other == name)) =>
            {
                return Ok(());
            }
            Err(_) if began.elapsed() < timeout => thread::sleep(RETRY_EVERY),
            outcome => return outcome,
        }
    }
}
