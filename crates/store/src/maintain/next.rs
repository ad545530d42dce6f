//! The answer with which maintenance tells the store's owner when to call it again.

use std::time::Duration;

/// When to call [`Maintainer::maintain`](super::Maintainer::maintain) again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// Immediately. Memory is short, or a lot of memory can be returned to the kernel.
    Now,
    /// When the caller has time to spare.
    Soon,
    /// After this delay, or sooner if the store is used.
    After(Duration),
    /// Not until the store has been used again.
    Idle,
}
