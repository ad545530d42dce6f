//! Taking locked memory no faster than another process frees it.
//!
//! The kernel puts a thread that finds no free page to sleep for a whole second, if reclaim is stuck.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use super::watermarks;

/// The most to take between two calls of [`wait`].
pub const STRIDE: usize = 128 << 10;
const ROUND: Duration = Duration::from_millis(1);
const ROUNDS: u32 = 100;

/// Zero while there is no throttling.
static FLOOR: AtomicU64 = AtomicU64::new(0);

/// From now on, buffers and threads are made only while `free_bytes` of RAM are free. Zero is off.
pub fn begin(free_bytes: u64) {
    FLOOR.store(free_bytes, Relaxed);
}

pub fn end() {
    FLOOR.store(0, Relaxed);
}

pub fn is_on() -> bool {
    FLOOR.load(Relaxed) > 0
}

/// Waits for free RAM. If none comes, nobody is freeing any, and throttling ends.
pub fn wait() {
    for _ in 0..ROUNDS {
        if !is_on() || watermarks::free_ram() >= FLOOR.load(Relaxed) {
            return;
        }
        sleep(ROUND);
    }
    end();
}
