//! Turns the options of an fstab line into the description of a mounted disk.

use std::path::Path;

use denseram_device::{DEFAULT_MOUNT_SIZE, amount};
use denseram_size as size;
use denseram_store::PAGE;

use super::device::DeviceConfig;
use super::host::Host;
use super::section::{Section, keys};
use super::text::FileLocation;

/// tmpfs options that have no meaning for denseram. They are accepted so that a tmpfs line can be reused.
pub const IGNORED: [&str; 5] = ["huge", "mpol", "noswap", "inode32", "inode64"];
/// The least capacity for each inode, in bytes. With more inodes, the inode tables would take over a quarter
/// of the disk.
const MIN_BYTES_PER_INODE: u64 = 1024;

/// Describes the disk for one fstab line.
///
/// `options` may hold keys of the configuration file and tmpfs's options. All other options are passed to the
/// mount, after `defaults`. If `options` has no size, `present` is used, or else the default size.
pub fn from_fstab(
    name: &str,
    directory: &Path,
    options: &str,
    present: Option<u64>,
    host: Host,
) -> anyhow::Result<DeviceConfig> {
    let place = FileLocation::whole(directory);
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
        // For tmpfs, a size of 0 means no limit.
        let mut set_size = |bytes: u64| match bytes {
            0 => section.set("size", "100%", &place),
            _ => section.set("size", amount::write(bytes.max(size::MIB)), &place),
        };
        match key {
            // tmpfs takes a size in bytes, and sizes below our smallest.
            "size"
                if value.bytes().all(|byte| byte.is_ascii_digit())
                    || count().is_ok_and(|bytes| bytes < size::MIB) =>
            {
                set_size(count()?)
            }
            "mount" => {
                return Err(place.error(
                    "mount= cannot be used here; the line's second field is the directory"
                        .to_string(),
                ));
            }
            "nr_blocks" => set_size(count()?.saturating_mul(rustix::param::page_size() as u64)),
            "nr_inodes" => inodes = count()?,
            "uid" => user = value,
            "gid" => group = value,
            // Without a value, `owner` is the option of mount(8), not our key.
            "owner" if option == key => others.push(option),
            _ if IGNORED.contains(&key) => {}
            _ => match keys().find(|&known| known == key) {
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
    let mut device = DeviceConfig::from_section(&section, host)?;
    if let Some(reason) = device.skipped {
        return Err(place.error(format!("it is not mounted: {reason}")));
    }
    // Cap `nr_inodes`. People set it very high because it costs nothing on tmpfs, but ext4 needs a table.
    let inodes = inodes.min(device.size / MIN_BYTES_PER_INODE);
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
