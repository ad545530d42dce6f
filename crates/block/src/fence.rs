//! A fence permanently stops one client's writes and discards, so that none of them can overwrite data that a
//! later client has written.

use std::sync::RwLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::Unpoisoned;
use denseram_store::Error;

#[derive(Default)]
pub struct Fence {
    cancelled: AtomicBool,
    /// A write holds the read lock while it is inside the store, but not while it waits for memory. So taking
    /// the write lock waits for the writes in progress, and for nothing else.
    closed: RwLock<bool>,
}

impl Fence {
    /// Runs `change`, or fails with [`Error::Fenced`] if the fence has been cancelled.
    pub fn pass(&self, change: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let _under_way = self.closed.read().unpoisoned();
        if self.cancelled.load(SeqCst) {
            Err(Error::Fenced)
        } else {
            change()
        }
    }

    /// Keeps new changes from starting. A change that has already started may still finish.
    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
    }

    /// Keeps new changes from starting, and waits until those in progress have finished.
    pub fn close(&self) {
        self.cancel();
        *self.closed.write().unpoisoned() = true;
    }

    pub fn is_closed(&self) -> bool {
        self.closed.try_read().is_ok_and(|closed| *closed)
    }
}
