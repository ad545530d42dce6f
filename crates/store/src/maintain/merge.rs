//! Finds duplicate pages, and stores them only once.
//!
//! Equal pages become links to one *shared page*. A shared page has a slot past the end of the device, and
//! moves through the tiers like any other page.
//!
//! The hash index exists only during a search. Its keys are the page checksums that object headers already
//! hold. To keep the index small, the checksums are split into partitions, and each walk over the slot table
//! handles one partition.

use std::io;

use denseram_codec::zstd::Effort;
use denseram_codec::{MAX_HEADER, Object, PAGE};
use denseram_linux::memory::Buffer;

use super::scratch::Scratch;
use super::shared_slots::SharedSlots;
use super::work::PAGE_WORK;
use crate::core::Core;
use crate::counters::{CounterId, PageKind};
use crate::slot::{Place, Slot, Tier};
use crate::table::WINDOW;
use crate::watch::Watch;

const ENTRY_BYTES: usize = 8;
const SMALLEST_INDEX: usize = 256 << 10;
/// A process with locked memory divides the size of its index by this factor. A search then takes up to that
/// many times as many walks.
const LOCKED_INDEX_DIVISOR: usize = 8;
const LONGEST_PROBE: usize = 64;
/// The bytes of the index that one step clears.
const CLEARED_PER_STEP: usize = 64 << 10;

/// An open-addressing hash table that maps a checksum to the last page seen with that checksum.
pub struct DuplicateIndex(Buffer);

impl DuplicateIndex {
    /// Creates the index for a store of `size` bytes.
    pub fn new(size: u64, is_locked: bool) -> io::Result<Self> {
        Buffer::scratch(Self::bytes_for(size, is_locked)).map(Self)
    }

    pub fn bytes_for(size: u64, is_locked: bool) -> usize {
        let bytes = ((size / PAGE as u64) as usize).max(SMALLEST_INDEX);
        Buffer::bytes_for(if is_locked {
            bytes / LOCKED_INDEX_DIVISOR
        } else {
            bytes
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }

    /// Records `page` under the checksum `check`. Returns the page that was recorded under that checksum
    /// before, if any.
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

/// The state of one search for duplicates.
pub struct Search {
    entries: usize,
    partitions: u32,
    partition: u32,
    /// The bytes of the index that have been cleared for this partition.
    cleared: usize,
    /// True while the walk is in the shared pages. They are indexed first, so that new duplicates link to the
    /// existing shared pages.
    in_shared: bool,
    next: u32,
    free_slots: SharedSlots,
}

impl Search {
    pub fn new(core: &Core, index: &DuplicateIndex) -> Self {
        let pages = (core.counters.compressed_pages()
            + core.counters.get(CounterId::Pages(PageKind::Raw))) as usize;
        let wanted = (pages * 3 / 2).max(LONGEST_PROBE);
        // A locked index is resident anyway. Otherwise a larger index takes more RAM, which counts against
        // the limit.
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
            free_slots: SharedSlots::new(core),
        }
    }

    /// Searches one window. Returns the work done, in window visits, or `None` at the end of the search.
    pub fn step(
        &mut self,
        core: &Core,
        scratch: &mut Scratch,
        index: &mut DuplicateIndex,
    ) -> Option<usize> {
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
            let member = leaf
                .get(first + number as u32)
                .member()
                .filter(|member| member.tier < Tier::Difference)?;
            let mut header = [0; MAX_HEADER];
            core.slabs.load(member.address, &mut header);
            Object(&header)
                .check_of(member.number)
                .filter(|check| check % self.partitions == self.partition)
        });
        drop(leaf);

        // Count extra work, because reading each object header was probably a cache miss.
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

    /// Merges `page` with `twin` if all of their bytes are equal. Returns the shared page, or `None` if
    /// nothing was merged.
    fn join(&mut self, core: &Core, scratch: &mut Scratch, page: u32, twin: u32) -> Option<u32> {
        // Watch the lower page first: watches stay valid only if they are taken in rising page order. A new
        // shared page is watched last, and has a higher number than any user page.
        let lower = scratch.own.watch(core, page.min(twin), 0)?;
        let higher = scratch.own.watch(core, page.max(twin), 1)?;
        if !matches!(scratch.own.pages(), [one, other, ..] if one == other) {
            return None;
        }
        if core.table.is_shared(twin) {
            return link(core, lower, higher).then_some(twin);
        }
        let age = core.table.lock(twin).get(twin).age();
        let shared = self.store_shared(core, scratch, age)?;
        // Use `|` and not `||`, so that both links are tried. The shared page is kept if either link
        // succeeds.
        if link(core, lower, shared) | link(core, higher, shared) {
            return Some(shared.page());
        }
        core.clear(&mut core.table.lock(shared.page()), shared.page());
        None
    }

    /// Stores scratch page 0 as a new shared page with no links, and returns a watch on it. `None` if there
    /// is no free slot or no memory.
    fn store_shared(&mut self, core: &Core, scratch: &mut Scratch, age: u8) -> Option<Watch> {
        let object = scratch.encode_page(core, Effort::Quick);
        let (mut leaf, shared) = self.free_slots.store(core, object, Tier::Warm, age)?;
        Some(leaf.watch(shared))
    }
}

/// Turns the `user` page into a link to the `shared` page. Returns false if either page has changed since
/// they were compared, or if the shared page is a reference or has the most links that it can count.
fn link(core: &Core, user: Watch, shared: Watch) -> bool {
    let mut leaf = core.table.lock(user.page());
    let mut shared_leaf = core.table.lock(shared.page());
    let target = leaf.unchanged(user).and(shared_leaf.unchanged(shared));
    let Some(target) = target
        .filter(|target| target.links() < Slot::MAX_LINKS && !target.has_tier(Tier::Reference))
    else {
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
