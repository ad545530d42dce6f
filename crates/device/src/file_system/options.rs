//! Builds the options for making and mounting ext4: our defaults first, and then the user's.

use std::io;
use std::os::fd::OwnedFd;

use denseram_size::GIB;
use denseram_store::PAGE;
use rustix::fs::StatVfsMountFlags as Restricted;
use rustix::mount::{MountAttrFlags as Flags, MountFlags};

/// Our arguments for mkfs.ext4. There is no journal, because the data in RAM does not survive a crash anyway.
const MKFS: &str = "-q -F -b 4096 -I 256 -m 0 -O ^has_journal,resize_inode";
/// Our options for `-E`. They put ext4's tables at the start of the device, so that the worker can tell them
/// from file data. The inode tables are written only when used, so that they take no RAM before then.
const MKFS_EXTENDED: &str = "nodiscard,lazy_itable_init=1,packed_meta_blocks=1";
/// A file system of up to this many bytes gets one inode for each block. A larger one gets one for every
/// four.
const MANY_INODES_UP_TO: u64 = 16 * GIB;
/// `discard` gives a deleted file's RAM back. The other three save work that only a real disk needs:
/// zeroing inode tables, flushing a cache, and marking new blocks as written in a second step.
pub const OWN_MOUNT_OPTIONS: &str = "discard,noinit_itable,nobarrier,dioread_lock";

/// The options that belong to the mount and not to ext4. Each has the flags that it clears, and the flags
/// that it sets.
const FLAGS: [(&str, Flags, Flags); 18] = {
    const NONE: Flags = Flags::empty();
    const ATIME: Flags = Flags::MOUNT_ATTR__ATIME;
    const NODEV: Flags = Flags::MOUNT_ATTR_NODEV;
    const NOSUID: Flags = Flags::MOUNT_ATTR_NOSUID;
    const NOEXEC: Flags = Flags::MOUNT_ATTR_NOEXEC;
    const UNTRUSTED: Flags = NODEV.union(NOSUID).union(NOEXEC);
    [
        ("defaults", NONE, NONE),
        ("user", NONE, UNTRUSTED),
        ("users", NONE, UNTRUSTED),
        ("owner", NONE, NODEV.union(NOSUID)),
        ("group", NONE, NODEV.union(NOSUID)),
        ("dev", NODEV, NONE),
        ("nodev", NONE, NODEV),
        ("suid", NOSUID, NONE),
        ("nosuid", NONE, NOSUID),
        ("exec", NOEXEC, NONE),
        ("noexec", NONE, NOEXEC),
        ("atime", ATIME, NONE),
        ("relatime", ATIME, NONE),
        ("noatime", ATIME, Flags::MOUNT_ATTR_NOATIME),
        ("strictatime", ATIME, Flags::MOUNT_ATTR_STRICTATIME),
        ("diratime", Flags::MOUNT_ATTR_NODIRATIME, NONE),
        ("nodiratime", NONE, Flags::MOUNT_ATTR_NODIRATIME),
        ("nosymfollow", NONE, Flags::MOUNT_ATTR_NOSYMFOLLOW),
    ]
};

fn split(options: &str) -> impl Iterator<Item = &str> {
    let options = options.split(',').map(str::trim);
    options.filter(|option| !option.is_empty())
}

/// Checks comma-separated options, as for mount(8), and refuses those that cannot work on our disks. The
/// kernel checks the rest when it mounts.
pub fn check_mount_options(text: &str) -> Result<String, String> {
    for option in split(text) {
        let why = match option {
            "nodiscard" => "deleting a file would give no RAM back",
            "ro" => "the disk starts empty; remount it read-only once it is filled",
            _ if option.contains(char::is_whitespace) => "options are separated by commas",
            _ => continue,
        };
        return Err(format!("{option:?} cannot be used: {why}"));
    }
    Ok(text.into())
}

/// Adds the user's `options` to ours, and splits them into the flags for `fsmount` and the options for ext4.
pub fn for_mount(options: &str) -> (Flags, Vec<&str>) {
    // `defaults` turns off the `nodev` and `nosuid` that we add, but not those that the user asked for.
    let mut flags = match split(options).any(|option| option == "defaults") {
        true => Flags::MOUNT_ATTR_NOATIME,
        false => Flags::MOUNT_ATTR_NOATIME | Flags::MOUNT_ATTR_NODEV | Flags::MOUNT_ATTR_NOSUID,
    };
    let mut others = Vec::new();
    for option in split(OWN_MOUNT_OPTIONS).chain(split(options)) {
        match FLAGS.iter().find(|(name, ..)| *name == option) {
            Some(&(_, cleared, set)) => flags = flags.difference(cleared) | set,
            None if is_for_fstab(option) => {}
            None => others.push(option),
        }
    }
    (flags, others)
}

/// Like [`for_mount`], but returns the flags for the older `mount` system call.
pub fn for_remount(options: &str, is_read_only: bool) -> (MountFlags, Vec<&str>) {
    let (flags, others) = for_mount(options);
    let pairs = [
        (Flags::MOUNT_ATTR_NODEV, MountFlags::NODEV),
        (Flags::MOUNT_ATTR_NOSUID, MountFlags::NOSUID),
        (Flags::MOUNT_ATTR_NOEXEC, MountFlags::NOEXEC),
        (Flags::MOUNT_ATTR_NOATIME, MountFlags::NOATIME),
        (Flags::MOUNT_ATTR_STRICTATIME, MountFlags::STRICTATIME),
        (Flags::MOUNT_ATTR_NODIRATIME, MountFlags::NODIRATIME),
        (Flags::MOUNT_ATTR_NOSYMFOLLOW, MountFlags::NOSYMFOLLOW),
    ];
    let old = pairs
        .into_iter()
        .filter(|&(new, _)| flags.contains(new))
        .map(|(_, old)| old);
    (
        old.chain([MountFlags::RELATIME])
            .chain(is_read_only.then_some(MountFlags::RDONLY))
            .collect(),
        others,
    )
}

/// Returns a kept directory's mount options: any `noexec`, `nosuid` and `nodev` of the mount that `directory`
/// is on, followed by the user's `options`.
pub fn with_restrictions_of(directory: &OwnedFd, options: &str) -> io::Result<String> {
    let flags = rustix::fs::fstatvfs(directory)?.f_flag;
    let restrictions = [
        (Restricted::NOEXEC, "noexec"),
        (Restricted::NOSUID, "nosuid"),
        (Restricted::NODEV, "nodev"),
    ];
    let inherited = restrictions
        .into_iter()
        .filter(|&(flag, _)| flags.contains(flag));
    Ok(Vec::from_iter(inherited.map(|(_, name)| name).chain(split(options))).join(","))
}

/// True for an option that fstab lines may have, but that is not passed on to ext4.
fn is_for_fstab(option: &str) -> bool {
    [
        "auto",
        "noauto",
        "nofail",
        "nouser",
        "_netdev",
        "silent",
        "loud",
        "iversion",
        "noiversion",
    ]
    .contains(&option)
        || ["x-", "X-", "comment=", "user=", "helper="]
            .iter()
            .any(|start| option.starts_with(start))
}

/// Checks the user's arguments for mkfs.ext4, which are quoted as for a shell.
pub fn check_mkfs_options(text: &str) -> Result<String, String> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    let mut features = words
        .iter()
        .flat_map(|word| split(word.trim_start_matches("-O")));
    match features.any(|feature| feature == "bigalloc") {
        true => Err("bigalloc cannot be used: free space is counted in blocks of 4 KiB".into()),
        false => Ok(text.into()),
    }
}

/// The arguments for mkfs.ext4, for a file system of `size` bytes that can grow to `largest` bytes. The
/// user's `options` come after ours, and so override them.
pub fn for_mkfs(size: u64, largest: u64, options: &str) -> Vec<String> {
    let bytes_per_inode = if size <= MANY_INODES_UP_TO {
        4096
    } else {
        16384
    };
    let own = format!("{MKFS} -i {bytes_per_inode}");
    let mut arguments = Vec::from_iter(own.split(' ').map(String::from));
    // mkfs.ext4 uses only the last -E, so join the user's lists to ours.
    let mut extended = String::from(MKFS_EXTENDED);
    if largest > size {
        extended += &format!(",resize={}", largest / PAGE as u64);
    }
    let mut words = shlex::split(options).unwrap_or_default().into_iter();
    while let Some(word) = words.next() {
        match word.strip_prefix("-E") {
            Some("") => extended.extend(words.next().map(|list| format!(",{list}"))),
            Some(list) => extended += &format!(",{list}"),
            None => arguments.push(word),
        }
    }
    arguments.extend(["-E".into(), extended]);
    arguments
}
