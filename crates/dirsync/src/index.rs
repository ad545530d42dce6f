//! The tree as it was last synced. It is in the runtime directory, and ends with the device.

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

/// The first byte of the file. A later release reads it after an upgrade.
const VERSION: u8 = 2;
pub const FILE: &str = "index";
/// The index of a sync that is not yet committed.
const NEXT_FILE: &str = "next";

/// A name in a directory. `parent` is that directory's inode in RAM.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    pub parent: u32,
    pub name: OsString,
}

/// An inode in RAM, and so its copy. A file's row has its [`Contents`] as the tail.
#[derive(Clone, Serialize, Deserialize)]
pub struct Synced {
    pub shape: Shape,
    /// The top has none.
    pub links: Vec<Link>,
    /// Whether it is only a mount point, for what stays underneath.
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
    /// For the hashes. It is random, so that nobody can prepare two blocks with the same one.
    pub seed: u64,
    pub table: Table<Synced>,
    /// Every directory but the top.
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

    /// Starts the index that [`promote`](Self::promote) makes the current one.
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

    /// Ends a sync: its index counts if the sync `is_committed`. It may have been ended already.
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

    pub fn contents(&self, row: &Row<Synced>) -> anyhow::Result<Contents> {
        Contents::decode(&self.table.tail(row)?)
    }

    /// Where a directory's copy is.
    pub fn link_of(&self, directory: u32) -> Option<&Link> {
        self.directories.get(&directory).map(|(_, link)| link)
    }

    pub fn path_of(&self, link: &Link) -> OsString {
        path_of(link, |directory| self.link_of(directory))
    }
}

/// A link, and those of the directories above it. The last one's parent is the top, unless the tree is broken.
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

pub fn path_of<'a>(link: &'a Link, link_of: impl Fn(u32) -> Option<&'a Link>) -> OsString {
    let names = Vec::from_iter(ancestry(link, link_of).map(|link| &link.name));
    PathBuf::from_iter(names.into_iter().rev()).into()
}
