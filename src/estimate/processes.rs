//! Says which processes an estimate of memory covers.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use denseram_linux::cgroup;
use denseram_linux::process::stat_field;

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
        for name in &self.cgroups {
            let directory = cgroup::directory_of(name);
            ensure!(
                directory.join("cgroup.procs").exists(),
                "there is no cgroup {}; `systemctl show -P ControlGroup UNIT` prints a unit's cgroup",
                directory.display()
            );
            ids.extend(cgroup::processes_under(&directory));
        }
        ids.remove(&std::process::id());
        Ok(ids)
    }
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
