//! `denseram start`: creates the configured devices, and applies changes to those that already run.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail, ensure};
use denseram_config::{DeviceConfig, DeviceRole, Owner, printable};
use denseram_device::file_system::mount_point;
use denseram_device::{self as device, Changes, Force, Spec, Status};
use denseram_size::{self as size, MIB};

use super::selection::Selection;
use super::stop_signals::catch_stop_signals;
use super::tables;
use crate::cli::output::{for_each_reporting, print, print_message};

#[derive(clap::Args)]
pub struct StartArgs {
    #[command(flatten)]
    selection: Selection,
    /// Check the configuration and print the resulting devices, but change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
}

pub fn run(args: &StartArgs) -> anyhow::Result<ExitCode> {
    let devices = args.selection.devices()?;
    // Look up all owners first, so that every mistake in the file is reported before anything changes.
    let mut plan = Vec::new();
    for device in &devices {
        device.note.iter().for_each(print_message);
        match device.skipped {
            Some(reason) => print_message(format!("{} is not started: {reason}", device.name)),
            None => plan.push((device, device.owner()?)),
        }
    }
    if args.dry_run {
        return Ok(for_each_reporting(plan, |(device, _)| {
            warn_about_mount_point(device);
            print(&format!("{}: {}\n", device.name, describe(device)))
        }));
    }
    let running = device::names()?;
    // A creation that is interrupted by a signal returns an ordinary error. Check the flag, so that the error
    // does not lead to a retry without the backing store, or to the next device.
    let interrupted = catch_stop_signals()?;
    let attempt = |spec: &Spec| {
        ensure!(!interrupted.load(Relaxed), "interrupted");
        device::create(spec)
    };
    Ok(for_each_reporting(plan, |(device, owner)| {
        let name = &device.name;
        let outcome = if running.contains(name) {
            update(device, owner)
        } else {
            start(device, owner, &attempt)
        };
        print(&format!(
            "{name}: {}\n",
            outcome.with_context(|| name.clone())?
        ))
    }))
}

/// Warns of what starting `device` now would run into. It is no failure, because the device may be meant to
/// start at the next boot.
fn warn_about_mount_point(device: &DeviceConfig) {
    let is_kept = device.file_system.persist.is_some();
    let unmounted = device.mount().filter(|directory| {
        let real = directory
            .canonicalize()
            .unwrap_or_else(|_| directory.into());
        device::mounted_on(&real).as_ref() != Some(&device.name)
    });
    let too_large = |directory| {
        mount_point::warning_if_too_large(directory, device.size, &device.file_system.pass_through)
    };
    let hidden = unmounted.and_then(|it| mount_point::forecast(it, is_kept));
    for warning in hidden
        .into_iter()
        .chain(unmounted.filter(|_| is_kept).and_then(too_large))
    {
        print_message(format!("warning: {}: {warning}", device.name));
    }
}

/// A function that tries once to create a device, and returns the device's path.
pub(super) type Attempt<'a> = &'a dyn Fn(&Spec) -> anyhow::Result<String>;

pub(super) fn start(
    device: &DeviceConfig,
    owner: Owner,
    attempt: Attempt,
) -> anyhow::Result<String> {
    let path = match device.role {
        DeviceRole::Mount(_) | DeviceRole::Nbd(_) => {
            let around_socket = device.access_path().and_then(Path::parent);
            if let Some(directory) = device.mount().or(around_socket) {
                fs::create_dir_all(directory)
                    .with_context(|| format!("cannot make {directory:?}"))?;
            }
            let path = create(device.spec(), attempt)?;
            // Remove the device rather than leave it with the wrong owner. It is new, so no data is lost.
            set_access(device, owner)
                .or_else(|error| device::remove(&device.name, Force::No).and(Err(error)))?;
            path
        }
        DeviceRole::Swap { .. } => create(device.spec(), attempt)?,
    };
    Ok(format!("started on {path}, {}", describe_use(device)))
}

/// Creates a device. If that fails with its backing store, creates it without one and warns: a missing memory
/// card must not hang the boot or leave the machine without swap.
fn create(spec: Spec, attempt: Attempt) -> anyhow::Result<String> {
    let Some(backing) = spec.backing.clone() else {
        return attempt(&spec);
    };
    let problem = match check_present(&backing.path).and_then(|()| attempt(&spec)) {
        Ok(path) => return Ok(path),
        Err(problem) => problem,
    };
    let name = spec.name.clone();
    let path = attempt(&Spec {
        backing: None,
        ..spec
    })?;
    print_message(format!(
        "warning: {name} runs in RAM only, without {}: {problem:#}. Fix that, then stop \
         and start the device; stopping a disk deletes its files",
        backing.path.display()
    ));
    Ok(path)
}

/// Fails if the backing store's device, file system or parent directory is missing. Otherwise creating the
/// device could put a new file in `/dev`, or underneath a mount point that is not mounted.
fn check_present(backing: &Path) -> anyhow::Result<()> {
    if backing.starts_with("/dev") && !backing.exists() {
        bail!("there is no such device");
    }
    let mounted = denseram_linux::mounts::all()?;
    for wanted in tables::fstab() {
        let directory = wanted
            .directory
            .canonicalize()
            .unwrap_or(wanted.directory.clone());
        let is_mounted = mounted.iter().any(|mount| mount.directory == directory);
        if backing.starts_with(&wanted.directory) && directory.parent().is_some() && !is_mounted {
            bail!("{} is not mounted", wanted.directory.display());
        }
    }
    match backing.parent() {
        Some(parent) if !parent.is_dir() => bail!("there is no directory {}", parent.display()),
        _ => Ok(()),
    }
}

fn set_access(device: &DeviceConfig, owner: Owner) -> anyhow::Result<()> {
    let Some(path) = device.access_path() else {
        return Ok(());
    };
    if owner != Owner::default() {
        chown(path, owner.user, owner.group)
            .with_context(|| format!("cannot set the owner of {path:?}"))?;
    }
    device.mode.map_or(Ok(()), |mode| {
        fs::set_permissions(path, Permissions::from_mode(mode))
            .with_context(|| format!("cannot set the mode of {path:?}"))
    })
}

/// Applies changed settings to a running device, and warns about those that need a restart. Never loses data.
pub(super) fn update(device: &DeviceConfig, owner: Owner) -> anyhow::Result<String> {
    let name = &device.name;
    let status = device::status(name)?;
    let loss = if status.usage == "swap" || status.persist.is_some() {
        ""
    } else {
        ", which deletes all that it holds"
    };
    let restart = match device.file_system.ends_when_unmounted {
        true => format!("unmount it and mount it again{loss}"),
        false => format!("run `denseram stop {name}` and `denseram start {name}`{loss}"),
    };
    let in_use_as_configured = match &device.role {
        DeviceRole::Mount(directory) => {
            let directory = directory.canonicalize().ok();
            directory.is_some() && tables::use_of(&status.device) == directory
        }
        DeviceRole::Nbd(_) => device::usage(name)? == device.spec().usage,
        DeviceRole::Swap { .. } => swap_priority(&status).is_some(),
    };
    if !in_use_as_configured {
        let wanted = describe_use(device);
        bail!("a device of this name is running, but not as {wanted}; to replace it, {restart}");
    }
    match device.is_swap() {
        true => device::sleep::offer::update(name)?,
        false => set_access(device, owner)?,
    }
    let budget = device
        .backing
        .as_ref()
        .and_then(|backing| backing.write_budget);
    let formula = device.limit.and(device.limit_formula.clone());
    let same_limit = device.limit == status.limit_bytes && formula == status.limit_formula;
    let intervals = device.file_system.persist.zip(status.persist.as_ref());
    let changes = Changes {
        size: Some(device.size).filter(|_| grows(device, &status)),
        sync_interval: intervals
            .filter(|(ours, its)| ours.as_secs() != its.interval_seconds)
            .map(|(ours, _)| ours),
        limit: (!same_limit).then_some(device.limit),
        limit_formula: formula,
        algorithm: Some(device.algorithm).filter(|new| new.to_string() != status.algorithm),
        write_budget: (status.backing.is_some() && budget != status.write_budget_bytes)
            .then_some(budget),
    };
    let changed = join_flagged(&[
        ("size", changes.size.is_some()),
        ("sync-interval", changes.sync_interval.is_some()),
        ("limit", changes.limit.is_some()),
        ("algorithm", changes.algorithm.is_some()),
        ("write-budget", changes.write_budget.is_some()),
    ]);
    if let Some(keys) = changes_needing_restart(device, &status) {
        print_message(format!(
            "warning: {name} differs from its configuration in its {keys}; to apply that, {restart}"
        ));
    }
    let running = format!("already running on {}", status.device);
    match changed {
        Some(keys) => device::set(name, &changes).map(|_| format!("{running}; changed {keys}")),
        None => Ok(running),
    }
}

/// True if the configured size is at least 1 MiB above the current size, and the device can grow that far.
/// Smaller differences come from rounding at creation, or from small changes in the machine's RAM.
fn grows(device: &DeviceConfig, status: &Status) -> bool {
    let largest = status.largest_size_bytes.unwrap_or(0);
    (status.size_bytes + MIB..=largest).contains(&device.size)
}

/// Lists the settings that differ from the running device but cannot be changed while it runs. `None` if
/// there are none.
fn changes_needing_restart(device: &DeviceConfig, status: &Status) -> Option<String> {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let backing = device.backing.as_ref().map(|backing| real(&backing.path));
    let priority = match device.role {
        // For a priority of -1 the kernel picks its own number, so there is nothing to compare.
        DeviceRole::Swap {
            priority: wanted @ 0..,
            ..
        } => Some(i32::from(wanted)),
        _ => None,
    };
    let persist = device.file_system.persist;
    let passed = status.persist.iter().flat_map(|it| &it.passed_through);
    let is_passed = |part: &PathBuf| passed.clone().any(|it| part.starts_with(it));
    join_flagged(&[
        (
            "size",
            device.size.abs_diff(status.size_bytes) >= MIB && !grows(device, status),
        ),
        (
            "priority",
            priority.is_some() && priority != swap_priority(status),
        ),
        ("persist", persist.is_some() != status.persist.is_some()),
        (
            "pass-through",
            !device.file_system.pass_through.iter().all(is_passed),
        ),
        (
            "backing",
            backing != status.backing.as_ref().map(|path| real(path.as_ref())),
        ),
    ])
}

/// Joins the names whose flag is set with commas. `None` if no flag is set.
fn join_flagged(flags: &[(&str, bool)]) -> Option<String> {
    let names = Vec::from_iter(flags.iter().filter(|(_, set)| *set).map(|(name, _)| *name));
    (!names.is_empty()).then(|| names.join(", "))
}

fn swap_priority(status: &Status) -> Option<i32> {
    let swaps = denseram_linux::swap::areas_under(Path::new("/"));
    swaps
        .iter()
        .find(|swap| swap.path == Path::new(&status.device))
        .map(|swap| swap.priority)
}

fn describe_use(device: &DeviceConfig) -> String {
    let size = size::format(device.size);
    match &device.role {
        DeviceRole::Swap { priority, .. } => format!("{size} of swap at priority {priority}"),
        DeviceRole::Mount(directory) if device.file_system.persist.is_some() => {
            format!("{size} keeping {}", directory.display())
        }
        DeviceRole::Mount(directory) => format!("{size} mounted on {}", directory.display()),
        DeviceRole::Nbd(address) => format!("{size} exported on {address}"),
    }
}

fn describe(device: &DeviceConfig) -> String {
    let mut parts = vec![
        describe_use(device),
        format!("algorithm {}", device.algorithm),
    ];
    parts.extend(
        device
            .limit
            .map(|limit| format!("limit {}", size::format(limit))),
    );
    if let Some(backing) = &device.backing {
        parts.push(format!("backing {}", backing.path.display()));
        parts.extend(
            backing
                .size
                .map(|size| format!("of {}", size::format(size))),
        );
        parts.extend(
            backing
                .write_budget
                .map(|most| format!("{} a day", size::format(most))),
        );
    }
    printable(&parts.join(", "))
}
