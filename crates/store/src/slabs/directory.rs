//! Allocates slab numbers, and finds each slab's record. The records are stored in frames of their own. Such
//! a frame is allocated for its first slab, and freed with its last.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use denseram_linux::Unpoisoned;

use super::record::{RECORD_BYTES, Slab};
use crate::frames::{Frames, Purpose};
use crate::pool::NumberPool;
use crate::region::Region;
use crate::shared_atomic::SharedAtomic;
use crate::slot::Slot;

/// Maps slab numbers to records. Slabs are numbered from 1, and 0 marks the end of a list.
pub struct Directory {
    region: Arc<Region>,
    frames: Arc<Frames>,
    per_frame: u32,
    free: NumberPool,
    /// The highest slab number allocated. This lock is taken only to create or destroy a slab.
    highest: Mutex<u32>,
}

impl Directory {
    pub fn new(region: Arc<Region>, frames: Arc<Frames>) -> io::Result<Self> {
        let per_frame = region.geometry.records_per_frame();
        Ok(Self {
            free: NumberPool::new(region.geometry.frames + per_frame)?,
            highest: Mutex::new(0),
            per_frame,
            region,
            frames,
        })
    }

    /// The record of slab `id`, which must exist.
    #[inline]
    pub fn get(&self, id: u32) -> Slab<'_> {
        const WORDS: usize = RECORD_BYTES / size_of::<u32>();
        let words = self.region.table(self.entry(id).get());
        let first = (id % self.per_frame) as usize * WORDS;
        Slab {
            id,
            words: &words[first..first + WORDS],
        }
    }

    /// The byte offset in the region of the record of slab `id`, which must exist.
    pub fn offset_of(&self, id: u32) -> usize {
        let frame = self.entry(id).get();
        self.region.frames(frame..frame + 1).start + (id % self.per_frame) as usize * RECORD_BYTES
    }

    /// The record of slab `id`, or `None` if there is no such slab.
    pub fn find(&self, id: u32) -> Option<Slab<'_>> {
        let entry = self
            .region
            .slab_frames()
            .get((id / self.per_frame) as usize)?;
        (entry.get() != 0)
            .then(|| self.get(id))
            .filter(|slab| slab.class().is_some())
    }

    /// Every slab that exists, for recovery and verification.
    pub fn all(&self) -> impl Iterator<Item = Slab<'_>> {
        let last = self
            .region
            .used_slab_frames()
            .iter()
            .rposition(|frame| frame.get() != 0);
        let end = last.map_or(0, |last| (last as u32 + 1) * self.per_frame);
        (1..end).filter_map(|id| self.find(id))
    }

    pub fn create(&self, class: usize, purpose: Purpose) -> Option<Slab<'_>> {
        let mut highest = self.highest.lock().unpoisoned();
        let id = self.free.take(0).or_else(|| {
            (*highest < self.region.geometry.frames.min(Slot::MAX_SLAB)).then(|| {
                *highest += 1;
                *highest
            })
        })?;
        if self.entry(id).get() == 0 {
            let Some(frame) = self.frames.take_zeroed(purpose) else {
                self.free.put(id);
                return None;
            };
            self.entry(id).publish(frame);
        }
        let slab = self.get(id);
        slab.forget();
        slab.set_class(Some(class));
        Some(slab)
    }

    /// Frees the record of a slab that has no frames.
    pub fn destroy(&self, slab: Slab) {
        let _highest = self.highest.lock().unpoisoned();
        slab.set_class(None);
        self.free.put(slab.id);
        if self.is_unused(slab.id) {
            let frame = self.entry(slab.id).get();
            self.entry(slab.id).publish(0);
            self.frames.put(frame);
        }
    }

    /// Rebuilds the pool of free slab numbers, after recovery has dropped the empty slabs. Calls `keep_frame`
    /// for each frame that still holds records.
    pub fn adopt(&self, mut keep_frame: impl FnMut(u32) -> io::Result<()>) -> io::Result<()> {
        let highest = self.all().last().map_or(0, |slab| slab.id);
        (1..=highest)
            .filter(|&id| self.find(id).is_none())
            .for_each(|id| self.free.put(id));
        *self.highest.lock().unpoisoned() = highest;
        for (number, entry) in (0..).zip(self.region.used_slab_frames()) {
            match entry.get() {
                0 => {}
                _ if self.is_unused(number * self.per_frame) => entry.publish(0),
                frame => keep_frame(frame)?,
            }
        }
        Ok(())
    }

    /// True if all the records in the frame that holds record `id` are free.
    fn is_unused(&self, id: u32) -> bool {
        let first = id - id % self.per_frame;
        (first..first + self.per_frame).all(|id| self.get(id).class().is_none())
    }

    fn entry(&self, id: u32) -> &AtomicU32 {
        &self.region.slab_frames()[(id / self.per_frame) as usize]
    }
}
