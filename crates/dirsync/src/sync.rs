//! Runs the phases of one sync in order.
//!
//! 1. The *audit* finds the *copies* (the files underneath) that another program has changed.
//! 2. Staging reads each inode in RAM that differs from the *index*, which describes the last sync. It makes
//!    those writes underneath that can be undone.
//! 3. The plan adds the remaining steps to the journal, and writes the next index.
//! 4. The commit makes the sync count, and applies those steps.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::{Context, ensure};
use denseram_linux::inode_table::InodeSnapshot;
use denseram_linux::runtime_files::RuntimeFiles;
use denseram_size::counted;
use rustix::fs::{Mode, OFlags};

use super::audit::{self, Audit};
use super::damage::Damage;
use super::freeze::{Frozen, wait_for_tick};
use super::history::Notes;
use super::index::Index;
use super::journal::Journal;
use super::plan::Plan;
use super::ram::{Ram, changes};
use super::staging::Staging;
use super::tree::Node;
use super::underneath::Disk;
use super::write_queue::WriteQueue;

/// If a pass has at most this many bytes to read, writers stay frozen for it and it is the last. A larger
/// pass normally runs while they write, and a further pass reads what they have changed meanwhile.
const FROZEN_PASS_BYTES: u64 = 8 << 20;
/// Reading an inode takes about as long as reading this many bytes of data.
const BYTES_PER_INODE: u64 = 16 << 10;
/// The most passes over the changed inodes in one sync. The last pass is frozen, however much it has to read.
const MAX_PASSES: usize = 4;
/// The further passes that are allowed if leases keep ending the last pass's freeze.
const MAX_REPEATED_PASSES: usize = 8;

pub struct Syncer<'a> {
    pub files: &'a RuntimeFiles,
    pub ram: &'a Ram,
    pub disk: &'a Disk,
    /// False if no program can reach the file system in RAM, so that it need not be frozen.
    pub has_writers: bool,
    /// `None` if the file system in RAM is believed to be intact.
    pub damage: Option<Damage>,
    /// Fails if the device has died, or if ext4 has reported an error that this sync did not expect. A file
    /// could then seem deleted although it is only unreadable.
    pub check_intact: &'a dyn Fn() -> anyhow::Result<()>,
    /// Builds the command for the [watchdog](crate::thaw) of a freeze.
    pub thaw_command: &'a dyn Fn() -> std::process::Command,
}

#[derive(Default)]
pub struct Outcome {
    /// The bytes of file data that were written underneath.
    pub bytes: u64,
    /// If the disk can never hold some entries: the message about the first of them, and their count.
    pub skipped: Option<(String, u64)>,
}

impl Syncer<'_> {
    /// Runs the sync, and undoes it if it fails before its commit. If neither RAM nor any copy has changed,
    /// nothing is written.
    pub fn run(&self, notes: &mut Notes) -> anyhow::Result<Outcome> {
        let open = |notes: &mut Notes| Journal::open(self.disk, self.files, notes);
        // Opening the journal finishes or undoes an interrupted sync, which may replace the index. Otherwise
        // the journal is opened only once there is something to write.
        let journal = Journal::is_in_use(self.disk)
            .then(|| open(notes))
            .transpose()?;
        let index = Index::open(self.files)?;
        let audit = Audit::of(self.disk, &index)?;
        if audit.must_read.is_empty() && !self.has_new_damage() && self.is_unchanged(&index)? {
            return (self.check_intact)().map(|()| Outcome::default());
        }
        let mut journal = journal.map_or_else(|| open(notes), Ok)?;
        let outcome = self.write(&mut journal, &index, audit, notes);
        drop(index);
        let Ok(outcome) = outcome else {
            // Undo the sync, or finish it if it was committed. If that fails too, the next sync or start
            // tries again.
            let _ = journal.settle(false, notes);
            return outcome;
        };
        self.damage
            .iter()
            .try_for_each(|damage| damage.note_synced(self.files))?;
        audit::note_stamps(self.disk, &Index::open(self.files)?)?;
        Ok(outcome)
    }

    fn has_new_damage(&self) -> bool {
        self.damage.is_some_and(|damage| damage.is_new)
    }

    /// True if RAM has nothing new to sync. On a damaged file system, a missing inode alone does not count.
    ///
    /// This needs no freeze. The last freeze write-protected all mapped pages, so even a write through a
    /// mapping has changed its file's ctime since then.
    fn is_unchanged(&self, index: &Index) -> anyhow::Result<bool> {
        // With the `lazytime` option, new times reach the inode tables only at a `syncfs`.
        let _ = rustix::fs::syncfs(&self.ram.top);
        let (changed, deleted) = changes(index, &self.ram.inodes()?)?;
        Ok(changed.is_empty() && (deleted == 0 || self.damage.is_some()))
    }

    /// Stages, plans and commits the changes.
    fn write(
        &self,
        journal: &mut Journal,
        index: &Index,
        audit: Audit,
        notes: &mut Notes,
    ) -> anyhow::Result<Outcome> {
        let queue = WriteQueue::new(self.disk, index, journal);
        let mut staging = Staging::new(queue, audit, self.damage, self.scratch()?)?;
        let now = self.read_changes(&mut staging)?;
        (self.check_intact)()?;
        let restored = staging
            .audit
            .gone
            .iter()
            .map(|&number| index.table.get(number));
        let mut restored = restored
            .flatten()
            .flatten()
            .filter(|row| now.has(&row.inode));
        if let Some(link) = restored.next().and_then(|mut row| row.value.links.pop()) {
            notes.add(format!(
                "writing {} underneath again that someone deleted or emptied, starting with {:?}",
                counted(1 + restored.count() as u64, "copy", "copies"),
                index.path_of(&link)
            ));
        }
        let mut next = Index::next(self.files, index.seed)?;
        let Plan {
            has_detaches,
            skipped,
            ..
        } = Plan::make(&mut staging, &now, &mut next, notes)?;
        let bytes = staging.bytes;
        drop((staging, next, now));
        journal.commit(has_detaches, notes)?;
        Ok(Outcome { bytes, skipped })
    }

    /// Creates a temporary file without a name in the runtime directory.
    fn scratch(&self) -> anyhow::Result<File> {
        let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::RDWR | OFlags::CLOEXEC;
        let make = || {
            let path = self.files.path("new");
            let file = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?;
            std::fs::remove_file(path).map(|()| File::from(file))
        };
        make().context("cannot write to the runtime directory")
    }

    /// Reads every changed inode into `staging`, and returns the snapshot of the moment that the sync
    /// captures.
    ///
    /// The first pass reads while writers run. Each later pass reads what has changed since the pass before.
    /// The last pass keeps the file system frozen, so that everything read belongs to one moment.
    fn read_changes(&self, staging: &mut Staging) -> anyhow::Result<InodeSnapshot> {
        let freeze = || {
            self.has_writers
                .then(|| Frozen::new(&self.ram.top, (self.thaw_command)()))
                .transpose()
        };
        // Freeze only to take the snapshot. Comparing it with the whole index takes too long to keep writers
        // waiting.
        let frozen = freeze()?;
        let mut now = self.ram.inodes()?;
        frozen.map(Frozen::thaw).transpose()?;
        let mut pending = match self.has_new_damage() {
            true => now.0.iter().map(|inode| inode.number).collect(),
            false => changes(staging.index, &now)?.0,
        };
        pending.append(&mut staging.audit.must_read);
        staging.read_all(self.ram, &now, pending, &mut None)?;
        let mut last_work = u64::MAX;
        for pass in (2..).take_while(|_| self.has_writers) {
            ensure!(
                pass <= MAX_PASSES + MAX_REPEATED_PASSES,
                "a program keeps taking leases on changed files; `lslocks` names it. Try again when it is less busy"
            );
            staging.queue.flush()?;
            let mut frozen = freeze()?;
            let before = std::mem::replace(&mut now, self.ram.inodes()?);
            let changed = now
                .0
                .iter()
                .filter(|&inode| before.get(inode.number) != Some(inode));
            let pending = BTreeSet::from_iter(changed.map(|inode| inode.number));
            drop(before);
            let work = self.work(&now, &pending);
            // Stop if little is left, or if the work has not halved: writers are then too fast to catch up
            // with.
            let is_last = work <= FROZEN_PASS_BYTES || work > last_work / 2 || pass >= MAX_PASSES;
            if !is_last {
                frozen.take().map(Frozen::thaw).transpose()?;
            }
            staging.read_all(self.ram, &now, pending, &mut frozen)?;
            if let Some(frozen) = frozen {
                frozen.thaw()?;
                break;
            }
            last_work = work;
        }
        wait_for_tick();
        Ok(now)
    }

    /// Estimates the cost of reading the `pending` inodes, in bytes. Only the first few are opened for their
    /// sizes, because a longer list is over [`FROZEN_PASS_BYTES`] anyway.
    fn work(&self, now: &InodeSnapshot, pending: &BTreeSet<u32>) -> u64 {
        let allocated = |number: &u32| {
            let found = self.ram.find(now.get(*number)?).ok()??;
            Some(Node::of(found).ok()?.allocated)
        };
        let sample = pending
            .iter()
            .take((FROZEN_PASS_BYTES / BYTES_PER_INODE) as usize);
        pending.len() as u64 * BYTES_PER_INODE + sample.filter_map(allocated).sum::<u64>()
    }
}
