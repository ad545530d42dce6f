//! Compaction: the emptiest slabs are closed, and their objects fill the holes of the others.

use super::classes::class_of;
use super::record::{MAX_OBJECTS, Slab, State};
use super::{Lists, Slabs};
use crate::store::frames::Purpose;
use crate::store::region::Shared;
use crate::store::slot::Address;
use crate::sys::Unpoisoned;

/// The most slabs that are looked at under one hold of a class's lock.
const BATCH: usize = 1024;

impl Slabs {
    /// Of a class's next batch of slabs with room, keeps open only as many as their objects would
    /// fill. Returns how many it looked at, and whether those were the last.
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
                    0 => self.relink(&mut lists, slab, State::Draining),
                    kept => *kept -= 1,
                }
            }
        }
        (slabs, next == 0)
    }

    pub fn is_draining(&self, address: Address) -> bool {
        self.directory.get(address.slab).state() == State::Draining
    }

    /// As [`store`](Self::store), for an object that leaves a draining slab. With no frame to be
    /// had it takes a hole that needs none, or a full store could never close its holes.
    pub fn store_moved(&self, object: &[u8]) -> Option<(Address, usize)> {
        self.store(object, Purpose::Maintenance)
            .or_else(|| Some(self.fill(self.take_hole(class_of(object.len()))?, object)))
    }

    /// Opens a batch of a class's slabs that could not be emptied. Returns how many, and whether
    /// those were the last.
    pub fn reopen(&self, class: usize) -> (usize, bool) {
        let mut lists = self.classes[class].lists.lock().unpoisoned();
        let mut slabs = 0;
        for slab in self.list(lists.closed).take(BATCH) {
            self.relink(&mut lists, slab, State::Open);
            slabs += 1;
        }
        (slabs, lists.closed == 0)
    }

    fn take_hole(&self, number: usize) -> Option<Address> {
        let class = &self.classes[number];
        let mut lists = class.lists.lock().unpoisoned();
        for slab in self.list(lists.with_room).take(BATCH) {
            let is_hole = |&index: &usize| !slab.is_live(index) && self.has_frames_at(slab, index);
            match (0..class.capacity).find(is_hole) {
                Some(index) => return Some(self.occupy(&mut lists, slab, index)),
                None => self.relink(&mut lists, slab, State::Closed),
            }
        }
        None
    }

    fn relink(&self, lists: &mut Lists, slab: Slab, state: State) {
        self.unlink(lists, slab);
        slab.set_state(state);
        self.link(lists, slab);
    }
}
