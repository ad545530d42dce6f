//! Stopping a client's changes for good, so that none can land after a later client's.

use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::store::Error;
use crate::sys::Unpoisoned;

#[derive(Default)]
pub struct Fence {
    cancelled: AtomicBool,
    /// A change holds this only while it is inside the store, not while it waits for room.
    closed: RwLock<bool>,
}

impl Fence {
    /// Runs `change`, unless changes are cancelled.
    pub fn pass(&self, change: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let _under_way = self.closed.read().unpoisoned();
        if self.cancelled.load(SeqCst) {
            Err(Error::Fenced)
        } else {
            change()
        }
    }

    /// No change begins after this.
    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
    }

    /// Cancels changes, and returns once none is under way.
    pub fn close(&self) {
        self.cancel();
        *self.closed.write().unpoisoned() = true;
    }

    pub fn is_closed(&self) -> bool {
        self.closed.try_read().is_ok_and(|closed| *closed)
    }
}
