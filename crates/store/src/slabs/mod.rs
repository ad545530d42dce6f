//! The slab allocator, which stores objects in RAM.
//!
//! Each slab holds objects of one size class, end to end across its frames. Those frames need not be
//! adjacent. A frame is freed as soon as no live object touches it.

mod classes;
mod compaction;
mod directory;
pub mod record;
mod verify;

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use denseram_linux::Unpoisoned;

pub use self::classes::CLASSES;
use self::classes::{capacity_of, class_of, size_of_class, stride_of};
use self::directory::Directory;
use self::record::{HEADERS_OFFSET, Slab, SlabState};
use super::frames::{Frames, Purpose};
use super::region::Region;
use super::shared_atomic::SharedAtomic;
use super::slot::SlabAddress;

/// The heads of a size class's two linked lists of slabs. A full slab is on neither list.
#[derive(Default)]
struct Lists {
    with_room: u32,
    closed: u32,
    /// The slab in `with_room` at which [`Slabs::select_for_draining`] resumes.
    cursor: Option<u32>,
}

impl Lists {
    fn head_for(&mut self, slab: Slab) -> &mut u32 {
        match slab.state() {
            SlabState::Open => &mut self.with_room,
            SlabState::Draining | SlabState::Closed => &mut self.closed,
        }
    }
}

#[repr(align(64))]
struct SizeClass {
    size: usize,
    stride: usize,
    capacity: usize,
    lists: Mutex<Lists>,
    /// The bytes in this class's frames that hold no live object.
    waste: AtomicI64,
}

pub struct Slabs {
    region: Arc<Region>,
    frames: Arc<Frames>,
    directory: Directory,
    classes: Box<[SizeClass]>,
    frame_shift: u32,
}

impl Slabs {
    pub fn new(region: Arc<Region>, frames: Arc<Frames>) -> io::Result<Self> {
        let class = |class| SizeClass {
            size: size_of_class(class),
            stride: stride_of(class),
            capacity: capacity_of(class, region.geometry.frame_bytes),
            lists: Mutex::default(),
            waste: AtomicI64::new(0),
        };
        Ok(Self {
            classes: (0..CLASSES).map(class).collect(),
            directory: Directory::new(region.clone(), frames.clone())?,
            frame_shift: region.geometry.frame_bytes.ilog2(),
            region,
            frames,
        })
    }

    /// Copies `object` into a slab. Returns its address and the bytes that it takes there, or `None` if there
    /// is no memory.
    pub fn store(&self, object: &[u8], purpose: Purpose) -> Option<(SlabAddress, usize)> {
        let address = self.allocate(class_of(object.len()), purpose)?;
        Some(self.fill(address, object))
    }

    /// Copies a live object into `out`, or as much of its start as fits. Returns the bytes copied.
    pub fn load(&self, address: SlabAddress, out: &mut [u8]) -> usize {
        let length = self.size_at(address).min(out.len());
        self.for_each_piece(address, length, |offset, piece| {
            self.region.read(offset, &mut out[piece]);
        });
        length
    }

    /// Frees an object and returns the bytes that it took.
    pub fn free(&self, address: SlabAddress) -> usize {
        let slab = self.directory.get(address.slab);
        let class = self.class(slab);
        let mut lists = class.lists.lock().unpoisoned();
        if slab.live_count() == class.capacity {
            self.link(&mut lists, slab);
        }
        slab.set_live(address.index.into(), false);
        class.waste.fetch_add(class.stride as i64, Relaxed);
        self.free_unneeded(&mut lists, slab, address.index.into());
        class.size
    }

    /// Bytes of slab frames that hold no live object.
    pub fn waste(&self) -> u64 {
        self.classes
            .iter()
            .map(|class| class.waste.load(Relaxed).max(0) as u64)
            .sum()
    }

    /// Calls `visit` for each contiguous piece of the first `length` bytes of an object. The arguments are
    /// the piece's byte offset in the region, and its range within the object.
    pub fn for_each_piece(
        &self,
        address: SlabAddress,
        length: usize,
        mut visit: impl FnMut(usize, Range<usize>),
    ) {
        let slab = self.directory.get(address.slab);
        let (class, index) = (self.class(slab), usize::from(address.index));
        let in_record = class.size - class.stride;
        let mut done = in_record.min(length);
        if done > 0 {
            visit(
                self.directory.offset_of(slab.id) + HEADERS_OFFSET + index * in_record,
                0..done,
            );
        }
        while done < length {
            let position = index * class.stride + done - in_record;
            let frame = slab.frames()[position >> self.frame_shift].get();
            let within = position & (self.region.geometry.frame_bytes - 1);
            let end = length.min(done + self.region.geometry.frame_bytes - within);
            visit(
                self.region.frames(frame..frame + 1).start + within,
                done..end,
            );
            done = end;
        }
    }

    fn allocate(&self, number: usize, purpose: Purpose) -> Option<SlabAddress> {
        let class = &self.classes[number];
        let mut lists = class.lists.lock().unpoisoned();
        if lists.with_room == 0 {
            self.link(&mut lists, self.directory.create(number, purpose)?);
        }
        let slab = self.directory.get(lists.with_room);
        let index = slab.first_free();
        for entry in &slab.frames()[self.span(class, index)] {
            if entry.get() == 0 {
                let Some(frame) = self.frames.take(purpose) else {
                    self.free_unneeded(&mut lists, slab, index);
                    return None;
                };
                entry.publish(frame);
                class.waste.fetch_add(1 << self.frame_shift, Relaxed);
            }
        }
        Some(self.occupy(&mut lists, slab, index))
    }

    /// Marks the free position `index` as live. The frames under it must already be allocated.
    fn occupy(&self, lists: &mut Lists, slab: Slab, index: usize) -> SlabAddress {
        let class = self.class(slab);
        slab.set_live(index, true);
        class.waste.fetch_sub(class.stride as i64, Relaxed);
        if slab.live_count() == class.capacity {
            self.unlink(lists, slab);
        }
        SlabAddress {
            slab: slab.id,
            index: index as u8,
        }
    }

    fn fill(&self, address: SlabAddress, object: &[u8]) -> (SlabAddress, usize) {
        self.for_each_piece(address, object.len(), |offset, piece| {
            self.region.write(offset, &object[piece]);
        });
        (address, self.size_at(address))
    }

    fn has_frames_at(&self, slab: Slab, index: usize) -> bool {
        let frames = &slab.frames()[self.span(self.class(slab), index)];
        frames.iter().all(|frame| frame.get() != 0)
    }

    /// Frees the frames that only the object at `index` needed. Also frees the slab if it is empty.
    fn free_unneeded(&self, lists: &mut Lists, slab: Slab, index: usize) {
        let class = self.class(slab);
        for position in self.span(class, index) {
            let entry = &slab.frames()[position];
            let frame = entry.get();
            if frame != 0 && !self.is_needed(slab, position) {
                entry.publish(0);
                self.frames.put(frame);
                class.waste.fetch_sub(1 << self.frame_shift, Relaxed);
            }
        }
        if slab.live_count() == 0 {
            self.unlink(lists, slab);
            self.directory.destroy(slab);
        }
    }

    /// True if a live object touches the slab's frame at `position`.
    fn is_needed(&self, slab: Slab, position: usize) -> bool {
        let SizeClass {
            stride, capacity, ..
        } = *self.class(slab);
        let end = ((position + 1) << self.frame_shift)
            .div_ceil(stride)
            .min(capacity);
        ((position << self.frame_shift) / stride..end).any(|index| slab.is_live(index))
    }

    /// The positions, in the slab's array of frames, of the frames under the object at `index`.
    fn span(&self, class: &SizeClass, index: usize) -> RangeInclusive<usize> {
        (index * class.stride) >> self.frame_shift
            ..=((index + 1) * class.stride - 1) >> self.frame_shift
    }

    /// The bytes that a live object takes.
    pub fn size_at(&self, address: SlabAddress) -> usize {
        self.class(self.directory.get(address.slab)).size
    }

    fn class(&self, slab: Slab) -> &SizeClass {
        &self.classes[slab.class().expect("the slab exists")]
    }

    fn link(&self, lists: &mut Lists, slab: Slab) {
        let next = std::mem::replace(lists.head_for(slab), slab.id);
        slab.next().store(next, Relaxed);
        slab.previous().store(0, Relaxed);
        if next != 0 {
            self.directory.get(next).previous().store(slab.id, Relaxed);
        }
    }

    fn unlink(&self, lists: &mut Lists, slab: Slab) {
        let (next, previous) = (slab.next().load(Relaxed), slab.previous().load(Relaxed));
        if lists.cursor == Some(slab.id) {
            lists.cursor = Some(next);
        }
        match previous {
            0 => *lists.head_for(slab) = next,
            _ => self.directory.get(previous).next().store(next, Relaxed),
        }
        if next != 0 {
            self.directory.get(next).previous().store(previous, Relaxed);
        }
    }

    /// Iterates over the list that starts at slab `next`. The caller may move the slab just yielded to
    /// another list.
    fn list(&self, mut next: u32) -> impl Iterator<Item = Slab<'_>> {
        std::iter::from_fn(move || {
            let slab = (next != 0).then(|| self.directory.get(next))?;
            next = slab.next().load(Relaxed);
            Some(slab)
        })
    }
}

/// Recovery: an object is live if, and only if, a slot points at it.
impl Slabs {
    pub fn forget_objects(&self) {
        self.directory.all().for_each(Slab::forget);
    }

    /// True if `address` lies in a slab that has the frames for it.
    pub fn can_adopt(&self, address: SlabAddress) -> bool {
        self.directory.find(address.slab).is_some_and(|slab| {
            let (class, index) = (
                slab.class().and_then(|class| self.classes.get(class)),
                address.index.into(),
            );
            class.is_some_and(|class| index < class.capacity) && self.has_frames_at(slab, index)
        })
    }

    /// Marks an object that [can be adopted](Self::can_adopt) as live. Returns its size in bytes on the first
    /// call, and 0 on later calls.
    pub fn adopt_object(&self, address: SlabAddress) -> usize {
        let (slab, index) = (self.directory.get(address.slab), address.index.into());
        if slab.is_live(index) {
            return 0;
        }
        slab.set_live(index, true);
        self.class(slab).size
    }

    /// Frees the slabs and frames that no live object needs, and calls `keep_frame` for each frame that
    /// remains.
    pub fn adopt(&self, mut keep_frame: impl FnMut(u32) -> io::Result<()>) -> io::Result<()> {
        for slab in self.directory.all() {
            let live = slab.live_count();
            for (position, entry) in slab.frames().iter().enumerate() {
                match entry.get() {
                    0 => {}
                    frame if live > 0 && self.is_needed(slab, position) => {
                        keep_frame(frame)?;
                        self.class(slab)
                            .waste
                            .fetch_add(1 << self.frame_shift, Relaxed);
                    }
                    _ => entry.publish(0),
                }
            }
            if live == 0 {
                slab.set_class(None);
                continue;
            }
            let class = self.class(slab);
            class.waste.fetch_sub((live * class.stride) as i64, Relaxed);
            if live < class.capacity {
                self.link(&mut class.lists.lock().unpoisoned(), slab);
            }
        }
        self.directory.adopt(keep_frame)
    }
}
