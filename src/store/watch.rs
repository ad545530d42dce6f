//! How maintenance knows that its copy of a page is still the page.
//!
//! Copying a page sets its slot's watched bit, and every write clears the bit. The bit alone would
//! not do: a second copy of the same page would set it again, and so vouch for the first copy too.
//! So watches come in *rounds*. Within a round the page numbers only rise, which means that no bit
//! is set twice. Watching any other page starts a new round, and that voids all earlier watches.
//! A caller that gets the order wrong wastes its work, but cannot publish old contents.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The right to publish one copy of a page. [`Leaf::watch`](super::table::Leaf::watch) gives it, and
/// [`Leaf::unchanged`](super::table::Leaf::unchanged) checks it.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    page: u32,
    round: u32,
}

impl Watch {
    pub fn page(self) -> u32 {
        self.page
    }
}

/// The current round in the high half, and the page that it watched last in the low half. A watch
/// lasts for one step of maintenance, so the round's number cannot wrap around under it.
#[derive(Default)]
pub struct Rounds(AtomicU64);

impl Rounds {
    /// The caller holds the leaf of `page`.
    pub fn watch(&self, page: u32) -> Watch {
        let round_after = |last: u64| {
            let is_in_order = page > last as u32;
            ((last >> 32) as u32).wrapping_add(u32::from(!is_in_order))
        };
        let next = |last| u64::from(round_after(last)) << 32 | u64::from(page);
        let round = round_after(self.0.update(SeqCst, SeqCst, next));
        Watch { page, round }
    }

    pub fn is_current(&self, watch: Watch) -> bool {
        (self.0.load(SeqCst) >> 32) as u32 == watch.round
    }
}
