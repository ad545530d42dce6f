//! Slows a starting swap worker down, so that it takes memory no faster than the supplier process frees it.
//!
//! Without this, the worker would outrun the supplier and find no free page. While reclaim is stuck, the
//! kernel then puts the thread to sleep for a whole second each time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use super::watermarks;

/// The most bytes to allocate between two calls of [`wait`].
pub const STRIDE: usize = 128 << 10;
const ROUND: Duration = Duration::from_millis(1);
const ROUNDS: u32 = 100;

/// The bytes of RAM that must be free before each step. Zero while throttling is off.
static FLOOR: AtomicU64 = AtomicU64::new(0);

/// Turns throttling on: new buffers and threads wait until `free_bytes` of RAM are free. Zero turns it off.
pub fn begin(free_bytes: u64) {
    FLOOR.store(free_bytes, Relaxed);
}

pub fn end() {
    FLOOR.store(0, Relaxed);
}

pub fn is_on() -> bool {
    FLOOR.load(Relaxed) > 0
}

/// Waits until enough RAM is free. If that takes over 100 ms, no process is freeing any, and throttling ends.
pub fn wait() {
    for _ in 0..ROUNDS {
        if !is_on() || watermarks::free_ram() >= FLOOR.load(Relaxed) {
            return;
        }
        sleep(ROUND);
    }
    end();
}
