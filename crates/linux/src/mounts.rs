//! Reads the kernel's table of mounts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::fstab::unescape;
use crate::holders::processes;

/// A row of `/proc/self/mountinfo`.
#[derive(Debug)]
pub struct MountInfo {
    /// The mount's id.
    pub id: u32,
    /// The id of the mount that this one is mounted on.
    pub parent: u32,
    pub device: u64,
    /// The directory within the file system that is mounted. It is `/`, except for some bind mounts.
    pub root: PathBuf,
    pub directory: PathBuf,
    pub kind: String,
    /// The path of the block device, or whatever else was named as the source.
    pub source: PathBuf,
    /// The file system's options, sorted and separated by commas.
    pub options: String,
}

impl MountInfo {
    /// True if the whole file system is mounted, and not only one of its subdirectories.
    pub fn is_whole(&self) -> bool {
        self.root.as_os_str() == "/"
    }

    fn parse(line: &[u8]) -> Option<Self> {
        // `procfs` takes text, and a path may have any bytes. So those bytes get the octal escapes that the
        // kernel uses for a space.
        let escape = |&byte: &u8| match byte {
            b' '..=b'~' => char::from(byte).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        // A mount whose source is the empty string has two spaces in a row.
        let text = String::from_iter(line.iter().map(escape)).replace("  ", " none ");
        let row = procfs::process::MountInfo::from_line(&text).ok()?;
        let (major, minor) = row.majmin.split_once(':')?;
        let option = |(name, value): (String, Option<String>)| match value {
            Some(value) => format!("{name}={value}"),
            None => name,
        };
        let options = BTreeSet::from_iter(row.super_options.into_iter().map(option));
        Some(Self {
            id: row.mnt_id as u32,
            parent: row.pid as u32,
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(row.root.as_bytes()),
            directory: unescape(row.mount_point.as_os_str().as_encoded_bytes()),
            kind: row.fs_type,
            source: unescape(row.mount_source.as_deref().unwrap_or("none").as_bytes()),
            options: Vec::from_iter(options).join(","),
        })
    }
}

/// The mounts of this process's namespace. A mount comes after the mounts that it covers.
pub fn all() -> io::Result<Vec<MountInfo>> {
    of_process("/proc/self".as_ref())
}

/// The mounts of every mount namespace that has a process which we are allowed to inspect.
pub fn in_every_namespace() -> io::Result<Vec<MountInfo>> {
    let mut namespaces = BTreeSet::new();
    let is_first = |process: &PathBuf| {
        fs::read_link(process.join("ns/mnt")).is_ok_and(|it| namespaces.insert(it))
    };
    let firsts = processes()?.map(|process| process.path()).filter(is_first);
    Ok(firsts
        .flat_map(|process| of_process(&process))
        .flatten()
        .collect())
}

fn of_process(process: &Path) -> io::Result<Vec<MountInfo>> {
    let table = fs::read(process.join("mountinfo"))?;
    let lines = table
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty());
    // Skipping a row could make a mounted device look unused.
    let unreadable = || io::Error::other("a row of the mount table cannot be read");
    lines
        .map(|line| MountInfo::parse(line).ok_or_else(unreadable))
        .collect()
}

/// Where the file system on block device `device` is mounted.
pub fn directories_of(device: u64) -> io::Result<Vec<PathBuf>> {
    let own = all()?.into_iter().filter(|mount| mount.device == device);
    Ok(own.map(|mount| mount.directory).collect())
}

/// True if `/dev` is a devtmpfs, where the kernel itself creates the nodes of new devices.
pub fn has_devtmpfs() -> io::Result<bool> {
    let top = all()?
        .into_iter()
        .rfind(|mount| mount.directory.as_os_str() == "/dev");
    Ok(top.is_some_and(|mount| mount.kind == "devtmpfs"))
}

pub fn is_tmpfs(file_system: &rustix::fs::StatFs) -> bool {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    file_system.f_type == TMPFS_MAGIC
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_may_have_any_bytes_and_the_source_may_be_empty() {
        let line =
            b"36 35 7:1 /a\\040b /mnt/\xff\xc2\xa0\r rw shared:1 future:2 - tmpfs  rw,size=4k";
        let mount = MountInfo::parse(line).unwrap();
        assert_eq!(
            (mount.id, mount.parent, mount.device),
            (36, 35, rustix::fs::makedev(7, 1))
        );
        assert_eq!(mount.root, Path::new("/a b"));
        assert_eq!(
            mount.directory.as_os_str().as_encoded_bytes(),
            b"/mnt/\xff\xc2\xa0\r"
        );
        assert_eq!([mount.kind, mount.options], ["tmpfs", "rw,size=4k"]);
    }
}
