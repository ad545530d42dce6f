//! Decides how much a file system on the device may accept.
//!
//! ext4 accepts a program's write long before the device sees it. If the device refused the write then, the
//! data would be lost and the program would never know. So ext4 is told to accept only what would fit
//! uncompressed, and whatever ext4 has accepted is stored, even past the limit.

use denseram_linux::meminfo::MachineMemory;
use denseram_size::MIB;
use denseram_store::pressure::Room;

/// The file system counts as full when programs have 1/N of RAM left.
const FULL_BELOW_DIVISOR: u64 = 16;
/// The file system also counts as full when programs have this many bytes left.
const FULL_BELOW_BYTES: u64 = 16 * MIB;
/// Writes start to wait for reclaim when 1/N of the room is still free. This headroom must hold all the data
/// that is dirty by then.
const HEADROOM_DIVISOR: u32 = 8;
const MAX_HEADROOM_BYTES: u64 = 32 * MIB;
/// 1/N of the room is not offered to files. It is kept for inodes, the store's tables and partly filled slabs.
const SLACK_DIVISOR: u64 = 32;
const MIN_SLACK_BYTES: u64 = MIB / 4;
const MAX_SLACK_BYTES: u64 = 4 * MIB;
/// A disk offers all of its free blocks until this many 256ths of its limit are used.
const OVERCOMMIT_FADES_FROM: u64 = 32;
/// From this many 256ths of its limit on, a disk offers only what is sure to fit.
const OVERCOMMIT_ENDS_AT: u64 = 160;
/// At most 1/N of the room may be dirty. That leaves a reserve, because the kernel lets writers overshoot.
const DIRTY_ROOM_DIVISOR: u64 = 4;
const MIN_DIRTY_BYTES: u64 = MIB / 4;

/// Where writes stop. The *bound* is the lower of the limit and what the machine can spare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum QuotaStage {
    /// Writes wait for reclaim a headroom below the bound, while the file system still has room. Programs are
    /// thus slowed down, and not refused.
    #[default]
    BelowBound,
    /// Writes wait at the bound, because reclaim could free no more.
    AtBound,
    /// Writes never stop. Overwriting a file needs no free block, so ext4 cannot refuse it, but the new data may
    /// need more RAM. If the machine runs out, the kernel's OOM killer acts, as it does for a tmpfs.
    Unbounded,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Quota {
    stage: QuotaStage,
    has_flash: bool,
    /// The frames that the limit allows, and the frames that the machine can spare.
    by_limit: u32,
    by_machine: u32,
    /// In frames.
    headroom: u32,
}

/// What to tell the file system, and when to compute it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// The bytes of new data that are sure to fit, even uncompressed.
    pub free_bytes: u64,
    /// The bytes that the machine could hold if there were no limit. While the limit is far off, the bound on
    /// dirty data is enough to keep the limit, so these bytes are offered, and an empty disk looks empty.
    pub overcommit_bytes: u64,
    /// How far the offer goes from `free_bytes` towards `overcommit_bytes`, in 256ths.
    pub overcommit_256ths: u64,
    /// The bytes that may be dirty. Dirty data counts in full until it is compressed, so without this bound a
    /// fast writer would be refused early.
    pub dirty_bytes: u64,
    /// The allowance is valid until this many bytes have been written or discarded.
    pub bytes_until_update: u64,
    /// True if the machine is so short of memory that the allowance may change without any request.
    pub follows_machine: bool,
}

impl Quota {
    pub fn new(has_flash: bool) -> Self {
        Self {
            has_flash,
            ..Self::default()
        }
    }

    /// Takes new readings. `allowed` is the number of frames that fit under the limit.
    pub fn update(&mut self, room: Room, allowed: u32, memory: Option<MachineMemory>) {
        self.by_limit = allowed;
        self.by_machine = memory.map_or(u32::MAX, |memory| {
            // Swap is often in RAM too, so swapping a page out frees only a part of it.
            let left = memory.available + memory.anonymous.min(memory.free_swap) / 2;
            let kept = (memory.total / FULL_BELOW_DIVISOR).max(FULL_BELOW_BYTES);
            let growth = (left as i64 - kept as i64) / room.frame_bytes as i64;
            (i64::from(room.used + room.spare) + growth).clamp(0, i32::MAX.into()) as u32
        });
        // With flash there is no headroom: writes wait for spills, while the file system still offers the room
        // on flash.
        let most = u64::from(!self.has_flash) * MAX_HEADROOM_BYTES / room.frame_bytes;
        self.headroom = (self.bound() / HEADROOM_DIVISOR).min(most as u32);
        let free = self.free_frames(room);
        if free >= 2 * self.headroom + room.margin() {
            self.stage = QuotaStage::BelowBound;
        } else if free >= room.margin() && self.stage == QuotaStage::Unbounded {
            self.stage = QuotaStage::AtBound;
        }
    }

    /// The number of frames that the store should treat as its limit.
    pub fn frame_cap(&self) -> u32 {
        match self.stage {
            QuotaStage::BelowBound => self.bound() - self.headroom,
            QuotaStage::AtBound | QuotaStage::Unbounded => self.bound(),
        }
    }

    /// Lets a write that would be refused go one stage further.
    pub fn relax_bound(&mut self) {
        self.stage = match self.stage {
            QuotaStage::BelowBound => QuotaStage::AtBound,
            QuotaStage::AtBound | QuotaStage::Unbounded => QuotaStage::Unbounded,
        };
    }

    /// True if writes go on until the machine has no memory left.
    pub fn is_unbounded(&self) -> bool {
        self.stage == QuotaStage::Unbounded
    }

    /// `flash_bytes` is what the backing store can still take.
    pub fn allowance(&self, room: Room, flash_bytes: u64) -> Allowance {
        let bytes = u64::from(self.free_frames(room)) * room.frame_bytes + flash_bytes;
        let slack = (bytes / SLACK_DIVISOR).clamp(MIN_SLACK_BYTES, MAX_SLACK_BYTES);
        let on_machine = u64::from(self.by_machine.saturating_sub(room.used + room.margin()));
        let used_256ths = u64::from(room.used) * 256 / u64::from(self.by_limit.max(1));
        let fading = OVERCOMMIT_ENDS_AT.saturating_sub(used_256ths) * 256
            / (OVERCOMMIT_ENDS_AT - OVERCOMMIT_FADES_FROM);
        Allowance {
            free_bytes: bytes.saturating_sub(slack),
            overcommit_bytes: (on_machine * room.frame_bytes + flash_bytes).saturating_sub(slack),
            overcommit_256ths: fading.min(256),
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
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOWED: u32 = 16_640;
    const EXHAUSTED: MachineMemory = MachineMemory {
        total: 1 << 30,
        available: 0,
        anonymous: 0,
        free_swap: 0,
    };
    const ROOMY: MachineMemory = MachineMemory {
        available: 1 << 29,
        ..EXHAUSTED
    };

    fn room(used: u32, allowed: u32) -> Room {
        Room {
            used,
            ..Room::empty(4096, 0, allowed)
        }
    }

    /// The number of used frames at which writes stop. `None` if they never do.
    fn write_mark(quota: &mut Quota, used: u32, memory: MachineMemory) -> Option<u32> {
        quota.update(room(used, ALLOWED), ALLOWED, Some(memory));
        (!quota.is_unbounded()).then(|| room(0, quota.frame_cap()).marks.write)
    }

    #[test]
    fn each_refused_write_relaxes_the_write_watermark() {
        let (mut quota, at_limit) = (Quota::new(false), room(0, ALLOWED).marks.write);
        let early = at_limit - ALLOWED / HEADROOM_DIVISOR;
        assert_eq!(write_mark(&mut quota, 0, ROOMY), Some(early));
        // The data that is dirty by then fits in the room that is left.
        let allowance = quota.allowance(room(early, ALLOWED), 0);
        assert!(allowance.free_bytes >= 3 * allowance.dirty_bytes);

        quota.relax_bound();
        assert_eq!(write_mark(&mut quota, early, ROOMY), Some(at_limit));
        quota.relax_bound();
        for memory in [ROOMY, EXHAUSTED] {
            assert_eq!(write_mark(&mut quota, at_limit, memory), None);
            assert_eq!(quota.allowance(room(at_limit, ALLOWED), 0).free_bytes, 0);
        }

        assert_eq!(write_mark(&mut quota, early, ROOMY), Some(at_limit));
        assert_eq!(write_mark(&mut quota, ALLOWED / 2, ROOMY), Some(early));
    }

    #[test]
    fn without_a_limit_the_room_is_what_the_machine_can_spare() {
        let free_mib = |memory| {
            let mut quota = Quota::new(false);
            quota.update(room(1000, u32::MAX), u32::MAX, Some(memory));
            let allowance = quota.allowance(room(1000, quota.frame_cap()), 0);
            (allowance.free_bytes / MIB, allowance.follows_machine)
        };
        assert_eq!(free_mib(ROOMY), (512 - 64 - 1 - 4, false));
        assert_eq!(free_mib(EXHAUSTED), (0, true));
    }
}
