//! One sync, from the freeze to the commit.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Context;
use denseram_linux::inode_table::InodeSnapshot;
use denseram_linux::runtime_files::RuntimeFiles;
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

/// Writers wait while this much is read. With more to read, it is copied while they run, and a
/// further pass takes what they have changed meanwhile.
const BRIEF_BYTES: u64 = 8 << 20;
/// Reading an inode takes about as long as reading this much data.
const BYTES_PER_INODE: u64 = 16 << 10;
const MOST_PASSES: usize = 4;

pub struct Syncer<'a> {
    pub files: &'a RuntimeFiles,
    pub ram: &'a Ram,
    pub disk: &'a Disk,
    /// False if nobody else can reach the file system.
    pub has_writers: bool,
    pub damage: Option<Damage>,
    /// Fails if the file system in RAM may have hidden a file from a sync that expected no damage.
    pub check_intact: &'a dyn Fn() -> anyhow::Result<()>,
    pub thaw_command: &'a dyn Fn() -> std::process::Command,
}

#[derive(Default)]
pub struct Outcome {
    /// The bytes of files that were carried over.
    pub bytes: u64,
    /// Why the first entry that the disk can never hold was left out, and how many were.
    pub skipped: Option<(String, u64)>,
}

impl Syncer<'_> {
    /// Without changes on either side it writes nothing.
    pub fn run(&self, notes: &mut Notes) -> anyhow::Result<Outcome> {
        let open = |notes: &mut Notes| Journal::open(self.disk, self.files, notes);
        let journal = Journal::is_in_use(self.disk)
            .then(|| open(notes))
            .transpose()?;
        let index = Index::open(self.files)?;
        let audit = Audit::of(self.disk, &index)?;
        if audit.stale.is_empty() && !self.has_new_damage() && self.is_unchanged(&index)? {
            return (self.check_intact)().map(|()| Outcome::default());
        }
        let mut journal = journal.map_or_else(|| open(notes), Ok)?;
        let outcome = self.write(&mut journal, &index, audit, notes);
        drop(index);
        let Ok(outcome) = outcome else {
            // Should this fail too, the next sync or start does it.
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

    /// This needs no freeze: the last one made even a write through a mapping change the ctime.
    fn is_unchanged(&self, index: &Index) -> anyhow::Result<bool> {
        // With lazytime, the tables get new times only now.
        let _ = rustix::fs::syncfs(&self.ram.top);
        let (changed, deleted) = changes(index, &self.ram.inodes()?)?;
        Ok(changed.is_empty() && (deleted == 0 || self.damage.is_some()))
    }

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
                "{} copies underneath, such as {:?}, were deleted or emptied, and are written again",
                1 + restored.count(),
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

    fn scratch(&self) -> anyhow::Result<File> {
        let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::RDWR | OFlags::CLOEXEC;
        let make = || {
            let path = self.files.path("new");
            let file = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?;
            std::fs::remove_file(path).map(|()| File::from(file))
        };
        make().context("cannot write to the runtime directory")
    }

    /// Returns the inodes of one moment, with each that has changed read as it was then.
    fn read_changes(&self, staging: &mut Staging) -> anyhow::Result<InodeSnapshot> {
        let freeze = || {
            self.has_writers
                .then(|| Frozen::new(&self.ram.top, (self.thaw_command)()))
                .transpose()
        };
        // The first pass compares with the index, which takes too long to hold writers for.
        let frozen = freeze()?;
        let mut now = self.ram.inodes()?;
        frozen.map(Frozen::thaw).transpose()?;
        let mut pending = match self.has_new_damage() {
            true => now.0.iter().map(|inode| inode.number).collect(),
            false => changes(staging.index, &now)?.0,
        };
        pending.append(&mut staging.audit.stale);
        staging.read_all(self.ram, &now, pending, false)?;
        let mut last_work = u64::MAX;
        for pass in (2..=MOST_PASSES).filter(|_| self.has_writers) {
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
            let is_last = work <= BRIEF_BYTES || work > last_work / 2 || pass == MOST_PASSES;
            if !is_last {
                frozen.take().map(Frozen::thaw).transpose()?;
            }
            staging.read_all(self.ram, &now, pending, is_last)?;
            if let Some(frozen) = frozen {
                frozen.thaw()?;
                break;
            }
            last_work = work;
        }
        wait_for_tick();
        Ok(now)
    }

    /// About how many bytes it takes to read these inodes.
    fn work(&self, now: &InodeSnapshot, pending: &BTreeSet<u32>) -> u64 {
        let allocated = |number: &u32| {
            let found = self.ram.find(now.get(*number)?).ok()??;
            Some(Node::of(found).ok()?.allocated)
        };
        let sample = pending
            .iter()
            .take((BRIEF_BYTES / BYTES_PER_INODE) as usize);
        pending.len() as u64 * BYTES_PER_INODE + sample.filter_map(allocated).sum::<u64>()
    }
}
