//! The points at which a test can interrupt the store, with a simulated crash or with another thread's work.
//! Outside tests, they do nothing.

#[cfg(test)]
use std::cell::Cell;

/// The panic payload of a simulated crash.
#[cfg(test)]
pub struct Crash;

#[cfg(test)]
thread_local! {
    /// The number of crash points until this thread crashes, or 0 for no crash.
    pub static COUNTDOWN: Cell<u64> = const { Cell::new(0) };
    /// The function that this thread runs at each race point.
    pub static AT_RACE_POINT: Cell<fn()> = const { Cell::new(|| {}) };
}

/// Marks a point in the middle of a change, where a test can simulate a crash by unwinding out of the store.
#[inline(always)]
pub fn crash_point() {
    #[cfg(test)]
    match COUNTDOWN.get() {
        0 => {}
        1 => {
            COUNTDOWN.set(0);
            std::panic::resume_unwind(Box::new(Crash));
        }
        left => COUNTDOWN.set(left - 1),
    }
}

/// Marks a point where a test can run other requests or maintenance, as another thread could.
#[inline(always)]
pub fn race_point() {
    #[cfg(test)]
    AT_RACE_POINT.get()();
}
