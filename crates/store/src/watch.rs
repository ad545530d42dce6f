//! Lets maintenance detect that a page was written after maintenance copied it.
//!
//! Copying a page sets the *watched* bit in its slot, and every write clears that bit. The bit alone is not
//! enough. After a copy, a write and a second copy, the bit is set again, and the stale first copy would look
//! valid.
//!
//! So watches are grouped in *rounds*. Within a round, each watched page has a higher number than the one
//! before, so no bit is set twice. Watching a page out of that order starts a new round, which invalidates
//! all earlier watches. A caller that gets the order wrong wastes its work, but cannot publish stale
//! contents.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The right to publish one copy of a page. [`Leaf::watch`](super::table::Leaf::watch) creates it, and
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

/// The current round's number in the high 32 bits, and the last watched page in the low 32 bits. A watch
/// lives for only one maintenance step, so the round's number cannot wrap around during its life.
#[derive(Default)]
pub struct Rounds(AtomicU64);

impl Rounds {
    /// Creates a watch on `page`. The caller must hold the lock of that page's leaf.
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
