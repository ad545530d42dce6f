//! The refill thread, which keeps swap's reserve full and returns surplus frames to the kernel.
//!
//! Frames must go back promptly, or freeing swap slots would not relieve the machine.

use std::thread::sleep;
use std::time::Instant;

use denseram_store::Store;
use denseram_store::pressure::Room;
use denseram_store::pressure::tuning::MEASURE_EVERY;

use crate::refill_gate::RefillGate;
use crate::reply_pages::ReplyPages;
use crate::tuning::{REFILL_RETRY, REFILL_RETRY_WHEN_FULL};
use crate::watermarks::{self, FreeMemory, MinWatermark};

/// The refill thread's state. The thread checks free memory before each refill, because an allocation that
/// entered the kernel's reclaim would sleep for a long time.
pub struct Refill {
    min: MinWatermark,
    read_at: Instant,
    gate: RefillGate,
}

impl Refill {
    pub fn new() -> Self {
        Self {
            min: MinWatermark::open(),
            read_at: Instant::now(),
            gate: RefillGate::default(),
        }
    }

    pub fn run(mut self, store: &Store, reply_pages: Option<&ReplyPages>) {
        let frames = store.frames();
        loop {
            while frames.room().can_refill() {
                let began = Instant::now();
                if frames.refill(self.allowance(frames.room())) {
                    self.gate.note_progress();
                } else {
                    sleep(if frames.room().is_full() {
                        REFILL_RETRY_WHEN_FULL
                    } else {
                        REFILL_RETRY
                    });
                    self.gate.note_wait(frames.room(), began.elapsed());
                }
            }
            frames.note_refilled();
            if let Some(pages) = reply_pages {
                pages.take(self.min.setting(), || {
                    self.is_above_floor(watermarks::free_ram())
                });
            }
            if !frames.release_surplus() {
                store.signals().refill.wait(None);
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
        let by_zone = self
            .gate
            .allowance(room.frame_bytes, || self.min.zone_margins());
        match by_zone {
            Some(bytes) => bytes.saturating_sub(free.total() - counted),
            None if self.is_above_floor(counted) => u64::MAX,
            None => 0,
        }
    }

    fn is_above_floor(&mut self, free: u64) -> bool {
        if self.read_at.elapsed() >= MEASURE_EVERY {
            self.min.refresh();
            self.read_at = Instant::now();
        }
        free >= self.min.refill_floor()
    }
}
