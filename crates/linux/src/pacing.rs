//! Lets a process slow its own allocations down. While pacing is on, new buffers and threads take memory in
//! small steps, and call the process's `wait` function before each step.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// The most bytes to allocate between two calls of [`wait`].
pub const STRIDE: usize = 128 << 10;

static WAIT: OnceLock<fn()> = OnceLock::new();
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Turns pacing on. A process can have only one `wait` function.
pub fn begin(wait: fn()) {
    let _ = WAIT.set(wait);
    IS_ON.store(true, Relaxed);
}

pub fn end() {
    IS_ON.store(false, Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Call this before each step that takes memory.
pub fn wait() {
    WAIT.get().filter(|_| is_on()).inspect(|wait| wait());
}
