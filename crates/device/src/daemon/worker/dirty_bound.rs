//! Chooses how much of a mounted disk's page cache may be dirty.
//!
//! Two bounds apply. The quota's bound keeps unwritten data within the room that is left. A lower cap
//! is only for speed: it starts write-back early, so that compression overlaps with a burst of writing.
//!
//! The kernel stores a bound as a share of the machine's dirty threshold, and gives a cgroup only that
//! share of the cgroup's own threshold. The cap can so hold a writer under `memory.max` to a few hundred
//! KiB of dirty data, and slow it tenfold. Such a writer shows as a stream of writes while little is dirty,
//! and the cap is lifted for as long as that stream lasts.

use std::time::{Duration, Instant};

use denseram_size::MIB;

const CAP_BYTES: u64 = 64 * MIB;
/// Under the cap, write-back starts only at 32 MiB of dirty data, unless a cgroup or an `fsync` forces it.
const LITTLE_DIRTY_BYTES: u64 = 4 * MIB;
/// Mounting and creating a few files write less than this, and do not count as a stream.
const STREAM_BYTES: u64 = 2 * MIB;
/// A stream ends when no write has been reported for this long.
pub const STREAM_GAP: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct DirtyBound {
    /// When the stream last wrote, and how many bytes it has written in all.
    stream: Option<(Instant, u64)>,
}

impl DirtyBound {
    /// Reports that the device was sent `written_bytes`, while the file system had `dirty_bytes` left.
    pub fn note_writes(&mut self, now: Instant, written_bytes: u64, dirty_bytes: u64) {
        let is_stream = dirty_bytes < LITTLE_DIRTY_BYTES || self.is_cap_lifted(now);
        self.stream = is_stream.then(|| (now, self.stream_bytes(now) + written_bytes));
    }

    pub fn is_cap_lifted(&self, now: Instant) -> bool {
        self.stream_bytes(now) >= STREAM_BYTES
    }

    /// The bound to give the kernel. It is a power of two, so that it seldom changes.
    pub fn bytes(&self, now: Instant, quota_bytes: u64) -> u64 {
        let cap = if self.is_cap_lifted(now) {
            u64::MAX
        } else {
            CAP_BYTES
        };
        1 << quota_bytes.min(cap).ilog2()
    }

    fn stream_bytes(&self, now: Instant) -> u64 {
        let current = self.stream.filter(|&(last, _)| now - last < STREAM_GAP);
        current.map_or(0, |(_, bytes)| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUOTA_BYTES: u64 = 1024 * MIB;

    #[test]
    fn the_cap_is_lifted_only_while_writes_stream_in_with_little_dirty() {
        let (mut bound, now) = (DirtyBound::default(), Instant::now());
        bound.note_writes(now, 100 * MIB, 30 * MIB);
        bound.note_writes(now, MIB, 0);
        assert_eq!(bound.bytes(now, QUOTA_BYTES), CAP_BYTES);

        bound.note_writes(now, MIB, 0);
        assert_eq!(bound.bytes(now, QUOTA_BYTES), QUOTA_BYTES);
        assert_eq!(bound.bytes(now, MIB), MIB);

        // More is dirty because the cap is lifted, so that must not bring the cap back.
        let later = now + STREAM_GAP / 2;
        bound.note_writes(later, MIB, 30 * MIB);
        assert_eq!(bound.bytes(now + STREAM_GAP, QUOTA_BYTES), QUOTA_BYTES);
        assert_eq!(bound.bytes(later + STREAM_GAP, QUOTA_BYTES), CAP_BYTES);
    }
}
