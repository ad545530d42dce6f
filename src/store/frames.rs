//! Frames: the pages of RAM that the store takes from the kernel, within its limit.
//!
//! A frame is *used*, *spare* (free but resident, so touching it cannot fault) or *vacant* (given
//! back). A store with a reserve hands out spare frames only, and another thread restocks them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::pool::Pool;
use super::region::{Region, Word};
use super::signals::Signals;

/// Maintenance writes new objects before it frees old ones, so writers stop this much earlier.
const MARGIN_BYTES: usize = 1 << 20;
/// Spare frames that writers leave to maintenance.
const MAINTENANCE_SPARE: u32 = 64;
/// Frames taken from the kernel in one call.
const BATCH: u32 = 32;
/// Spare frames tolerated beyond the reserve, so that churn makes no system calls.
const SLACK: u32 = 128;
/// Enough for the leaf, slab record and frames of any one write, several times over.
const WRITE_ROOM: u32 = 16;

/// Who wants memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Write,
    /// Zeroing a part of a page, which rewrites the rest. It may use half of the margin.
    Discard,
    Maintenance,
}

/// How many frames may be used.
#[derive(Default)]
struct Bounds {
    maintenance: AtomicU32,
    write: AtomicU32,
    /// Above this, maintenance works hard.
    calm: AtomicU32,
}

/// What bounds a store besides its limit, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Surroundings {
    /// RAM outside the store that counts against its limit.
    pub overhead: u64,
    /// Growth after which the machine is short of memory; negative if it is now.
    pub until_short: Option<i64>,
    /// Growth after which the machine could not go on.
    pub until_full: Option<i64>,
}

pub struct Frames {
    region: Arc<Region>,
    signals: Arc<Signals>,
    reserve: u32,
    spare: Pool,
    vacant: Pool,
    used: AtomicU32,
    bounds: Bounds,
    kernel_refused: AtomicBool,
}

impl Frames {
    pub fn new(region: Arc<Region>, signals: Arc<Signals>, reserve_bytes: u64) -> io::Result<Self> {
        let reserve = (reserve_bytes / region.shape.frame_bytes as u64) as u32;
        Ok(Self {
            spare: Pool::new(region.shape.frames)?,
            vacant: Pool::new(region.shape.frames)?,
            reserve: if reserve == 0 {
                0
            } else {
                reserve.max(2 * MAINTENANCE_SPARE)
            },
            region,
            signals,
            used: AtomicU32::new(0),
            bounds: Bounds {
                maintenance: u32::MAX.into(),
                ..Bounds::default()
            },
            kernel_refused: AtomicBool::new(false),
        })
    }

    /// Sorts the frames that recovery did not find `in_use`, and maps the resident ones.
    pub fn adopt(&self, in_use: &Pool) -> io::Result<()> {
        const CHUNK: u32 = 256;
        let (region, top) = (&self.region, self.region.get(Word::TopFrame) as u32);
        let pages_each = region.shape.frame_bytes / rustix::param::page_size();
        let mut residency = vec![0; CHUNK as usize * pages_each];
        let mut mapper = Runs::new(|run| region.segment().map_resident(region.frames(run)));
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
                    (false, false) => self.vacant.put(frame),
                }
                // Without a reserve, faults are allowed and recovery is quicker for them.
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

    pub fn used_bytes(&self) -> u64 {
        self.bytes(self.used.load(Relaxed))
    }

    pub fn resident_bytes(&self) -> u64 {
        self.bytes(self.resident())
    }

    /// What writers may still take, were the kernel to give it.
    pub fn room_bytes(&self) -> u64 {
        self.bytes(
            self.bounds
                .write
                .load(Relaxed)
                .saturating_sub(self.used.load(Relaxed)),
        )
    }

    /// Whether it is time to make room.
    pub fn is_tight(&self) -> bool {
        self.used.load(Relaxed) > self.bounds.calm.load(Relaxed)
    }

    /// Whether it is less than halfway from tight to full.
    pub fn has_headroom(&self) -> bool {
        let Bounds { calm, write, .. } = &self.bounds;
        self.used.load(Relaxed) < calm.load(Relaxed).midpoint(write.load(Relaxed))
    }

    /// Whether maintenance is running out of its share of the limit or of the reserve.
    pub fn is_cramped(&self) -> bool {
        self.is_deep_in_margin() || self.spare.len() < self.kept_from(Claim::Write) / 2
    }

    /// Whether maintenance has used up half of what writers leave it of the limit.
    pub fn is_deep_in_margin(&self) -> bool {
        self.used.load(Relaxed) + self.margin() / 2 > self.bounds.maintenance.load(Relaxed)
    }

    /// Whether the limit or the machine, rather than a late restock, stops writers.
    pub fn is_full(&self) -> bool {
        self.room_bytes() < self.bytes(WRITE_ROOM) || self.kernel_refused.load(Relaxed)
    }

    /// Whether a write would succeed now.
    pub fn has_room(&self) -> bool {
        let stocked = self.spare.len() >= self.kept_from(Claim::Write) + WRITE_ROOM;
        self.room_bytes() >= self.bytes(WRITE_ROOM)
            && (stocked || !(self.has_reserve() || self.kernel_refused.load(Relaxed)))
    }

    /// Works out the bounds for `budget` bytes of frames.
    pub fn set_bounds(&self, budget: u64, machine: Surroundings) {
        let frame_bytes = self.region.shape.frame_bytes;
        let margin = self.margin();
        let budget = (budget / frame_bytes as u64).min(self.region.shape.frames.into()) as u32;
        let used = self.used.load(Relaxed);
        let base = i64::from(self.resident().saturating_sub(self.reserve));
        let after = |growth: Option<i64>| {
            growth.map_or(u32::MAX, |bytes| {
                (base + bytes / frame_bytes as i64).clamp(0, u32::MAX.into()) as u32
            })
        };
        let write = budget.saturating_sub(margin).min(after(machine.until_full));
        let calm = write.saturating_sub((write / 16).max(margin).min(write / 4));
        // Past a lowered limit, maintenance still needs its margin to get back under it. That bound
        // only ever falls, or whatever used the margin would be given another.
        let before = self.bounds.maintenance.load(Relaxed);
        let maintenance = if used > budget {
            before.clamp(budget, used + margin)
        } else {
            budget
        };
        let raised = self.bounds.maintenance.swap(maintenance, Relaxed) < maintenance;
        self.bounds.write.store(write, Relaxed);
        self.bounds
            .calm
            .store(calm.min(after(machine.until_short)), Relaxed);
        if (raised && self.spare.len() < self.reserve) || self.surplus() > 0 {
            self.signals.stock.ring();
        }
    }

    /// Takes a frame. Its bytes are whatever they were.
    pub fn take(&self, claim: Claim) -> Option<u32> {
        let bound = match claim {
            Claim::Write => self.bounds.write.load(Relaxed),
            Claim::Discard => self.bounds.write.load(Relaxed) + self.margin() / 2,
            Claim::Maintenance => self.bounds.maintenance.load(Relaxed),
        };
        let one_more = |used| (used < bound).then(|| used + 1);
        self.used.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        let frame = loop {
            match self.spare.take(self.kept_from(claim)) {
                None if !self.has_reserve() && self.stock(BATCH) => {}
                frame => break frame,
            }
        };
        if frame.is_none() {
            self.used.fetch_sub(1, Relaxed);
        }
        if self.spare.len() < self.reserve - self.reserve / 4 {
            self.signals.stock.ring();
        }
        frame
    }

    /// Takes a frame full of zeros, for a table.
    pub fn take_zeroed(&self, claim: Claim) -> Option<u32> {
        static ZEROS: [u8; super::PAGE] = [0; super::PAGE];
        let frame = self.take(claim)?;
        for offset in self.region.frames(frame..frame + 1).step_by(ZEROS.len()) {
            self.region.write(offset, &ZEROS);
        }
        Some(frame)
    }

    pub fn put(&self, frame: u32) {
        self.spare.put(frame);
        self.used.fetch_sub(1, Relaxed);
        if self.spare.len() > self.reserve + SLACK {
            self.signals.stock.ring();
        }
    }

    /// Adds a batch to the reserve, which may wait in the kernel's reclaim. False if it needs none.
    pub fn restock(&self) -> bool {
        self.wants_stock() && self.stock(BATCH)
    }

    pub fn wants_stock(&self) -> bool {
        self.spare.len() < self.reserve && self.resident() < self.bounds.maintenance.load(Relaxed)
    }

    /// Gives the kernel the spare frames beyond the reserve.
    pub fn give_back(&self) {
        let region = &self.region;
        let mut releaser = Runs::new(|run: Range<u32>| {
            // Should the kernel refuse, the frames are only resident for longer.
            let _ = region.segment().release(region.frames(run.clone()));
            run.for_each(|frame| self.vacant.put(frame));
            Ok(())
        });
        for _ in 0..self.surplus() {
            let Some(frame) = self.spare.take(0) else {
                break;
            };
            let _ = releaser.push(frame);
        }
        let _ = releaser.finish();
    }

    /// Spare frames beyond the reserve or the limit.
    fn surplus(&self) -> u32 {
        let spare = self.spare.len();
        let over_limit = self
            .resident()
            .saturating_sub(self.bounds.maintenance.load(Relaxed) + BATCH);
        spare
            .saturating_sub(self.reserve + SLACK / 2)
            .max(over_limit.min(spare))
    }

    /// Makes up to `count` more frames spare. False if the kernel gave none.
    fn stock(&self, count: u32) -> bool {
        let region = &self.region;
        let mut stocked = false;
        let mut filler = Runs::new(|run: Range<u32>| {
            let filled = region
                .segment()
                .populate(region.frames(run.clone()))
                .is_ok();
            let pool = if filled { &self.spare } else { &self.vacant };
            run.for_each(|frame| pool.put(frame));
            stocked |= filled;
            Ok(())
        });
        let untouched = || {
            let raise = |top| (top < region.shape.frames.into()).then_some(top + 1);
            let top = region.words(Word::TopFrame)[0].fetch_update(AcqRel, Acquire, raise);
            top.ok().map(|top| top as u32 + 1)
        };
        for frame in (0..count).map_while(|_| self.vacant.take(0).or_else(untouched)) {
            let _ = filler.push(frame);
        }
        let _ = filler.finish();
        self.kernel_refused.store(!stocked, Relaxed);
        stocked
    }

    fn margin(&self) -> u32 {
        ((MARGIN_BYTES / self.region.shape.frame_bytes) as u32).max(2 * MAINTENANCE_SPARE)
    }

    fn kept_from(&self, claim: Claim) -> u32 {
        if claim != Claim::Maintenance && self.has_reserve() {
            MAINTENANCE_SPARE
        } else {
            0
        }
    }

    fn resident(&self) -> u32 {
        self.used.load(Relaxed) + self.spare.len()
    }

    fn bytes(&self, frames: u32) -> u64 {
        u64::from(frames) * self.region.shape.frame_bytes as u64
    }
}

/// Joins neighbouring frames, so that one system call serves a run of them.
struct Runs<F> {
    run: Range<u32>,
    act: F,
}

impl<F: FnMut(Range<u32>) -> io::Result<()>> Runs<F> {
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
