//! Records what `denseram status` shows about a kept directory's syncs, in a file of the runtime directory.

use std::fs;

use anyhow::Context;
use denseram_linux::runtime_files::RuntimeFiles;
use serde::{Deserialize, Serialize};

const FILE: &str = "synced";
/// How many notes the history keeps. The log has all of them.
const MAX_NOTES: usize = 10;

/// Stored as JSON. Other releases read the file too, so fields may be added, but never renamed or removed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// When the last successful sync began, or when the files were loaded, in seconds since 1970.
    pub last_sync: u64,
    /// The count of successful syncs.
    pub syncs: u64,
    /// The bytes of file data that those syncs have written underneath.
    pub written_bytes: u64,
    /// Why the last sync failed or left entries out. `None` if it did neither.
    pub error: Option<String>,
    /// The latest warnings, oldest first: about conflicts underneath, and about what could not be copied.
    pub notes: Vec<String>,
}

impl History {
    pub fn load(files: &RuntimeFiles) -> anyhow::Result<Self> {
        let path = files.path(FILE);
        let read = || match fs::read(&path)?.as_slice() {
            // Format 1 is a version byte and a postcard tuple.
            [1, rest @ ..] => {
                let (last_sync, syncs, written_bytes, error) = postcard::from_bytes(rest)?;
                anyhow::Ok(Self {
                    last_sync,
                    syncs,
                    written_bytes,
                    error,
                    notes: Vec::new(),
                })
            }
            json => Ok(serde_json::from_slice(json)?),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, files: &RuntimeFiles) -> anyhow::Result<()> {
        let written = files.replace(FILE, &serde_json::to_vec(self)?);
        written.with_context(|| format!("cannot write {}", files.path(FILE).display()))
    }

    /// Appends `notes`, and drops their earlier duplicates and the oldest notes beyond the limit.
    pub fn add_notes(&mut self, notes: Notes) {
        self.notes.retain(|note| !notes.0.contains(note));
        self.notes.extend(notes.0);
        self.notes
            .drain(..self.notes.len().saturating_sub(MAX_NOTES));
    }
}

/// The time in seconds since 1970.
pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

/// One sync's warnings for the user. Each is printed at once, and the first few are kept for the [`History`].
#[derive(Default)]
pub struct Notes(Vec<String>);

impl Notes {
    pub fn add(&mut self, note: String) {
        denseram_linux::warn(&note);
        if self.0.len() < MAX_NOTES {
            self.0.push(note);
        }
    }
}
