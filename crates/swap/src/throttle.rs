//! Slows a starting swap worker down, so that it takes memory no faster than the supplier process frees it.
//!
//! Without this, the worker would outrun the supplier and find no free page. While reclaim is stuck, the
//! kernel then puts the thread to sleep for a whole second each time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use denseram_linux::pacing;

use crate::watermarks;

const ROUND: Duration = Duration::from_millis(1);
const ROUNDS: u32 = 100;

/// The bytes of RAM that must be free before each step.
static FLOOR: AtomicU64 = AtomicU64::new(0);

/// Makes new buffers and threads wait until `free_bytes` of RAM are free. With 0 they do not wait.
/// [`pacing::end`] ends this.
pub fn begin(free_bytes: u64) {
    if free_bytes > 0 {
        FLOOR.store(free_bytes, Relaxed);
        pacing::begin(wait);
    }
}

/// Waits until enough RAM is free. If that takes over 100 ms, no process is freeing any, and throttling ends.
fn wait() {
    for _ in 0..ROUNDS {
        if !pacing::is_on() || watermarks::free_ram() >= FLOOR.load(Relaxed) {
            return;
        }
        sleep(ROUND);
    }
    pacing::end();
}
