//! The policy's inputs (readings of the store and the machine), and the watermarks computed from them.

use std::time::Duration;

use super::tuning::*;

/// How far the machine's other users let the store grow. The store's owner measures and chooses these bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MachineRoom {
    /// The bytes of RAM that the machine has left.
    pub left: u64,
    /// Maintenance frees memory once `left` is below this many bytes.
    pub reclaim_below: u64,
    /// Writes stop once `left` is below this many bytes. `None` if only the limit stops writes.
    pub stop_below: Option<u64>,
}

/// Thresholds for the number of frames that the store uses, from the lowest to the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermarks {
    /// Above this count, writes compress densely instead of fast. It is at most `reclaim`.
    pub dense: u32,
    /// Above this count, maintenance frees memory.
    pub reclaim: u32,
    /// Above this count, maintenance frees memory even while other threads want the CPU.
    pub pressing: u32,
    /// Writes stop at this count, which is at least one margin below the limit.
    pub write: u32,
    /// A discard of part of a page stops at this count, halfway through the margin. Such a discard needs
    /// room because it stores the rest of the page again.
    pub discard: u32,
    /// Maintenance stops allocating at this count.
    pub maintenance: u32,
}

impl Watermarks {
    /// The watermarks before the first reading, which allow no write.
    pub(crate) const INITIAL: Self = Self {
        dense: 0,
        reclaim: 0,
        pressing: 0,
        write: 0,
        discard: 0,
        maintenance: u32::MAX,
    };
}

/// A reading of how much memory a store uses and may use. Counts are in frames (system pages).
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub frame_bytes: u64,
    /// The number of spare frames that the store tries to keep ready. It is 0 unless requests must never fault.
    pub reserve: u32,
    pub used: u32,
    /// Frames that hold no data but are resident, so that using them cannot cause a page fault.
    pub spare: u32,
    pub marks: Watermarks,
    /// True if the kernel refused the store's last request for frames.
    pub kernel_refused: bool,
    /// How many times the reserve has been filled as far as the limit allows.
    pub refills: u32,
}

impl Room {
    /// An empty store with a full reserve, and a limit of `allowed` frames. Simulations start from it.
    pub fn empty(frame_bytes: u64, reserve: u32, allowed: u32) -> Self {
        let room = Self {
            frame_bytes,
            reserve,
            used: 0,
            spare: reserve,
            marks: Watermarks::INITIAL,
            kernel_refused: false,
            refills: 0,
        };
        Self {
            marks: room.watermarks(allowed, None),
            ..room
        }
    }

    /// The reserve's size in frames, for a requested size of `bytes`. It is either 0, or large enough that
    /// writes get at least as many frames as are kept for maintenance.
    pub fn reserve_for(bytes: u64, frame_bytes: u64) -> u32 {
        match (bytes / frame_bytes) as u32 {
            0 => 0,
            frames => frames.max(2 * MAINTENANCE_FRAMES),
        }
    }

    /// The margin: how many bytes below the limit writes stop. Large frames make it larger.
    pub fn margin_bytes(frame_bytes: u64) -> u64 {
        MARGIN_BYTES.max(2 * u64::from(MAINTENANCE_FRAMES) * frame_bytes)
    }

    /// Computes the watermarks for a limit of `allowed` frames. `machine` may lower them.
    pub fn watermarks(&self, allowed: u32, machine: Option<MachineRoom>) -> Watermarks {
        let margin = self.margin();
        // The store's size, in frames, at which the machine would have only `kept` bytes of RAM left.
        let leaving = |kept: fn(MachineRoom) -> Option<u64>| {
            let growth =
                machine.and_then(|machine| Some(machine.left as i64 - kept(machine)? as i64));
            let now = i64::from((self.used + self.spare).saturating_sub(self.reserve));
            growth.map_or(u32::MAX, |bytes| {
                (now + bytes / self.frame_bytes as i64).clamp(0, u32::MAX.into()) as u32
            })
        };
        let short = leaving(|machine| Some(machine.reclaim_below));
        let shorter =
            leaving(|machine| Some(machine.reclaim_below * PRESSING_BELOW.0 / PRESSING_BELOW.1));
        let full = leaving(|machine| machine.stop_below);
        let write = allowed.saturating_sub(margin).min(full);
        let ahead = (write / RECLAIM_LEAD_DIVISOR)
            .max(margin)
            .min(write / MAX_RECLAIM_LEAD_DIVISOR);
        Watermarks {
            dense: (write - write / DENSE_FROM_DIVISOR).min(short),
            reclaim: (write - ahead).min(short),
            pressing: (write - ahead).min(shorter),
            write,
            discard: (write + margin / 2).min(allowed),
            // If the limit was lowered below what the store uses, maintenance still needs a margin to work
            // in. That watermark may only fall: otherwise each margin that was used up would be followed by
            // another.
            maintenance: match self.used > allowed {
                true => self.marks.maintenance.clamp(allowed, self.used + margin),
                false => allowed,
            },
        }
    }

    /// The write watermark that lets writes use what maintenance frees from now on, without letting the store grow.
    pub(crate) fn mark_without_growth(&self, allowed: u32) -> u32 {
        (self.used + WRITE_FRAMES - 1)
            .min(self.marks.write)
            .min(allowed.saturating_sub(self.margin()))
    }

    /// True if requests take only spare frames. The kernel's reclaim may be waiting for such a store's writes, so
    /// the store prefers a prompt refusal to a long search for room.
    pub fn has_reserve(&self) -> bool {
        self.reserve > 0
    }

    pub fn used_bytes(&self) -> u64 {
        u64::from(self.used) * self.frame_bytes
    }

    /// The bytes that writes may still use, provided that the kernel has the memory.
    pub fn free_bytes(&self) -> u64 {
        u64::from(self.marks.write.saturating_sub(self.used)) * self.frame_bytes
    }

    /// True if the store is past the dense watermark.
    pub(crate) fn wants_dense_writes(&self) -> bool {
        self.used > self.marks.dense
    }

    /// True if the store is past the dense watermark, or so near that the dictionary for writes should be ready.
    pub(crate) fn expects_dense_writes(&self) -> bool {
        self.used > self.marks.dense - self.marks.dense / DENSE_LEAD_DIVISOR
    }

    /// True if the store is past the reclaim watermark.
    pub fn is_low(&self) -> bool {
        self.used > self.marks.reclaim
    }

    /// True if reclaim is too urgent to yield the CPU to other threads.
    pub(crate) fn is_pressing(&self) -> bool {
        self.used > self.marks.pressing
    }

    /// True if the limit or the machine's lack of memory stops writes. False if only a refill is late.
    pub fn is_full(&self) -> bool {
        self.used + WRITE_FRAMES > self.marks.write || self.kernel_refused
    }

    /// True if the store's own limit stops writes, and not the machine's lack of memory.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.used + WRITE_FRAMES + self.margin() > self.marks.maintenance
    }

    /// True if a write would succeed now.
    pub fn has_room(&self) -> bool {
        let has_spare = self.spare >= self.kept_for_maintenance() + WRITE_FRAMES;
        self.used + WRITE_FRAMES <= self.marks.write
            && (has_spare || !(self.has_reserve() || self.kernel_refused))
    }

    /// True if there is room to move a frequently read page from flash back to RAM. If such pages filled
    /// the last room, reads would force spills beyond the write budget.
    pub(crate) fn allows_promotion_from_flash(&self) -> bool {
        self.used < self.marks.reclaim.midpoint(self.marks.write)
    }

    /// True if maintenance has used over half of its margin. Maintenance regains that memory by compacting
    /// the holes that it leaves in slabs, so requests must then stop filling those holes.
    pub(crate) fn is_deep_in_margin(&self) -> bool {
        self.used + self.margin() / 2 > self.marks.maintenance
    }

    /// The number of spare frames that requests must leave for maintenance.
    pub(crate) fn kept_for_maintenance(&self) -> u32 {
        if self.has_reserve() {
            MAINTENANCE_FRAMES
        } else {
            0
        }
    }

    /// True if the reserve is not full, and the limit allows it to grow.
    pub fn can_refill(&self) -> bool {
        self.spare < self.reserve && self.used + self.spare < self.marks.maintenance
    }

    /// True if enough of the reserve is used to wake the refill thread.
    pub(crate) fn needs_refill(&self) -> bool {
        self.spare < self.reserve - self.reserve / REFILL_START_DIVISOR
    }

    /// True if there are enough spare frames to wake the refill thread, which returns the
    /// [`surplus`](Self::surplus) to the kernel.
    pub(crate) fn needs_release(&self) -> bool {
        self.spare > self.reserve + SLACK_FRAMES
    }

    /// The number of spare frames to return to the kernel: those beyond the reserve and some slack, or
    /// those that put the store more than `batch` frames over its limit.
    pub fn surplus(&self, batch: u32) -> u32 {
        let over_limit =
            (self.used + self.spare).saturating_sub(self.marks.maintenance.saturating_add(batch));
        self.spare
            .saturating_sub(self.reserve + SLACK_FRAMES / 2)
            .max(over_limit.min(self.spare))
    }

    /// How long dead pages may stay in the store before they are dropped.
    pub(crate) fn sweep_delay(&self) -> Duration {
        if self.has_room() {
            SWEEP_DELAY
        } else {
            Duration::ZERO
        }
    }

    /// The time between two readings of the machine's memory.
    pub fn measure_interval(&self) -> Duration {
        if self.is_full() {
            MEASURE_EVERY_WHEN_FULL
        } else {
            MEASURE_EVERY
        }
    }

    /// True if maintenance has used over half of its margin, or over half of its part of the reserve.
    pub(super) fn maintenance_lacks_room(&self) -> bool {
        self.is_deep_in_margin() || self.spare < self.kept_for_maintenance() / 2
    }

    /// True if the reserve is empty, so that maintenance cannot store anything.
    pub(super) fn starves_maintenance(&self) -> bool {
        self.has_reserve() && self.spare == 0
    }

    /// The margin, in frames.
    pub fn margin(&self) -> u32 {
        (Self::margin_bytes(self.frame_bytes) / self.frame_bytes) as u32
    }
}

/// The facts about the store's contents from which a remedy is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReclaimInputs {
    /// True if a write has failed for lack of room since the last reading. A write through the library API
    /// fails without asking the policy, so this flag is the policy's only news of it.
    pub write_failed: bool,
    /// A running count of the pages that were written or dropped.
    pub changes: u64,
    pub compressed_pages: u64,
    /// The compressed pages that are in the hot tier.
    pub hot_pages: u64,
    /// True if the hot pages should be recompressed even while the store is below the reclaim watermark.
    pub hot_pages_are_due: bool,
    /// Bytes that compacting the slabs would free.
    pub slab_waste: u64,
    pub is_compacting: bool,
    pub can_recompress: bool,
    pub has_untried_raw_pages: bool,
    pub can_merge: bool,
    pub flash: FlashAvailability,
    /// The number of pages that one step of maintenance processes.
    pub step_pages: u64,
}

/// Whether pages can be spilled to flash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlashAvailability {
    /// There is no backing store, or it is failing.
    #[default]
    Unavailable,
    /// The backing store works, but today's write budget is used up.
    BudgetSpent,
    Ready,
}
