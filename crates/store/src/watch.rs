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
//!
//! Windows take turns over [`LANES`] *lanes*, and each lane has its own rounds. Threads that work on nearby
//! windows therefore leave each other's watches alone.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

pub const LANES: u32 = 32;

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

/// For each lane, the current round's number in the high 32 bits, and the last watched page in the low 32 bits. A watch
/// lives for only one maintenance step, so the round's number cannot wrap around during its life. `WINDOW` is
/// the number of pages in a window.
#[derive(Default)]
pub struct Rounds<const WINDOW: u32>([AtomicU64; LANES as usize]);

impl<const WINDOW: u32> Rounds<WINDOW> {
    /// Creates a watch on `page`. The caller must hold the lock of that page's leaf.
    pub fn watch(&self, page: u32) -> Watch {
        let round_after = |last: u64| {
            let is_in_order = page > last as u32;
            ((last >> 32) as u32).wrapping_add(u32::from(!is_in_order))
        };
        let next = |last| u64::from(round_after(last)) << 32 | u64::from(page);
        let round = round_after(self.lane(page).update(SeqCst, SeqCst, next));
        Watch { page, round }
    }

    pub fn is_current(&self, watch: Watch) -> bool {
        (self.lane(watch.page).load(SeqCst) >> 32) as u32 == watch.round
    }

    fn lane(&self, page: u32) -> &AtomicU64 {
        &self.0[(page / WINDOW % LANES) as usize]
    }
}
