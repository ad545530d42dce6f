//! Giving a device a cgroup of its own, so that it is not killed, limited or frozen along with
//! whoever created it. Memory stays charged where it was first touched, so this comes first.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Spec, Usage, client};
use crate::daemon::CGROUP_PREFIX;
use crate::daemon::record::{Record, SHUTDOWN_SIGNAL};
use crate::daemon::registry::Entry;
use crate::store::SharedRegion;
use crate::sys::{cgroup, programs, systemd};

/// systemd neither stops the scope by itself nor ever kills what is in it.
const SCOPE_PROPERTIES: [&str; 4] = [
    "DefaultDependencies=no",
    "RefuseManualStop=yes",
    "SendSIGKILL=no",
    "MemorySwapMax=0",
];
/// Scopes have these from systemd 253 on.
const NEWER_PROPERTIES: [&str; 2] = ["OOMPolicy=continue", "ManagedOOMPreference=omit"];
/// Longer than systemd gives the services that use the device to stop.
const SHUTDOWN_PROPERTIES: [&str; 3] = [
    "Conflicts=umount.target",
    "Before=umount.target",
    "TimeoutStopSec=120",
];
const SYSTEMD_TIMEOUT: Timespec = Timespec {
    tv_sec: 30,
    tv_nsec: 0,
};
/// The inode of the machine's own PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Where a device's processes are.
#[derive(Default)]
pub struct Placement {
    /// See the fields of the same meaning in [`Record`](crate::daemon::record::Record).
    pub cgroup: Option<PathBuf>,
    pub ends_at_shutdown: bool,
    /// What the device dies with, if that is not the machine.
    pub warning: Option<String>,
}

/// Moves this process, from which the device's own descend.
pub fn enter(spec: &Spec, entry: &Entry) -> Placement {
    if spec.supervised {
        if spec.is_swap() {
            leave_session();
        }
        return Placement::default();
    }
    let warn = |owner, why| {
        format!(
            "it stays in {owner}: it is limited and frozen with that, and stops until `denseram \
             recover` if that is killed, as by a logout or a service's stop ({why:#})"
        )
    };
    move_out(spec, entry).unwrap_or_else(|why| Placement {
        warning: describe_owner().map(|owner| warn(owner, why)),
        ..Placement::default()
    })
}

/// Takes a keeper that is in the root cgroup, as after a takeover, back into the device's own. That is
/// made anew if it has ended with the old processes.
pub fn restore(record: &Record) -> anyhow::Result<()> {
    let (entry, Ok(root), false) = (record.entry(), cgroup::root(), record.supervised) else {
        return Ok(());
    };
    let path_of = |pid: u32| cgroup::path_of(&pid.to_string()).filter(|path| path != "/");
    let status = client::ask_status(&entry)?;
    if path_of(status.keeper_pid).is_some() || !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let mut own = path_of(status.worker_pid);
    if own.is_none() {
        let spec = Spec::of(record, &SharedRegion::attach(record.region)?);
        // `create` has warned of a machine that gives a device no cgroup.
        let Ok(Placement { cgroup, .. }) = move_out(&spec, &entry) else {
            return Ok(());
        };
        entry.save(&Record {
            cgroup,
            ..record.clone()
        })?;
        own = path_of(std::process::id());
    }
    let directory = root.join(own.unwrap_or_default().trim_start_matches('/'));
    // The keeper comes first, so that any later worker is there too.
    let admitted = cgroup::admit(&directory, status.keeper_pid)
        .map_err(anyhow::Error::from)
        .and_then(|()| {
            Ok(cgroup::admit(
                &directory,
                client::ask_status(&entry)?.worker_pid,
            )?)
        });
    let _ = cgroup::join_root();
    admitted.with_context(|| format!("cannot move it to {}", directory.display()))
}

fn move_out(spec: &Spec, entry: &Entry) -> anyhow::Result<Placement> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can give it a cgroup of its own"
    );
    let root = cgroup::root()?;
    // Only the machine's root cgroup lacks this file.
    let warning = (root.join("cgroup.type").exists() || is_in_container())
        .then(|| "it was created in a container, and loses its data when that stops".into());
    if systemd::is_running() {
        let order = shutdown_order(spec);
        let entered = [&NEWER_PROPERTIES[..], &[]]
            .iter()
            .any(|newer| enter_scope(&root, &spec.name, newer, &order).is_ok());
        if entered {
            return Ok(Placement {
                cgroup: None,
                ends_at_shutdown: !order.is_empty(),
                warning,
            });
        }
    }
    // The same name each time, so that a creation that is killed leaves at most one behind.
    let tag = xxhash_rust::xxh3::xxh3_64(entry.directory.as_os_str().as_bytes()) as u32;
    let directory = root.join(format!("{CGROUP_PREFIX}{}-{tag:08x}", spec.name));
    match fs::create_dir(&directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
    .and_then(|()| cgroup::join(&directory))
    .inspect_err(|_| drop(fs::remove_dir(&directory)))
    .with_context(|| format!("cannot move it to {}", directory.display()))?;
    Ok(Placement {
        cgroup: Some(directory),
        ends_at_shutdown: false,
        warning,
    })
}

/// At shutdown systemd unmounts the device, or turns its swap off, in the usual order while the
/// scope still runs. Only a backing file and a kept directory need more: the device must end before
/// the file systems that they are on can be unmounted. Units stop in the reverse of this order.
fn shutdown_order(spec: &Spec) -> Vec<String> {
    // A property's value is unescaped once more.
    let after = |mount: PathBuf| {
        format!(
            "After={}",
            systemd::mount_unit(&mount).replace('\\', "\\\\")
        )
    };
    let backing = spec
        .backing
        .as_ref()
        .and_then(|it| mount_under(&it.path, spec));
    let mut order = Vec::from_iter(backing.map(after));
    if let (Usage::Mount(directory), Some(_)) = (&spec.usage, spec.file_system.persist) {
        order.extend(mount_under(directory, spec).map(after));
        // systemd would not move journald aside, so we unmount it, once the services have stopped.
        // The unit of a line of fstab is waiting for us just now, and must not be waited for.
        if !spec.file_system.ends_when_unmounted {
            order.push(after(directory.canonicalize().unwrap_or(directory.clone())));
            order.push("Before=local-fs.target".into());
        }
    }
    if !order.is_empty() {
        order.extend(SHUTDOWN_PROPERTIES.map(String::from));
    }
    order
}

/// Has systemd make a transient scope around a placeholder process, and joins that.
fn enter_scope(root: &Path, name: &str, newer: &[&str], order: &[String]) -> anyhow::Result<()> {
    let unit = format!("{CGROUP_PREFIX}{name}-{:08x}.scope", fastrand::u32(..));
    let mut properties = Vec::from_iter(
        SCOPE_PROPERTIES
            .iter()
            .chain(newer)
            .map(|&text| text.to_string()),
    );
    properties.push(format!("KillSignal={SHUTDOWN_SIGNAL}"));
    properties.extend_from_slice(order);
    let mut placeholder = Command::new(programs::find("systemd-run").context("no systemd-run")?)
        .args([
            "--scope",
            "--quiet",
            "--collect",
            "--no-ask-password",
            "--slice=system.slice",
        ])
        .arg(format!("--unit={unit}"))
        .arg(format!(
            "--description=Compressed RAM device {name} (denseram)"
        ))
        .args(
            properties
                .iter()
                .map(|property| format!("--property={property}")),
        )
        .arg("cat")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let joined = join_placeholder(root, &unit, &mut placeholder);
    let _ = placeholder.kill();
    let _ = placeholder.wait();
    joined
}

fn join_placeholder(root: &Path, unit: &str, placeholder: &mut Child) -> anyhow::Result<()> {
    let pipes = placeholder.stdin.as_mut().zip(placeholder.stdout.as_mut());
    let (input, output) = pipes.context("the placeholder has no pipes")?;
    // It echoes only once it is in the scope.
    input.write_all(b"\n")?;
    ensure!(
        poll(
            &mut [PollFd::new(output, PollFlags::IN)],
            Some(&SYSTEMD_TIMEOUT)
        )? > 0
    );
    output.read_exact(&mut [0])?;
    let path = cgroup::path_of(&placeholder.id().to_string()).filter(|path| path.ends_with(unit));
    let path = path.context("the placeholder is not in the scope")?;
    Ok(cgroup::join(&root.join(path.trim_start_matches('/')))?)
}

/// The mount point above a file, which need not exist yet. `None` for a block device. A device that
/// gets a new scope is mounted already, and its own mount does not count.
fn mount_under(file: &Path, spec: &Spec) -> Option<PathBuf> {
    let is_known = |path: &Path| super::backing::resolve(path).ok();
    let path = file.ancestors().find_map(is_known)?;
    let mounts = crate::sys::machine::mounts().ok()?;
    let own = client::records()
        .find(|record| record.name == spec.name)
        .map(|it| it.device_number);
    let above = mounts
        .into_iter()
        .filter(|mount| Some(mount.device) != own && path.starts_with(&mount.directory));
    let nearest = above.max_by_key(|mount| mount.directory.as_os_str().len())?;
    (nearest.kind != "devtmpfs").then_some(nearest.directory)
}

fn is_in_container() -> bool {
    fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_PID_NAMESPACE)
}

/// `None` in the machine's root cgroup, which nothing kills, limits or freezes.
fn describe_owner() -> Option<String> {
    let mut paths = cgroup::memberships("self")
        .into_iter()
        .map(|(_, path)| path);
    match paths.rfind(|path| path != "/") {
        Some(path) => Some(format!("its creator's cgroup {path}")),
        None => is_in_container().then(|| "its creator's container".into()),
    }
}

/// A login session's processes are frozen before a suspend and killed at its end, and swap must
/// outlast both. A service stays where its unit put it.
fn leave_session() {
    if cgroup::path_of("self").is_some_and(|path| path.starts_with("/user.slice/")) {
        let _ = cgroup::join_root();
    }
}
