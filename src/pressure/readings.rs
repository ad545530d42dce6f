//! The policy's inputs (readings of the store and the machine), and the watermarks computed from them.

use std::time::Duration;

use super::tuning::*;

/// The machine's memory in bytes, from `/proc/meminfo`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub total: u64,
    pub available: u64,
    pub anonymous: u64,
    pub free_swap: u64,
}

impl Machine {
    /// True if the whole machine, and not just one cgroup, is out of memory.
    pub fn is_exhausted(self) -> bool {
        self.available < self.total / EXHAUSTED_BELOW
    }

    /// The least free memory, in bytes, at which swap's reserve may still be refilled.
    ///
    /// `min_free` is the kernel's min watermark. Only real-time threads can allocate below it, and at most
    /// `margin` bytes. Refills may use half of `margin`, and leave the other half for I/O requests.
    pub fn refill_floor(min_free: u64, margin: u64) -> u64 {
        min_free - margin / REFILL_MARGIN_DIVISOR
    }
}

/// Thresholds for the number of frames that the store uses, from the lowest to the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermarks {
    /// Above this count, maintenance frees memory.
    pub reclaim: u32,
    /// Above this count, maintenance frees memory even while programs want the CPU.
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
    pub const INITIAL: Self = Self {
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
    /// The number of spare frames that the store tries to keep ready. It is 0 except on swap.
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
    pub fn watermarks(&self, allowed: u32, machine: Option<Machine>) -> Watermarks {
        let (margin, swap) = (self.margin(), self.is_swap());
        // The store's size, in frames, at which programs would have only `kept` bytes of RAM left.
        let leaving = |kept: &dyn Fn(u64) -> u64| {
            machine.map_or(u32::MAX, |machine| {
                let swappable = if swap { u64::MAX } else { machine.free_swap };
                let left = machine.available + machine.anonymous.min(swappable);
                let growth = (left as i64 - kept(machine.total) as i64) / self.frame_bytes as i64;
                let now = (self.used + self.spare).saturating_sub(self.reserve);
                (i64::from(now) + growth).clamp(0, u32::MAX.into()) as u32
            })
        };
        let fraction = if swap {
            SWAP_RECLAIMS_BELOW
        } else {
            DISK_RECLAIMS_BELOW
        };
        let short = leaving(&|total| total / fraction);
        let shorter = leaving(&|total| total / fraction * PRESSING_BELOW.0 / PRESSING_BELOW.1);
        let full = match swap {
            true => leaving(&|total| (total / SWAP_STOPS_BELOW).max(SWAP_STOPS_BELOW_BYTES)),
            false => u32::MAX,
        };
        let write = allowed.saturating_sub(margin).min(full);
        let ahead = (write / RECLAIM_LEAD_DIVISOR)
            .max(margin)
            .min(write / MAX_RECLAIM_LEAD_DIVISOR);
        Watermarks {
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

    pub fn is_swap(&self) -> bool {
        self.reserve > 0
    }

    pub fn used_bytes(&self) -> u64 {
        u64::from(self.used) * self.frame_bytes
    }

    /// The bytes that writes may still use, provided that the kernel has the memory.
    pub fn free_bytes(&self) -> u64 {
        u64::from(self.marks.write.saturating_sub(self.used)) * self.frame_bytes
    }

    /// True if the store is past the reclaim watermark.
    pub fn is_low(&self) -> bool {
        self.used > self.marks.reclaim
    }

    /// True if reclaim is too urgent to yield the CPU to programs.
    pub fn is_pressing(&self) -> bool {
        self.used > self.marks.pressing
    }

    /// True if the limit or the machine's lack of memory stops writes. False if only a refill is late.
    pub fn is_full(&self) -> bool {
        self.used + WRITE_FRAMES > self.marks.write || self.kernel_refused
    }

    /// True if a write would succeed now.
    pub fn has_room(&self) -> bool {
        let has_spare = self.spare >= self.kept_for_maintenance() + WRITE_FRAMES;
        self.used + WRITE_FRAMES <= self.marks.write
            && (has_spare || !(self.is_swap() || self.kernel_refused))
    }

    /// True if there is room to move a frequently read page from flash back to RAM. If such pages filled
    /// the last room, reads would force spills beyond the write budget.
    pub fn allows_promotion_from_flash(&self) -> bool {
        self.used < self.marks.reclaim.midpoint(self.marks.write)
    }

    /// True if maintenance has used over half of its margin. Maintenance regains that memory by compacting
    /// the holes that it leaves in slabs, so requests must then stop filling those holes.
    pub fn is_deep_in_margin(&self) -> bool {
        self.used + self.margin() / 2 > self.marks.maintenance
    }

    /// The number of spare frames that requests must leave for maintenance.
    pub fn kept_for_maintenance(&self) -> u32 {
        if self.is_swap() {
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
    pub fn needs_refill(&self) -> bool {
        self.spare < self.reserve - self.reserve / REFILL_START_DIVISOR
    }

    /// True if there are enough spare frames to wake the refill thread, which returns the
    /// [`surplus`](Self::surplus) to the kernel.
    pub fn needs_release(&self) -> bool {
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

    /// How long the pages of freed swap slots may stay in the store before they are dropped.
    pub fn sweep_delay(&self) -> Duration {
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

    /// How long the refill thread sleeps after a refill has failed.
    pub fn refill_retry(&self) -> Duration {
        if self.is_full() {
            REFILL_RETRY_WHEN_FULL
        } else {
            REFILL_RETRY
        }
    }

    /// True if maintenance has used over half of its margin, or over half of its part of the reserve.
    pub(super) fn maintenance_lacks_room(&self) -> bool {
        self.is_deep_in_margin() || self.spare < self.kept_for_maintenance() / 2
    }

    /// True if swap's reserve is empty, so that maintenance cannot store anything.
    pub(super) fn starves_maintenance(&self) -> bool {
        self.is_swap() && self.spare == 0
    }

    pub(super) fn margin(&self) -> u32 {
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
