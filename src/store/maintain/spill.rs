//! Choosing pages for flash. Each becomes a record of its own, so that no dead page is ever kept
//! alive there by its neighbours.

use std::collections::VecDeque;
use std::io;

use super::scratch::Scratch;
use crate::codec::Object;
use crate::codec::zstd::Effort;
use crate::store::Algorithm;
use crate::store::core::Core;
use crate::store::flash::Flash;
use crate::store::flash::collector::Collector;
use crate::store::flash::log::{BATCH_RECORDS, FlashStop, Log, WriteContext};
use crate::store::region::Word;
use crate::store::slot::{Slot, Tier};
use crate::store::table::WINDOW;

/// The windows that one step searches.
const WINDOWS_PER_STEP: usize = 1024;

/// Which pages to move.
#[derive(Clone, Copy)]
pub enum Choice {
    /// Incompressible pages that nobody has read lately.
    UnreadRaw,
    /// Pages of at least this age.
    Aged(u8),
}

impl Choice {
    fn takes(self, slot: Slot) -> bool {
        slot.member().is_some_and(|member| match self {
            Self::UnreadRaw => member.tier == Tier::Raw && slot.heat() == 0,
            Self::Aged(age) => slot.age() >= age,
        })
    }
}

/// What every spill writes through.
pub struct FlashWriter {
    log: Log,
    collector: Collector,
    /// Pages that were found, each with the reason, which is checked again when it is written.
    found: VecDeque<(u32, Choice)>,
}

impl FlashWriter {
    pub fn new(flash: &Flash) -> io::Result<Self> {
        Ok(Self {
            log: Log::new(flash)?,
            collector: Collector::new(flash)?,
            found: VecDeque::with_capacity(BATCH_RECORDS + WINDOW as usize),
        })
    }

    pub fn discard_one(&mut self, io: WriteContext) -> bool {
        self.log.discard_one(io)
    }

    pub fn release(&mut self) {
        self.log.release();
        self.collector.release();
    }
}

/// One walk over the table.
pub struct Spill {
    choice: Choice,
    next: u32,
    /// How many pages it has sent.
    pub sent: u64,
}

impl Spill {
    pub fn new(choice: Choice) -> Self {
        Self {
            choice,
            next: 0,
            sent: 0,
        }
    }

    /// Searches a part of the table. Once it has found enough, it also writes one batch, or
    /// collects garbage to make room for that. False at the end of the walk.
    pub fn step(
        &mut self,
        writer: &mut FlashWriter,
        io: WriteContext,
        scratch: &mut Scratch,
    ) -> Result<bool, FlashStop> {
        let (
            WriteContext { core, flash, .. },
            FlashWriter {
                log,
                collector,
                found,
            },
        ) = (io, writer);
        let at_end = self.search(core, found);
        if !at_end && found.len() < BATCH_RECORDS {
            return Ok(true);
        }
        let still_applies =
            |&(page, choice): &(u32, Choice)| choice.takes(core.table.lock(page).get(page));
        while found.pop_front_if(|first| !still_applies(first)).is_some() {}
        if found.is_empty() {
            return Ok(!at_end);
        }
        if Collector::is_needed(log, flash) {
            return collector.step(log, io).map(|()| true);
        }
        // Writes that are short of room should not wait for a dense form, unless that stretches a
        // write budget which still holds.
        let is_within_budget = core.region.get(Word::WriteBudget) != u64::MAX && !io.over_budget;
        let is_hurried = core.frames.room().is_low() && !is_within_budget;
        log.begin(io)?;
        while log.has_room()
            && let Some(next) = found.pop_front()
        {
            if still_applies(&next)
                && let Some(object) = single(core, scratch, next.0, is_hurried)
            {
                log.push(flash, next.0, object);
                self.sent += 1;
            }
        }
        log.commit(io).map(|_| true)
    }

    /// True at the end of the table.
    fn search(&mut self, core: &Core, found: &mut VecDeque<(u32, Choice)>) -> bool {
        for _ in 0..WINDOWS_PER_STEP {
            if found.len() >= BATCH_RECORDS {
                break;
            }
            let Some(first) = core.table.next_window(self.next) else {
                return true;
            };
            self.next = first + WINDOW;
            let leaf = core.table.lock(first);
            let chosen = leaf
                .window(first)
                .filter(|&(_, slot)| self.choice.takes(slot));
            found.extend(chosen.map(|(page, _)| (page, self.choice)));
        }
        false
    }
}

/// Watches a page, and returns it as an object of its own.
fn single<'a>(
    core: &Core,
    scratch: &'a mut Scratch,
    page: u32,
    is_hurried: bool,
) -> Option<&'a [u8]> {
    let mut leaf = core.table.lock(page);
    let slot = leaf.get(page);
    let member = slot.member()?;
    // A hot page is about half as large again as it need be.
    let is_worth_shrinking =
        member.tier == Tier::Hot && core.algorithm() == Algorithm::Auto && !is_hurried;
    if member.of > 1 || is_worth_shrinking {
        drop(leaf);
        return scratch.watch(core, page, 0).then(|| match is_hurried {
            true => scratch.encode_quickly().0,
            false => scratch.encode(core, 1, Effort::Thorough).0,
        });
    }
    leaf.set(page, slot.watched());
    let length = core.slabs.load(member.address, &mut scratch.bytes);
    // An object whose header is damaged stays in RAM, where it harms nothing else.
    let object = Object(&scratch.bytes[..length]);
    object
        .trimmed()
        .filter(|_| object.dictionary() == member.dictionary)
}
