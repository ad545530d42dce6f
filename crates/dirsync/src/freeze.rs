//! Freezes the file system in RAM for a moment, so that a sync sees one consistent state. A [watchdog
//! process](crate::thaw) thaws the file system if the sync dies or takes too long.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_linux::ext4;
use rustix::time::{ClockId, clock_gettime};

use crate::thaw::LONGEST_FREEZE;

/// An upper bound on the kernel's clock tick, in milliseconds.
const LONGEST_TICK_MS: u32 = 20;

/// A guard that keeps the file system frozen. Writers wait until it is dropped, or until the watchdog's
/// timeout.
pub struct Frozen<'a> {
    root: &'a OwnedFd,
    watchdog: Child,
}

impl<'a> Frozen<'a> {
    /// Freezes the file system of `root`. `watchdog` is a command that runs
    /// [`thaw::watch`](crate::thaw::watch).
    pub fn new(root: &'a OwnedFd, mut watchdog: Command) -> anyhow::Result<Self> {
        // A freeze writes out all dirty data while writers wait, so write most of that data first. Ignore
        // errors: after a failed write, only the page cache has the data, which makes this sync all the more
        // urgent.
        let _ = rustix::fs::syncfs(root);
        let watchdog = watchdog
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(root.try_clone()?)
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start the watchdog process for the freeze")?;
        let mut frozen = Self { root, watchdog };
        let ready = frozen
            .watchdog
            .stderr
            .as_mut()
            .context("the watchdog process has no pipe")?;
        ready
            .read_exact(&mut [0])
            .context("the watchdog process for the freeze has died")?;
        ext4::freeze(root.as_fd()).context("cannot freeze the file system")?;
        wait_for_tick();
        Ok(frozen)
    }

    /// Thaws the file system. Fails if it was already thawed, as by the watchdog, because what was read may
    /// then be inconsistent.
    pub fn thaw(self) -> anyhow::Result<()> {
        ensure!(
            ext4::thaw(self.root.as_fd()).is_ok(),
            "the changes could not be read in the {} s that the file system may stay frozen; try \
             again when fewer files are changing",
            LONGEST_FREEZE.as_secs()
        );
        Ok(())
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = ext4::thaw(self.root.as_fd());
        let _ = self.watchdog.kill();
        let _ = self.watchdog.wait();
    }
}

/// Waits until the clock for file times has ticked, which it does only every few milliseconds. Any later
/// change then gets a ctime that no file has had before, so the next sync cannot miss that change.
pub fn wait_for_tick() {
    let now = clock_gettime(ClockId::Realtime);
    for _ in 0..LONGEST_TICK_MS {
        if clock_gettime(ClockId::RealtimeCoarse) > now {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
