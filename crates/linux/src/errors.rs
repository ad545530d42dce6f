//! Small helpers for the errors of system calls and locks.

use std::io;
use std::sync::{LockResult, PoisonError};

/// Converts a C call's result of -1 into the error in `errno`.
pub fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

/// Retries `check` for up to a second. This outlasts udev and other scanners, which briefly open a new or
/// changed file.
pub fn retry_briefly<T, E>(check: impl Fn() -> Result<T, E>) -> Result<T, E> {
    for _ in 0..40 {
        if let Ok(value) = check() {
            return Ok(value);
        }
        std::thread::sleep(std::time::Duration::from_millis(25));
    }
    check()
}

/// Ignores lock poisoning. A panic ends the whole worker, so no thread goes on to use the poisoned data.
pub trait Unpoisoned<T> {
    /// Returns the lock's guard, whether or not the lock is poisoned.
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
