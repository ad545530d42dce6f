//! Reads the cgroup file system, and moves processes between cgroups.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::mounts;

/// Where cgroup v2 is mounted. Fails if cgroup v1 has the memory or freezer controller, since those are the
/// controllers that can kill, limit or freeze a process.
pub fn root() -> io::Result<PathBuf> {
    let in_v1 = |(controllers, _): &(String, String)| {
        controllers
            .split(',')
            .any(|name| ["memory", "freezer"].contains(&name))
    };
    if memberships("self").iter().any(in_v1) {
        return Err(io::Error::other("this machine uses cgroup v1"));
    }
    let mount = mounts::all()?
        .into_iter()
        .find(|mount| mount.kind == "cgroup2" && mount.is_whole());
    mount
        .map(|mount| mount.directory)
        .ok_or_else(|| io::Error::other("cgroup2 is not mounted"))
}

/// A process's (controllers, path) in each cgroup hierarchy. For cgroup v2 the controllers are empty.
/// `process` is a pid or "self".
pub fn memberships(process: &str) -> Vec<(String, String)> {
    let table = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers.into(), path.into()))
    };
    table.lines().filter_map(parse).collect()
}

/// A process's cgroup v2 path. `None` if the process has ended, or there is no cgroup v2.
pub fn path_of(process: &str) -> Option<String> {
    let unified = memberships(process)
        .into_iter()
        .find(|(controllers, _)| controllers.is_empty());
    unified.map(|(_, path)| path)
}

/// Moves this process, with all its threads, into the cgroup at `directory`.
pub fn join(directory: &Path) -> io::Result<()> {
    admit(directory, 0)
}

/// Moves this process to the root cgroup, which nothing kills, limits or freezes.
pub fn join_root() -> io::Result<()> {
    join(&root()?)
}

/// Moves process `pid`, with all its threads, into the cgroup at `directory`.
pub fn admit(directory: &Path, pid: u32) -> io::Result<()> {
    fs::write(directory.join("cgroup.procs"), pid.to_string())
}

/// Removes a cgroup that has no other process left. If this process is inside, it moves to the parent first.
pub fn leave_and_remove(directory: &Path) -> io::Result<()> {
    let is_inside =
        path_of("self").is_some_and(|path| Path::new(&path).file_name() == directory.file_name());
    if let (true, Some(parent)) = (is_inside, directory.parent()) {
        join(parent)?;
    }
    fs::remove_dir(directory)
}

/// Reads a cgroup file that holds one number. `None` if the file cannot be read, or says "max".
pub fn read_number(directory: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(directory.join(file))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// The named values from `memory.stat`. A missing value is 0.
pub fn memory_stat<const N: usize>(directory: &Path, names: [&str; N]) -> [u64; N] {
    let text = fs::read_to_string(directory.join("memory.stat")).unwrap_or_default();
    let figure = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    };
    names.map(|name| figure(name).unwrap_or(0))
}

/// The directory of a cgroup that is named as systemd names it, or by its full path.
pub fn directory_of(name: &Path) -> PathBuf {
    let usual = Path::new("/sys/fs/cgroup");
    if name.starts_with(usual) {
        return name.into();
    }
    // With cgroup v1, systemd has a hierarchy of its own.
    let root = Some(usual.join("systemd"))
        .filter(|own| own.exists() && !usual.join("cgroup.procs").exists());
    root.unwrap_or(usual.into())
        .join(name.strip_prefix("/").unwrap_or(name))
}

/// The processes of `top` and of every cgroup below it. A cgroup that has just been removed has none.
pub fn processes_under(top: &Path) -> Vec<u32> {
    let lists = descendants(top)
        .into_iter()
        .filter_map(|cgroup| fs::read_to_string(cgroup.join("cgroup.procs")).ok());
    String::from_iter(lists)
        .lines()
        .flat_map(str::parse)
        .collect()
}

/// `top` and every cgroup below it.
pub fn descendants(top: &Path) -> Vec<PathBuf> {
    let mut all = vec![top.to_path_buf()];
    let mut next = 0;
    while let Some(directory) = all.get(next) {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        all.extend(below.map(|entry| entry.path()));
        next += 1;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_the_processes_of_those_below_it() {
        let root = tempfile::tempdir().unwrap();
        for (cgroup, members) in [("a", "7\n9\n"), ("a/b/c", "12\n"), ("other", "5\n")] {
            fs::create_dir_all(root.path().join(cgroup)).unwrap();
            fs::write(root.path().join(cgroup).join("cgroup.procs"), members).unwrap();
        }
        assert_eq!(processes_under(&root.path().join("a")), [7, 9, 12]);
    }
}
