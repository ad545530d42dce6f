//! Gives a block device a stable link in `/dev/disk/by-id`, since its number depends on what else has
//! started.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::daemon::record::Record;

const DIRECTORY: &str = "/dev/disk/by-id";
/// The link's name is this prefix followed by the device's name.
pub const PREFIX: &str = "denseram-";

fn link_and_target(record: &Record) -> (PathBuf, PathBuf) {
    let link = Path::new(DIRECTORY).join(format!("{PREFIX}{}", record.name));
    let node = Path::new(&record.device).file_name().unwrap_or_default();
    (link, Path::new("../..").join(node))
}

pub fn add(record: &Record) -> io::Result<()> {
    let (link, target) = link_and_target(record);
    fs::create_dir_all(DIRECTORY)?;
    let _ = fs::remove_file(&link);
    match symlink(target, link) {
        // A device with the same name in another runtime directory has just taken the link.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

pub fn remove(record: &Record) {
    let (link, target) = link_and_target(record);
    if fs::read_link(&link).is_ok_and(|found| found == target) {
        let _ = fs::remove_file(link);
    }
}
