//! Giving back the RAM of freed pages that shared a cluster or a frame with live ones. It does not
//! wait for leisure: whoever frees memory may want it at once.

use super::recompress::Goal;
use super::{Pass, Workshop};
use crate::store::tally::Count;

/// A walk of the table is paid for once the store has lost one page in this many.
const LOSS: u64 = 8;
const FEWEST_PAGES: u64 = 256;

#[derive(Default)]
pub struct Thinning {
    /// The most pages held since the last walk began.
    peak: u64,
    pass: Option<Pass>,
}

impl Thinning {
    /// False if nothing is to be done.
    pub fn step(&mut self, shop: &mut Workshop, budget: usize) -> bool {
        let pages = shop.core.tally.get(Count::Data);
        self.peak = self.peak.max(pages);
        if self.pass.is_none() && self.peak - pages >= (self.peak / LOSS).max(FEWEST_PAGES) {
            self.peak = pages;
            self.pass = Some(Pass::Recompress {
                goal: Goal::Thinned,
                next: 0,
            });
        }
        let Some(pass) = &mut self.pass else {
            return false;
        };
        if shop.advance(pass, budget, false) != Ok(true) {
            self.pass = None;
            shop.defragment_if_sparse();
        }
        true
    }
}
