//! A disk as a line of fstab describes it.

use std::path::Path;

use super::section::{KEYS, Section};
use super::text::Place;
use super::{Device, Host};
use crate::device::DEFAULT_MOUNT_SIZE;
use crate::store::PAGE;
use crate::{amount, size};

/// tmpfs's options about where its pages go and how its inodes are numbered. They change nothing here.
const IGNORED: [&str; 5] = ["huge", "mpol", "noswap", "inode32", "inode64"];
/// With more inodes, their tables would take over a quarter of the size.
const LEAST_BYTES_PER_INODE: u64 = 1024;

/// Of the `options`, the keys of the configuration are ours, as are those of tmpfs. The rest are for
/// the mount, which starts from fstab's usual defaults. The size is `present` if none is given.
pub fn from_fstab(
    name: &str,
    directory: &Path,
    options: &str,
    present: Option<u64>,
    host: Host,
) -> anyhow::Result<Device> {
    let place = Place::whole(directory);
    let mut section = Section::new(name, place.clone());
    section.set(
        "size",
        present.map_or(DEFAULT_MOUNT_SIZE.into(), amount::write),
        &place,
    );
    let (mut others, mut user, mut group, mut inodes) = (vec!["defaults"], "", "", 0);
    for option in options.split(',') {
        let (key, value) = option.split_once('=').unwrap_or((option, "true"));
        let count =
            || size::parse(value).map_err(|problem| place.error(format!("{key}: {problem}")));
        // For a tmpfs, 0 is no bound.
        let mut set_size = |bytes: u64| match bytes {
            0 => section.set("size", "100%", &place),
            _ => section.set("size", amount::write(bytes.max(size::MIB)), &place),
        };
        match key {
            "size" if value.bytes().all(|byte| byte.is_ascii_digit()) => set_size(count()?),
            "nr_blocks" => set_size(count()?.saturating_mul(rustix::param::page_size() as u64)),
            "nr_inodes" => inodes = count()?,
            "uid" => user = value,
            "gid" => group = value,
            // Alone, this is mount(8)'s.
            "owner" if option == key => others.push(option),
            _ if IGNORED.contains(&key) => {}
            _ => match KEYS.iter().find(|&&known| known == key) {
                Some(key) => section.set(key, value, &place),
                None => others.push(option),
            },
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
    // For a tmpfs this is a bound that costs nothing, so people set it high.
    let inodes = inodes.min(device.size / LEAST_BYTES_PER_INODE);
    if inodes > device.size / PAGE as u64 / 4 {
        let own = &mut device.file_system.mkfs_options;
        *own = format!(
            "-N {} {own}",
            inodes.max(device.size / PAGE as u64).next_multiple_of(1024)
        );
    }
    device.file_system.ends_when_unmounted = true;
    Ok(device)
}
