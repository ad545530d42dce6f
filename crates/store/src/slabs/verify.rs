//! Checks the slabs' invariants, for [`verify`](crate::verify).

use std::sync::atomic::Ordering::Relaxed;

use denseram_linux::Unpoisoned;

use super::record::{MAX_OBJECTS, SlabState};
use super::{CLASSES, Slabs};
use crate::invariant::{Fingerprint, Violation, require};
use crate::region::Word;
use crate::shared_atomic::SharedAtomic;
use crate::slot::SlabAddress;

impl Slabs {
    /// Checks the slab records, lists and counters. The store must not change meanwhile. Adds the frames that
    /// slabs use to `frames`, and returns the fingerprint of the live objects.
    pub fn verify(&self, frames: &mut Fingerprint) -> Result<Fingerprint, Violation> {
        for frame in self
            .region
            .used_slab_frames()
            .iter()
            .map(SharedAtomic::get)
            .filter(|&frame| frame != 0)
        {
            require(
                u64::from(frame) <= self.region.get(Word::TopFrame),
                "slab records are outside the arena",
            )?;
            frames.add(frame, 1);
        }
        let (mut objects, mut waste, mut with_room) =
            (Fingerprint::default(), [0; CLASSES], [0; CLASSES]);
        for slab in self.directory.all() {
            let number = slab
                .class()
                .filter(|&class| class < CLASSES)
                .ok_or("a slab has no size class")?;
            let (class, live) = (&self.classes[number], slab.live_count());
            require(live > 0, "an empty slab was not freed")?;
            for index in (0..MAX_OBJECTS).filter(|&index| slab.is_live(index)) {
                require(
                    index < class.capacity,
                    "an object is past the end of its slab",
                )?;
                objects.add_object(SlabAddress {
                    slab: slab.id,
                    index: index as u8,
                });
            }
            for (position, frame) in slab.frames().iter().map(SharedAtomic::get).enumerate() {
                require(
                    (frame != 0) == self.is_needed(slab, position),
                    "a slab lacks a frame, or has one too many",
                )?;
                frames.add(frame, (frame != 0).into());
                waste[number] += i64::from(frame != 0) << self.frame_shift;
            }
            waste[number] -= (live * class.stride) as i64;
            with_room[number] += usize::from(live < class.capacity);
        }
        for (number, class) in self.classes.iter().enumerate() {
            require(
                class.waste.load(Relaxed) == waste[number],
                "a count of wasted bytes is wrong",
            )?;
            let lists = class.lists.lock().unpoisoned();
            let open = self.verify_list(lists.with_room, number, true, with_room[number])?;
            let closed = self.verify_list(lists.closed, number, false, with_room[number])?;
            require(
                open + closed == with_room[number],
                "a slab with room is on no list",
            )?;
        }
        Ok(objects)
    }

    /// The size in bytes of the object at `address`, or `None` if there is no live object there.
    pub fn size_if_live(&self, address: SlabAddress) -> Option<usize> {
        let slab = self.directory.find(address.slab)?;
        slab.is_live(address.index.into())
            .then(|| self.class(slab).size)
    }

    /// Checks the list that starts at slab `next`, and returns its length. A list of more than `most` slabs
    /// is an error, which also catches a cycle.
    fn verify_list(
        &self,
        mut next: u32,
        class: usize,
        open: bool,
        most: usize,
    ) -> Result<usize, Violation> {
        let (mut previous, mut length) = (0, 0);
        while next != 0 {
            let slab = self
                .directory
                .find(next)
                .ok_or("a list has a slab that was freed")?;
            let belongs = slab.class() == Some(class)
                && slab.live_count() < self.classes[class].capacity
                && (slab.state() == SlabState::Open) == open;
            require(
                belongs && length < most && slab.previous().get() == previous,
                "a list of slabs is broken",
            )?;
            (previous, next, length) = (next, slab.next().get(), length + 1);
        }
        Ok(length)
    }
}
