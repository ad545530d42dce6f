//! Holding a file system's writers for a moment. A [second process](crate::thaw) stands by.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_linux::ext4;
use rustix::time::{ClockId, clock_gettime};

use crate::thaw::LONGEST_FREEZE;

/// No kernel's clock ticks more slowly.
const LONGEST_TICK_MS: u32 = 20;

/// While it lives, nothing in the file system changes.
pub struct Frozen<'a> {
    root: &'a OwnedFd,
    watchdog: Child,
}

impl<'a> Frozen<'a> {
    /// `watchdog` runs [`thaw::watch`](crate::thaw::watch).
    pub fn new(root: &'a OwnedFd, mut watchdog: Command) -> anyhow::Result<Self> {
        // Freezing writes out what is dirty, and most of that need not keep anyone waiting.
        // After a failed write the page cache has the only good copy, so the sync must go on.
        let _ = rustix::fs::syncfs(root);
        let watchdog = watchdog
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(root.try_clone()?)
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        let mut frozen = Self { root, watchdog };
        let ready = frozen
            .watchdog
            .stderr
            .as_mut()
            .context("there is no pipe")?;
        ready
            .read_exact(&mut [0])
            .context("the process that would thaw it has died")?;
        ext4::freeze(root.as_fd()).context("cannot freeze the file system")?;
        wait_for_tick();
        Ok(frozen)
    }

    /// Fails unless it was frozen all along.
    pub fn thaw(self) -> anyhow::Result<()> {
        ensure!(
            ext4::thaw(self.root.as_fd()).is_ok(),
            "writers cannot be held for over {} s, and the changes were not read in that time; try \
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

/// Files get their times from a clock that ticks every few milliseconds. After this, a change
/// gives a ctime that no file has had before.
pub fn wait_for_tick() {
    let now = clock_gettime(ClockId::Realtime);
    for _ in 0..LONGEST_TICK_MS {
        if clock_gettime(ClockId::RealtimeCoarse) > now {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
