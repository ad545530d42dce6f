//! Tidying what has gone idle, whenever a survey finds some.

use std::sync::atomic::Ordering::SeqCst;

use super::recompress::Goal;
use super::spill::{Choice, Spill};
use super::{DAY, Pass, Workshop, age};
use crate::store::flash::log::Halt;

/// Idle pages go to flash by the mebibyte, not in dribbles.
const FEWEST_FOR_FLASH: u32 = 256;
const RETRY_FLASH_SECONDS: u64 = 3600;

/// The chores that follow each survey, in order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Chore {
    Merge,
    Recompress,
    WriteBack,
    Defragment,
    Discard,
    #[default]
    None,
}

#[derive(Default)]
pub struct Leisure {
    chore: Chore,
    pass: Option<Pass>,
    /// The survey that the chores answer.
    survey: u64,
    /// When flash may take idle pages again.
    retry_at: Option<u64>,
}

impl Leisure {
    /// The second at which it wants to be called, whether or not the store is used.
    pub fn appointment(&self) -> Option<u64> {
        self.retry_at
    }

    /// False if nothing is left to do.
    pub fn step(&mut self, shop: &mut Workshop, budget: usize) -> bool {
        let retry = self
            .retry_at
            .take_if(|&mut second| second <= shop.second)
            .is_some();
        if retry || (self.chore == Chore::None && self.survey != shop.surveys) {
            (self.chore, self.survey) = (Chore::Merge, shop.surveys);
        }
        loop {
            if let Some(pass) = &mut self.pass {
                match shop.advance(pass, budget, false) {
                    Ok(true) => return true,
                    Ok(false) => {}
                    Err(Halt::Budget) => {
                        self.retry_at = Some((shop.second + 1).next_multiple_of(DAY))
                    }
                    Err(Halt::Failing) => self.retry_at = Some(shop.second + RETRY_FLASH_SECONDS),
                    Err(Halt::Full) => {}
                }
                self.pass = None;
                // The pass may have left a dictionary unused.
                shop.take_survey(|_| false);
                self.survey = shop.surveys;
            }
            let settled = shop.survey.at_least(age::WARM) > 0;
            (self.chore, self.pass) = match self.chore {
                Chore::Merge => (
                    Chore::Recompress,
                    settled.then(|| shop.search_if_due()).flatten(),
                ),
                Chore::Recompress => {
                    let pass = Pass::Recompress {
                        goal: Goal::Idle,
                        next: 0,
                    };
                    (Chore::WriteBack, shop.survey.has_due.then_some(pass))
                }
                Chore::WriteBack => {
                    let due = shop.log.is_some()
                        && shop.survey.at_least(age::LONG_IDLE) >= FEWEST_FOR_FLASH;
                    (
                        Chore::Defragment,
                        due.then(|| Pass::Spill(Spill::new(Choice::Aged(age::LONG_IDLE)))),
                    )
                }
                Chore::Defragment => {
                    shop.defragment_if_sparse();
                    (Chore::Discard, None)
                }
                Chore::Discard => {
                    if !shop.core.signals.active.load(SeqCst) && shop.discard_segment() {
                        return true;
                    }
                    (Chore::None, None)
                }
                Chore::None => return false,
            };
        }
    }
}
