//! What a user can ask of maintenance.

use std::time::Duration;

use super::recompress::Goal;
use super::spill::{Choice, Spill};
use super::{Pass, Workshop, age};
use crate::store::flash::log::Halt;
use crate::store::tally::{Count, Kind};

/// Recompression that ran out of room, or of pages to cluster with, is given this many passes.
const COMPACT_PASSES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Make everything as dense as it gets.
    Compact,
    /// Move the pages that have been idle this long to flash.
    WriteBack(Duration),
}

/// How an order is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Thousandths(u32),
    Ended(Result<(), Halt>),
}

pub struct Underway {
    order: Order,
    pass: Option<Pass>,
    passes: u8,
    /// The pages to go through, and how many are behind.
    total: u64,
    done: u64,
    outcome: Option<Result<(), Halt>>,
}

impl Underway {
    pub fn new(order: Order) -> Self {
        Self {
            order,
            pass: None,
            passes: 0,
            total: 1,
            done: 0,
            outcome: None,
        }
    }

    pub fn progress(&self) -> Progress {
        let thousandths = (self.done * 1000 / self.total.max(1)).min(999) as u32;
        self.outcome
            .map_or(Progress::Thousandths(thousandths), Progress::Ended)
    }

    /// False once it has ended.
    pub fn step(&mut self, shop: &mut Workshop, budget: usize) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        let Some(mut pass) = self.pass.take().or_else(|| self.next_pass(shop)) else {
            return self.finish(shop, Ok(()));
        };
        let advanced = shop.advance(&mut pass, budget, false);
        self.done = match &pass {
            Pass::Spill(spill) => spill.sent,
            Pass::Recompress {
                goal: Goal::Raw, ..
            } => 0,
            Pass::Recompress { .. } => self.done.saturating_add(budget as u64).min(self.total),
            Pass::Merge(_) | Pass::Squeeze(_) => 0,
        };
        match advanced {
            Ok(true) => self.pass = Some(pass),
            Ok(false) => {}
            Err(halt) => return self.finish(shop, Err(halt)),
        }
        true
    }

    fn next_pass(&mut self, shop: &mut Workshop) -> Option<Pass> {
        self.passes += 1;
        let uncompacted = [Kind::Hot, Kind::Warm]
            .iter()
            .any(|&kind| shop.core.tally.get(Count::Pages(kind)) > 0);
        match (self.order, self.passes) {
            (Order::Compact, 1) => Some(shop.search()),
            (Order::Compact, 2) => Some(Pass::Recompress {
                goal: Goal::Raw,
                next: 0,
            }),
            (Order::Compact, passes)
                if passes == 3 || (uncompacted && passes <= 2 + COMPACT_PASSES) =>
            {
                if shop.core.frames.is_tight() {
                    shop.defragment();
                }
                self.total = shop.core.tally.compressed_pages();
                Some(Pass::Recompress {
                    goal: Goal::Densest,
                    next: 0,
                })
            }
            (Order::WriteBack(idle), 1) => {
                shop.take_survey(|_| false);
                self.total = shop.survey.at_least(age::after(idle)).into();
                Some(Pass::Spill(Spill::new(Choice::Aged(age::after(idle)))))
            }
            _ => None,
        }
    }

    fn finish(&mut self, shop: &mut Workshop, outcome: Result<(), Halt>) -> bool {
        shop.defragment();
        shop.take_survey(|_| false);
        shop.release();
        self.outcome = Some(outcome);
        false
    }
}
