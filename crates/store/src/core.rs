//! Holds the parts of a store, and changes pages in the order that survives a crash.
//!
//! The order is: write the new object, publish it with one atomic store to the page's slot, and only then
//! free the old object.

use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use denseram_codec::{DIFFERENCE_OVERHEAD, Object, SharedCompressor};
use denseram_linux::Unpoisoned;

use super::algorithm::Algorithm;
use super::counters::{CounterId, PageKind, StoreCounters};
use super::dead::DeadPages;
use super::dictionaries::Dictionaries;
use super::error::Error;
use super::flash::backing::Flash;
use super::frames::{Frames, Purpose};
use super::pressure::Policy;
use super::region::{FORMAT_VERSION, Region, Word};
use super::signals::StoreSignals;
use super::sketch_index::SketchIndex;
use super::slabs::Slabs;
use super::slot::{Place, RamPage, Slot, Tier};
use super::table::{Leaf, SlotTable};
use super::watch::Watch;

/// The number of page changes by one thread after which maintenance is woken: 1 MiB of data.
const CHANGES_PER_WAKE_UP: i64 = 256;

/// The number of quiesce locks. Handles are spread over them, so that threads do not contend for one lock.
pub const QUIESCE_LOCKS: usize = 16;

/// Lets `verify` pause all requests. A request holds one of these locks for reading while it changes a page,
/// and `verify` takes them all for writing.
#[derive(Default)]
#[repr(align(128))]
pub struct QuiesceLock(pub RwLock<()>);

pub struct Core {
    pub region: Arc<Region>,
    pub signals: Arc<StoreSignals>,
    pub frames: Arc<Frames>,
    pub table: SlotTable,
    pub slabs: Slabs,
    pub dictionaries: Dictionaries,
    pub counters: StoreCounters,
    pub sketches: SketchIndex,
    /// The zstd context that all handles share, or `None` if each handle has its own.
    pub compressor: Option<SharedCompressor>,
    pub flash: Option<Flash>,
    pub dead: Option<DeadPages>,
    pub policy: Mutex<Policy>,
    pub request_quiesce: [QuiesceLock; QUIESCE_LOCKS],
    /// Held during each maintenance step, so that `verify` can pause maintenance.
    pub maintenance_quiesce: Mutex<()>,
}

impl Core {
    /// The algorithm to use now.
    ///
    /// During an upgrade's hand-over the region still has the old format, and the old release may take it back.
    /// Until then `auto` acts as `lz4`, which every format has, and which neither recompresses nor trains.
    pub fn algorithm(&self) -> Algorithm {
        match Algorithm::from_code(self.region.get(Word::Algorithm)) {
            Algorithm::Auto if self.region.get(Word::Version) < FORMAT_VERSION => Algorithm::Lz4,
            chosen => chosen,
        }
    }

    pub fn policy(&self) -> MutexGuard<'_, Policy> {
        self.policy.lock().unpoisoned()
    }

    /// Copies an object into a slab, and returns the location of its first page. The caller must either
    /// publish the object in a slot or free it.
    pub fn store(&self, object: Object, tier: Tier, purpose: Purpose) -> Result<RamPage, Error> {
        let tier = if object.is_raw() && object.pages() == 1 {
            Tier::Raw
        } else {
            tier
        };
        if purpose != Purpose::Maintenance && self.frames.room().is_deep_in_margin() {
            return Err(Error::NoSpace);
        }
        let (address, bytes) = self.slabs.store(object.0, purpose).ok_or(Error::NoSpace)?;
        self.counters
            .add(CounterId::Bytes(PageKind::of_tier(tier)), bytes as i64);
        Ok(RamPage {
            address,
            tier,
            dictionary: object.dictionary(),
            number: 0,
            of: object.pages() as u8,
        })
    }

    /// Frees an object that no slot points at.
    pub fn free(&self, member: RamPage) {
        let bytes = self.slabs.free(member.address);
        self.counters.add(
            CounterId::Bytes(PageKind::of_tier(member.tier)),
            -(bytes as i64),
        );
    }

    /// Publishes new contents for `page`. This also invalidates any [`Watch`] on the page.
    pub fn change(&self, leaf: &mut Leaf, page: u32, slot: Slot) {
        leaf.note_change(page);
        self.replace(leaf, page, slot.with_watched(false));
        if self.counters.add(CounterId::Changes, 1) % CHANGES_PER_WAKE_UP == 0 {
            self.signals.maintenance.wake();
        }
    }

    /// Discards `page`, so that it reads as zeros.
    pub fn clear(&self, leaf: &mut Leaf, page: u32) {
        if leaf.get(page) != Slot::EMPTY {
            self.change(leaf, page, Slot::EMPTY);
        }
    }

    /// Runs one step of the sweep of dead pages. Returns false when the sweep has reached the end.
    pub fn sweep(&self, dead: &DeadPages) -> bool {
        dead.sweep(
            &self.table,
            self.region.geometry.user_pages(),
            |leaf, page| self.clear(leaf, page),
        )
    }

    /// Points a watched page's slot to the copy at `place`. Returns false, and does nothing, if the page may
    /// have changed since it was copied, or if the copy would make or unmake a reference.
    pub fn publish_copy(&self, leaf: &mut Leaf, watch: Watch, place: Place) -> bool {
        let is_reference = Slot::new(place).has_tier(Tier::Reference);
        leaf.unchanged(watch)
            .filter(|slot| slot.has_tier(Tier::Reference) == is_reference)
            .map(|slot| self.replace(leaf, watch.page(), slot.moved_to(place)))
            .is_some()
    }

    /// Stores `slot` for `page`. Then frees the old slot's object or shared page, unless another slot still
    /// uses it.
    pub fn replace(&self, leaf: &mut Leaf, page: u32, slot: Slot) {
        let old = leaf.get(page);
        leaf.set(page, slot);
        self.count(page, slot, 1);
        self.count(page, old, -1);
        match old.place() {
            Place::Ram(member) if member.tier == Tier::Difference => {
                // Only slab compaction replaces a difference by a difference, and the copy inherits the link.
                if !slot.has_tier(Tier::Difference)
                    && let Some(reference) = self.reference_of(member)
                {
                    self.unlink(reference);
                }
                self.free(member);
            }
            Place::Ram(member)
                if member.of == 1
                    || !leaf
                        .window(page)
                        .any(|(_, slot)| slot.is_in(member.address)) =>
            {
                self.free(member)
            }
            Place::Link(shared) => self.unlink(shared),
            _ => {}
        }
    }

    /// Takes one link from a shared page, and frees the page if that was its last link.
    pub fn unlink(&self, shared: u32) {
        let mut leaf = self.table.lock(shared);
        match leaf.get(shared) {
            slot if slot.links() > 1 => leaf.set(shared, slot.with_links(slot.links() - 1)),
            _ => self.clear(&mut leaf, shared),
        }
    }

    /// The shared page that a `difference` needs. `None` if the object is damaged. The caller must have locked
    /// the difference's leaf.
    pub fn reference_of(&self, difference: RamPage) -> Option<u32> {
        let mut start = [0; DIFFERENCE_OVERHEAD];
        self.slabs.load(difference.address, &mut start);
        self.reference_in(Object(&start))
    }

    /// Like [`reference_of`](Self::reference_of), for a `difference` that has been loaded.
    pub fn reference_in(&self, difference: Object) -> Option<u32> {
        let shared_pages = self.region.geometry.shared_pages();
        difference
            .reference()
            .filter(|page| shared_pages.contains(page))
    }

    /// Adds `slot` to the counters if `sign` is 1, or subtracts it if `sign` is -1.
    pub fn count(&self, page: u32, slot: Slot, sign: i64) {
        if slot == Slot::EMPTY {
            return;
        }
        if !self.table.is_shared(page) {
            self.counters.add(CounterId::Data, sign);
        }
        if let Some(kind) = PageKind::of(slot.place()) {
            self.counters.add(CounterId::Pages(kind), sign);
        }
        if let (Place::Flash(record), Some(flash)) = (slot.place(), &self.flash) {
            flash.count(record, sign);
            self.counters.add(
                CounterId::Bytes(PageKind::Flash),
                sign * record.bytes() as i64,
            );
        }
    }
}
