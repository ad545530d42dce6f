//! What is known of the last sync. It is in the runtime directory, and ends with the device.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::tree::{Id, Node, Time};
use crate::daemon::registry::Entry;

/// The first byte of both files. A later release reads them after an upgrade.
const VERSION: u8 = 1;

/// Each inode in RAM as it was last synced.
#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// For the hashes. It is random, so that nobody can prepare two blocks with the same one.
    pub seed: u64,
    pub inodes: BTreeMap<Id, Synced>,
}

#[derive(Serialize, Deserialize)]
pub struct Synced {
    /// The ctime in RAM. Any later change makes it differ.
    pub changed: Time,
    /// The inode underneath, and its ctime when it held `contents`.
    pub copy: Id,
    pub copy_changed: Time,
    pub contents: Contents,
}

/// The little that `status` needs.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    /// Seconds since 1970.
    pub last_sync: u64,
    pub syncs: u64,
    pub written_bytes: u64,
    /// Why the last try failed.
    pub error: Option<String>,
    /// Whether a sync may have been committed that the index does not show.
    pub is_ahead_of_index: bool,
}

impl Index {
    pub fn load(entry: &Entry) -> anyhow::Result<Self> {
        load(entry, "index")
    }

    pub fn save(&self, entry: &Entry) -> anyhow::Result<()> {
        save(entry, "index", self)
    }

    pub fn has(&self, node: &Node) -> bool {
        let synced = self.inodes.get(&node.id);
        synced.is_some_and(|synced| synced.changed == node.changed)
    }

    /// The inodes underneath that are copies.
    pub fn copies(&self) -> BTreeSet<Id> {
        self.inodes.values().map(|synced| synced.copy).collect()
    }
}

impl History {
    pub fn load(entry: &Entry) -> anyhow::Result<Self> {
        load(entry, "synced")
    }

    pub fn save(&self, entry: &Entry) -> anyhow::Result<()> {
        save(entry, "synced", self)
    }
}

fn load<T: DeserializeOwned>(entry: &Entry, extension: &str) -> anyhow::Result<T> {
    let path = entry.path(extension);
    let read = || {
        let bytes = fs::read(&path)?;
        let (version, value) = postcard::take_from_bytes::<u8>(&bytes)?;
        ensure!(
            version == VERSION,
            "it has format {version}, and this denseram reads only format {VERSION}"
        );
        Ok(postcard::from_bytes(value)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn save(entry: &Entry, extension: &str, value: &impl Serialize) -> anyhow::Result<()> {
    let (new, path) = (entry.path("new"), entry.path(extension));
    let _ = fs::remove_file(&new);
    let write = || {
        let mut file = entry.create("new")?;
        file.write_all(&postcard::to_allocvec(&(VERSION, value))?)?;
        anyhow::Ok(fs::rename(&new, &path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
