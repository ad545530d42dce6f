//! The parts of a store, and the one rule that joins them: write the new object, publish it with
//! one store to its slot, then free the old one.

use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use crate::pressure::Policy;
use crate::sys::Unpoisoned;

use super::counters::{Count, Counters, Kind};
use super::dead::DeadSlots;
use super::dictionaries::Dictionaries;
use super::flash::Flash;
use super::frames::{Frames, Purpose};
use super::region::{Region, Word};
use super::signals::Signals;
use super::slabs::Slabs;
use super::slot::{Place, RamPage, Slot, Tier};
use super::table::{Leaf, Table};
use super::watch::Watch;
use super::{Algorithm, Error};
use crate::codec::{Object, SharedCompressor};

/// Maintenance hears of changes once a mebibyte.
const CHANGES_PER_WAKE_UP: i64 = 256;

/// Handles are spread over this many quiesce locks, so that threads do not share one.
pub const QUIESCE_LOCKS: usize = 16;

/// A request holds its quiesce lock for reading while it changes a page. `verify` takes them all.
#[derive(Default)]
#[repr(align(128))]
pub struct QuiesceLock(pub RwLock<()>);

pub struct Core {
    pub region: Arc<Region>,
    pub signals: Arc<Signals>,
    pub frames: Arc<Frames>,
    pub table: Table,
    pub slabs: Slabs,
    pub dictionaries: Dictionaries,
    pub counters: Counters,
    /// `None` if each handle has its own.
    pub compressor: Option<SharedCompressor>,
    pub flash: Option<Flash>,
    pub dead: Option<DeadSlots>,
    pub policy: Mutex<Policy>,
    pub request_quiesce: [QuiesceLock; QUIESCE_LOCKS],
    /// Held for each step of maintenance.
    pub maintenance_quiesce: Mutex<()>,
}

impl Core {
    pub fn algorithm(&self) -> Algorithm {
        Algorithm::from_code(self.region.get(Word::Algorithm))
    }

    pub fn policy(&self) -> MutexGuard<'_, Policy> {
        self.policy.lock().unpoisoned()
    }

    /// Copies an object into RAM, and returns its first member. The caller publishes or frees it.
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
            .add(Count::Bytes(Kind::of_tier(tier)), bytes as i64);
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
        self.counters
            .add(Count::Bytes(Kind::of_tier(member.tier)), -(bytes as i64));
    }

    /// Gives a page other contents, which ends any watch on it.
    pub fn change(&self, leaf: &mut Leaf, page: u32, slot: Slot) {
        leaf.note_change(page);
        self.replace(leaf, page, slot.with_watched(false));
        if self.counters.add(Count::Changes, 1) % CHANGES_PER_WAKE_UP == 0 {
            self.signals.maintenance.wake();
        }
    }

    /// Empties a page.
    pub fn clear(&self, leaf: &mut Leaf, page: u32) {
        if leaf.get(page) != Slot::EMPTY {
            self.change(leaf, page, Slot::EMPTY);
        }
    }

    /// Moves a watched page to its copy at `place`. False if the page has changed since it was copied.
    pub fn publish_copy(&self, leaf: &mut Leaf, watch: Watch, place: Place) -> bool {
        leaf.unchanged(watch)
            .map(|slot| self.replace(leaf, watch.page(), slot.moved_to(place)))
            .is_some()
    }

    /// Publishes `slot`, and frees what the old one was the last to need.
    pub fn replace(&self, leaf: &mut Leaf, page: u32, slot: Slot) {
        let old = leaf.get(page);
        leaf.set(page, slot);
        self.count(page, slot, 1);
        self.count(page, old, -1);
        match old.place() {
            Place::Ram(member)
                if member.of == 1
                    || !leaf
                        .window(page)
                        .any(|(_, slot)| slot.is_in(member.address)) =>
            {
                self.free(member)
            }
            Place::Link(shared) => {
                let mut leaf = self.table.lock(shared);
                match leaf.get(shared) {
                    slot if slot.links() > 1 => leaf.set(shared, slot.with_links(slot.links() - 1)),
                    _ => self.clear(&mut leaf, shared),
                }
            }
            _ => {}
        }
    }

    /// Counts a slot in (`sign` 1) or out (-1).
    pub fn count(&self, page: u32, slot: Slot, sign: i64) {
        if slot == Slot::EMPTY {
            return;
        }
        if !self.table.is_shared(page) {
            self.counters.add(Count::Data, sign);
        }
        if let Some(kind) = Kind::of(slot.place()) {
            self.counters.add(Count::Pages(kind), sign);
        }
        if let (Place::Flash(record), Some(flash)) = (slot.place(), &self.flash) {
            flash.count(record, sign);
            self.counters
                .add(Count::Bytes(Kind::Flash), sign * record.bytes() as i64);
        }
    }
}
