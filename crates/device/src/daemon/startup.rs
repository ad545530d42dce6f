//! Starts a keeper, and waits for a new keeper or worker to report that it is ready.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Duration;

use anyhow::{Context, bail};
use denseram_linux::process::{Spawner, is_readable};
use rustix::process::{Pid, Signal};

use super::apart::PROGRAM;
use super::record::Record;

/// The text that a new keeper or worker sends its parent on success. Any other text is an error message.
pub(super) const READY: &str = "ready";
/// How long a new release's keeper or worker may take to start. After that it is killed, and the old
/// release continues.
pub(super) const UPGRADE_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a keeper is started. The descriptor is a pidfd of the worker that starts the keeper.
#[derive(Clone, Copy)]
pub enum KeeperRole {
    /// The device has no processes: it is new, or all of them have died.
    First,
    /// The previous keeper has died.
    Replace(RawFd),
    /// An upgrade. The old worker exits once this keeper is ready, and the keeper then forks a worker of
    /// the new release.
    Succeed(RawFd),
}

/// Starts `program` as a keeper, and waits until it is ready.
pub fn start_keeper(
    spawner: &mut Spawner,
    program: BorrowedFd,
    record: &Record,
    role: KeeperRole,
    log: BorrowedFd,
) -> anyhow::Result<Pid> {
    let (word, worker) = match role {
        KeeperRole::First => ("first", None),
        KeeperRole::Replace(worker) => ("replace", Some(worker)),
        KeeperRole::Succeed(worker) => ("succeed", Some(worker)),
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
    let timeout = matches!(role, KeeperRole::Succeed(_)).then_some(UPGRADE_TIMEOUT);
    wait_until_ready(report, timeout, || {
        let _ = rustix::process::kill_process(pid, Signal::KILL);
    })?;
    Ok(pid)
}

/// Reads a new process's report, and fails unless it is [`READY`]. If the process says nothing within
/// `timeout`, this calls `kill`, which also closes the other end of `report`.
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
    // Killing the process may reset the socket. That error says no more than an empty report does.
    let _ = report.take(4096).read_to_string(&mut said);
    match (said.as_str(), missed) {
        // This is a success even if the process was killed. It may already have acted as a ready process,
        // so its end must be handled as a crash.
        (READY, _) => Ok(()),
        (_, Some(timeout)) => bail!(
            "the new release did not start within {} s; if memory was short, free some and try again",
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

    /// The result for a process that reports `words` and exits: at once, or, if `is_late`, only when
    /// killed.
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
