//! What the policy is told, and the watermarks that follow from it.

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
    pub fn is_exhausted(self) -> bool {
        self.available < self.total / EXHAUSTED_BELOW
    }

    /// The fewest free bytes with which the reserve may be refilled. Below `min_free` only
    /// real-time threads get any, and they get `margin`.
    pub fn refill_floor(min_free: u64, margin: u64) -> u64 {
        min_free - margin / REFILL_OF_MARGIN
    }
}

/// Counts of used frames, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermarks {
    /// Above this, maintenance reclaims.
    pub reclaim: u32,
    /// Above this, it does so even while programs want the processor.
    pub pressing: u32,
    /// Writes stop here.
    pub write: u32,
    /// Zeroing a part of a page stops here, halfway through the margin.
    pub discard: u32,
    /// Maintenance stops here.
    pub maintenance: u32,
}

impl Watermarks {
    /// Before the first reading nothing may be written.
    pub const INITIAL: Self = Self {
        reclaim: 0,
        pressing: 0,
        write: 0,
        discard: 0,
        maintenance: u32::MAX,
    };
}

/// A store's memory, in frames.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub frame_bytes: u64,
    /// How many spare frames it keeps ready. Only swap has a reserve.
    pub reserve: u32,
    pub used: u32,
    /// Free, and resident.
    pub spare: u32,
    pub marks: Watermarks,
    /// Whether the kernel refused the last frames that were asked for.
    pub kernel_refused: bool,
    /// Counts the times that the reserve was filled as far as it may be.
    pub refills: u32,
}

impl Room {
    /// The reserve for a wish of `bytes`: none, or enough to leave writers a share.
    pub fn reserve_for(bytes: u64, frame_bytes: u64) -> u32 {
        match (bytes / frame_bytes) as u32 {
            0 => 0,
            frames => frames.max(2 * MAINTENANCE_FRAMES),
        }
    }

    /// How far below the limit writers stop. It is larger with large frames.
    pub fn margin_bytes(frame_bytes: u64) -> u64 {
        MARGIN_BYTES.max(2 * u64::from(MAINTENANCE_FRAMES) * frame_bytes)
    }

    /// The watermarks under a limit of `allowed` frames.
    pub fn watermarks(&self, allowed: u32, machine: Option<Machine>) -> Watermarks {
        let (margin, swap) = (self.margin(), self.is_swap());
        // The store's size at which programs would have only `kept` bytes to run in.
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
        let ahead = (write / RECLAIM_AHEAD)
            .max(margin)
            .min(write / RECLAIM_AHEAD_AT_MOST);
        Watermarks {
            reclaim: (write - ahead).min(short),
            pressing: (write - ahead).min(shorter),
            write,
            discard: (write + margin / 2).min(allowed),
            // Past a lowered limit, maintenance still needs its margin to get back under it. That
            // mark only falls, or whatever used the margin would be given another.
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

    /// What writers may still take, were the kernel to give it.
    pub fn free_bytes(&self) -> u64 {
        u64::from(self.marks.write.saturating_sub(self.used)) * self.frame_bytes
    }

    /// Whether it is time to reclaim.
    pub fn is_low(&self) -> bool {
        self.used > self.marks.reclaim
    }

    /// Whether reclaim cannot wait for a free processor.
    pub fn is_pressing(&self) -> bool {
        self.used > self.marks.pressing
    }

    /// Whether the limit or the machine, and not just a late refill, stops writers.
    pub fn is_full(&self) -> bool {
        self.used + WRITE_FRAMES > self.marks.write || self.kernel_refused
    }

    /// Whether a write would succeed now.
    pub fn has_room(&self) -> bool {
        let has_spare = self.spare >= self.kept_for_maintenance() + WRITE_FRAMES;
        self.used + WRITE_FRAMES <= self.marks.write
            && (has_spare || !(self.is_swap() || self.kernel_refused))
    }

    /// Whether a page that is read often may come back from flash. Filling the last room would make
    /// reads a cause of writes beyond the write budget.
    pub fn allows_promotion_from_flash(&self) -> bool {
        self.used < self.marks.reclaim.midpoint(self.marks.write)
    }

    /// Whether maintenance has used half of its margin. It gets that back from the holes that it
    /// leaves in slabs, so requests must then keep out of those.
    pub fn is_deep_in_margin(&self) -> bool {
        self.used + self.margin() / 2 > self.marks.maintenance
    }

    /// Spare frames that requests may not take.
    pub fn kept_for_maintenance(&self) -> u32 {
        if self.is_swap() {
            MAINTENANCE_FRAMES
        } else {
            0
        }
    }

    /// Whether the reserve is below its size, and may grow.
    pub fn can_refill(&self) -> bool {
        self.spare < self.reserve && self.used + self.spare < self.marks.maintenance
    }

    /// Whether it is time to wake the thread that refills it.
    pub fn needs_refill(&self) -> bool {
        self.spare < self.reserve - self.reserve / REFILL_AFTER
    }

    /// Whether it is time to wake the same thread, to give the kernel the [`surplus`](Self::surplus).
    pub fn needs_release(&self) -> bool {
        self.spare > self.reserve + SLACK_FRAMES
    }

    /// Spare frames beyond the reserve, or beyond the limit by more than one `batch` of them.
    pub fn surplus(&self, batch: u32) -> u32 {
        let over_limit =
            (self.used + self.spare).saturating_sub(self.marks.maintenance.saturating_add(batch));
        self.spare
            .saturating_sub(self.reserve + SLACK_FRAMES / 2)
            .max(over_limit.min(self.spare))
    }

    /// How long dead slots may wait for a sweep.
    pub fn sweep_delay(&self) -> Duration {
        if self.has_room() {
            SWEEP_DELAY
        } else {
            Duration::ZERO
        }
    }

    /// How old a reading of the machine may be.
    pub fn measure_interval(&self) -> Duration {
        if self.is_full() {
            MEASURE_EVERY_WHEN_FULL
        } else {
            MEASURE_EVERY
        }
    }

    /// The pause after a refill has failed.
    pub fn refill_retry(&self) -> Duration {
        if self.is_full() {
            REFILL_RETRY_WHEN_FULL
        } else {
            REFILL_RETRY
        }
    }

    /// Whether maintenance is running out of its share of the limit or of the reserve.
    pub(super) fn maintenance_lacks_room(&self) -> bool {
        self.is_deep_in_margin() || self.spare < self.kept_for_maintenance() / 2
    }

    /// Whether swap's reserve is too empty for maintenance to store anything.
    pub(super) fn starves_maintenance(&self) -> bool {
        self.is_swap() && self.spare == 0
    }

    pub(super) fn margin(&self) -> u32 {
        (Self::margin_bytes(self.frame_bytes) / self.frame_bytes) as u32
    }
}

/// What reclaim has to work with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    /// Whether a write has failed in a full store since the last reading. A library user's write
    /// does not wait, so this is all that is heard of it.
    pub write_failed: bool,
    /// Counts the pages that were written or dropped.
    pub changes: u64,
    pub compressed_pages: u64,
    /// Bytes that compacting the slabs would free.
    pub slab_waste: u64,
    pub is_compacting: bool,
    pub can_recompress: bool,
    pub has_untried_raw_pages: bool,
    pub can_merge: bool,
    pub flash: Flash,
    /// The pages' worth of work in one step.
    pub step_pages: u64,
}

/// Whether pages can be spilled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flash {
    /// There is no backing store, or it is failing.
    #[default]
    Unavailable,
    BudgetSpent,
    Ready,
}
