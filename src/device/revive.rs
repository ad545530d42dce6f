//! Serving a device again after all of its processes have died. Its region has outlasted them.
//!
//! Requests to a ublk or NBD device have waited meanwhile, and go on. A loop device has failed them,
//! so it is replaced, and its file system is checked as after a power cut.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};

use super::file_system::{self, Unattached};
use super::launch::{self, Launch};
use super::{Spec, Status, Usage, backing, client, persist, remove, route, swap_area};
use crate::daemon::probe::Kernel;
use crate::daemon::record::Record;
use crate::daemon::registry::Entry;
use crate::daemon::shared_state::{Field, SharedState};
use crate::serve::{Created, Teardown};
use crate::store::SharedRegion;
use crate::sys::{cgroup, memory, segments};

/// The state in a device's region, if the region outlasts its processes and may hold data.
pub fn lasting_state(record: &Record) -> Option<SharedState> {
    let region = record.has_lasting_region().then_some(record.region)?;
    let state = SharedState(SharedRegion::attach(region).ok()?);
    let was_made = match record.usage {
        Usage::Mount(_) => Field::FileSystem,
        _ => Field::WorkersServed,
    };
    state.is_set(was_made).then_some(state)
}

/// Serves the device again if its processes have died. The caller has the command lock.
pub fn ensure_served(entry: &Entry) -> anyhow::Result<()> {
    client::load(entry)?;
    if entry.lock_once_ended()?.is_none() || !entry.has_ended() {
        return Ok(());
    }
    serve_again(entry)?;
    // A sync may have died with the others, and left the file system frozen.
    file_system::thaw(&client::load(entry)?);
    Ok(())
}

/// Serves a dead device again. If that fails, so do its requests from then on.
pub fn serve_again(entry: &Entry) -> anyhow::Result<()> {
    let record = client::load(entry)?;
    let name = &entry.name;
    let outcome = match lasting_state(&record) {
        Some(_) => start_processes(entry).with_context(|| {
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
            remove::fail_requests(&record);
        }
        Err(error) => launch::log(&record, format_args!("{error:#}")),
    }
    outcome
}

/// Runs [`revive`] in a process of its own, since the device's processes inherit its session and cgroup.
pub fn start_processes(entry: &Entry) -> anyhow::Result<()> {
    let output = Command::new("/proc/self/exe")
        .arg0("denseram")
        .args(["recover", "--start-processes", &entry.name])
        .env("DENSERAM_RUNTIME_DIR", &entry.directory)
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

/// Starts the processes of a device that has none, as its record describes them now.
pub fn revive(name: &str) -> anyhow::Result<()> {
    let _ = rustix::process::setsid();
    let entry = Entry::new(name)?;
    // The record names files to open and programs to run.
    ensure!(
        fs::metadata(&entry.directory)?.uid() == rustix::process::geteuid().as_raw(),
        "only the user who created it may start its processes"
    );
    let Some(lock) = entry.lock_once_ended()? else {
        // Another command was quicker.
        return Ok(());
    };
    let mut record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    let spec = Spec::of(&record, &state.0);
    if !record.supervised {
        // The keeper has the device put in a cgroup of its own once it serves. That takes systemd,
        // which may be waiting for this very device.
        let _ = cgroup::join_root();
    }
    if record.is_swap() {
        (state.0.segment().pin())
            .and_then(|()| memory::lock_touched_pages())
            .context("cannot lock it in RAM; swap needs CAP_IPC_LOCK")?;
    }

    let mut launch = Launch::default();
    let backing = record
        .backing
        .as_deref()
        .map(|path| backing::reopen(path, &spec));
    let backing = backing.transpose()?;
    let old = record.clone();
    let reopened = record.route.frontend().reopen(route::wanted(&spec))?;
    let (is_new_route, socket) = (reopened.is_none(), socket_access(&record));
    let (created, mount_points) = match reopened {
        Some(created) => (created, Vec::new()),
        None => replace_route(&spec, &record)?,
    };
    record.fds = launch.open_common(&entry, lock)?;
    record.fds.front = launch.hold(created.fd);
    record.fds.backing = backing.map(|file| launch.hold(file));
    (record.route, record.device) = (created.route, created.address);
    if is_new_route {
        state.set(Field::ServedBeforeRoute, state.get(Field::WorkersServed));
    }
    let plan = record.plan_for(
        spec.size,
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
    match record.usage {
        Usage::Mount(_) if is_new_route => remount(&record, &state, &mount_points),
        _ => Ok(()),
    }
}

/// An export's socket file, whose owner and mode the new one gets.
fn socket_access(record: &Record) -> Option<(PathBuf, fs::Metadata)> {
    let path = record.route.socket_path()?;
    Some((path.into(), fs::symlink_metadata(path).ok()?))
}

/// Ends what is left of the old route, and makes another of its kind. Also returns where the old
/// block device was mounted.
fn replace_route(spec: &Spec, record: &Record) -> anyhow::Result<(Created, Vec<PathBuf>)> {
    ensure!(
        !record.is_swap(),
        "the kernel no longer has its block device"
    );
    let mount_points = RefCell::default();
    record.route.frontend().tear_down(&Teardown {
        name: &record.name,
        address: record.device.as_ref(),
        has_data: false,
        release: &|| file_system::abandon(record).map(|all| _ = mount_points.replace(all)),
        end_processes: &|| Ok(()),
    })?;
    Ok((route::create(spec, None)?, mount_points.take()))
}

/// Marks that were made while there was no probe are missing, which costs only memory.
fn attach_probe(launch: &mut Launch, record: &mut Record, size: u64) -> anyhow::Result<()> {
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

/// What the old mount had not written is lost, as in a power cut.
fn remount(record: &Record, state: &SharedState, mount_points: &[PathBuf]) -> anyhow::Result<()> {
    if record.kept.is_some() {
        persist::note_damage(&record.entry())?;
    }
    file_system::repair(Path::new(&record.device))?;
    state.set(Field::FileSystem, record.device_number);
    for directory in mount_points {
        Unattached::new(record)?.attach(directory)?;
    }
    client::update_free_space(&record.entry())
}

/// What can be said of a device that waits to be served again.
pub fn status_while_dead(name: &str) -> Option<Status> {
    let entry = Entry::new(name).ok().filter(Entry::has_ended)?;
    let record = entry.load().ok()??;
    let region = lasting_state(&record)?.0;
    let segment = segments::lasting()
        .into_iter()
        .find(|it| it.id == record.region)?;
    Some(Status {
        attach: record.route.frontend().name().into(),
        usage: record.usage.name().into(),
        algorithm: region.algorithm().to_string(),
        size_bytes: region.size(),
        limit_bytes: region.limit(),
        memory_bytes: segment.resident_bytes,
        warnings: vec![client::ended(&entry).to_string()],
        name: record.name,
        device: record.device,
        ..Status::default()
    })
}

/// The id and the RAM of each region that no process holds and no record in this runtime directory names.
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
