//! One change to one file, which can be taken back.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::disk::Disk;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Change {
    pub path: PathBuf,
    #[serde(flatten)]
    pub content: Content,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Content {
    /// A whole file. `old` is the text that it replaces.
    File {
        text: String,
        mode: u32,
        old: Option<String>,
    },
    Link {
        target: PathBuf,
    },
    /// A copy of the running program.
    Program {
        xxh3: String,
    },
    /// Text at the end of another tool's file.
    Appended {
        text: String,
    },
}

impl Content {
    pub fn program(bytes: &[u8]) -> Self {
        let xxh3 = format!("{:016x}", xxh3_64(bytes));
        Self::Program { xxh3 }
    }
}

impl Change {
    pub fn new_file(path: impl Into<PathBuf>, text: impl Into<String>, mode: u32) -> Self {
        let (path, text, old) = (path.into(), text.into(), None);
        let content = Content::File { text, mode, old };
        Self { path, content }
    }

    pub fn link(path: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        let (path, target) = (path.into(), target.into());
        let content = Content::Link { target };
        Self { path, content }
    }

    /// Makes the change. `program` is the running program's file.
    pub fn apply(&self, disk: &Disk, program: &Path) -> anyhow::Result<()> {
        let (path, shown) = (&self.path, self.path.display());
        // The user may have taken a long time to answer.
        ensure!(
            self.is_undone(disk)?,
            "{shown} has changed since the plan was made"
        );
        match &self.content {
            Content::File { text, mode, .. } => disk.write(path, text.as_bytes(), *mode),
            Content::Link { target } => disk.link(path, target),
            Content::Program { .. } => disk.write(path, &fs::read(program)?, 0o755),
            Content::Appended { text } => {
                let old = disk
                    .read(path)?
                    .with_context(|| format!("{shown} is gone"))?;
                disk.write(path, &[&old, text.as_bytes()].concat(), 0o644)
            }
        }
    }

    /// Takes the change back, if it was made. Returns false, and leaves the file alone, if someone else has
    /// changed it since.
    pub fn revert(&self, disk: &Disk) -> anyhow::Result<bool> {
        let path = &self.path;
        disk.remove_draft(path)?;
        if !disk.has(path) || self.is_undone(disk)? {
            return Ok(true);
        }
        let now = || anyhow::Ok(disk.read(path)?.unwrap_or_default());
        match &self.content {
            Content::File { text, mode, old } if now()? == text.as_bytes() => match old {
                Some(old) => disk.write(path, old.as_bytes(), *mode)?,
                None => disk.remove(path)?,
            },
            Content::Link { target }
                if fs::read_link(disk.at(path)).is_ok_and(|it| it == *target) =>
            {
                disk.remove(path)?
            }
            Content::Program { .. } if Content::program(&now()?) == self.content => {
                disk.remove(path)?
            }
            Content::Appended { text } => {
                let now = now()?;
                if let Some(start) = find(&now, text) {
                    let (before, after) = (&now[..start], &now[start + text.len()..]);
                    // The text starts with a line break, which the lines on both sides may now rely on.
                    let is_joined = !before.ends_with(b"\n") && !after.is_empty();
                    let gap: &[u8] = if is_joined { b"\n" } else { b"" };
                    disk.write(path, &[before, gap, after].concat(), 0o644)?;
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn is_undone(&self, disk: &Disk) -> anyhow::Result<bool> {
        let now = || anyhow::Ok(disk.read(&self.path)?.unwrap_or_default());
        Ok(match &self.content {
            Content::File { old: Some(old), .. } => now()? == old.as_bytes(),
            Content::Appended { text } => find(&now()?, text).is_none(),
            _ => !disk.has(&self.path),
        })
    }
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    (0..bytes.len()).find(|&start| bytes[start..].starts_with(text.as_bytes()))
}
