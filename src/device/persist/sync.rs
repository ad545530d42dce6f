//! One sync, from the freeze to the commit.

use anyhow::{Context, ensure};

use super::damage::Damage;
use super::freeze::{Frozen, wait_for_tick};
use super::index::{History, Index};
use super::journal::{self, Journal, Record};
use super::staging::Staging;
use super::tree::{Node, Root, Tree};
use crate::daemon::registry::Entry;

/// Writers wait while this much is read. With more to read, it is copied while they run, and a
/// further pass takes what they have changed meanwhile.
const BRIEF_BYTES: u64 = 8 << 20;
/// Reading an inode takes about as long as reading this much data.
const BYTES_PER_INODE: u64 = 16 << 10;
const MOST_PASSES: usize = 4;

pub struct Syncer<'a> {
    pub entry: &'a Entry,
    pub ram: &'a Root,
    pub disk: &'a Root,
    /// False if nobody else can reach the file system.
    pub has_writers: bool,
    pub damage: Option<Damage>,
    /// Fails if the file system in RAM may have hidden a file from a scan that expected no damage.
    pub check_intact: &'a dyn Fn() -> anyhow::Result<()>,
}

impl Syncer<'_> {
    /// Returns the bytes of files that it carried over. Without changes it writes nothing.
    pub fn run(&mut self, history: &mut History) -> anyhow::Result<u64> {
        let mut index = Index::load(self.entry)?;
        // This needs no freeze: the last one made even a write through a mapping change the ctime.
        if !self.has_new_damage() && self.scan(|_| false)?.values().all(|node| index.has(node)) {
            return (self.check_intact)().map(|()| 0);
        }
        let mut journal = Journal::open(self.disk)?;
        let outcome = self.write(&mut journal, &mut index, history);
        if outcome.is_err() {
            // Should this fail too, the next sync or start does it.
            let _ = journal.settle();
        }
        outcome
    }

    fn has_new_damage(&self) -> bool {
        self.damage.as_ref().is_some_and(|damage| damage.is_new)
    }

    /// With damage, the files that are `wanted` are left out if they cannot be read.
    fn scan(&mut self, wanted: impl Fn(&Node) -> bool) -> anyhow::Result<Tree> {
        match &mut self.damage {
            Some(damage) => damage.scan(self.ram, wanted),
            None => self.ram.scan(),
        }
    }

    fn write(
        &mut self,
        journal: &mut Journal,
        index: &mut Index,
        history: &mut History,
    ) -> anyhow::Result<u64> {
        let old = scan_underneath(self.disk)?;
        let mut staging = Staging::new(self.disk, journal, index, &old)?;
        if self.has_new_damage() {
            staging.find_suspects(self.ram, &self.scan(|_| true)?)?;
        }
        let new = self.read_changes(&mut staging)?;
        (self.check_intact)()?;
        let commit = staging.prepare(&new, history.is_ahead_of_index, self.damage.as_ref())?;
        journal::flush(self.disk)?;

        history.is_ahead_of_index = true;
        history.save(self.entry)?;
        if commit.is_empty() {
            staging.journal.clear()?;
        } else {
            let record = Record::Commit(commit);
            staging.journal.write(&record)?;
            if let Record::Commit(commit) = &record {
                staging.journal.finish(commit)?;
            }
        }
        let bytes = staging.bytes;
        staging.into_index(&new)?.save(self.entry)?;
        history.is_ahead_of_index = false;
        if let Some(damage) = &self.damage {
            damage.note_synced(self.entry)?;
        }
        Ok(bytes)
    }

    /// Returns the tree of one moment, with every inode read as it was then.
    fn read_changes(&mut self, staging: &mut Staging) -> anyhow::Result<Tree> {
        let (mut passes, mut last_work) = (0, u64::MAX);
        loop {
            let frozen = self.has_writers.then(|| Frozen::new(self.ram));
            let mut frozen = frozen.transpose()?;
            let tree = self.scan(|node| staging.lacks(node))?;
            let cost = |node: &Node| node.allocated + BYTES_PER_INODE;
            let lacking = tree.values().filter(|node| staging.lacks(node));
            let work: u64 = lacking.map(cost).sum();
            passes += 1;
            let is_last = work <= BRIEF_BYTES
                || work > last_work / 2
                || passes == MOST_PASSES
                || !self.has_writers;
            if !is_last {
                frozen.take().map(Frozen::thaw).transpose()?;
            }
            for (path, node) in &tree {
                if staging.lacks(node) {
                    let read = staging.read(self.ram, path, node);
                    read.with_context(|| format!("cannot copy {path:?}"))?;
                }
            }
            if is_last {
                frozen.map(Frozen::thaw).transpose()?;
                wait_for_tick();
                let is_read =
                    |node: &Node| staging.items.contains_key(&node.id) || !staging.lacks(node);
                ensure!(tree.values().all(is_read), "files changed while frozen");
                return Ok(tree);
            }
            staging.flush()?;
            last_work = work;
        }
    }
}

/// Lists the directory underneath, unless a commit could fail halfway through it.
pub fn scan_underneath(disk: &Root) -> anyhow::Result<Tree> {
    let tree = disk.scan()?;
    if let Some((path, _)) = tree.iter().find(|(_, node)| node.is_locked) {
        anyhow::bail!("{path:?} is immutable or append-only; clear that with `chattr -ia`");
    }
    Ok(tree)
}
