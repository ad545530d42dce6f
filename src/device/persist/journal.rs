//! The journal in the directory underneath, which makes a sync all or nothing.
//!
//! Before the commit, a sync only makes files beside the journal, lengthens files and sets
//! attributes; an undo record comes first. All else is in the commit record, whose steps can be
//! repeated. So appended and new data is written once, and only overwritten data twice.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::contents::Edit;
use super::inode::Attributes;
use super::tree::{JOURNAL_DIRECTORY, Root, is_absent, join, names_in, reopen};

const MAGIC: u64 = u64::from_le_bytes(*b"DRAMSYNC");
const VERSION: u64 = 1;
/// The magic, the version, the sync's number, and the length and hash of what follows.
const HEADER_BYTES: usize = 5 * size_of::<u64>();
/// Each record starts a block, so that a torn write cannot harm the one before.
const BLOCK: usize = 4096;
/// The file keeps this size, so that a small record needs no space and changes no metadata.
const USUAL_BYTES: usize = 4 * BLOCK;
const LOG: &str = "journal";
/// Holds the data of a commit's [`Patch`]es.
const PATCHES: &str = "patches";

#[derive(Serialize, Deserialize)]
pub enum Record {
    Undo(Vec<Undo>),
    Commit(Commit),
}

/// How an inode was before the sync.
#[derive(Serialize, Deserialize)]
pub struct Undo {
    pub path: OsString,
    /// For a plain file.
    pub size: Option<u64>,
    pub attributes: Attributes,
}

/// What is left to do, in this order.
#[derive(Default, Serialize, Deserialize)]
pub struct Commit {
    /// Paths, and whether each is a directory. None is of that kind afterwards.
    pub removals: Vec<(OsString, bool)>,
    /// From beside the journal, into the tree.
    pub renames: Vec<(OsString, OsString)>,
    pub patches: Vec<Patch>,
    pub attributes: Vec<(OsString, Attributes)>,
}

/// The changes to a file's old bytes.
#[derive(Serialize, Deserialize)]
pub struct Patch {
    pub path: OsString,
    /// Each range, and where its data is in [`PATCHES`]. Without that it becomes a hole.
    pub edits: Vec<(Range<u64>, Option<u64>)>,
    pub size: u64,
}

pub struct Journal<'a> {
    root: &'a Root,
    log: File,
    number: u64,
    end: u64,
    patches: Option<File>,
}

impl<'a> Journal<'a> {
    /// Opens the journal, which is made if need be, and settles the sync that it has, if any.
    pub fn open(root: &'a Root) -> anyhow::Result<Self> {
        let made = keeping_times(root, || fs::mkdirat(&root.0, JOURNAL_DIRECTORY, Mode::RWXU));
        let directory = match made {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => root.open(JOURNAL_DIRECTORY.as_ref(), OFlags::DIRECTORY),
        };
        let directory = directory.with_context(|| format!("cannot make {JOURNAL_DIRECTORY}"))?;
        let facts = fs::fstat(&directory)?;
        ensure!(
            facts.st_uid == rustix::process::geteuid().as_raw() && facts.st_mode & 0o077 == 0,
            "{JOURNAL_DIRECTORY} is not private to root, so it cannot be trusted. Delete it; or if \
             this file system has no owners and modes, choose another"
        );
        let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NOATIME;
        let log = fs::openat(
            &directory,
            LOG,
            flags | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        );
        let log = File::from(log.context("cannot open the journal")?);
        log.lock()?;
        let mut journal = Self {
            root,
            log,
            number: 0,
            end: 0,
            patches: None,
        };
        if journal.log.metadata()?.len() == 0 {
            let made = journal.log.write_all_at(&[0; USUAL_BYTES], 0);
            made.and_then(|()| journal.log.sync_all())
                .and_then(|()| Ok(fs::fsync(directory).and(fs::fsync(&root.0))?))
                .context("cannot make the journal")?;
        }
        journal.settle().with_context(|| {
            format!(
                "an interrupted sync cannot be settled. Mend the cause; or to take the files as \
                 they are, delete {JOURNAL_DIRECTORY}"
            )
        })?;
        Ok(journal)
    }

    pub fn exists(root: &Root) -> bool {
        root.find(JOURNAL_DIRECTORY.as_ref()).is_ok()
    }

    /// The path of a file beside the journal.
    pub fn beside(name: impl ToString) -> OsString {
        join(JOURNAL_DIRECTORY.as_ref(), name.to_string())
    }

    /// Returns once the record is on the disk.
    pub fn write(&mut self, record: &Record) -> anyhow::Result<()> {
        let body = postcard::to_allocvec(record)?;
        let hash = xxh3_64_with_seed(&body, self.number);
        let header = [MAGIC, VERSION, self.number, body.len() as u64, hash];
        let mut bytes = [header.map(u64::to_le_bytes).as_flattened(), &body].concat();
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let written = self.log.write_all_at(&bytes, self.end);
        self.end += bytes.len() as u64;
        written
            .and_then(|()| self.log.sync_data())
            .context("cannot write the journal")
    }

    /// Keeps data for a [`Patch`], and returns where.
    pub fn keep(&mut self, data: &[u8]) -> io::Result<u64> {
        let file = match &mut self.patches {
            Some(file) => file,
            none => {
                let path = Self::beside(PATCHES);
                let ((directory, name), flags) = (self.root.parent(&path)?, OFlags::CLOEXEC);
                let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY;
                none.insert(fs::openat(directory, name, flags, Mode::RUSR)?.into())
            }
        };
        let offset = file.stream_position()?;
        io::Write::write_all(file, data).map(|()| offset)
    }

    /// Finishes a sync that has its commit record, and undoes one that has not.
    pub fn settle(&mut self) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        self.log.rewind()?;
        self.log.read_to_end(&mut bytes)?;
        let (records, length) = parse(&bytes)?;
        if !records.is_empty() {
            // Whoever wrote the last record may have died, or failed, before it reached the disk.
            self.log.write_all_at(&bytes[..length], 0)?;
            self.log.sync_data()?;
            if let Some(Record::Commit(commit)) = records.last() {
                return self.finish(commit);
            }
            for record in &records {
                if let Record::Undo(entries) = record {
                    entries.iter().try_for_each(|undo| undo.apply(self.root))?;
                }
            }
            flush(self.root)?;
        }
        self.end = length as u64;
        self.clear()
    }

    /// Carries out a commit whose record is on the disk.
    pub fn finish(&mut self, commit: &Commit) -> anyhow::Result<()> {
        commit.apply(self.root)?;
        flush(self.root)?;
        self.end = self.end.max(1);
        self.clear()
    }

    /// Ends the sync as it stands. The files beside the journal go last, since a commit needs them.
    pub fn clear(&mut self) -> anyhow::Result<()> {
        if self.end > 0 {
            let cleared = self.log.write_all_at(&[0; BLOCK], 0);
            cleared
                .and_then(|()| self.log.sync_data())
                .context("cannot write the journal")?;
        }
        if self.log.metadata()?.len() > USUAL_BYTES as u64 {
            self.log.set_len(USUAL_BYTES as u64)?;
        }
        (self.number, self.end, self.patches) = (fastrand::u64(..), 0, None);
        let flags = OFlags::DIRECTORY | OFlags::NOATIME;
        let directory = self.root.open(JOURNAL_DIRECTORY.as_ref(), flags)?;
        for name in names_in(&directory)?.iter().filter(|&name| name != LOG) {
            match fs::unlinkat(&directory, name, AtFlags::empty()) {
                Err(Errno::ISDIR) => fs::unlinkat(&directory, name, AtFlags::REMOVEDIR),
                unlinked => unlinked,
            }?;
        }
        Ok(())
    }

    /// Leaves nothing but the user's files.
    pub fn delete(self) -> anyhow::Result<()> {
        let root = self.root;
        fs::unlinkat(&root.0, Self::beside(LOG), AtFlags::empty())?;
        drop(self);
        let remove = || fs::unlinkat(&root.0, JOURNAL_DIRECTORY, AtFlags::REMOVEDIR);
        Ok(keeping_times(root, remove)?)
    }
}

/// Writes out the whole file system. That is one commit of its journal, and not one for each file.
pub fn flush(root: &Root) -> anyhow::Result<()> {
    fs::syncfs(&root.0).context("the disk underneath gave an error")
}

fn keeping_times(root: &Root, change: impl Fn() -> rustix::io::Result<()>) -> io::Result<()> {
    let before = Attributes::of(&root.0)?;
    change()?;
    before.apply(&root.0)
}

/// The whole records of one sync at the start of `bytes`, and their length.
fn parse(bytes: &[u8]) -> anyhow::Result<(Vec<Record>, usize)> {
    let (mut records, mut length, mut first_number) = (Vec::new(), 0, None);
    while let Some((header, rest)) = bytes[length..].split_at_checked(HEADER_BYTES) {
        let words = header.as_chunks().0;
        let [magic, version, number, size, hash] =
            std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        if magic != MAGIC || *first_number.get_or_insert(number) != number {
            break;
        }
        ensure!(
            version == VERSION,
            "the journal has format {version}, and this denseram reads only format {VERSION}"
        );
        let body = usize::try_from(size).ok().and_then(|size| rest.get(..size));
        let Some(body) = body.filter(|body| xxh3_64_with_seed(body, number) == hash) else {
            break;
        };
        records.push(postcard::from_bytes(body)?);
        length += (HEADER_BYTES + body.len()).next_multiple_of(BLOCK);
        length = length.min(bytes.len());
    }
    Ok((records, length))
}

impl Undo {
    fn apply(&self, root: &Root) -> anyhow::Result<()> {
        let restore = || {
            let found = match root.find(&self.path) {
                Err(error) if is_absent(&error) => return Ok(()),
                found => found?,
            };
            if let Some(size) = self.size
                && fs::fstat(&found)?.st_size as u64 > size
            {
                reopen(&found, OFlags::WRONLY)?.set_len(size)?;
            }
            self.attributes.apply(&found)
        };
        restore().with_context(|| format!("cannot restore {:?}", self.path))
    }
}

impl Commit {
    pub fn is_empty(&self) -> bool {
        self.removals.is_empty() && self.renames.is_empty() && self.patches.is_empty()
    }

    fn apply(&self, root: &Root) -> anyhow::Result<()> {
        for (path, is_directory) in &self.removals {
            remove(root, path, *is_directory).with_context(|| format!("cannot delete {path:?}"))?;
        }
        for (staged, path) in &self.renames {
            rename(root, staged, path).with_context(|| format!("cannot make {path:?}"))?;
        }
        for patch in &self.patches {
            let applied = patch.apply(root);
            applied.with_context(|| format!("cannot write {:?}", patch.path))?;
        }
        for (path, attributes) in &self.attributes {
            let applied = root.find(path).and_then(|found| attributes.apply(&found));
            applied.with_context(|| format!("cannot set the attributes of {path:?}"))?;
        }
        Ok(())
    }
}

/// What is absent, or of the other kind, was removed by an earlier try.
fn remove(root: &Root, path: &OsStr, is_directory: bool) -> io::Result<()> {
    let flags = match is_directory {
        true => AtFlags::REMOVEDIR,
        false => AtFlags::empty(),
    };
    let unlink = |(parent, name)| Ok(fs::unlinkat(parent, name, flags)?);
    match root.parent(path).and_then(unlink) {
        Err(error) if is_absent(&error) || error.kind() == io::ErrorKind::IsADirectory => Ok(()),
        removed => removed,
    }
}

fn rename(root: &Root, staged: &OsStr, path: &OsStr) -> io::Result<()> {
    let ((from, old_name), (to, new_name)) = (root.parent(staged)?, root.parent(path)?);
    match fs::renameat(from, old_name, to, new_name) {
        // An earlier try has moved it.
        Err(Errno::NOENT) => Ok(()),
        renamed => Ok(renamed?),
    }
}

impl Patch {
    fn apply(&self, root: &Root) -> io::Result<()> {
        let file = root.file(&self.path, OFlags::WRONLY)?;
        let patches = (self.edits.iter().any(|(_, source)| source.is_some()))
            .then(|| root.file(&Journal::beside(PATCHES), OFlags::RDONLY))
            .transpose()?;
        for (range, source) in self.edits.iter().cloned() {
            let read = |(patches, offset): (&File, u64)| {
                let mut data = vec![0; (range.end - range.start) as usize];
                patches.read_exact_at(&mut data, offset).map(|()| data)
            };
            let data = patches.as_ref().zip(source).map(read).transpose()?;
            Edit { range, data }.apply(&file)?;
        }
        file.set_len(self.size)
    }
}
