//! Removes a device. This needs no help from the device's processes, so it also cleans up after a failed
//! `create`, and after all of the processes were killed.
//!
//! While the device holds data, any check that cannot be made counts as "in use".

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use denseram_block::Teardown;
use denseram_linux::ext4::DirtyLimit;
use denseram_linux::{cgroup, mounts, swap};
use denseram_size::counted;

use super::release::{Force, Release};
use super::sysctls::LockedSysctls;
use super::{Usage, client, file_system, persist, recovery_unit, revive, stable_name};
use crate::daemon::record::Record;
use crate::daemon::registry::RegistryEntry;
use crate::sleep::ban;
use crate::{command_lock, dead_route, kill};

const PAUSE: Duration = Duration::from_millis(5);
const USAGE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The pause between attempts to remove a kept directory. It is long because each attempt writes to the disk
/// underneath.
const SYNC_RETRY_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Removes a device and deletes its data. Fails if someone else is using the device.
pub fn remove(name: &str, force: Force) -> anyhow::Result<()> {
    remove_after(name, force, check_no_clients)
}

/// Like [`remove`], but disconnects NBD clients instead of failing.
pub fn end(name: &str) -> anyhow::Result<()> {
    remove_after(name, Force::No, |_, _| Ok(()))
}

/// Like [`remove`], but first waits for others to unmount the device or to turn its swap off. If `region` is
/// given, only the device with that region is removed, and not a newer one of the same name.
pub fn remove_once_unused(name: &str, region: Option<i32>) -> anyhow::Result<()> {
    let is_same_device = |record: &Record| region.is_none_or(|region| record.region == region);
    let check = |entry: &RegistryEntry, record: &Record| {
        ensure!(is_same_device(record) && is_ours_to_end(record)?);
        check_no_clients(entry, record)
    };
    let mut is_first = true;
    while let Some(record) = RegistryEntry::new(name)?.load()?.filter(is_same_device) {
        let outcome = match is_ours_to_end(&record)? {
            true => match remove_after(name, Force::AtShutdown, check) {
                Ok(()) => break,
                failed => failed,
            },
            // The directory may stay mounted until power-off, so sync it once while we can.
            false if is_first && record.kept.is_some() => persist::sync(name),
            false => Ok(()),
        };
        is_first = false;
        match outcome {
            Err(_) if record.kept.is_some() => sleep(SYNC_RETRY_PAUSE),
            _ => sleep(USAGE_POLL_INTERVAL),
        }
    }
    Ok(())
}

/// Like [`remove`], but waits until the device is unmounted, and retries until it succeeds. Removal can fail
/// while another namespace still has the mount, or while the disk underneath is full. If `region` is given, a
/// later device with the same name is left alone.
pub fn remove_once_unmounted(name: &str, region: Option<i32>) -> anyhow::Result<()> {
    let is_same_device = |record: &Record| region.is_none_or(|region| record.region == region);
    let is_unmounted = |record: &Record| {
        mounts::directories_of(record.device_number).is_ok_and(|it| it.is_empty())
    };
    let check = |_: &RegistryEntry, record: &Record| {
        ensure!(is_same_device(record) && is_unmounted(record));
        Ok(())
    };
    let mut pause = USAGE_POLL_INTERVAL;
    while let Some(record) = RegistryEntry::new(name)?.load()?.filter(is_same_device) {
        if is_unmounted(&record) {
            let Err(error) = remove_after(name, Force::No, check) else {
                break;
            };
            if pause == USAGE_POLL_INTERVAL {
                denseram_linux::warn(format_args!(
                    "{name} is unmounted, but stays for now: {error:#}"
                ));
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        sleep(pause);
    }
    Ok(())
}

/// True if we need not wait for systemd any longer at shutdown: the device is neither mounted nor swap.
/// Always true for a kept directory that is not from fstab, because we unmount that ourselves.
fn is_ours_to_end(record: &Record) -> anyhow::Result<bool> {
    let Ok(node) = fs::metadata(&record.device) else {
        return Ok(true);
    };
    Ok(record.kept.is_some() && !record.mount.ends_when_unmounted
        || mounts::directories_of(node.rdev())?.is_empty() && swap::area_of(&node)?.is_none())
}

fn remove_after(
    name: &str,
    force: Force,
    check: impl Fn(&RegistryEntry, &Record) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (entry, _command) = command_lock::lock(name)?;
    if !entry.is_damaged_remnant() {
        serve_for_removal(&entry, force)?;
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
            force,
        )?;
    }
    let lock = entry.lock_once_ended()?;
    let path = entry.path("lock");
    ensure!(
        lock.is_some(),
        "{name} is gone, but some process still holds {}",
        path.display()
    );
    entry.erase();
    Ok(())
}

/// Restarts a dead device before its removal, if its data is still needed: to sync a kept directory, to swap
/// programs' pages back in, or to answer waiting requests.
fn serve_for_removal(entry: &RegistryEntry, force: Force) -> anyhow::Result<()> {
    let record = client::load(entry)?;
    let is_needed = record.kept.is_some() || record.route.outlasts_processes();
    if !is_needed || client::lasting_state(&record).is_none() {
        return Ok(());
    }
    match revive::ensure_served(entry) {
        Err(error) if record.kept.is_some() && force != Force::Yes => bail!(
            "{error:#}. Its files stay in RAM; fix that, or drop the changes since the last sync \
             with `denseram remove --force {}`",
            entry.name
        ),
        Err(error) => denseram_linux::warn(format_args!("{error:#}")),
        Ok(()) => {}
    }
    Ok(())
}

/// Fails if an NBD export has clients. Retries for a second, because a client that has just closed its socket
/// is still counted for a moment.
fn check_no_clients(entry: &RegistryEntry, record: &Record) -> anyhow::Result<()> {
    if record.route.frontend().is_block_device() {
        return Ok(());
    }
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
        "{name} is in use: it has {} open; disconnect every client first",
        counted(clients, "NBD connection", "NBD connections")
    );
    Ok(())
}

/// Removes everything that `record` describes, except the files in the runtime directory.
pub(super) fn tear_down(
    entry: &RegistryEntry,
    record: &Record,
    held_bytes: u64,
    force: Force,
) -> anyhow::Result<()> {
    let (device, name) = (Path::new(&record.device), &record.name);
    if let Some(replaced) = &record.replaced {
        dead_route::end_route(replaced, &|| file_system::abandon(replaced))?;
    }
    let has_data = !entry.has_ended();
    // Read the node's metadata first, because stopping a ublk device removes the node.
    let node = fs::metadata(device);
    let release = Release {
        record,
        held_bytes,
        has_data,
        force,
    };
    let teardown = Teardown {
        name,
        address: device,
        has_data,
        release: &|| release.run(&node),
        // Destroy the region before killing the processes, so that nothing restarts the device.
        end_processes: &|| {
            recovery_unit::remove(name, record.region);
            record.destroy_region();
            kill::end_processes_and_commands(entry)
        },
    };
    record.route.frontend().tear_down(&teardown)?;
    stable_name::remove(record);
    let restore = || LockedSysctls::lock(&entry.directory)?.restore_after(name);
    if let Some(Err(error)) = record.is_swap().then(restore) {
        denseram_linux::warn(format_args!(
            "cannot restore the kernel settings that were changed for swap: {error:#}"
        ));
    }
    let allowed = record.is_swap().then(|| ban::allow(name));
    for outcome in [
        allowed,
        record
            .kept
            .as_ref()
            .map(|kept| denseram_dirsync::tidy(entry, kept)),
    ] {
        if let Some(Err(error)) = outcome {
            denseram_linux::warn(format_args!("{error:#}"));
        }
    }
    if let Usage::Mount(directory) = &record.usage {
        // The loop device outlives our device, and would keep our limit on dirty pages.
        if let Ok(limit) = DirtyLimit::open(record.device_number) {
            limit.clear();
        }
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

/// Removes the device's cgroup. Retries, because a process stays in its cgroup for a moment after it has
/// closed its files.
pub(super) fn remove_cgroup(directory: &Path) {
    for _ in 0..1000 {
        match cgroup::leave_and_remove(directory) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => sleep(PAUSE),
            _ => return,
        }
    }
}
