//! Stopping a client's changes for good, so that none can land after a later client's.

use std::sync::RwLock;

use crate::store::Error;
use crate::sys::Unpoisoned;

/// True once it is closed. A change holds the lock only while it is inside the store, not while it
/// waits for room.
#[derive(Default)]
pub struct Fence(RwLock<bool>);

impl Fence {
    /// Runs `change`, unless the fence is closed.
    pub fn pass(&self, change: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let closed = self.0.read().unpoisoned();
        if *closed {
            Err(Error::Fenced)
        } else {
            change()
        }
    }

    /// Returns once no change is under way. None begins afterwards.
    pub fn close(&self) {
        *self.0.write().unpoisoned() = true;
    }

    pub fn is_closed(&self) -> bool {
        *self.0.read().unpoisoned()
    }
}
