//! The files that the package installs, and that `switch` installs on a machine without the package.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::change::{Change, Content};
use super::disk::Disk;

/// The program that the units run.
pub const PROGRAM: &str = "/usr/bin/denseram";
pub const DEFAULT_CONFIG: &str = include_str!("../../packaging/denseram.toml");

/// Where systemd looks for files. The first takes precedence, and is where `switch` installs them.
const SYSTEMD_HOMES: [&str; 4] = [
    "/etc/systemd",
    "/usr/local/lib/systemd",
    "/usr/lib/systemd",
    "/lib/systemd",
];

macro_rules! systemd_files {
    ($($directory:literal $name:literal $mode:literal,)*) => {
        &[$((
            concat!($directory, "/", $name),
            include_str!(concat!("../../packaging/systemd/", $name)),
            $mode,
        )),*]
    };
}

/// Every file of `packaging/systemd`, as its path within a systemd home, its text and its mode.
pub const SYSTEMD_FILES: &[(&str, &str, u32)] = systemd_files![
    "system" "denseram.service" 0o644,
    "system" "denseram-swap.service" 0o644,
    "system-generators" "denseram-generator" 0o755,
];

const LINKS_TO_PROGRAM: [&str; 2] = ["/usr/sbin/mount.denseram", "/usr/sbin/umount.denseram"];

/// The link that `systemctl enable denseram` makes.
pub const ENABLING_LINK: &str = "/etc/systemd/system/local-fs.target.wants/denseram.service";

/// The file that systemd uses for `path`, such as `system/denseram.service`. `None` if there is none.
pub fn find_in_systemd(disk: &Disk, path: &str) -> Option<PathBuf> {
    let mut places = SYSTEMD_HOMES.iter().map(|home| Path::new(home).join(path));
    places.find(|place| disk.has(place))
}

pub fn is_masked(disk: &Disk, path: &Path) -> bool {
    fs::read_link(disk.at(path)).is_ok_and(|target| target == Path::new("/dev/null"))
}

/// The changes that install whatever is missing. `program` is the running program's file.
pub fn missing(disk: &Disk, program: &Path) -> anyhow::Result<Vec<Change>> {
    let running = fs::read(program).context("cannot read this program's file")?;
    let mut changes = Vec::new();
    match disk.read(PROGRAM)? {
        Some(installed) => ensure!(
            installed == running,
            "the services run {PROGRAM}, which is not this program; install this one there, or run that one"
        ),
        None => changes.push(Change {
            path: PROGRAM.into(),
            content: Content::program(&running),
        }),
    }
    let links = LINKS_TO_PROGRAM.iter().filter(|link| !disk.has(link));
    changes.extend(links.map(|link| Change::link(link, PROGRAM)));
    for &(path, text, mode) in SYSTEMD_FILES {
        match find_in_systemd(disk, path) {
            Some(found) => ensure!(
                !is_masked(disk, &found),
                "{} is masked; delete that link first",
                found.display()
            ),
            None => {
                let path = Path::new(SYSTEMD_HOMES[0]).join(path);
                changes.push(Change::new_file(path, text, mode));
            }
        }
    }
    Ok(changes)
}

/// The change that enables the service, once [`missing`] has been installed.
pub fn enabling(disk: &Disk) -> Change {
    const UNIT: &str = "system/denseram.service";
    let unit =
        find_in_systemd(disk, UNIT).unwrap_or_else(|| Path::new(SYSTEMD_HOMES[0]).join(UNIT));
    Change::link(ENABLING_LINK, unit)
}
