//! The slot table, which maps page numbers to slots. It consists of *leaves*. A leaf is one frame of slots,
//! and exists only while one of its pages holds data.
//!
//! A leaf's lock guards its slots, and keeps alive the objects that they point to. The lock order is: at most
//! one leaf of user pages, and then at most one leaf of shared pages.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};

use denseram_linux::Unpoisoned;

use super::error::Error;
use super::frames::{Frames, Purpose};
use super::region::Region;
use super::shared_atomic::SharedAtomic;
use super::slot::Slot;
use super::test_points::race_point;
use super::watch::{Rounds, Watch};

/// The number of pages in a *window*, an aligned group of pages. All pages of a cluster are in one window. So
/// scanning that window finds every user of the cluster, and no reference count is needed.
pub const WINDOW: u32 = 64;
const MOST_SKIPPED_LEAVES: usize = 512;
const USER_STRIPES: usize = 251;
const SHARED_STRIPES: usize = 16;

#[cfg(test)]
thread_local! {
    /// The number of times that this thread has locked a leaf.
    pub static LOCKS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
    /// The number of leaf locks that this thread holds.
    pub static HELD: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

/// The change counters of one lock stripe. Each counter is shared by many of the stripe's pages.
type Versions = [u32; VERSIONS];
const VERSIONS: usize = 29;

#[derive(Default)]
#[repr(align(128))]
struct Stripe(Mutex<Versions>);

pub struct SlotTable {
    region: Arc<Region>,
    frames: Arc<Frames>,
    stripes: Box<[Stripe]>,
    rounds: Rounds<WINDOW>,
    leaf_shift: u32,
    first_shared: u32,
}

impl SlotTable {
    pub fn new(region: Arc<Region>, frames: Arc<Frames>) -> Self {
        Self {
            stripes: (0..USER_STRIPES + SHARED_STRIPES)
                .map(|_| Stripe::default())
                .collect(),
            rounds: Rounds::default(),
            leaf_shift: region.geometry.slots_per_leaf().ilog2(),
            first_shared: region.geometry.shared_pages().start,
            region,
            frames,
        }
    }

    pub fn is_shared(&self, page: u32) -> bool {
        page >= self.first_shared
    }

    /// The first page after the leaf that holds `page`.
    pub fn leaf_end(&self, page: u32) -> u32 {
        ((page >> self.leaf_shift) + 1) << self.leaf_shift
    }

    /// The next page, from `page` on, that a walk over the table must visit. Leaves that do not exist are
    /// skipped, but only a bounded number of them, so that no call takes long. `None` at the end of the
    /// table.
    pub fn next_window(&self, page: u32) -> Option<u32> {
        let first = (page >> self.leaf_shift) as usize;
        let leaves = self.region.leaves().get(first..)?.iter();
        let ahead = leaves
            .enumerate()
            .position(|(skipped, frame)| frame.get() != 0 || skipped == MOST_SKIPPED_LEAVES)?;
        Some(page.max(((first + ahead) as u32) << self.leaf_shift))
    }

    /// The number of windows in the leaves that exist.
    pub fn count_windows(&self) -> u64 {
        let leaves = self
            .region
            .leaves()
            .iter()
            .filter(|frame| frame.get() != 0)
            .count();
        ((leaves as u64) << self.leaf_shift) / u64::from(WINDOW)
    }

    /// The number of pages before `end` that hold data.
    pub fn count_below(&self, end: u32) -> u64 {
        let (mut next, mut count) = (0, 0);
        while let Some(first) = self.next_window(next).filter(|&first| first < end) {
            next = self.leaf_end(first).min(end);
            let leaf = self.lock(first);
            count += (first..next)
                .filter(|&page| leaf.get(page) != Slot::EMPTY)
                .count() as u64;
        }
        count
    }

    /// Locks the leaf that holds `page`.
    pub fn lock(&self, page: u32) -> Leaf<'_> {
        let number = (page >> self.leaf_shift) as usize;
        let stripe = if self.is_shared(page) {
            USER_STRIPES + number % SHARED_STRIPES
        } else {
            number % USER_STRIPES
        };
        race_point();
        #[cfg(test)]
        {
            LOCKS.set(LOCKS.get() + 1);
            HELD.set(HELD.get() + 1);
        }
        let versions = self.stripes[stripe].0.lock().unpoisoned();
        let frame = self.region.leaves()[number].get();
        Leaf {
            table: self,
            number,
            slots: if frame == 0 {
                &[]
            } else {
                self.region.table(frame)
            },
            versions,
            cleared: false,
        }
    }

    /// Visits every window of every leaf, with the leaf locked.
    pub fn for_each_window(&self, mut visit: impl FnMut(&mut Leaf, u32)) {
        let mut next = 0;
        while let Some(window) = self.next_window(next) {
            visit(&mut self.lock(window), window);
            next = window + WINDOW;
        }
    }
}

/// A locked leaf. The leaf need not exist, in which case all of its slots read as empty.
pub struct Leaf<'a> {
    table: &'a SlotTable,
    number: usize,
    slots: &'a [AtomicU64],
    versions: MutexGuard<'a, Versions>,
    cleared: bool,
}

impl Leaf<'_> {
    pub fn is_present(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Allocates the leaf if it does not exist, so that its slots can be set.
    pub fn ensure(&mut self, purpose: Purpose) -> Result<(), Error> {
        if !self.is_present() {
            let frame = self
                .table
                .frames
                .take_zeroed(purpose)
                .ok_or(Error::NoSpace)?;
            self.table.region.leaves()[self.number].publish(frame);
            self.slots = self.table.region.table(frame);
            self.cleared = true;
        }
        Ok(())
    }

    #[inline]
    pub fn get(&self, page: u32) -> Slot {
        self.slots
            .get(self.index(page))
            .map_or(Slot::EMPTY, |slot| Slot(slot.get()))
    }

    /// The pages and slots of the window that holds `page`.
    pub fn window(&self, page: u32) -> impl Iterator<Item = (u32, Slot)> {
        let first = page - page % WINDOW;
        (first..first + WINDOW).map(|page| (page, self.get(page)))
    }

    /// Publishes `slot` for `page`. The caller must free whatever the old slot pointed to. This can clear the
    /// watched bit, but never sets it.
    pub fn set(&mut self, page: u32, slot: Slot) {
        let slot = slot.with_watched(slot.is_watched() && self.get(page).is_watched());
        self.slots[self.index(page)].publish(slot.0);
        self.cleared = slot == Slot::EMPTY;
    }

    /// Starts a [`Watch`] on a page that holds data. The caller must copy the page before it unlocks the
    /// leaf.
    pub fn watch(&mut self, page: u32) -> Watch {
        let watch = self.table.rounds.watch(page);
        self.slots[self.index(page)].publish(self.get(page).with_watched(true).0);
        watch
    }

    /// Returns the watched page's slot if the copy made under `watch` may still be published. `None` if the
    /// page has changed, or if the watch's round has ended.
    pub fn unchanged(&self, watch: Watch) -> Option<Slot> {
        let slot = self.get(watch.page());
        (slot.is_watched() && self.table.rounds.is_current(watch)).then_some(slot)
    }

    /// Empties a slot without ever freeing the leaf. This is for recovery, which frees empty leaves itself.
    pub fn forget(&mut self, page: u32) {
        self.slots[self.index(page)].publish(Slot::EMPTY.0);
    }

    /// A counter that changes whenever the contents of `page` change. Pages share counters, so it can also
    /// change when they do not.
    pub fn version(&self, page: u32) -> u32 {
        self.versions[page as usize % VERSIONS]
    }

    pub fn note_change(&mut self, page: u32) {
        let version = &mut self.versions[page as usize % VERSIONS];
        *version = version.wrapping_add(1);
    }

    #[inline]
    fn index(&self, page: u32) -> usize {
        debug_assert_eq!((page >> self.table.leaf_shift) as usize, self.number);
        (page & ((1 << self.table.leaf_shift) - 1)) as usize
    }
}

impl Drop for Leaf<'_> {
    fn drop(&mut self) {
        #[cfg(test)]
        HELD.set(HELD.get() - 1);
        // A simulated crash unwinds through here, and must not clean up what a real crash would leave.
        if self.cleared
            && !std::thread::panicking()
            && self.slots.iter().rev().all(|slot| slot.get() == 0)
        {
            let entry = &self.table.region.leaves()[self.number];
            let frame = entry.get();
            entry.publish(0);
            self.table.frames.put(frame);
        }
    }
}
