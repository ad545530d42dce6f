//! Compaction: the emptiest slabs are closed, and their objects fill the holes of the others.

use super::classes::class_of;
use super::record::{MAX_OBJECTS, Slab, State};
use super::{Lists, Slabs};
use crate::store::frames::Claim;
use crate::store::region::Shared;
use crate::store::slot::Address;
use crate::sys::Unpoisoned;

impl Slabs {
    /// In each class, keeps open only as many slabs with room as their objects would fill.
    pub fn start_draining(&self) {
        for class in &self.classes {
            let mut lists = class.lists.lock().unpoisoned();
            let (mut by_count, mut objects, mut frames) = ([0_u32; MAX_OBJECTS], 0, 0);
            for slab in self.list(lists.with_room) {
                by_count[slab.live_count()] += 1;
                objects += slab.live_count();
                frames += slab
                    .frames()
                    .iter()
                    .filter(|frame| frame.get() != 0)
                    .count();
            }
            if frames <= ((objects * class.stride) >> self.frame_shift) + 1 {
                continue;
            }
            let mut open = (objects / class.capacity) as u32;
            for kept in by_count.iter_mut().rev() {
                *kept = open.min(*kept);
                open -= *kept;
            }
            for slab in self.list(lists.with_room) {
                match &mut by_count[slab.live_count()] {
                    0 => self.relink(&mut lists, slab, State::Draining),
                    kept => *kept -= 1,
                }
            }
        }
    }

    pub fn is_draining(&self, address: Address) -> bool {
        self.directory.get(address.slab).state() == State::Draining
    }

    /// As [`store`](Self::store), for an object that leaves a draining slab. With no frame to be
    /// had it takes a hole that needs none, or a full store could never close its holes.
    pub fn store_moved(&self, object: &[u8]) -> Option<(Address, usize)> {
        self.store(object, Claim::Maintenance)
            .or_else(|| Some(self.fill(self.take_hole(class_of(object.len()))?, object)))
    }

    /// Opens the slabs that could not be emptied.
    pub fn stop_draining(&self) {
        for class in &self.classes {
            let mut lists = class.lists.lock().unpoisoned();
            for slab in self.list(lists.closed) {
                self.relink(&mut lists, slab, State::Open);
            }
        }
    }

    fn take_hole(&self, number: usize) -> Option<Address> {
        let class = &self.classes[number];
        let mut lists = class.lists.lock().unpoisoned();
        for slab in self.list(lists.with_room) {
            let is_hole = |&index: &usize| !slab.is_live(index) && self.has_frames_at(slab, index);
            match (0..class.capacity).find(is_hole) {
                Some(index) => return Some(self.occupy(&mut lists, slab, index)),
                None => self.relink(&mut lists, slab, State::Aside),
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
