//! Says which processes an estimate of memory covers.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// Some processes with their descendants, and some cgroups with theirs. With neither, it means all processes.
#[derive(Default)]
pub struct Processes {
    pub ancestors: Vec<u32>,
    /// Each is a directory under `/sys/fs/cgroup`, with or without that prefix.
    pub cgroups: Vec<PathBuf>,
}

impl Processes {
    pub fn is_everything(&self) -> bool {
        self.ancestors.is_empty() && self.cgroups.is_empty()
    }

    /// The process IDs, without our own.
    pub fn ids(&self) -> Result<BTreeSet<u32>> {
        let names = fs::read_dir("/proc")
            .context("cannot list /proc")?
            .flatten();
        let mut ids =
            BTreeSet::from_iter(names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
        if !self.is_everything() {
            let ancestors = self
                .ancestors
                .iter()
                .map(|&id| process_of(id))
                .collect::<Result<BTreeSet<_>>>()?;
            ids.retain(|&id| lineage(id).any(|id| ancestors.contains(&id)));
        }
        for cgroup in &self.cgroups {
            let within = cgroup
                .strip_prefix(CGROUP_ROOT)
                .or(cgroup.strip_prefix("/"));
            let directory = Path::new(CGROUP_ROOT).join(within.unwrap_or(cgroup));
            ensure!(
                directory.join("cgroup.procs").exists(),
                "there is no cgroup {}; `systemctl show -P ControlGroup UNIT` prints a unit's cgroup",
                directory.display()
            );
            add_members(&directory, &mut ids);
        }
        ids.remove(&std::process::id());
        Ok(ids)
    }
}

/// A number from `/proc/PID/stat`. The fields are counted from 0, starting after the command's name.
pub fn stat_field(pid: u32, index: usize) -> Option<u64> {
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .rsplit_once(") ")?
        .1
        .split(' ')
        .nth(index)?
        .parse()
        .ok()
}

/// Process `id`, its parent, and so on.
fn lineage(id: u32) -> impl Iterator<Item = u32> {
    const PARENT: usize = 1;
    std::iter::successors(Some(id), |&id| stat_field(id, PARENT)?.try_into().ok())
}

/// The process that has the thread `id`.
fn process_of(id: u32) -> Result<u32> {
    let status = fs::read(format!("/proc/{id}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let leader = status.lines().find_map(|line| line.strip_prefix("Tgid:"));
    Ok(leader
        .with_context(|| format!("there is no process {id}"))?
        .trim()
        .parse()?)
}

/// Adds the processes of a cgroup and of those below it. A cgroup that has just been removed has none.
fn add_members(directory: &Path, ids: &mut BTreeSet<u32>) {
    let members = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    ids.extend(members.lines().filter_map(|line| line.parse::<u32>().ok()));
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_members(&entry.path(), ids);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_the_processes_of_those_below_it() {
        let (root, mut ids) = (tempfile::tempdir().unwrap(), BTreeSet::new());
        for (cgroup, members) in [("a", "7\n9\n"), ("a/b/c", "12\n"), ("other", "5\n")] {
            fs::create_dir_all(root.path().join(cgroup)).unwrap();
            fs::write(root.path().join(cgroup).join("cgroup.procs"), members).unwrap();
        }
        add_members(&root.path().join("a"), &mut ids);
        assert_eq!(ids, [7, 9, 12].into());
    }
}
