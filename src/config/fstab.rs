//! A disk as a line of fstab describes it.

use std::path::Path;

use super::section::{KEYS, Section};
use super::text::Place;
use super::{Device, Host};
use crate::device::DEFAULT_MOUNT_SIZE;

/// Of the `options`, the keys of the configuration are ours, as are tmpfs's `uid` and `gid`. The
/// rest are for the mount, which starts from fstab's usual defaults.
pub fn from_fstab(
    name: &str,
    directory: &Path,
    options: &str,
    host: Host,
) -> anyhow::Result<Device> {
    let place = Place::whole(directory);
    let mut section = Section::new(name, place.clone());
    section.set("size", DEFAULT_MOUNT_SIZE, &place);
    let (mut others, mut user, mut group) = (vec!["defaults"], "", "");
    for option in options.split(',') {
        let (key, value) = option.split_once('=').unwrap_or((option, "true"));
        match KEYS.iter().find(|&&known| known == key) {
            Some(key) => section.set(key, value, &place),
            None if key == "uid" => user = value,
            None if key == "gid" => group = value,
            None => others.push(option),
        }
    }
    if (user, group) != ("", "") {
        section.set("owner", format!("{user}:{group}"), &place);
    }
    section.set("mount", directory.display(), &place);
    section.set("mount-options", others.join(","), &place);
    let mut device = Device::from_section(&section, host)?;
    if let Some(reason) = device.skipped {
        return Err(place.error(format!("it is not mounted: {reason}")));
    }
    device.file_system.ends_when_unmounted = true;
    Ok(device)
}
