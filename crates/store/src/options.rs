//! The settings for creating a store, and for opening an existing one.

use std::fs::File;
use std::sync::Arc;

use denseram_size::MIB;

use super::algorithm::Algorithm;
use super::dead::Marks;
use super::flash::backing::Flash;
use super::flash::io::Executor;
use super::geometry::RegionGeometry;

/// The settings for a new [`Store`](super::Store).
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) size: u64,
    pub(super) limit: Option<u64>,
    pub(super) algorithm: Algorithm,
    pub(super) frame_bytes: usize,
    /// The most bytes that the frames can take.
    pub(super) arena_bytes: u64,
    /// The System V IPC key, if the region must outlive the processes that use it.
    pub(super) key: Option<i32>,
}

impl Options {
    /// Options for a store of `size` bytes, at most 4 TiB, with no memory limit and [`Algorithm::Auto`].
    pub fn new(size: u64) -> Self {
        Self {
            size,
            limit: None,
            algorithm: Algorithm::Auto,
            frame_bytes: rustix::param::page_size(),
            arena_bytes: Self::arena_for(size, denseram_size::total_ram(), false),
            key: None,
        }
    }

    /// Limits [`Stats::memory_bytes`](super::Stats::memory_bytes) to `bytes`. The limit must be at least
    /// 2 MiB, plus 3 MiB for each TiB of the store's size. The minimum is 4 MiB on systems with 16 KiB pages,
    /// and 13 MiB with 64 KiB pages.
    #[must_use]
    pub fn limit(self, bytes: u64) -> Self {
        Self {
            limit: Some(bytes),
            ..self
        }
    }

    /// Sets the compression algorithm.
    #[must_use]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }
}

#[doc(hidden)]
impl Options {
    /// Makes the region outlive its processes. It lasts until the System V segment with `key` is destroyed.
    pub fn lasting(self, key: i32) -> Self {
        let key = Some(key);
        Self { key, ..self }
    }

    /// Sets the address space for frames, in bytes. See [`arena_for`](Self::arena_for).
    pub fn arena(self, arena_bytes: u64) -> Self {
        Self {
            arena_bytes,
            ..self
        }
    }

    /// The address space for the frames of a store of `size` bytes, on a machine with `ram` bytes. It leaves ample
    /// room for raw pages, tables, fragmentation and RAM that is plugged in later. A store that is locked in RAM
    /// gets less, because its tables of frames are resident in full.
    pub fn arena_for(size: u64, ram: u64, is_locked: bool) -> u64 {
        let most_data = if is_locked {
            ram
        } else {
            ram.saturating_mul(2)
        };
        size.min(most_data)
            .saturating_mul(2)
            .saturating_add(64 * MIB)
    }

    pub(super) fn geometry(&self, backing_bytes: u64) -> RegionGeometry {
        RegionGeometry {
            size: self.size,
            frame_bytes: self.frame_bytes,
            frames: (self.arena_bytes / self.frame_bytes as u64).min(1 << 31) as u32,
            segments: Flash::segments_in(backing_bytes),
        }
    }
}

/// The resources and settings that a process supplies when it opens a region.
#[derive(Default)]
pub struct OpenOptions {
    /// The bytes of spare frames to keep ready. If this is not 0, requests never take a page fault. Another
    /// thread must then call [`Frames::refill`](super::frames::Frames::refill) whenever
    /// [`StoreSignals::refill`](super::signals::StoreSignals::refill) is woken.
    pub reserve: u64,
    /// The backing store that the region was created with.
    pub backing: Option<File>,
    /// Runs maintenance's I/O on the backing store. With `None`, that I/O runs on the maintainer's thread.
    pub executor: Option<Arc<dyn Executor>>,
    /// The bitmaps in which the owner marks dead pages.
    pub marks: Option<Arc<dyn Marks>>,
    /// Whether all handles share one zstd context, which saves locked memory.
    pub shares_compressor: bool,
}
