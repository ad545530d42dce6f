//! The journal, which makes a sync all or nothing.
//!
//! The journal's directory is `.denseram-sync`, at the top of the directory underneath. It holds:
//!
//! - The log, which has the [`Step`]s of one sync in checksummed *records*. The sync counts once the log has
//!   [`Step::Commit`].
//! - The data of *patches*, which are the overwrites that wait for the commit.
//! - The *slots*, which are temporary names for entries on their way into or out of the tree.
//!
//! To *settle* a sync is to finish it if it was committed, and to undo it otherwise. Either way, the log is
//! then cleared and the slots are deleted.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, bail, ensure};
use denseram_linux::runtime_files::RuntimeFiles;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::format_1;
use super::history::Notes;
use super::index::Index;
use super::inode::Attributes;
use super::steps::{PATCHES, Replay, Step};
use super::tree::{JOURNAL_DIRECTORY, Root, join, names_in, remove_all};
use super::underneath::Disk;

const MAGIC: u64 = u64::from_le_bytes(*b"DRAMSYNC");
const VERSION: u64 = 2;
/// The size of a record's header: the magic, the version, the sync's number, and the body's length and hash.
const HEADER_BYTES: usize = 5 * size_of::<u64>();
/// Each record starts at a multiple of this many bytes, so that a torn write cannot harm the record before
/// it.
const BLOCK: usize = 4096;
/// The log always has at least this many bytes. A small sync then needs no new space for its records, and
/// does not change the log's size.
const MIN_LOG_BYTES: usize = 4 * BLOCK;
/// Buffered steps are written as a record once they reach this many bytes.
const RECORD_BYTES: usize = 256 << 10;
/// The log's file name.
const LOG: &str = "journal";

pub struct Journal<'a> {
    disk: &'a Disk,
    files: &'a RuntimeFiles,
    /// The journal's directory. The names of the slots in it consist of digits and dashes.
    pub slots: OwnedFd,
    log: File,
    /// A random number that tells this sync's records from the leftovers of earlier syncs.
    number: u64,
    /// The byte ranges in the log of the bodies of this sync's records.
    records: Vec<Range<u64>>,
    /// Encoded steps that are not yet in a record.
    unwritten: Vec<u8>,
    /// True if every step that was added has reached the disk.
    is_durable: bool,
    /// The file for the data of patches, once the first patch has created it.
    patches: Option<File>,
}

impl<'a> Journal<'a> {
    /// Opens and locks the journal, and creates it if necessary. Settles any interrupted sync that it holds.
    pub fn open(
        disk: &'a Disk,
        files: &'a RuntimeFiles,
        notes: &mut Notes,
    ) -> anyhow::Result<Self> {
        let root = &disk.root;
        let made = keeping_times(root, || fs::mkdirat(&root.0, JOURNAL_DIRECTORY, Mode::RWXU));
        let slots = match made {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => root.open(
                JOURNAL_DIRECTORY.as_ref(),
                OFlags::DIRECTORY | OFlags::NOATIME,
            ),
        };
        let slots = slots.with_context(|| format!("cannot make {JOURNAL_DIRECTORY}"))?;
        check_ours(&slots)?;
        let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NOATIME;
        let log = fs::openat(
            &slots,
            LOG,
            flags | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        );
        let log = File::from(log.context("cannot open the journal")?);
        log.lock()?;
        if log.metadata()?.len() == 0 {
            // An undo writes to the log, and must work on a full disk.
            disk.overwrite_in_place(&log.try_clone()?.into())?;
            let made = log.write_all_at(&[0; MIN_LOG_BYTES], 0);
            made.and_then(|()| log.sync_all())
                .and_then(|()| Ok(fs::fsync(&slots).and(fs::fsync(&root.0))?))
                .context("cannot make the journal")?;
        }
        let mut journal = Self {
            disk,
            files,
            slots,
            log,
            number: 0,
            records: Vec::new(),
            unwritten: Vec::new(),
            is_durable: true,
            patches: None,
        };
        journal.settle(true, notes).with_context(|| {
            format!(
                "an interrupted sync cannot be finished or undone. Fix the cause and try again. Or, to accept \
                 the files as they are, move {JOURNAL_DIRECTORY} away; do not delete it, since some of your \
                 files may be in there"
            )
        })?;
        Ok(journal)
    }

    pub fn exists(disk: &Disk) -> bool {
        disk.root.find(JOURNAL_DIRECTORY.as_ref()).is_ok()
    }

    /// True if the log holds a sync that has not been settled. This works on a read-only disk too.
    pub fn is_in_use(disk: &Disk) -> bool {
        let (log, mut start) = (
            disk.root.file(&Self::path_of_file(LOG), OFlags::RDONLY),
            [0; 8],
        );
        log.and_then(|log| log.read_exact_at(&mut start, 0)).is_ok() && start == MAGIC.to_le_bytes()
    }

    /// The path from the top of the file `name` in the journal's directory.
    pub fn path_of_file(name: &str) -> OsString {
        join(JOURNAL_DIRECTORY.as_ref(), name)
    }

    /// Adds a step. The step is only certain to be on disk after the next [`sync`](Self::sync).
    pub fn add(&mut self, step: &Step) -> anyhow::Result<()> {
        self.unwritten = postcard::to_extend(step, std::mem::take(&mut self.unwritten))?;
        self.is_durable = false;
        match self.unwritten.len() {
            ..RECORD_BYTES => Ok(()),
            _ => self.write_record(),
        }
    }

    /// Waits until every step that was added is on disk.
    pub fn sync(&mut self) -> anyhow::Result<()> {
        if !self.unwritten.is_empty() {
            self.write_record()?;
        }
        if !self.is_durable {
            self.log.sync_data().context("cannot write the journal")?;
            self.is_durable = true;
        }
        Ok(())
    }

    fn write_record(&mut self) -> anyhow::Result<()> {
        let body = std::mem::take(&mut self.unwritten);
        let hash = xxh3_64_with_seed(&body, self.number);
        let header = [MAGIC, VERSION, self.number, body.len() as u64, hash];
        let mut bytes = [header.map(u64::to_le_bytes).as_flattened(), &body].concat();
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let start = self.end();
        self.log
            .write_all_at(&bytes, start)
            .context("cannot write the journal")?;
        let start = start + HEADER_BYTES as u64;
        self.records.push(start..start + body.len() as u64);
        Ok(())
    }

    /// The offset in the log at which the next record starts.
    fn end(&self) -> u64 {
        (self.records.last()).map_or(0, |body| body.end.next_multiple_of(BLOCK as u64))
    }

    /// Writes a patch's `data` at `offset` in the patch file.
    pub fn store_patch_data(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = match &mut self.patches {
            Some(file) => file,
            none => none.insert(fs::openat(&self.slots, PATCHES, flags, Mode::RUSR)?.into()),
        };
        file.write_all_at(data, offset)
    }

    /// Detaches entries, writes the commit record, and then applies the remaining steps. The sync counts as
    /// soon as the commit record is on disk.
    pub fn commit(&mut self, has_detaches: bool, notes: &mut Notes) -> anyhow::Result<()> {
        self.patches
            .take()
            .map(|file| self.disk.close(file))
            .transpose()?;
        let mut replay = Replay::new(self.disk, &self.slots, notes)?;
        if has_detaches {
            self.sync()?;
            // Detached files are missing from the tree until the sync ends. Do the slow flush of the data
            // first, to keep that time short.
            self.disk.flush()?;
            self.each_step(false, |step| replay.detach(step))?;
        }
        self.disk.flush()?;
        self.add(&Step::Commit)?;
        self.sync()?;
        self.finish(replay)
    }

    /// Does everything that follows the commit record. This is safe to repeat after a crash.
    fn finish(&mut self, mut replay: Replay) -> anyhow::Result<()> {
        Index::promote(self.files, true)?;
        self.each_step(false, |step| replay.redo(step))?;
        replay.flush()?;
        self.clear()
    }

    /// Finishes the sync in the log if it has its commit record, and undoes it otherwise.
    ///
    /// `is_leftover` is true if an earlier process left the sync behind. Other programs may have written to
    /// the files since then, so bytes are checked before they are destroyed.
    pub fn settle(&mut self, is_leftover: bool, notes: &mut Notes) -> anyhow::Result<()> {
        let version = self.find_records()?;
        // The last record may be only in the page cache, if its writer died or its flush failed. Write all
        // records again and flush them, so that a crash cannot change what we are about to act on.
        for body in &self.records {
            let whole = body.start - HEADER_BYTES as u64..body.end;
            self.log.write_all_at(&self.read(&whole)?, whole.start)?;
        }
        self.is_durable = self.records.is_empty();
        self.unwritten.clear();
        self.sync()?;
        let mut replay = Replay::new(self.disk, &self.slots, notes)?;
        if version == u64::from(format_1::VERSION) {
            let bodies = self.records.iter().map(|body| self.read(body));
            format_1::settle(
                &bodies.collect::<io::Result<Vec<_>>>()?,
                self.disk,
                &mut replay,
            )?;
            return self.disk.flush().and_then(|()| self.clear());
        }
        let mut is_committed = false;
        if is_leftover {
            replay.check_before_destroying();
        }
        self.each_step(false, |step| {
            is_committed = matches!(step, Step::Commit);
            replay.scan(step);
            Ok(())
        })?;
        if is_committed {
            return self.finish(replay);
        }
        Index::promote(self.files, false)?;
        self.each_step(true, |step| replay.undo(step))?;
        replay.flush()?;
        self.clear()
    }

    /// Fills `records` from the start of the log, up to the first record that is torn or belongs to another
    /// sync. Returns the records' format version.
    fn find_records(&mut self) -> anyhow::Result<u64> {
        self.records.clear();
        let (length, mut first) = (self.log.metadata()?.len(), None);
        while self.end() + (HEADER_BYTES as u64) <= length {
            let start = self.end() + HEADER_BYTES as u64;
            let header = self.read(&(self.end()..start))?;
            let words = header.as_chunks().0;
            let [magic, version, number, size, hash] =
                std::array::from_fn(|index| u64::from_le_bytes(words[index]));
            if magic != MAGIC || *first.get_or_insert((version, number)) != (version, number) {
                break;
            }
            ensure!(
                version <= VERSION,
                "the journal has format {version}, and this denseram reads only formats up to {VERSION}"
            );
            let body = start..start.saturating_add(size);
            if body.end > length || xxh3_64_with_seed(&self.read(&body)?, number) != hash {
                break;
            }
            self.records.push(body);
        }
        Ok(first.map_or(VERSION, |(version, _)| version))
    }

    fn read(&self, range: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.log
            .read_exact_at(&mut bytes, range.start)
            .map(|()| bytes)
    }

    /// Calls `take` with each step in the log, the last one first if `is_backwards`.
    fn each_step(
        &self,
        is_backwards: bool,
        mut take: impl FnMut(Step) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut records = Vec::from_iter(&self.records);
        if is_backwards {
            records.reverse();
        }
        for body in records {
            let (bytes, mut steps) = (self.read(body)?, Vec::new());
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let step;
                (step, rest) = postcard::take_from_bytes(rest)?;
                steps.push(step);
            }
            if is_backwards {
                steps.reverse();
            }
            steps.into_iter().try_for_each(&mut take)?;
        }
        Ok(())
    }

    /// Empties the log, and then deletes the slots and the patch file. The log goes first, because its steps
    /// could not be replayed without those files.
    fn clear(&mut self) -> anyhow::Result<()> {
        if Self::is_in_use(self.disk) {
            let cleared = self.log.write_all_at(&[0; BLOCK], 0);
            cleared
                .and_then(|()| self.log.sync_data())
                .context("cannot write the journal")?;
        }
        if self.log.metadata()?.len() > MIN_LOG_BYTES as u64 {
            self.log.set_len(MIN_LOG_BYTES as u64)?;
        }
        (self.number, self.records, self.patches) = (fastrand::u64(..), Vec::new(), None);
        for name in names_in(&self.slots)? {
            let name = name?;
            if name != LOG {
                remove_all(&self.slots, &name)?;
            }
        }
        // The next sync reuses the slots' names. If a power cut brought an old slot back, that sync's undo
        // would take it for an entry that it had detached.
        fs::fsync(&self.slots).context("cannot write the journal")
    }

    /// Deletes the journal's directory, which leaves only the user's files underneath.
    pub fn delete(self) -> anyhow::Result<()> {
        let root = &self.disk.root;
        fs::unlinkat(&self.slots, LOG, AtFlags::empty())?;
        drop(self);
        let remove = || fs::unlinkat(&root.0, JOURNAL_DIRECTORY, AtFlags::REMOVEDIR);
        Ok(keeping_times(root, remove)?)
    }
}

/// Fails unless `directory` is private to root, and holds nothing but a journal. We delete everything in it,
/// and run its steps as root, so a user's directory of the same name must never be taken for ours.
fn check_ours(directory: &OwnedFd) -> anyhow::Result<()> {
    let is_slot = |name: &OsStr| {
        name.as_bytes()
            .iter()
            .all(|&byte| byte.is_ascii_digit() || byte == b'-')
    };
    let log_bytes =
        fs::statat(directory, LOG, AtFlags::SYMLINK_NOFOLLOW).map(|facts| facts.st_size);
    let has_log =
        log_bytes.is_ok_and(|bytes| bytes % BLOCK as i64 == 0 || bytes > MIN_LOG_BYTES as i64);
    for name in names_in(directory)? {
        let name = name?;
        if !(has_log && (name == LOG || name == PATCHES || is_slot(&name))) {
            bail!(
                "the name {JOURNAL_DIRECTORY} is needed for the journal, and it holds {name:?}; rename it"
            );
        }
    }
    let facts = fs::fstat(directory)?;
    ensure!(
        facts.st_uid == rustix::process::geteuid().as_raw() && facts.st_mode & 0o077 == 0,
        "{JOURNAL_DIRECTORY} is not private to root, so it cannot be trusted. Rename it; or if \
         this file system has no owners and modes, choose another"
    );
    Ok(())
}

/// Runs `change` in the top directory, and then restores that directory's times.
fn keeping_times(root: &Root, change: impl Fn() -> rustix::io::Result<()>) -> io::Result<()> {
    let before = Attributes::of(&root.0)?;
    change()?;
    before.apply(&root.0).map(drop)
}
