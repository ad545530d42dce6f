//! Runs a worker's long jobs, `compact`, `check` and `writeback`, and reports their progress.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{bail, ensure};

use crate::client::{POLL, ask, load};
use crate::command_lock::{lock, lock_served};
use crate::daemon::protocol::{CheckReport, ControlReply, ControlRequest};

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
