//! Allocates *frames*, the system pages of RAM that the store takes from the kernel. Allocation stays within
//! the watermarks that the pressure policy sets.
//!
//! A frame is *used*, *spare* (free but resident, so touching it cannot fault) or *released* (returned to the
//! kernel). A store whose requests must never fault has a *reserve* of spare frames. It allocates only from that reserve, and
//! another thread refills it.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use denseram_linux::Unpoisoned;

use super::pool::NumberPool;
use super::region::{Region, Word};
use super::signals::StoreSignals;
use crate::pressure::{Room, Watermarks};

/// The bytes taken from the kernel in one call. This is a small part of the emergency memory that the kernel
/// lets a real-time thread use.
const BATCH_BYTES: u64 = 128 << 10;
/// The fewest surplus frames that are worth returning to the kernel.
const MIN_RELEASE_FRAMES: u32 = 32;
/// The most frames that one call returns to the kernel.
const MAX_RELEASE_FRAMES: u32 = 1024;

/// Why a frame is needed. Each purpose has its own watermark, above which allocation fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Write,
    /// Zeroing part of a page, which has to store the page again.
    Discard,
    Maintenance,
}

pub struct Frames {
    region: Arc<Region>,
    signals: Arc<StoreSignals>,
    reserve: u32,
    spare: NumberPool,
    released: NumberPool,
    used: AtomicU32,
    /// The fields of [`Watermarks`], in order.
    marks: [AtomicU32; 6],
    kernel_refused: AtomicBool,
    refills: AtomicU32,
    /// Held while the refill thread or maintenance moves frames between `spare` and `released`. Requests do
    /// not take this lock.
    moving: Mutex<()>,
}

impl Frames {
    pub fn new(
        region: Arc<Region>,
        signals: Arc<StoreSignals>,
        reserve_bytes: u64,
    ) -> io::Result<Self> {
        let frames = Self {
            spare: NumberPool::new(region.geometry.frames)?,
            released: NumberPool::new(region.geometry.frames)?,
            reserve: Room::reserve_for(reserve_bytes, region.geometry.frame_bytes as u64),
            region,
            signals,
            used: AtomicU32::new(0),
            marks: Default::default(),
            kernel_refused: AtomicBool::new(false),
            refills: AtomicU32::new(0),
            moving: Mutex::default(),
        };
        frames.set_marks(Watermarks::INITIAL);
        Ok(frames)
    }

    /// Rebuilds the free pools after recovery. A frame that is not `in_use` becomes spare if it is resident,
    /// and released otherwise. With a reserve, all resident frames are also mapped into this process.
    pub fn adopt(&self, in_use: &NumberPool) -> io::Result<()> {
        const CHUNK: u32 = 256;
        let (region, top) = (&self.region, self.region.get(Word::TopFrame) as u32);
        let pages_each = region.geometry.frame_bytes / rustix::param::page_size();
        let mut residency = vec![0; CHUNK as usize * pages_each];
        let mut mapper = FrameRuns::new(|run| region.segment().map_resident(region.frames(run)));
        for first in (1..=top).step_by(CHUNK as usize) {
            let chunk = first..(first + CHUNK).min(top + 1);
            let residency = &mut residency[..chunk.len() * pages_each];
            region
                .segment()
                .residency(region.frames(chunk.clone()).start, residency)?;
            for (frame, pages) in chunk.zip(residency.chunks(pages_each)) {
                let resident = pages.iter().all(|page| page & 1 != 0);
                match (in_use.contains(frame), resident) {
                    (true, _) => {}
                    (false, true) => self.spare.put(frame),
                    (false, false) => self.released.put(frame),
                }
                // A store without a reserve may take page faults later, so it skips the mapping and recovers
                // faster.
                if resident && self.has_reserve() {
                    mapper.push(frame)?;
                }
            }
        }
        self.used.store(in_use.len(), Relaxed);
        mapper.finish()
    }

    pub fn has_reserve(&self) -> bool {
        self.reserve > 0
    }

    /// A snapshot of the frame counts and watermarks, for the pressure policy.
    #[inline]
    pub fn room(&self) -> Room {
        let [dense, reclaim, pressing, write, discard, maintenance] =
            self.marks.each_ref().map(|mark| mark.load(Relaxed));
        Room {
            frame_bytes: self.region.geometry.frame_bytes as u64,
            reserve: self.reserve,
            used: self.used.load(Relaxed),
            spare: self.spare.len(),
            marks: Watermarks {
                dense,
                reclaim,
                pressing,
                write,
                discard,
                maintenance,
            },
            kernel_refused: self.kernel_refused.load(Relaxed),
            refills: self.refills.load(Relaxed),
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.room().used_bytes()
    }

    pub fn resident_bytes(&self) -> u64 {
        let room = self.room();
        u64::from(room.used + room.spare) * room.frame_bytes
    }

    /// Replaces the watermarks, and wakes the refill thread if that gives it work.
    pub(crate) fn change_marks(&self, marks: Watermarks) {
        let before = self.room();
        self.set_marks(marks);
        let room = self.room();
        let raised = before.marks.maintenance < room.marks.maintenance;
        if (raised && room.can_refill()) || room.surplus(MIN_RELEASE_FRAMES) > 0 {
            self.signals.refill.wake();
        }
    }

    /// Allocates a frame, without zeroing it. `None` if the watermark for `purpose` is reached, or if no
    /// frame is available.
    pub fn take(&self, purpose: Purpose) -> Option<u32> {
        let room = self.room();
        let (mark, kept) = match purpose {
            Purpose::Write => (room.marks.write, room.kept_for_maintenance()),
            Purpose::Discard => (room.marks.discard, room.kept_for_maintenance()),
            Purpose::Maintenance => (room.marks.maintenance, 0),
        };
        let one_more = |used| (used < mark).then(|| used + 1);
        self.used.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        let frame = loop {
            match self.spare.take(kept) {
                None if !self.has_reserve() && self.populate_batch(u64::MAX) => {}
                frame => break frame,
            }
        };
        if frame.is_none() {
            self.used.fetch_sub(1, Relaxed);
        }
        if self.room().needs_refill() {
            self.signals.refill.wake();
        }
        frame
    }

    /// Like [`take`](Self::take), but zeroes the frame, for use as a table.
    pub(crate) fn take_zeroed(&self, purpose: Purpose) -> Option<u32> {
        static ZEROS: [u8; super::PAGE] = [0; super::PAGE];
        let frame = self.take(purpose)?;
        for offset in self.region.frames(frame..frame + 1).step_by(ZEROS.len()) {
            self.region.write(offset, &ZEROS);
        }
        Some(frame)
    }

    pub fn put(&self, frame: u32) {
        self.spare.put(frame);
        self.used.fetch_sub(1, Relaxed);
        if self.room().needs_release() {
            self.signals.refill.wake();
        }
    }

    /// Adds one batch of at most `most_bytes` to the reserve. This may block in the kernel's memory reclaim.
    /// Returns false if the reserve needed no frames, or got none.
    pub fn refill(&self, most_bytes: u64) -> bool {
        if most_bytes < self.region.geometry.frame_bytes as u64 {
            return false;
        }
        let _moving = self.moving.lock().unpoisoned();
        self.room().can_refill() && self.populate_batch(most_bytes)
    }

    /// Records that a refill has finished, so the reserve is as full as the limits allow.
    pub fn note_refilled(&self) {
        self.refills.fetch_add(1, Relaxed);
    }

    /// Returns one batch of the spare frames beyond the reserve to the kernel. True if more surplus frames
    /// remain.
    pub fn release_surplus(&self) -> bool {
        let surplus = self.room().surplus(MIN_RELEASE_FRAMES);
        if surplus == 0 {
            return false;
        }
        let _moving = self.moving.lock().unpoisoned();
        let mut releaser = FrameRuns::new(|run: Range<u32>| {
            // If the kernel refuses, the frames merely stay resident for longer.
            let _ = self.region.release_frames(run.clone());
            run.for_each(|frame| self.released.put(frame));
            Ok(())
        });
        for frame in (0..surplus.min(MAX_RELEASE_FRAMES)).map_while(|_| self.spare.take(0)) {
            let _ = releaser.push(frame);
        }
        let _ = releaser.finish();
        surplus > MAX_RELEASE_FRAMES
    }

    /// Stops refills and releases while the guard lives. Requests and maintenance can still allocate frames.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.moving.lock().unpoisoned()
    }

    /// Every frame that is spare or released.
    pub fn free_frames(&self) -> impl Iterator<Item = u32> {
        self.spare.iter().chain(self.released.iter())
    }

    fn set_marks(&self, marks: Watermarks) {
        let values = [
            marks.dense,
            marks.reclaim,
            marks.pressing,
            marks.write,
            marks.discard,
            marks.maintenance,
        ];
        for (mark, value) in self.marks.iter().zip(values) {
            mark.store(value, Relaxed);
        }
    }

    /// Faults in one batch of frames, and adds them to the spare pool. Returns false if the kernel gave no
    /// memory.
    fn populate_batch(&self, most_bytes: u64) -> bool {
        let region = &self.region;
        let mut gained = false;
        let mut filler = FrameRuns::new(|run: Range<u32>| {
            let filled = region
                .segment()
                .populate(region.frames(run.clone()))
                .is_ok();
            let pool = if filled { &self.spare } else { &self.released };
            run.for_each(|frame| pool.put(frame));
            gained |= filled;
            Ok(())
        });
        let untouched = || {
            let raise = |top| (top < region.geometry.frames.into()).then_some(top + 1);
            let top = region.words(Word::TopFrame)[0].fetch_update(AcqRel, Acquire, raise);
            top.ok().map(|top| top as u32 + 1)
        };
        let frame_bytes = region.geometry.frame_bytes as u64;
        let batch = BATCH_BYTES
            .div_ceil(frame_bytes)
            .min(most_bytes / frame_bytes);
        for frame in (0..batch).map_while(|_| self.released.take(0).or_else(untouched)) {
            let _ = filler.push(frame);
        }
        let _ = filler.finish();
        self.kernel_refused.store(!gained, Relaxed);
        gained
    }
}

/// Groups consecutive frames into runs, so that one system call handles a whole run.
struct FrameRuns<F> {
    run: Range<u32>,
    act: F,
}

impl<F: FnMut(Range<u32>) -> io::Result<()>> FrameRuns<F> {
    const LONGEST: usize = 512;

    fn new(act: F) -> Self {
        Self { run: 0..0, act }
    }

    fn push(&mut self, frame: u32) -> io::Result<()> {
        if frame == self.run.end && self.run.len() < Self::LONGEST {
            self.run.end += 1;
            return Ok(());
        }
        let run = std::mem::replace(&mut self.run, frame..frame + 1);
        if run.is_empty() {
            Ok(())
        } else {
            (self.act)(run)
        }
    }

    fn finish(mut self) -> io::Result<()> {
        if self.run.is_empty() {
            Ok(())
        } else {
            (self.act)(self.run)
        }
    }
}
