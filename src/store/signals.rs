//! How requests tell the threads around the store that there is work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::sys::bell::Bell;

#[derive(Default)]
pub struct Signals {
    /// Rings when [`Maintainer::maintain`](super::Maintainer::maintain) has news.
    pub maintenance: Bell,
    /// Rings when spare frames are too few or too many.
    pub stock: Bell,
    /// Whether a request came since maintenance last aged the pages.
    pub(super) active: AtomicBool,
    /// Set when pages that are stored raw might now compress.
    pub(super) algorithm_changed: AtomicBool,
    /// Counts pleas for room.
    pub(super) pleas: AtomicU64,
    /// The last plea for which maintenance found nothing to give.
    pub(super) refused: AtomicU64,
}

impl Signals {
    pub(super) fn note_activity(&self) {
        if !self.active.load(SeqCst) {
            self.active.store(true, SeqCst);
            self.maintenance.ring();
        }
    }

    /// Asks maintenance to make room at any cost, and returns the plea's number.
    pub fn plead(&self) -> u64 {
        let plea = self.pleas.fetch_add(1, SeqCst) + 1;
        self.maintenance.ring();
        plea
    }

    /// Whether maintenance has tried everything since `plea`, in vain.
    pub fn is_refused(&self, plea: u64) -> bool {
        self.refused.load(SeqCst) >= plea
    }
}
