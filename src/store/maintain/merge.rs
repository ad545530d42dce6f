//! Storing duplicates once. Equal pages become links to one *shared page*: a slot past the
//! device's end that every tier treats like any other.
//!
//! The index exists only during a search. Its keys are the checks that objects already carry, and
//! it covers one partition of them for each walk over the table, so it stays small.

use std::io;

use super::context::PAGE_WORK;
use super::scratch::Scratch;
use crate::codec::zstd::Effort;
use crate::codec::{MAX_HEADER, Object};
use crate::store::PAGE;
use crate::store::core::Core;
use crate::store::counters::{Count, Kind};
use crate::store::frames::Purpose;
use crate::store::slot::{Place, Slot, Tier};
use crate::store::table::WINDOW;
use crate::store::watch::Watch;
use crate::sys::memory::Buffer;

const ENTRY_BYTES: usize = 8;
const SMALLEST_INDEX: usize = 256 << 10;
/// An index that is locked in RAM is smaller by this factor, and a search takes as many more walks.
const LOCKED_SHRINKS_BY: usize = 4;
const LONGEST_PROBE: usize = 64;
/// The bytes of the index that one step clears.
const CLEARED_PER_STEP: usize = 64 << 10;
/// The windows of shared pages that one merge searches for a free one.
const WINDOWS_SEARCHED: usize = 256;

/// An open-addressed table from a check to the latest page seen with it.
pub struct Index(Buffer);

impl Index {
    /// For a store of `size` bytes.
    pub fn new(size: u64, is_locked: bool) -> io::Result<Self> {
        Buffer::scratch(Self::bytes_for(size, is_locked)).map(Self)
    }

    pub fn bytes_for(size: u64, is_locked: bool) -> usize {
        let bytes = ((size / PAGE as u64) as usize).max(SMALLEST_INDEX);
        Buffer::bytes_for(if is_locked {
            bytes / LOCKED_SHRINKS_BY
        } else {
            bytes
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }

    /// Notes `page`, and returns the page that it displaces.
    fn swap(&mut self, entries: usize, check: u32, page: u32) -> Option<u32> {
        let table = &mut self.0.as_chunks_mut::<ENTRY_BYTES>().0[..entries];
        let home = ((u64::from(check) * entries as u64) >> 32) as usize;
        for place in (home..entries).chain(0..home).take(LONGEST_PROBE) {
            let entry = u64::from_ne_bytes(table[place]);
            if entry == 0 || (entry >> 32) as u32 == check {
                table[place] = (u64::from(check) << 32 | u64::from(page + 1)).to_ne_bytes();
                return (entry as u32).checked_sub(1);
            }
        }
        None
    }
}

/// One search for duplicates.
pub struct Search {
    entries: usize,
    partitions: u32,
    partition: u32,
    /// The bytes of the index that have been cleared for this partition.
    cleared: usize,
    /// Shared pages are walked first, so that later copies join them.
    in_shared: bool,
    next: u32,
    /// No shared page below this one is free.
    next_free: u32,
}

impl Search {
    pub fn new(core: &Core, index: &Index) -> Self {
        let pages = (core.counters.compressed_pages() + core.counters.get(Count::Pages(Kind::Raw)))
            as usize;
        let wanted = (pages * 3 / 2).max(LONGEST_PROBE);
        // Unless it is locked already, a larger index takes RAM that counts against the limit.
        let affordable = match core.frames.has_reserve() {
            true => u64::MAX,
            false => SMALLEST_INDEX as u64 + core.frames.room().free_bytes() / 2,
        };
        let entries = wanted.min(affordable.min(index.0.len() as u64) as usize / ENTRY_BYTES);
        let first_shared = core.region.geometry.shared_pages().start;
        Self {
            entries,
            partitions: wanted.div_ceil(entries) as u32,
            partition: 0,
            cleared: 0,
            in_shared: true,
            next: first_shared,
            next_free: first_shared,
        }
    }

    /// Searches one window. Returns the work done; `None` at the end.
    pub fn step(&mut self, core: &Core, scratch: &mut Scratch, index: &mut Index) -> Option<usize> {
        let first_shared = core.region.geometry.shared_pages().start;
        if let Some(stale) = index.0[..self.entries * ENTRY_BYTES]
            .get_mut(self.cleared..)
            .filter(|stale| !stale.is_empty())
        {
            let bytes = stale.len().min(CLEARED_PER_STEP);
            stale[..bytes].fill(0);
            self.cleared += bytes;
            return Some(PAGE_WORK);
        }
        let window = core
            .table
            .next_window(self.next)
            .filter(|&window| core.table.is_shared(window) == self.in_shared);
        let Some(first) = window else {
            self.in_shared = !self.in_shared;
            if self.in_shared {
                (self.partition, self.cleared) = (self.partition + 1, 0);
            }
            self.next = if self.in_shared { first_shared } else { 0 };
            return (self.partition < self.partitions).then_some(1);
        };
        self.next = first + WINDOW;

        let leaf = core.table.lock(first);
        let checks: [Option<u32>; WINDOW as usize] = std::array::from_fn(|number| {
            let member = leaf.get(first + number as u32).member()?;
            let mut header = [0; MAX_HEADER];
            core.slabs.load(member.address, &mut header);
            Object(&header)
                .check_of(member.number)
                .filter(|check| check % self.partitions == self.partition)
        });
        drop(leaf);

        // Each header is likely a cache miss.
        let mut work = PAGE_WORK;
        for (page, check) in (first..).zip(checks) {
            let Some(check) = check else { continue };
            let Some(twin) = index
                .swap(self.entries, check, page)
                .filter(|&twin| twin != page && !self.in_shared)
            else {
                continue;
            };
            work += 2 * PAGE_WORK;
            if let Some(shared) = self.join(core, scratch, page, twin) {
                index.swap(self.entries, check, shared);
            }
        }
        Some(work)
    }

    /// Links `page` to its `twin` if all their bytes are equal. Returns the page that they share.
    fn join(&mut self, core: &Core, scratch: &mut Scratch, page: u32, twin: u32) -> Option<u32> {
        // Watches hold only in the order of their pages, and shared pages come last.
        let lower = scratch.watch(core, page.min(twin), 0)?;
        let higher = scratch.watch(core, page.max(twin), 1)?;
        if !matches!(scratch.pages(), [one, other, ..] if one == other) {
            return None;
        }
        if core.table.is_shared(twin) {
            return link(core, lower, higher).then_some(twin);
        }
        let age = core.table.lock(twin).get(twin).age();
        let shared = self.store_shared(core, scratch, age)?;
        // Both are tried: the shared page stays if either has not changed meanwhile.
        if link(core, lower, shared) | link(core, higher, shared) {
            return Some(shared.page());
        }
        core.clear(&mut core.table.lock(shared.page()), shared.page());
        None
    }

    /// A merge that finds none nearby is left for the next search, and the next one looks further.
    fn find_free(&mut self, core: &Core) -> Option<u32> {
        let end = core.region.geometry.shared_pages().end;
        for _ in 0..WINDOWS_SEARCHED {
            let first =
                Some(self.next_free - self.next_free % WINDOW).filter(|&first| first < end)?;
            let free = core
                .table
                .lock(first)
                .window(first)
                .find(|&(_, slot)| slot == Slot::EMPTY);
            if let Some((page, _)) = free {
                return Some(page);
            }
            self.next_free = first + WINDOW;
        }
        None
    }

    /// Stores scratch page 0 as a shared page, watched and with no links.
    fn store_shared(&mut self, core: &Core, scratch: &mut Scratch, age: u8) -> Option<Watch> {
        let shared = self.find_free(core)?;
        let member = core
            .store(
                scratch.encode(core, 1, Effort::Thorough),
                Tier::Hot,
                Purpose::Maintenance,
            )
            .ok()?;
        let mut leaf = core.table.lock(shared);
        if leaf.ensure(Purpose::Maintenance).is_err() {
            core.free(member);
            return None;
        }
        core.change(
            &mut leaf,
            shared,
            Slot::new(Place::Ram(member)).with_age(age),
        );
        Some(leaf.watch(shared))
    }
}

/// Makes the `user` page a link to the `shared` one, unless either has changed since they were compared.
fn link(core: &Core, user: Watch, shared: Watch) -> bool {
    let mut leaf = core.table.lock(user.page());
    let mut shared_leaf = core.table.lock(shared.page());
    let target = leaf.unchanged(user).and(shared_leaf.unchanged(shared));
    let Some(target) = target.filter(|target| target.links() < Slot::MAX_LINKS) else {
        return false;
    };
    shared_leaf.set(shared.page(), target.with_links(target.links() + 1));
    drop(shared_leaf);
    core.replace(
        &mut leaf,
        user.page(),
        Slot::new(Place::Link(shared.page())),
    );
    true
}
