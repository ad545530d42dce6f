//! Starting a keeper, and hearing from a new keeper or worker whether it is ready.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal};

use super::PROGRAM;
use super::record::Record;
use crate::sys::process::{Spawner, is_readable};

/// What a keeper or a worker writes to whoever started it; anything else is why it failed.
pub(super) const READY: &str = "ready";
/// A new release's keeper or worker that takes longer to start is killed, and the old goes on.
pub(super) const UPGRADE_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a keeper is started. The descriptor is a pidfd of the worker that starts it.
#[derive(Clone, Copy)]
pub enum Role {
    First,
    /// The last keeper has died.
    Replace(RawFd),
    /// The worker will end once this keeper is ready, so that it can fork one of its own kind.
    Succeed(RawFd),
}

/// Starts `program` as a keeper, and waits until it is ready.
pub fn start_keeper(
    spawner: &mut Spawner,
    program: BorrowedFd,
    record: &Record,
    role: Role,
    log: BorrowedFd,
) -> anyhow::Result<Pid> {
    let (word, worker) = match role {
        Role::First => ("first", None),
        Role::Replace(worker) => ("replace", Some(worker)),
        Role::Succeed(worker) => ("succeed", Some(worker)),
    };
    let (json, number) = (record.to_json()?, worker.unwrap_or(-1).to_string());
    let kept: Vec<_> = record.fds.all.iter().copied().chain(worker).collect();
    let (report, writer) = std::io::pipe()?;
    let nothing = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/null")?;
    let arguments = [PROGRAM, "keep", &record.name, &json, word, &number];
    let pid = spawner
        .spawn(
            program,
            &arguments,
            [nothing.as_fd(), writer.as_fd(), log],
            &kept,
        )
        .context("cannot start the keeper")?;
    drop(writer);
    let timeout = matches!(role, Role::Succeed(_)).then_some(UPGRADE_TIMEOUT);
    wait_until_ready(report, timeout, || {
        let _ = rustix::process::kill_process(pid, Signal::KILL);
    })?;
    Ok(pid)
}

/// Reads a new process's report. One that is silent for `timeout` gets `kill`, which ends the report.
pub(super) fn wait_until_ready(
    report: impl Read + AsFd,
    timeout: Option<Duration>,
    kill: impl FnOnce(),
) -> anyhow::Result<()> {
    let missed = timeout.filter(|_| !is_readable(&report, timeout));
    if missed.is_some() {
        kill();
    }
    let mut said = String::new();
    // A socket whose reader was killed is reset, which says no more than silence does.
    let _ = report.take(4096).read_to_string(&mut said);
    match (said.as_str(), missed) {
        // Even if it was killed: it may have acted as one that is ready, so its end counts as a crash.
        (READY, _) => Ok(()),
        (_, Some(timeout)) => bail!(
            "the new one did not start within {} s; if memory was short, try again once it is not",
            timeout.as_secs()
        ),
        ("", None) => bail!("a process of the device died as it started"),
        _ => bail!(said),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// What comes of a process that says `words` and ends: at once, or only as it is killed.
    fn outcome(words: &str, is_late: bool) -> Result<(), String> {
        let (report, mut writer) = std::io::pipe().unwrap();
        let end = move || {
            writer.write_all(words.as_bytes()).unwrap();
            drop(writer);
        };
        let timeout = Some(Duration::ZERO);
        let result = if is_late {
            wait_until_ready(report, timeout, end)
        } else {
            end();
            wait_until_ready(report, timeout, || panic!("it was in time"))
        };
        result.map_err(|error| error.to_string())
    }

    #[test]
    fn a_failed_start_names_its_cause() {
        assert_eq!(outcome(READY, false), Ok(()));
        assert_eq!(outcome(READY, true), Ok(()));
        assert_eq!(outcome("no room", false).unwrap_err(), "no room");
        assert!(outcome("", false).unwrap_err().contains("died"));
        assert!(outcome("", true).unwrap_err().contains("within 0 s"));
    }
}
