//! Restarts a device after all of its processes have died. The data is still in the shared memory region.
//!
//! Requests to a ublk or NBD device have been waiting, and continue. A loop device has failed its requests,
//! so it is replaced, and its file system is checked as after a power cut.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use denseram_block::CreatedRoute;
use denseram_linux::{cgroup, memory, mounts, segments};
use denseram_store::SharedRegion;
use denseram_swap::probe::Kernel;

use super::dead_route::{end_route, fail_requests};
use super::launch::{self, KeeperLaunch};
use super::{Spec, Usage, backing, client, file_system, route, swap_area};
use crate::daemon::record::Record;
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};

const RETRY_PAUSES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_millis(500),
    Duration::from_secs(2),
];

/// Restarts the device if its processes have died. The caller holds the command lock.
pub fn ensure_served(entry: &RegistryEntry) -> anyhow::Result<()> {
    client::load(entry)?;
    if entry.lock_once_ended()?.is_some() && entry.has_ended() {
        serve_again(entry)?;
        // A sync may have died with the others, and left the file system frozen.
        file_system::thaw(&client::load(entry)?);
    }
    remount(client::load(entry)?)
}

/// Restarts a device whose processes have died. If that fails, the device's requests are failed permanently.
pub fn serve_again(entry: &RegistryEntry) -> anyhow::Result<()> {
    let record = client::load(entry)?;
    let name = &entry.name;
    let outcome = match client::lasting_state(&record) {
        Some(_) => try_starting(entry).with_context(|| {
            format!("the processes of {name} have died, and it cannot be served again")
        }),
        None => Err(client::ended(entry)),
    };
    match &outcome {
        Ok(()) => launch::log(
            &record,
            "all its processes had died, and it is served again",
        ),
        Err(error) if entry.has_ended() => {
            launch::log(&record, format_args!("{error:#}; its requests fail"));
            fail_requests(&record);
        }
        Err(error) => launch::log(&record, format_args!("{error:#}")),
    }
    outcome
}

/// Starts the processes, with a few retries. Failing the device's requests cannot be undone, so a temporary
/// error must not lead to that.
fn try_starting(entry: &RegistryEntry) -> anyhow::Result<()> {
    for pause in RETRY_PAUSES {
        match start_processes(entry) {
            Err(_) if entry.has_ended() => std::thread::sleep(pause),
            outcome => return outcome,
        }
    }
    start_processes(entry)
}

/// Runs [`revive`] in a separate process, because `revive` changes the session and the cgroup of its caller
/// for the device's processes to inherit.
pub fn start_processes(entry: &RegistryEntry) -> anyhow::Result<()> {
    let output = entry
        .command(&["recover", "--start-processes"])
        .stdin(Stdio::null())
        .output()
        .context("cannot start a process")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let why = said.trim().trim_start_matches("denseram: ");
    match output.status.success() {
        true => Ok(()),
        false if why.is_empty() => Err(anyhow!("the attempt ended with {}", output.status)),
        false => Err(anyhow!("{why}")),
    }
}

/// Starts the processes of a device that has none, from its saved record.
pub fn revive(name: &str) -> anyhow::Result<()> {
    let _ = rustix::process::setsid();
    let entry = RegistryEntry::new(name)?;
    // The record names files to open and programs to run, so trust only a record of our own user.
    ensure!(
        fs::metadata(&entry.directory)?.uid() == rustix::process::geteuid().as_raw(),
        "only the user who created it may start its processes"
    );
    let Some(lock) = entry.lock_once_ended()? else {
        // Another command has already started the processes.
        return Ok(());
    };
    let mut record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    let spec = Spec::of(&record, &state.0);
    if !record.supervised {
        // Start in the root cgroup. The keeper gets the device its own cgroup once it is serving. That needs
        // systemd, which may at this moment be waiting for this very device.
        let _ = cgroup::join_root();
    }
    if record.is_swap() {
        (state.0.segment().pin())
            .and_then(|()| memory::lock_touched_pages())
            .context("cannot lock it in RAM; swap needs CAP_IPC_LOCK")?;
    }

    let mut launch = KeeperLaunch::default();
    let backing = record
        .backing
        .as_deref()
        .map(|path| backing::reopen(path, &spec));
    let backing = match backing {
        // Swap cannot wait for the user to bring the backing store back, so it continues with the pages that
        // are in RAM.
        Some(Err(why)) if record.is_swap() => {
            launch::log(&record, format_args!("its spilled pages are lost: {why:#}"));
            Some(backing::stand_in()?)
        }
        backing => backing.transpose()?,
    };
    let old = record.clone();
    let reopened = record.route.frontend().reopen(route::wanted(&spec))?;
    let (is_new_route, socket) = (reopened.is_none(), socket_access(&record));
    let created = match reopened {
        Some(created) => created,
        None => replace_route(&spec, &mut record)?,
    };
    record.fds = launch.open_common(&entry, lock)?;
    record.fds.front = launch.hold(created.fd);
    record.fds.backing = backing.map(|file| launch.hold(file));
    (record.route, record.device) = (created.route, created.address);
    if is_new_route {
        state.set(
            StateField::ServedBeforeRoute,
            state.get(StateField::WorkersServed),
        );
    }
    let plan = record.plan_for(
        spec.size,
        Some(state.0.arena_bytes()),
        spec.limit,
        spec.algorithm,
        state.0.backing_bytes(),
    );
    let mut warnings = Vec::from_iter(launch::apply_plan(&mut record, &plan, spec.limit));
    if record.is_swap() {
        warnings.extend(launch.open_for_swap(&mut record));
        warnings.extend(
            attach_probe(&mut launch, &mut record, spec.size)
                .err()
                .map(|why| {
                    format!("freed swap slots are not noticed, so more RAM stays in use: {why:#}")
                }),
        );
    }
    launch.save(&mut record)?;
    (launch.start(&record, &state)).inspect_err(|_| drop(entry.save(&old)))?;

    launch::publish(&spec, &mut record, created.publishing)?;
    if record.is_swap() {
        let deepened = swap_area::deepen_queue(record.device.as_ref(), &record.route);
        warnings.extend(deepened.err().map(|why| format!("{why:#}")));
    }
    warnings
        .iter()
        .for_each(|warning| launch::log(&record, warning));
    if let Some((path, facts)) = socket {
        chown(&path, Some(facts.uid()), Some(facts.gid()))?;
        fs::set_permissions(&path, facts.permissions())?;
    }
    Ok(())
}

/// The path and metadata of an export's socket file, so that the new socket gets the same owner and mode.
fn socket_access(record: &Record) -> Option<(PathBuf, fs::Metadata)> {
    let path = record.route.socket_path()?;
    Some((path.into(), fs::symlink_metadata(path).ok()?))
}

/// Makes a new route of the same kind. A dead file system stays mounted until [`remount`], and refuses
/// writes. If it were unmounted, programs would write to the directory underneath.
fn replace_route(spec: &Spec, record: &mut Record) -> anyhow::Result<CreatedRoute> {
    ensure!(
        !record.is_swap(),
        "the kernel no longer has its block device"
    );
    if matches!(record.usage, Usage::Mount(_)) && record.replaced.is_none() {
        file_system::shut_down(record);
        record.replaced = Some(Box::new(record.clone()));
    } else {
        end_route(record, &|| Ok(()))?;
    }
    route::create(spec, None)
}

/// Attaches a new probe. Slots that were freed while there was no probe stay unmarked, which only wastes
/// memory.
fn attach_probe(launch: &mut KeeperLaunch, record: &mut Record, size: u64) -> anyhow::Result<()> {
    let kernel = Kernel::examine()?;
    ensure!(
        kernel.follows_device(),
        "on this kernel the probe works only with the swapon of `denseram create --swap`"
    );
    ensure!(
        record.swap.is_probe_proven,
        "the probe has passed no self-test"
    );
    let probe = launch.attach_probe(record, kernel, size)?;
    probe.arm_for_any_swapon(fs::metadata(&record.device)?.rdev());
    Ok(())
}

/// Moves the mounts from a replaced route to the new one. Data that the old mounts had not yet written to the
/// device is lost, as in a power cut.
fn remount(mut record: Record) -> anyhow::Result<()> {
    let (entry, Some(dead)) = (record.entry(), record.replaced.take()) else {
        return Ok(());
    };
    if record.kept.is_some() {
        denseram_dirsync::note_damage(&entry)?;
    }
    if mounts::directories_of(record.device_number)?.is_empty() {
        file_system::repair(&record)?;
    }
    end_route(&dead, &|| file_system::take_over_mounts(&dead, &record))?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    state.set(StateField::FileSystem, record.device_number);
    entry.save(&record)?;
    client::update_free_space(&entry)
}

/// The id and the resident bytes of each region that no process has attached, and that no record in this
/// runtime directory names.
pub fn orphaned_regions() -> Vec<(i32, u64)> {
    let known = Vec::from_iter(client::records().map(|record| record.region));
    let is_orphan = |segment: &segments::Segment| {
        !segment.is_attached
            && !known.contains(&segment.id)
            && SharedRegion::attach(segment.id).is_ok()
    };
    let orphans = segments::lasting().into_iter().filter(is_orphan);
    orphans.map(|it| (it.id, it.resident_bytes)).collect()
}
