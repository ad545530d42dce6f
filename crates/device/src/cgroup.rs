//! Gives a device its own cgroup, so that it is not killed, limited or frozen along with its creator.
//!
//! Memory stays charged to the cgroup that first touched it, so `create` does this before it allocates.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use denseram_linux::{cgroup, programs, systemd};
use denseram_store::SharedRegion;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Spec, Usage, client};
use crate::daemon::CGROUP_PREFIX;
use crate::daemon::record::{Record, SHUTDOWN_SIGNAL};
use crate::daemon::registry::RegistryEntry;

/// With these properties, systemd never stops the scope by itself, and never kills its processes.
const SCOPE_PROPERTIES: [&str; 4] = [
    "DefaultDependencies=no",
    "RefuseManualStop=yes",
    "SendSIGKILL=no",
    "MemorySwapMax=0",
];
/// Scopes accept the first from systemd 248 on, and the second from 253 on. The first keeps systemd-oomd away,
/// so it must not be given up along with the second.
const NEWER_PROPERTIES: [&str; 2] = ["ManagedOOMPreference=omit", "OOMPolicy=continue"];
/// For a scope that must stop before file systems are unmounted at shutdown. The timeout is longer than the
/// time that systemd gives the services which use the device to stop.
const SHUTDOWN_PROPERTIES: [&str; 3] = [
    "Conflicts=umount.target",
    "Before=umount.target",
    "TimeoutStopSec=120",
];
const SYSTEMD_TIMEOUT: Timespec = Timespec {
    tv_sec: 30,
    tv_nsec: 0,
};
/// The inode number of the host's PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The cgroup that a device's processes were put in.
#[derive(Default)]
pub struct Placement {
    /// This field and the next are saved in [`Record`](crate::daemon::record::Record), which describes them.
    pub cgroup: Option<PathBuf>,
    pub ends_at_shutdown: bool,
    /// Set if the device would stop along with something else, such as a container or a login session.
    pub warning: Option<String>,
}

/// Moves this process into the device's cgroup. The device's processes descend from it, and so start there.
pub fn enter(spec: &Spec, entry: &RegistryEntry) -> Placement {
    if spec.supervised {
        if spec.is_swap() {
            leave_session();
        }
        return Placement::default();
    }
    let warn = |owner, why| {
        format!(
            "it stays in {owner}: the limits and freezes there apply to the device too, and if \
             a logout or a service's stop kills the processes there, the device stops until you \
             run `denseram recover` ({why:#})"
        )
    };
    move_out(spec, entry).unwrap_or_else(|why| Placement {
        warning: describe_owner().map(|owner| warn(owner, why)),
        ..Placement::default()
    })
}

/// Moves a keeper from the root cgroup back into the device's own, as is needed after a standby has taken
/// over. If the device's cgroup ended with the old processes, a new one is made.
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
        // `create` has already warned the user if this machine cannot give a device a cgroup.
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
    // Move the keeper first, so that any worker which it forks meanwhile starts in the right cgroup.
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

fn move_out(spec: &Spec, entry: &RegistryEntry) -> anyhow::Result<Placement> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can give it a cgroup of its own"
    );
    let root = cgroup::root()?;
    // Only the host's root cgroup lacks `cgroup.type`. If our root has the file, we are in a container.
    let warning = (root.join("cgroup.type").exists() || is_in_container())
        .then(|| "it was created in a container, and loses its data when that stops".into());
    if systemd::is_running() {
        let order = shutdown_order(spec);
        let entered = (0..=NEWER_PROPERTIES.len()).rev().any(|count| {
            enter_scope(&root, &spec.name, &NEWER_PROPERTIES[..count], &order).is_ok()
        });
        if entered {
            return Ok(Placement {
                cgroup: None,
                ends_at_shutdown: !order.is_empty(),
                warning,
            });
        }
    }
    // Use the same name each time, so that repeated kills of `create` leave at most one cgroup behind.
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

/// The scope's properties that order it at shutdown. Empty if no order is needed.
///
/// At shutdown, systemd unmounts the device or turns its swap off in the usual order, while the scope still
/// runs. Only a backing file and a kept directory need more: the device must end before the file systems that
/// hold them are unmounted. Units stop in the reverse of the order that is given here.
fn shutdown_order(spec: &Spec) -> Vec<String> {
    // Double the backslashes, because systemd unescapes a property's value once more.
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
        // systemd would not make journald close its files there. So we unmount the directory ourselves, after
        // the services have stopped. A mount from fstab is the exception: its unit is waiting for this very
        // command, so ordering the scope after that unit would deadlock.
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
    // `cat` starts only once it is inside the scope, so its echo shows that the scope exists.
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

/// The mount point of the file system that holds `file`, which need not exist yet. `None` for a block device.
/// Our own device's mount is ignored: it already exists when a running device gets a new scope.
fn mount_under(file: &Path, spec: &Spec) -> Option<PathBuf> {
    let is_known = |path: &Path| super::backing::resolve(path).ok();
    let path = file.ancestors().find_map(is_known)?;
    let mounts = denseram_linux::mounts::all().ok()?;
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

/// Describes the cgroup or container that this process is in, for a warning. `None` in the host's root
/// cgroup, which nothing kills, limits or freezes.
fn describe_owner() -> Option<String> {
    let mut paths = cgroup::memberships("self")
        .into_iter()
        .map(|(_, path)| path);
    match paths.rfind(|path| path != "/") {
        Some(path) => Some(format!("its creator's cgroup {path}")),
        None => is_in_container().then(|| "its creator's container".into()),
    }
}

/// Leaves a login session's cgroup. A session's processes are frozen before a suspend and killed at logout,
/// and swap must keep running through both. A service stays in its unit's cgroup.
fn leave_session() {
    if cgroup::path_of("self").is_some_and(|path| path.starts_with("/user.slice/")) {
        let _ = cgroup::join_root();
    }
}
