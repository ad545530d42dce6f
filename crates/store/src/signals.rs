//! The flags and wakers with which requests tell the background threads that there is work.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use denseram_linux::waker::Waker;

#[derive(Default)]
pub struct StoreSignals {
    /// Woken when [`Maintainer::maintain`](super::Maintainer::maintain) has work to do.
    pub maintenance: Waker,
    /// Woken when there are too few or too many spare frames.
    pub refill: Waker,
    /// True if a request has arrived since maintenance last aged the pages.
    pub(super) active: AtomicBool,
    /// Set when the algorithm changes, because pages that are stored raw might compress with the new one.
    pub(super) algorithm_changed: AtomicBool,
    /// Set when idle pages will soon be recompressed, so that the trainer can prepare a dictionary.
    pub(super) has_idle_pages: AtomicBool,
    /// True if most of the recent writes added a page to the store, instead of replacing one.
    pub(crate) is_filling: AtomicBool,
    /// True if the store is filling, and recent writes outnumber reads two to one. The kernel keeps the swap slot of
    /// a page that it reads back, so a program that only scans its heap also fills the store.
    pub(crate) programs_are_growing: AtomicBool,
    /// True while reclaim is in a pass over the hot pages.
    pub(crate) is_recompressing_hot: AtomicBool,
    /// The clustered pages that awaited a search for similar pages, or a new cluster, at the last scan.
    pub(crate) cold_backlog_pages: AtomicU32,
    /// Set when a write fails because the store is full.
    pub(super) write_failed: AtomicBool,
}

impl StoreSignals {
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
