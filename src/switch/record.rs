//! The record of a switch, from which it is finished or undone. `docs/internals/formats.md` describes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::disk::Disk;

pub const PATH: &str = "/etc/denseram.switch/record.json";
pub const FORMAT: u64 = 1;

/// It is written before any other file, never changes, and is deleted last.
#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub format: u64,
    /// The names of the old tools.
    pub tools: Vec<String>,
    /// In the order in which they are made. The gates come before the link that enables denseram.
    pub changes: Vec<Change>,
    /// The directories that the changes create, outermost first.
    pub directories: Vec<PathBuf>,
    /// The old tools' units that provide only swap, and so can be stopped and started without a reboot.
    pub swap_units: Vec<String>,
    /// The old tools' swap areas that were on.
    pub swap_areas: Vec<PathBuf>,
    /// The backing files that denseram creates when it starts.
    pub backing_files: Vec<PathBuf>,
    /// The directories that denseram takes over.
    #[serde(default)]
    pub mount_points: Vec<PathBuf>,
}

impl Record {
    /// `None` if the machine has not switched.
    pub fn load(disk: &Disk) -> anyhow::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let Some(json) = disk.read(PATH)? else {
            return Ok(None);
        };
        let damaged = || {
            let mark = super::gates::MARK;
            format!("{PATH} is damaged; to go back to the old set-up, delete {mark} and reboot")
        };
        let Version { format } = serde_json::from_slice(&json).with_context(damaged)?;
        ensure!(
            format == FORMAT,
            "{PATH} has format {format}, and this release reads only {FORMAT}; use the release that wrote it"
        );
        serde_json::from_slice(&json).with_context(damaged)
    }

    pub(super) fn save(&self, disk: &Disk) -> anyhow::Result<()> {
        disk.write(PATH.as_ref(), &serde_json::to_vec_pretty(self)?, 0o644)
    }

    pub(super) fn delete(disk: &Disk) -> anyhow::Result<()> {
        let path = Path::new(PATH);
        disk.remove_draft(path)?;
        disk.remove(path)?;
        path.parent().inspect(|it| disk.remove_if_empty(it));
        Ok(())
    }
}
