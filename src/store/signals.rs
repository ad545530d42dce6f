//! How requests tell the threads around the store that there is work.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::sys::waker::Waker;

#[derive(Default)]
pub struct Signals {
    /// Woken when [`Maintainer::maintain`](super::Maintainer::maintain) has something to do.
    pub maintenance: Waker,
    /// Woken when spare frames are too few or too many.
    pub refill: Waker,
    /// Whether a request came since maintenance last aged the pages.
    pub(super) active: AtomicBool,
    /// Set when pages that are stored raw might now compress.
    pub(super) algorithm_changed: AtomicBool,
    /// Set when some pages will soon be recompressed for being idle, which wants a dictionary.
    pub(super) has_idle_pages: AtomicBool,
    /// Set when a write fails in a full store.
    pub(super) write_failed: AtomicBool,
}

impl Signals {
    pub(super) fn note_activity(&self) {
        if !self.active.load(SeqCst) {
            self.active.store(true, SeqCst);
            self.maintenance.wake();
        }
    }

    pub(super) fn note_failed_write(&self) {
        self.write_failed.store(true, SeqCst);
        self.maintenance.wake();
    }
}
