//! What the two services must wait for at boot, which depends on the configuration.
//!
//! They wait only for file systems that the boot waits for anyway. Waiting for an optional disk
//! that is absent would stall it, and waiting for the network would make a cycle.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use crate::cli::admin::selection::Kind;
use crate::cli::admin::tables::{self, FileSystem};
use crate::config::Device;
use crate::sys::systemd::mount_unit;

/// A disk that is plugged in gets its name from udev moments after boot. This ends as soon as udev
/// is idle, so an absent disk costs nothing more.
const AWAIT_UDEV: &str = "\
After=systemd-udev-trigger.service
[Service]
ExecStartPre=-udevadm settle --timeout=5
";

pub fn write(devices: &[Device], directory: &Path) -> io::Result<()> {
    let fstab = tables::fstab();
    for (kind, service) in [(Kind::Swap, "denseram-swap"), (Kind::Mounts, "denseram")] {
        let own = |device: &&Device| device.skipped.is_none() && Kind::of(device) == kind;
        let paths = Vec::from_iter(devices.iter().filter(own).flat_map(Device::paths));
        let local = fstab.iter().filter(|entry| is_awaited(entry, kind));
        let mut awaited = BTreeSet::from_iter(local.map(|entry| entry.directory.as_path()));
        if kind == Kind::Mounts
            && !fstab
                .iter()
                .any(|entry| entry.directory == Path::new("/tmp"))
        {
            // systemd may mount this one without an fstab line.
            awaited.insert(Path::new("/tmp"));
        }
        awaited.retain(|mount| paths.iter().any(|path| path.starts_with(mount)));
        let mut text = String::from("# Generated from denseram's configuration.\n[Unit]\n");
        text.extend(
            awaited
                .into_iter()
                .map(|mount| format!("After={}\n", mount_unit(mount))),
        );
        if paths.iter().any(|path| path.starts_with("/dev")) {
            text += AWAIT_UDEV;
        }
        let drop_ins = directory.join(format!("{service}.service.d"));
        fs::create_dir_all(&drop_ins)?;
        fs::write(drop_ins.join("ordering.conf"), text)?;
    }
    Ok(())
}

fn is_awaited(entry: &FileSystem, kind: Kind) -> bool {
    let optional = ["nofail", "noauto", "_netdev", "x-systemd.automount"];
    let disks = ["/dev/", "UUID=", "LABEL=", "PARTUUID=", "PARTLABEL="];
    let on_disk = disks.iter().any(|prefix| entry.source.starts_with(prefix));
    // systemd mounts a tmpfs after swap, so swap cannot wait for one.
    let after_swap = entry.kind == "tmpfs" || entry.has_option("bind");
    (on_disk || after_swap && kind == Kind::Mounts)
        && entry.directory.parent().is_some()
        && !optional.iter().any(|option| entry.has_option(option))
}
