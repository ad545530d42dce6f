//! Writes the systemd drop-ins that order `denseram.service` and `denseram-swap.service` after mounts.
//!
//! Each service is ordered after the mount unit of every directory above its configured paths. systemd
//! ignores units that do not exist. Optional and network mounts are left out: waiting for an absent disk
//! would stall the boot, and waiting for the network would create an ordering cycle.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use denseram_config::DeviceConfig;
use denseram_linux::fstab::FstabLine;
use denseram_linux::systemd::mount_unit;

use crate::cli::admin::selection::DeviceKind;
use crate::cli::admin::tables;

/// Drop-in text that waits for udev, which creates the `/dev` names of plugged-in disks shortly after boot.
/// The wait ends as soon as udev is idle, so an absent disk adds no delay.
const AWAIT_UDEV: &str = "\
After=systemd-udev-trigger.service
[Service]
ExecStartPre=-udevadm settle --timeout=5
";
const UNIT_DIRECTORIES: [&str; 3] = [
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];
const NETWORK_KINDS: [&str; 9] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "glusterfs",
    "sshfs",
    "davfs",
    "lustre",
];

pub fn write(devices: &[DeviceConfig], directory: &Path) -> io::Result<()> {
    let fstab = tables::fstab();
    for (kind, service) in [
        (DeviceKind::Swap, "denseram-swap"),
        (DeviceKind::Mounts, "denseram"),
    ] {
        let own =
            |device: &&DeviceConfig| device.skipped.is_none() && DeviceKind::of(device) == kind;
        let paths = Vec::from_iter(devices.iter().filter(own).flat_map(DeviceConfig::paths));
        let real = Vec::from_iter(paths.iter().map(|path| resolved(path)));
        let above = real.iter().flat_map(|path| path.ancestors());
        let mut awaited = BTreeSet::from_iter(
            above.filter(|it| it.parent().is_some() && !it.starts_with("/dev")),
        );
        awaited.retain(|&directory| {
            let line = fstab
                .iter()
                .find(|entry| resolved(&entry.directory) == directory);
            let unit = native_unit(directory);
            // systemd may mount a tmpfs on /tmp without any fstab line, and swap cannot wait for a tmpfs.
            let usual = kind == DeviceKind::Mounts || directory != Path::new("/tmp");
            line.or(unit.as_ref())
                .map_or(usual, |entry| is_awaited(entry, kind))
        });
        let mut text = String::from("# Generated from denseram's configuration.\n[Unit]\n");
        text.extend(
            awaited
                .iter()
                .map(|mount| format!("After={}\n", mount_unit(mount))),
        );
        if kind == DeviceKind::Mounts && !awaited.is_empty() {
            // ZFS datasets have no mount units; this service mounts them.
            text += "After=zfs-mount.service\n";
        }
        if paths.iter().any(|path| path.starts_with("/dev")) {
            text += AWAIT_UDEV;
        }
        let drop_ins = directory.join(format!("{service}.service.d"));
        fs::create_dir_all(&drop_ins)?;
        fs::write(drop_ins.join("ordering.conf"), text)?;
    }
    Ok(())
}

/// Resolves the symbolic links in `path`, as far as they are visible this early in the boot.
fn resolved(path: &Path) -> PathBuf {
    const MAX_SYMLINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        // `canonicalize` would fail on a link into a file system that is not mounted yet.
        let link = path
            .ancestors()
            .filter_map(|it| Some((it, fs::read_link(it).ok()?)))
            .last();
        let Some((link, target)) = link else { break };
        let mut real = link.parent().unwrap_or(link).to_owned();
        for part in target
            .components()
            .chain(path.components().skip(link.components().count()))
        {
            match part {
                Component::ParentDir => _ = real.pop(),
                part => real.push(part),
            }
        }
        path = real;
    }
    path
}

/// Reads the systemd mount unit for `directory`. `None` if there is no such unit file.
fn native_unit(directory: &Path) -> Option<FstabLine> {
    let name = mount_unit(directory);
    let text = UNIT_DIRECTORIES
        .iter()
        .find_map(|it| fs::read_to_string(Path::new(it).join(&name)).ok())?;
    let value = |key| {
        text.lines()
            .rev()
            .find_map(|line| line.trim().strip_prefix(key))
            .unwrap_or_default()
            .into()
    };
    Some(FstabLine {
        source: value("What="),
        directory: directory.into(),
        kind: value("Type="),
        options: value("Options="),
    })
}

/// True if the service for devices of this `kind` should start after the mount `entry`.
fn is_awaited(entry: &FstabLine, kind: DeviceKind) -> bool {
    let optional = ["nofail", "noauto", "_netdev", "x-systemd.automount"];
    // systemd mounts a tmpfs after swap is on. So swap cannot wait for a tmpfs, or for a mount that may be
    // built on top of one.
    let after_swap =
        ["tmpfs", "overlay", "denseram"].contains(&&*entry.kind) || entry.has_option("bind");
    (kind == DeviceKind::Mounts || !after_swap)
        && !NETWORK_KINDS.contains(&entry.kind.trim_start_matches("fuse."))
        && !optional.iter().any(|option| entry.has_option(option))
}
