//! The slab operations that compaction needs. The emptiest slabs are marked as draining, and their objects
//! move into the holes of the other slabs.

use denseram_linux::Unpoisoned;

use super::classes::class_of;
use super::record::{MAX_OBJECTS, Slab, SlabState};
use super::{Lists, Slabs};
use crate::frames::Purpose;
use crate::shared_atomic::SharedAtomic;
use crate::slot::SlabAddress;

/// The most slabs to visit while holding a size class's lock.
const BATCH: usize = 1024;

impl Slabs {
    /// Visits the next batch of the class's slabs that have room. The fullest stay open, as many as the
    /// batch's objects would fill, and the rest are marked as draining. Returns the number of slabs visited,
    /// and true if this was the last batch.
    pub fn select_for_draining(&self, class: usize) -> (usize, bool) {
        let class = &self.classes[class];
        let mut lists = class.lists.lock().unpoisoned();
        let first = lists.cursor.unwrap_or(lists.with_room);
        let (mut by_count, mut slabs, mut objects, mut frames, mut next) =
            ([0_u32; MAX_OBJECTS], 0, 0, 0, 0);
        for slab in self.list(first).take(BATCH) {
            by_count[slab.live_count()] += 1;
            (slabs, objects, next) = (slabs + 1, objects + slab.live_count(), slab.next().get());
            frames += slab
                .frames()
                .iter()
                .filter(|frame| frame.get() != 0)
                .count();
        }
        lists.cursor = (next != 0).then_some(next);
        if frames > ((objects * class.stride) >> self.frame_shift) + 1 {
            let mut open = (objects / class.capacity) as u32;
            for kept in by_count.iter_mut().rev() {
                *kept = open.min(*kept);
                open -= *kept;
            }
            for slab in self.list(first).take(slabs) {
                match &mut by_count[slab.live_count()] {
                    0 => self.relink(&mut lists, slab, SlabState::Draining),
                    kept => *kept -= 1,
                }
            }
        }
        (slabs, next == 0)
    }

    pub fn is_draining(&self, address: SlabAddress) -> bool {
        self.directory.get(address.slab).state() == SlabState::Draining
    }

    /// Like [`store`](Self::store), for an object that is leaving a draining slab. If no frame is available,
    /// it uses a hole whose frames are already allocated. Otherwise a full store could never be compacted.
    pub fn store_moved(&self, object: &[u8]) -> Option<(SlabAddress, usize)> {
        self.store(object, Purpose::Maintenance)
            .or_else(|| Some(self.fill(self.take_hole(class_of(object.len()))?, object)))
    }

    /// Reopens a batch of the class's slabs that could not be emptied. Returns the number reopened, and true
    /// if this was the last batch.
    pub fn reopen(&self, class: usize) -> (usize, bool) {
        let mut lists = self.classes[class].lists.lock().unpoisoned();
        let mut slabs = 0;
        for slab in self.list(lists.closed).take(BATCH) {
            self.relink(&mut lists, slab, SlabState::Open);
            slabs += 1;
        }
        (slabs, lists.closed == 0)
    }

    fn take_hole(&self, number: usize) -> Option<SlabAddress> {
        let class = &self.classes[number];
        let mut lists = class.lists.lock().unpoisoned();
        for slab in self.list(lists.with_room).take(BATCH) {
            let is_hole = |&index: &usize| !slab.is_live(index) && self.has_frames_at(slab, index);
            match (0..class.capacity).find(is_hole) {
                Some(index) => return Some(self.occupy(&mut lists, slab, index)),
                None => self.relink(&mut lists, slab, SlabState::Closed),
            }
        }
        None
    }

    fn relink(&self, lists: &mut Lists, slab: Slab, state: SlabState) {
        self.unlink(lists, slab);
        slab.set_state(state);
        self.link(lists, slab);
    }
}
