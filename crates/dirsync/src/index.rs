//! The index, which describes the directory tree as it was at the last sync.
//!
//! The index has one *row* for each inode in RAM. The row lists the inode's *links* (its names), which also
//! say where its *copy* is in the directory underneath. A regular file's row has a *tail* with the hashes of
//! the file's blocks.
//!
//! The index is a file in the runtime directory, and is deleted with the device. Each sync writes a complete
//! new index, which replaces the old one at the commit.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use denseram_linux::inode_table::{Inode, ROOT_INODE};
use denseram_linux::runtime_files::RuntimeFiles;
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::inode::{Shape, Template};
use super::table::{Row, Table};

/// The format's version, which is the file's first byte. After an upgrade, a later release reads this file.
const VERSION: u8 = 2;
/// The name of the current index among the device's runtime files.
pub const FILE: &str = "index";
/// The name of the index of a sync that is not yet committed.
const NEXT_FILE: &str = "next";

/// One name of an inode. A file with hard links has several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    /// The inode number in RAM of the directory that holds the name.
    pub parent: u32,
    pub name: OsString,
}

/// What the index records about one inode, which is also true of its copy. For a regular file, the row's tail
/// is its encoded [`Contents`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Synced {
    pub shape: Shape,
    /// All names of the inode. Empty for the top directory.
    pub links: Vec<Link>,
    /// True if the inode is only the mount point of a pass-through path. Such a path is never synced.
    pub is_passed: bool,
}

impl Synced {
    /// The row of the top directory.
    pub fn top() -> Self {
        Self {
            shape: Template::DIRECTORY.shape(),
            links: Vec::new(),
            is_passed: false,
        }
    }
}

pub struct Index {
    /// The seed for hashing blocks and names. It is random, so that nobody can prepare two blocks with the
    /// same hash.
    pub seed: u64,
    pub table: Table<Synced>,
    /// The inode and name of every directory except the top, by inode number. Paths are built from this map.
    pub directories: BTreeMap<u32, (Inode, Link)>,
}

impl Index {
    pub fn open(files: &RuntimeFiles) -> anyhow::Result<Self> {
        let path = files.path(FILE);
        let read = || {
            let (mut file, mut head) =
                (File::options().read(true).write(true).open(&path)?, [0; 9]);
            file.read_exact(&mut head)?;
            let [version, seed @ ..] = head;
            ensure!(
                version == VERSION,
                "it has format {version}, and this denseram reads only formats up to {VERSION}"
            );
            let (table, mut directories) = (Table::<Synced>::open(file)?, BTreeMap::new());
            for row in table.rows() {
                let Row {
                    inode, mut value, ..
                } = row?;
                let link = value.links.pop().filter(|_| value.shape.is_directory());
                directories.extend(link.map(|link| (inode.number, (inode, link))));
            }
            Ok(Self {
                seed: u64::from_le_bytes(seed),
                table,
                directories,
            })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Creates an empty index for the current sync to fill. [`promote`](Self::promote) makes it the current
    /// index.
    pub fn next(files: &RuntimeFiles, seed: u64) -> anyhow::Result<Table<Synced>> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600);
        let make = || {
            let mut file = options.open(files.path(NEXT_FILE))?;
            file.write_all(&[&[VERSION][..], &seed.to_le_bytes()].concat())?;
            Table::open(file)
        };
        make().context("cannot write to the runtime directory")
    }

    /// Makes the next index the current one if the sync `is_committed`, and otherwise deletes the next index.
    /// This is safe to repeat.
    pub fn promote(files: &RuntimeFiles, is_committed: bool) -> io::Result<()> {
        let outcome = match is_committed {
            true => fs::rename(files.path(NEXT_FILE), files.path(FILE)),
            false => fs::remove_file(files.path(NEXT_FILE)),
        };
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// The length and block hashes of a regular file's copy.
    pub fn contents(&self, row: &Row<Synced>) -> anyhow::Result<Contents> {
        Contents::decode(&self.table.tail(row)?)
    }

    /// A directory's name and parent at the last sync. `None` for the top, and for an inode that was no
    /// directory.
    pub fn link_of(&self, directory: u32) -> Option<&Link> {
        self.directories.get(&directory).map(|(_, link)| link)
    }

    /// The path of `link` at the last sync, relative to the top.
    pub fn path_of(&self, link: &Link) -> OsString {
        path_of(link, |directory| self.link_of(directory))
    }
}

/// Yields `link`, and then the link of each directory above it. The last link's parent is the top, unless
/// `link_of` does not know some directory on the way.
pub fn ancestry<'a>(
    link: &'a Link,
    link_of: impl Fn(u32) -> Option<&'a Link>,
) -> impl Iterator<Item = &'a Link> {
    std::iter::successors(Some(link), move |link| {
        (link.parent != ROOT_INODE)
            .then(|| link_of(link.parent))
            .flatten()
    })
}

/// The path of `link` relative to the top, in the tree whose directories `link_of` describes.
pub fn path_of<'a>(link: &'a Link, link_of: impl Fn(u32) -> Option<&'a Link>) -> OsString {
    let names = Vec::from_iter(ancestry(link, link_of).map(|link| &link.name));
    PathBuf::from_iter(names.into_iter().rev()).into()
}
