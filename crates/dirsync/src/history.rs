//! What `status` says of a kept directory's syncs. It is in the runtime directory.

use std::fs;

use anyhow::Context;
use denseram_linux::runtime_files::RuntimeFiles;
use serde::{Deserialize, Serialize};

const FILE: &str = "synced";
/// The log has them all.
const MOST_NOTES: usize = 10;

/// Other releases read it too, so fields are only ever added.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Seconds since 1970.
    pub last_sync: u64,
    pub syncs: u64,
    pub written_bytes: u64,
    /// Why the last try failed.
    pub error: Option<String>,
    /// The latest things that syncs did about changes underneath, or that they could not carry over.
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

    pub fn add_notes(&mut self, notes: Notes) {
        self.notes.retain(|note| !notes.0.contains(note));
        self.notes.extend(notes.0);
        self.notes
            .drain(..self.notes.len().saturating_sub(MOST_NOTES));
    }
}

/// The time in seconds since 1970.
pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

/// Sentences for the user. Each is printed at once, and the first few are kept.
#[derive(Default)]
pub struct Notes(Vec<String>);

impl Notes {
    pub fn add(&mut self, note: String) {
        denseram_linux::warn(&note);
        if self.0.len() < MOST_NOTES {
            self.0.push(note);
        }
    }
}
