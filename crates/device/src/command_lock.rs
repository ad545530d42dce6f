//! Takes the lock that lets only one command at a time change a device.

use std::cell::Cell;
use std::fs::File;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::client::{self, POLL, no_such_device};
use crate::daemon::record::Record;
use crate::daemon::registry::{CommandLock, RegistryEntry};
use crate::revive;

/// While waiting for the command lock, how often to check whether the device's processes have died.
const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Takes the device's command lock.
pub fn lock(name: &str) -> anyhow::Result<(RegistryEntry, CommandLock)> {
    let entry = existing_entry(name)?;
    let lock = wait_for_turn(&entry, || Ok(()))?;
    Ok((entry, lock))
}

/// Like [`lock`], for a command that must change nothing. It fails where `lock` would restart the device.
pub fn lock_to_read(name: &str) -> anyhow::Result<CommandLock> {
    let entry = existing_entry(name)?;
    wait(&entry, || Ok(()), || Err(client::ended(&entry)))
}

fn existing_entry(name: &str) -> anyhow::Result<RegistryEntry> {
    let entry = RegistryEntry::new(name)?;
    entry
        .directory
        .exists()
        .then_some(entry)
        .ok_or_else(|| no_such_device(name))
}

/// Like [`lock`], for a command that needs the worker. If the device's processes have died, restarts them.
pub(super) fn lock_served(name: &str) -> anyhow::Result<(RegistryEntry, CommandLock)> {
    let (entry, command) = lock(name)?;
    revive::ensure_served(&entry).map(|()| (entry, command))
}

/// Waits for the command lock, and gives up if `may_wait` fails. A sync that holds the lock may be blocked on
/// a device whose processes have died, so this restarts such a device while it waits.
pub(super) fn wait_for_turn(
    entry: &RegistryEntry,
    may_wait: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<CommandLock> {
    wait(entry, may_wait, || {
        let _ = revive::serve_again(entry);
        Ok(())
    })
}

/// Calls `when_holder_is_stuck` if the lock's holder may be a sync that waits for a dead device.
fn wait(
    entry: &RegistryEntry,
    may_wait: impl Fn() -> anyhow::Result<()>,
    when_holder_is_stuck: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<CommandLock> {
    let looked = Cell::new(Instant::now());
    entry.lock_commands(|| {
        if looked.get().elapsed() >= LIVENESS_CHECK_INTERVAL {
            looked.set(Instant::now());
            let may_hold_sync = |it: Record| it.kept.is_some() && it.route.outlasts_processes();
            if entry.load().ok().flatten().is_some_and(may_hold_sync) && entry.has_ended() {
                when_holder_is_stuck()?;
            }
        }
        may_wait()
    })
}

/// Restarts the device's processes if they have died.
pub fn ensure_served(name: &str) -> anyhow::Result<()> {
    lock_served(name).map(drop)
}

/// Waits until a device has been removed. If all of its processes die meanwhile, restarts them.
pub fn wait_until_gone(name: &str) -> anyhow::Result<()> {
    let entry = RegistryEntry::new(name)?;
    let region = || anyhow::Ok(entry.load()?.map(|record| record.region));
    let ours = region()?;
    loop {
        if let Ok(lock) = File::open(entry.path("lock")) {
            lock.lock_shared()?;
        }
        // Wait for any `remove` to finish: it erases the record just after it has ended the processes.
        let _command = lock(name);
        if ours.is_none() || region()? != ours {
            return Ok(());
        }
        revive::ensure_served(&entry)?;
        sleep(POLL);
    }
}
