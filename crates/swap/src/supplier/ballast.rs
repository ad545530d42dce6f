//! The ballast: memory that a swap device's supplier process holds, and frees so that a new worker can
//! start.
//!
//! A restart needs memory at a time when nothing can be swapped out. Freeing all the ballast at once would
//! not help, because waiting programs take whatever is free above the kernel's min watermark. Only
//! real-time threads, such as ours, can allocate below that watermark. So the ballast is freed one chunk at
//! a time, only as fast as the fork and the starting worker use it.

use std::io;
use std::time::{Duration, Instant};

use denseram_linux::memory::{Buffer, SharedMemory};

use crate::watermarks::{self, FreeMemory, MinWatermark};

/// The bytes of ballast that are allocated or freed at a time. A chunk is small, so that allocating one at
/// the min watermark still leaves enough free memory to refill the worker's reserve.
const CHUNK: usize = 64 << 10;
/// The supplier keeps free memory at most 1/N of the real-time margin below the min watermark.
const LOW_MARK_DIVISOR: u64 = 4;
/// An upper bound on the pages that the keeper needs to create a socket pair and fork.
const FORK_PAGES: u64 = 64;
/// How often the supplier checks free memory, and how often the keeper checks on the supplier.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long one round of allocations gives priority to refills of the worker's reserve. After this time,
/// the supplier allocates on the same terms as the reserve or an ordinary program.
const YIELD_TIMEOUT: Duration = Duration::from_secs(5);

/// The free memory, in bytes, below which the supplier frees ballast.
fn low_bytes(min: &MinWatermark) -> u64 {
    min.bytes() - min.real_time_margin() / LOW_MARK_DIVISOR
}

/// True if a chunk may be allocated once [`YIELD_TIMEOUT`] has passed.
///
/// Programs can leave half of the last free pages in CMA for as long as they run. If free CMA never
/// counted, a new keeper would never start. So it is also enough that all free memory, CMA included, is
/// within one chunk of the min watermark.
fn can_allocate_after_timeout(free: FreeMemory, min: &MinWatermark) -> bool {
    free.safely_usable() >= min.refill_floor() || free.total() + CHUNK as u64 >= min.bytes()
}

pub struct Ballast {
    chunks: Vec<Buffer>,
    /// How many chunks, from the first on, hold RAM. The others have been freed, but are still mapped.
    held: usize,
    /// Kept open, because opening a file allocates. If the worker died while the supplier was waiting for a
    /// page, the supplier could never free memory for the next worker.
    min: MinWatermark,
}

impl Ballast {
    pub fn new() -> Self {
        // The first call opens a file. Do that now, and not when a worker has just died.
        watermarks::free_ram();
        Self {
            chunks: Vec::new(),
            held: 0,
            min: MinWatermark::open(),
        }
    }

    /// Waits until enough memory is free to allocate a chunk. False if `stop` returns true first.
    ///
    /// The supplier runs at real-time priority, so it could take the pages that the worker's reserve needs.
    /// Swap-outs would then stop, and no memory would ever be freed. From Linux 6.18 the kernel also needs
    /// the last free pages to find a swap slot.
    fn wait_for_memory(&mut self, began: Instant, stop: impl Fn() -> bool) -> bool {
        let mut may_take = |free: FreeMemory| match began.elapsed() < YIELD_TIMEOUT {
            true => free.safely_usable() >= low_bytes(&self.min),
            false => {
                self.min.refresh();
                can_allocate_after_timeout(free, &self.min)
            }
        };
        while !may_take(FreeMemory::read()) && !stop() {
            std::thread::sleep(POLL_INTERVAL);
        }
        !stop()
    }

    /// Faults in the pages of `segment` one chunk at a time, and waits for free memory before each chunk.
    pub fn populate(&mut self, segment: &SharedMemory) -> io::Result<()> {
        let began = Instant::now();
        (0..segment.length()).step_by(CHUNK).try_for_each(|start| {
            self.wait_for_memory(began, || false);
            segment.populate(start..segment.length().min(start + CHUNK))
        })
    }

    /// Grows or shrinks the ballast to `bytes`. Growing ends early if `stop` returns true.
    pub fn resize(&mut self, bytes: u64, stop: impl Fn() -> bool) {
        self.chunks
            .truncate(self.held.min((bytes as usize).div_ceil(CHUNK)));
        self.min.read_all();
        let began = Instant::now();
        while ((self.chunks.len() * CHUNK) as u64) < bytes && self.wait_for_memory(began, &stop) {
            match Buffer::new(CHUNK) {
                Ok(chunk) => self.chunks.push(chunk),
                Err(_) => break,
            }
        }
        self.held = self.chunks.len();
    }

    /// The free memory, in bytes, that a starting worker should wait for. 0 if there is no ballast to free.
    pub fn floor(&self) -> u64 {
        if self.is_empty() {
            0
        } else {
            self.min.refill_floor()
        }
    }

    pub fn drop_as_needed(&mut self) {
        // Reading the watermark can need a page, so first free what the last reading calls for.
        self.drop_to_low_mark();
        self.min.refresh();
        self.drop_to_low_mark();
    }

    fn drop_to_low_mark(&mut self) {
        while !self.is_empty() && watermarks::free_ram() < low_bytes(&self.min) {
            self.drop_chunk();
        }
    }

    /// True if all the ballast is freed, and a real-time thread still cannot get enough memory for a fork.
    pub fn is_exhausted(&mut self) -> bool {
        self.min.refresh();
        let min = &self.min;
        let fork = FORK_PAGES * rustix::param::page_size() as u64;
        let least = min.bytes() - min.real_time_margin() + fork;
        self.is_empty() && watermarks::free_ram() < least.min(min.refill_floor())
    }

    /// Frees a chunk's RAM, but leaves it mapped if the kernel can do that. From Linux 6.1 `munmap` allocates
    /// before it frees anything, and so may never return when the ballast is needed most.
    pub fn drop_chunk(&mut self) {
        self.held = self.held.saturating_sub(1);
        if let Some(chunk) = self.chunks.get_mut(self.held)
            && chunk.release_locked().is_err()
        {
            self.chunks.truncate(self.held);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }
}

#[cfg(test)]
mod tests {
    use denseram_linux::machine::kernel_version;

    use super::*;

    #[test]
    fn a_freed_chunk_loses_its_pages_and_is_unmapped_only_by_the_next_resize() {
        let mut ballast = Ballast::new();
        let first_bytes = |ballast: &Ballast| Vec::from_iter(ballast.chunks.iter().map(|it| it[0]));
        ballast.resize(2 * CHUNK as u64, || false);
        ballast.chunks.iter_mut().for_each(|chunk| chunk.fill(1));
        ballast.drop_chunk();
        match kernel_version() >= (5, 18) {
            true => assert_eq!(first_bytes(&ballast), [1, 0]),
            false => assert_eq!(first_bytes(&ballast), [1]),
        }
        ballast.resize(2 * CHUNK as u64, || true);
        assert_eq!(first_bytes(&ballast), [1]);
        ballast.drop_chunk();
        assert!(ballast.is_empty());
    }
}
