//! How much a file system on the device may accept.
//!
//! A program's write is accepted long before it reaches the device, where a refusal would lose it
//! unheard. So the file system is told to accept only what would fit uncompressed, and what it has
//! accepted is stored.

use super::tuning::*;
use super::{Machine, Room, Watermarks};

/// Where writes stop, against the lower of the limit and what the machine can spare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum QuotaStage {
    /// Short of it. They wait for reclaim while the file system still has room, so that programs
    /// are slowed down and not refused.
    #[default]
    BelowBound,
    /// At it, since reclaim could do no more.
    AtBound,
    /// Nowhere. Overwriting a file needs no free block, so the file system cannot refuse it, and it
    /// may still need RAM. If the machine runs out, the kernel's OOM killer acts, as for a tmpfs.
    Unbounded,
}

/// The bounds are in frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quota {
    stage: QuotaStage,
    has_flash: bool,
    by_limit: u32,
    by_machine: u32,
}

/// What to tell the file system, and when to think again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// What it may hold beyond what the store has.
    pub free_bytes: u64,
    /// The most that it may be offered instead, and in how many 256ths it should be. While the limit is
    /// far off, the bound on dirty data is enough to keep it, and an empty disk can look empty.
    pub overcommit_bytes: u64,
    pub overcommit_256ths: u64,
    /// What may be dirty. That counts in full until it is compressed, so with no bound a fast
    /// writer would be refused early.
    pub dirty_bytes: u64,
    /// It holds until this much is written or discarded.
    pub bytes_until_update: u64,
    /// Whether the machine's memory is so short that it may change with no request.
    pub follows_machine: bool,
}

impl Quota {
    pub fn new(has_flash: bool) -> Self {
        Self {
            has_flash,
            ..Self::default()
        }
    }

    /// Takes the place of [`Room::watermarks`]. `all_frames` is what the region has addresses for.
    pub fn watermarks(
        &mut self,
        room: Room,
        allowed: u32,
        all_frames: u32,
        machine: Option<Machine>,
    ) -> Watermarks {
        self.by_limit = allowed;
        self.by_machine = machine.map_or(u32::MAX, |machine| {
            // Swap is often in RAM too, so swapping frees only a part.
            let left = machine.available + machine.anonymous.min(machine.free_swap) / 2;
            let kept = (machine.total / DISK_IS_FULL_BELOW).max(DISK_IS_FULL_BELOW_BYTES);
            let growth = (left as i64 - kept as i64) / room.frame_bytes as i64;
            (i64::from(room.used + room.spare) + growth).clamp(0, i32::MAX.into()) as u32
        });
        let (free, headroom) = (self.free_frames(room), self.headroom(room));
        if free >= 2 * headroom + room.margin() {
            self.stage = QuotaStage::BelowBound;
        } else if free >= room.margin() && self.stage == QuotaStage::Unbounded {
            self.stage = QuotaStage::AtBound;
        }
        let within = room.watermarks(self.bound(), machine);
        match self.stage {
            QuotaStage::BelowBound => room.watermarks(self.bound() - headroom, machine),
            QuotaStage::AtBound => within,
            QuotaStage::Unbounded => Watermarks {
                reclaim: within.reclaim,
                pressing: within.pressing,
                ..room.watermarks(all_frames, machine)
            },
        }
    }

    /// For a write that would be refused. The next watermarks let it go further.
    pub fn relax_bound(&mut self) {
        self.stage = match self.stage {
            QuotaStage::BelowBound => QuotaStage::AtBound,
            QuotaStage::AtBound | QuotaStage::Unbounded => QuotaStage::Unbounded,
        };
    }

    /// Whether writes go on until the machine has no memory left.
    pub fn is_unbounded(&self) -> bool {
        self.stage == QuotaStage::Unbounded
    }

    /// `flash_bytes` is what the backing store can still take.
    pub fn allowance(&self, room: Room, flash_bytes: u64) -> Allowance {
        let bytes = u64::from(self.free_frames(room)) * room.frame_bytes + flash_bytes;
        let slack = (bytes / QUOTA_SLACK).clamp(QUOTA_SLACK_BYTES.0, QUOTA_SLACK_BYTES.1);
        let on_machine = u64::from(self.by_machine.saturating_sub(room.used + room.margin()));
        let used = u64::from(room.used) * 256 / u64::from(self.by_limit.max(1));
        let (all, none) = OVERCOMMIT_FADE_RANGE;
        Allowance {
            overcommit_bytes: (on_machine * room.frame_bytes + flash_bytes).saturating_sub(slack),
            overcommit_256ths: (none.saturating_sub(used) * 256 / (none - all)).min(256),
            free_bytes: bytes.saturating_sub(slack),
            dirty_bytes: (bytes / DIRTY_ROOM_DIVISOR).max(MIN_DIRTY_BYTES),
            bytes_until_update: slack / 2,
            follows_machine: self.by_machine < self.by_limit && room.is_low(),
        }
    }

    fn bound(&self) -> u32 {
        self.by_limit.min(self.by_machine)
    }

    fn free_frames(&self, room: Room) -> u32 {
        self.bound().saturating_sub(room.used + room.margin())
    }

    /// With flash, writes wait for spills while the file system still has that room to give.
    fn headroom(&self, room: Room) -> u32 {
        let most = u64::from(!self.has_flash) * MOST_HEADROOM_BYTES / room.frame_bytes;
        (self.bound() / HEADROOM_DIVISOR).min(most as u32)
    }
}
