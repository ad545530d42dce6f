//! Starts the commands that a keeper needs run: `sync` for a kept directory, `recover` and `remove`.
//!
//! They run as separate processes, because a keeper must never wait for a file system.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Child;
use std::time::{Duration, Instant};

use denseram_linux::{log, mounts, process};
use rustix::time::{ClockId, clock_gettime};

use super::record::{Record, SHUTDOWN_SIGNAL, Usage};
use super::shared_state::{SharedState, StateField};

/// How long to wait before trying again while another command holds the device's lock.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The first and the longest delay before a `recover` that has not succeeded is started again. The delay
/// doubles each time.
const RECOVERY_PAUSES: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(3600));

pub struct Commands {
    /// `/proc/self/mountinfo`, if the device was created to be mounted.
    mounts: Option<File>,
    mounts_have_changed: bool,
    /// `/proc/swaps`, for a block device. The keeper watches it to notice a `swapon` or `swapoff` by
    /// others.
    swaps: Option<File>,
    is_recovery_due: bool,
    /// When the last `recover` started, and the delay before it is repeated. `None` once it has succeeded.
    recovery: Option<(Instant, Duration)>,
    last_sync: Option<Child>,
}

impl Commands {
    pub fn new(record: &Record) -> std::io::Result<Self> {
        let is_watching = matches!(record.usage, Usage::Mount(_));
        let mounts = is_watching.then(|| File::open("/proc/self/mountinfo"));
        let is_block_device = record.route.frontend().is_block_device();
        Ok(Self {
            swaps: is_block_device
                .then(|| File::open("/proc/swaps").ok())
                .flatten(),
            is_recovery_due: false,
            recovery: None,
            mounts: mounts.transpose()?,
            mounts_have_changed: is_watching,
            last_sync: None,
        })
    }

    /// The mount table and the swap table. Each signals `POLLPRI` when it changes.
    pub fn tables(&self) -> [Option<BorrowedFd<'_>>; 2] {
        [&self.mounts, &self.swaps].map(|table| table.as_ref().map(AsFd::as_fd))
    }

    pub fn note_changes(&mut self, of_mounts: bool, of_swaps: bool) {
        self.mounts_have_changed |= of_mounts;
        self.is_recovery_due |= of_swaps;
    }

    /// Schedules a run of `denseram recover`.
    pub fn want_recovery(&mut self) {
        self.is_recovery_due = true;
    }

    /// Starts the commands that are due. Returns the time until the next is due, or `None` if none is
    /// planned.
    pub fn start_due(&mut self, record: &Record, state: &SharedState) -> Option<Duration> {
        if state.get(StateField::RecoveriesDone) == state.get(StateField::RecoveriesAsked) {
            self.recovery = None;
        }
        self.is_recovery_due |= self.until_recovery() == Some(Duration::ZERO);
        let until_sync = self.start_commands(record, state);
        let until_recovery = self.until_recovery().map(|time| time.max(RETRY_PAUSE));
        until_sync.into_iter().chain(until_recovery).min()
    }

    fn until_recovery(&self) -> Option<Duration> {
        (self.recovery).map(|(began, pause)| pause.saturating_sub(began.elapsed()))
    }

    fn start_commands(&mut self, record: &Record, state: &SharedState) -> Option<Duration> {
        let changed = state.get(StateField::SyncInterval).checked_sub(1);
        let interval = changed.map_or(record.mount.sync_interval, Duration::from_secs);
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let schedule = || {
            state.set(
                StateField::NextSync,
                now.saturating_add(interval).as_millis() as u64,
            )
        };
        let until_sync = || {
            let next = Duration::from_millis(state.get(StateField::NextSync));
            (!interval.is_zero()).then(|| next.saturating_sub(now))
        };
        if state.get(StateField::NextSync) == 0 {
            schedule();
        }
        let is_sync_due = until_sync() == Some(Duration::ZERO);
        if !is_sync_due && !self.mounts_have_changed && !self.is_recovery_due {
            return until_sync();
        }
        // Another command holds the lock, so a missing mount means nothing yet: `create` may be about to
        // mount the device, or `remove` may just have unmounted it.
        let Ok(lock) = record.entry().try_lock_commands() else {
            return Some(RETRY_PAUSE);
        };
        // A kept directory (it has an index) always ends when it is unmounted, because users then change
        // the files underneath.
        let ends = || record.mount.ends_when_unmounted || record.entry().path("index").exists();
        let is_unmounted = std::mem::take(&mut self.mounts_have_changed)
            && ends()
            && mounts::directories_of(state.get(StateField::FileSystem))
                .is_ok_and(|it| it.is_empty());
        drop(lock);
        let is_recovery_due = std::mem::take(&mut self.is_recovery_due);
        if is_unmounted {
            self.start_removal(record, "--once-unmounted");
        } else if is_recovery_due {
            let (first, longest) = RECOVERY_PAUSES;
            let is_repeated = self.until_recovery() == Some(Duration::ZERO);
            let pause = self
                .recovery
                .filter(|_| is_repeated)
                .map_or(first, |(_, last)| 2 * last);
            self.recovery = Some((Instant::now(), pause.min(longest)));
            state.count(StateField::RecoveriesAsked);
            start(record, &["recover", "--region", &record.region.to_string()]);
        }
        if is_sync_due {
            schedule();
            // The keeper ignores SIGCHLD, so the kernel reaps children, and waiting for one that has ended
            // gives an error.
            let last = self.last_sync.as_mut().map(Child::try_wait);
            if !is_unmounted && !matches!(last, Some(Ok(None))) {
                self.last_sync = start(record, &["sync"]);
            }
        }
        until_sync()
    }

    /// Starts `denseram remove`. `when` is the flag that says when to remove, such as `--once-unused`. The
    /// keeper runs on until that command kills it.
    pub fn start_removal(&mut self, record: &Record, when: &str) {
        (self.mounts, self.mounts_have_changed) = (None, false);
        // systemd signals every process that appears in the cgroup. The command inherits the ignored
        // signal.
        process::ignore_signals(&[SHUTDOWN_SIGNAL]);
        start(
            record,
            &["remove", when, "--region", &record.region.to_string()],
        );
    }
}

fn start(record: &Record, arguments: &[&str]) -> Option<Child> {
    let entry = record.entry();
    let started = entry
        .keeper_command_input()
        .and_then(|input| entry.command(arguments).stdin(input).spawn());
    let complain = |error: &_| {
        log(
            &record.name,
            format_args!("cannot start {}: {error}", arguments[0]),
        )
    };
    started.inspect_err(complain).ok()
}
