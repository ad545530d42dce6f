//! Memory that a swap device's keeper holds for the next worker to start in.
//!
//! Whatever is freed above the kernel's min watermark goes to the programs that wait for some.
//! Below that mark only real-time threads get any. So ballast is dropped a chunk at a time, and
//! only as the starting worker takes free memory down to the mark.

use std::io;
use std::time::{Duration, Instant};

use super::worker::{SERVING, SUPPORTING};
use crate::sys::memory::{Buffer, SharedMemory};
use crate::sys::process;
use crate::sys::watermarks::{self, Free};

/// The worker tells the keeper with this that the next worker will need more page tables. A process
/// that does not expect it ignores it.
pub const GROWTH_SIGNAL: i32 = libc::SIGURG;
const CHUNK: usize = 256 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Free memory may lie in a zone that the worker cannot use, so a chunk goes this often anyway.
const RELEASE_INTERVAL: Duration = Duration::from_millis(250);
/// For this long in all the keeper lets the reserve go first. After that it takes memory as the reserve does.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Ballast {
    chunks: Vec<Buffer>,
    protected_bytes: u64,
    /// Ballast is dropped while less than this is free.
    low_bytes: u64,
    /// A starting worker waits while less than this is free.
    floor_bytes: u64,
}

impl Ballast {
    pub fn new() -> Self {
        // It opens a file the first time, which must not be when a worker has just died.
        watermarks::free_ram();
        let mut this = Self {
            chunks: Vec::new(),
            protected_bytes: 0,
            low_bytes: 0,
            floor_bytes: 0,
        };
        this.read_watermarks();
        this
    }

    fn read_watermarks(&mut self) {
        self.protected_bytes = watermarks::protected_ram();
        (self.low_bytes, self.floor_bytes) = self.low_and_floor();
    }

    fn low_and_floor(&self) -> (u64, u64) {
        let min_free = watermarks::min_free_bytes();
        let least = self.protected_bytes + min_free;
        let margin = min_free / watermarks::real_time_fraction();
        (least - margin / 4, least - margin / 2)
    }

    /// Waits until a chunk may be taken. False if it is told to `stop` first.
    ///
    /// The keeper runs in real time, and so could take the pages that the worker's reserve needs.
    /// Swap would then stop, and nothing would be freed again. From Linux 6.18 the kernel itself
    /// needs the last of them to find a swap slot.
    fn wait_for_memory(&self, began: Instant, stop: impl Fn() -> bool) -> bool {
        let least = || match began.elapsed() < PATIENCE {
            true => self.low_bytes,
            // Anyone may lower the watermark, and the old one would never be reached again.
            false => self.low_and_floor().1,
        };
        while Free::read().without_harm() < least() && !stop() {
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
        self.read_watermarks();
        let began = Instant::now();
        while ((self.chunks.len() * CHUNK) as u64) < bytes && self.wait_for_memory(began, &stop) {
            match Buffer::new(CHUNK).and_then(|chunk| chunk.keep_from_children().map(|()| chunk)) {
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
            self.floor_bytes
        }
    }

    pub fn drop_as_needed(&mut self) {
        while watermarks::free_ram() < self.low_bytes && self.chunks.pop().is_some() {}
    }

    /// Keeps a worker supplied until `has_started`, which may wait for the time that it is given.
    pub fn release_until(&mut self, has_started: impl Fn(Duration) -> bool) {
        if self.chunks.is_empty() {
            return;
        }
        // A worker that is short of memory spins, and must not keep us from the processor.
        process::set_real_time(SERVING + 1);
        let mut trickled = Instant::now();
        while !self.chunks.is_empty() && !has_started(POLL_INTERVAL) {
            self.drop_as_needed();
            if trickled.elapsed() >= RELEASE_INTERVAL {
                self.chunks.pop();
                trickled = Instant::now();
            }
        }
        process::set_real_time(SUPPORTING);
    }
}
