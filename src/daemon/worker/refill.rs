//! The refill thread, which keeps swap's reserve full and returns surplus frames to the kernel.
//!
//! Frames must go back promptly, or freeing swap slots would not relieve the machine.

use std::thread::sleep;
use std::time::Instant;

use super::{SUPPORT_PRIORITY, WorkerState};
use crate::pressure::tuning::MEASURE_EVERY;
use crate::pressure::{Machine, RefillGate, Room, ZoneMargin};
use crate::sys::watermarks::{self, FreeMemory, MinWatermark};
use crate::sys::zones::Zones;

/// The refill thread's state. The thread checks free memory before each refill, because an allocation that
/// entered the kernel's reclaim would sleep for a long time.
pub struct Refill {
    min: MinWatermark,
    read_at: Instant,
    zones: Zones,
    gate: RefillGate,
}

impl Refill {
    pub fn new() -> Self {
        let mut zones = Zones::open();
        Self {
            min: MinWatermark::read(&mut zones),
            read_at: Instant::now(),
            zones,
            gate: RefillGate::default(),
        }
    }

    pub(super) fn run(mut self, device: &WorkerState) {
        let frames = device.store.frames();
        device.scheduler.set_priority(SUPPORT_PRIORITY);
        loop {
            while frames.room().can_refill() {
                let began = Instant::now();
                if frames.refill(self.allowance(frames.room())) {
                    self.gate.note_progress();
                } else {
                    sleep(frames.room().refill_retry());
                    self.gate.note_wait(frames.room(), began.elapsed());
                }
            }
            frames.note_refilled();
            if let Some(pages) = &device.reply_pages {
                pages.take(|| self.is_above_floor(watermarks::free_ram()));
            }
            if !frames.release_surplus() {
                device.store.signals().refill.wait(None);
            }
        }
    }

    /// The bytes that a refill may allocate now.
    fn allowance(&mut self, room: Room) -> u64 {
        let free = FreeMemory::read();
        // Programs can leave half of the last free pages in CMA. So count all free CMA once writes are
        // waiting. Otherwise the reserve would stay empty, and nothing would be freed again.
        let counted = match room.has_room() {
            true => free.safely_usable(),
            false => free.total(),
        };
        let min = self.min;
        let by_zone = self.gate.allowance(room.frame_bytes, || {
            self.zones.read().iter().map(move |&zone| {
                let (usable, margin) = min.for_real_time(zone);
                ZoneMargin {
                    usable,
                    margin,
                    lists: zone.lists(),
                }
            })
        });
        match by_zone {
            Some(bytes) => bytes.saturating_sub(free.total() - counted),
            None if self.is_above_floor(counted) => u64::MAX,
            None => 0,
        }
    }

    fn is_above_floor(&mut self, free: u64) -> bool {
        if self.read_at.elapsed() >= MEASURE_EVERY {
            (self.min, self.read_at) = (self.min.refreshed(), Instant::now());
        }
        free >= Machine::refill_floor(self.min.bytes(), self.min.real_time_margin())
    }
}
