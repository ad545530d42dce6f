//! Memory that a swap device's supplier holds for the next worker to start in.
//!
//! Whatever is freed above the kernel's min watermark goes to the programs that wait for some.
//! Below that mark only real-time threads get any. So ballast is dropped a chunk at a time, and
//! only as the starting worker takes free memory down to the mark.

use std::io;
use std::time::{Duration, Instant};

use crate::pressure::Machine;
use crate::sys::memory::{Buffer, SharedMemory};
use crate::sys::watermarks::{self, Free, MinWatermark};
use crate::sys::zones::Zones;

/// Small, so that taking one where programs take their pages leaves the reserve its floor.
const CHUNK: usize = 64 << 10;
/// Ballast keeps free memory within this fraction of the real-time margin below the min watermark.
const LOW_OF_MARGIN: u64 = 4;
/// More than the keeper needs for a socket pair and a fork.
const FORK_PAGES: u64 = 64;
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// For this long in all the supplier lets the reserve go first. After that it takes memory as the
/// reserve or a program does.
const PATIENCE: Duration = Duration::from_secs(5);

/// Ballast is dropped while less than this is free.
fn low_bytes(min: MinWatermark) -> u64 {
    min.bytes() - min.real_time_margin() / LOW_OF_MARGIN
}

/// A starting worker waits while less than this is free, as the reserve does.
fn floor_bytes(min: MinWatermark) -> u64 {
    Machine::refill_floor(min.bytes(), min.real_time_margin())
}

/// Programs can keep half of the last free pages in CMA for as long as they run. So a chunk may also
/// be taken where they have just taken theirs.
fn may_take_without_patience(free: Free, min: MinWatermark) -> bool {
    free.without_harm() >= floor_bytes(min) || free.total() + CHUNK as u64 >= min.bytes()
}

pub struct Ballast {
    chunks: Vec<Buffer>,
    /// Kept open: were the worker to die while the supplier waits for a page, both would wait for ever.
    zones: Zones,
    min: MinWatermark,
}

impl Ballast {
    pub fn new() -> Self {
        // It opens a file the first time, which must not be when a worker has just died.
        watermarks::free_ram();
        let mut zones = Zones::open();
        Self {
            chunks: Vec::new(),
            min: MinWatermark::read(&mut zones),
            zones,
        }
    }

    /// Waits until a chunk may be taken. False if it is told to `stop` first.
    ///
    /// The supplier runs in real time, and so could take the pages that the worker's reserve needs.
    /// Swap would then stop, and nothing would be freed again. From Linux 6.18 the kernel itself
    /// needs the last of them to find a swap slot.
    fn wait_for_memory(&self, began: Instant, stop: impl Fn() -> bool) -> bool {
        let may_take = |free: Free| match began.elapsed() < PATIENCE {
            true => free.without_harm() >= low_bytes(self.min),
            false => may_take_without_patience(free, self.min.refreshed()),
        };
        while !may_take(Free::read()) && !stop() {
            std::thread::sleep(POLL_INTERVAL);
        }
        !stop()
    }

    /// Gives `segment` its pages at the pace at which ballast is taken.
    pub fn populate(&self, segment: &SharedMemory) -> io::Result<()> {
        let began = Instant::now();
        (0..segment.length()).step_by(CHUNK).try_for_each(|start| {
            self.wait_for_memory(began, || false);
            segment.populate(start..segment.length().min(start + CHUNK))
        })
    }

    /// Comes to hold `bytes`, unless it is told to `stop` first.
    pub fn resize(&mut self, bytes: u64, stop: impl Fn() -> bool) {
        self.chunks.truncate((bytes as usize).div_ceil(CHUNK));
        self.min = MinWatermark::read(&mut self.zones);
        let began = Instant::now();
        while ((self.chunks.len() * CHUNK) as u64) < bytes && self.wait_for_memory(began, &stop) {
            match Buffer::new(CHUNK) {
                Ok(chunk) => self.chunks.push(chunk),
                Err(_) => break,
            }
        }
    }

    /// The free memory that a starting worker should wait for; zero if there is no ballast.
    pub fn floor(&self) -> u64 {
        if self.chunks.is_empty() {
            0
        } else {
            floor_bytes(self.min)
        }
    }

    pub fn drop_as_needed(&mut self) {
        self.min = self.min.refreshed();
        while watermarks::free_ram() < low_bytes(self.min) && self.chunks.pop().is_some() {}
    }

    /// Whether none is left, and a real-time thread cannot get enough for a fork even so.
    pub fn is_spent_in_vain(&self) -> bool {
        let min = self.min.refreshed();
        let fork = FORK_PAGES * rustix::param::page_size() as u64;
        let least = min.bytes() - min.real_time_margin() + fork;
        self.chunks.is_empty() && watermarks::free_ram() < least.min(floor_bytes(min))
    }

    pub fn drop_chunk(&mut self) {
        self.chunks.pop();
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }
}
