//! *Spills* pages: finds those of one selection, and writes them to flash. [`reclaim`](super::reclaim) decides
//! which selection goes first.
//!
//! Each page becomes a separate record, never a difference or part of a cluster. So a read takes one trip to
//! flash, and a dead page never stays there for the sake of other pages.

use std::collections::VecDeque;
use std::io;

use denseram_codec::Object;
use denseram_codec::zstd::Effort;

use super::scratch::Scratch;
use crate::algorithm::Algorithm;
use crate::core::Core;
use crate::counters::{CounterId, PageKind};
use crate::flash::backing::Flash;
use crate::flash::collector::Collector;
use crate::flash::log::{BATCH_RECORDS, Log};
use crate::flash::write_context::{FlashStop, WriteContext};
use crate::region::Word;
use crate::slot::{Slot, Tier};
use crate::table::WINDOW;
use crate::watch::Watch;

/// The most windows of the slot table that one step searches.
const WINDOWS_PER_STEP: usize = 1024;
/// Differences are spilled for their age only while under 1/N of flash is used.
const DIFFERENCES_DIVISOR: u64 = 8;

/// Which pages to move to flash.
#[derive(Clone, Copy)]
pub enum SpillSelection {
    /// Incompressible pages that have not been read recently.
    UnreadRaw,
    /// Pages of at least this age. Differences count only [while flash is nearly empty](spills_differences).
    Aged(u8),
    /// All pages of at least this age.
    All(u8),
}

impl SpillSelection {
    fn takes(self, slot: Slot, spills_differences: bool) -> bool {
        slot.member()
            .is_some_and(|member| match (self, member.tier) {
                (_, Tier::Reference) => false,
                (Self::UnreadRaw, tier) => tier == Tier::Raw && slot.heat() == 0,
                (Self::Aged(_), Tier::Difference) if !spills_differences => false,
                (Self::Aged(age) | Self::All(age), _) => slot.age() >= age,
            })
    }
}

/// True if differences may be spilled for their age. A difference takes several times as many bytes on flash as it
/// frees in RAM, so most of flash is kept for other pages.
pub fn spills_differences(core: &Core) -> bool {
    let used = core.counters.get(CounterId::Bytes(PageKind::Flash));
    core.flash
        .as_ref()
        .is_none_or(|flash| used < flash.sure_capacity() / DIFFERENCES_DIVISOR)
}

/// The log and the garbage collector, which all spills share.
pub struct FlashWriter {
    log: Log,
    collector: Collector,
    /// The pages that have been found but not yet written, in rising order. They belong to the spill that
    /// took the last step.
    found: VecDeque<u32>,
    /// Counts the steps of all spills, so that a spill can tell whether another spill has since used `found`.
    steps: u64,
}

impl FlashWriter {
    pub fn new(flash: &Flash) -> io::Result<Self> {
        Ok(Self {
            log: Log::new(flash)?,
            collector: Collector::new(flash)?,
            found: VecDeque::with_capacity(BATCH_RECORDS + WINDOW as usize),
            steps: 0,
        })
    }

    pub fn discard_one(&mut self, io: WriteContext) -> bool {
        self.log.discard_one(io)
    }

    pub fn follow_clock(&mut self, io: WriteContext) {
        self.log.follow_clock(io);
    }

    pub fn release(&mut self) {
        self.log.release();
        self.collector.release();
    }
}

/// The state of one walk over the slot table.
pub struct Spill {
    pub choice: SpillSelection,
    /// The page at which the search resumes.
    next: u32,
    /// The page at which the search restarts if another spill has taken over the writer's `found`.
    first_unwritten: u32,
    /// The value of the writer's `steps` after this spill's last step.
    last_step: Option<u64>,
    /// The number of pages that this spill has added to batches.
    pub sent: u64,
}

impl Spill {
    pub fn new(choice: SpillSelection) -> Self {
        Self {
            choice,
            next: 0,
            first_unwritten: 0,
            last_step: None,
            sent: 0,
        }
    }

    /// Searches the next part of the slot table. Once enough pages are found, it also writes one batch, or
    /// collects garbage to make room for that batch. Returns `Ok(false)` at the end of the walk.
    pub fn step(
        &mut self,
        writer: &mut FlashWriter,
        io: WriteContext,
        scratch: &mut Scratch,
    ) -> Result<bool, FlashStop> {
        if self.last_step != Some(writer.steps) {
            writer.found.clear();
            self.next = self.first_unwritten;
        }
        let outcome = self.search_and_write(writer, io, scratch);
        writer.steps += 1;
        self.last_step = Some(writer.steps);
        self.first_unwritten = writer.found.front().copied().unwrap_or(self.next);
        outcome
    }

    fn search_and_write(
        &mut self,
        writer: &mut FlashWriter,
        io: WriteContext,
        scratch: &mut Scratch,
    ) -> Result<bool, FlashStop> {
        let WriteContext { core, flash, .. } = io;
        let FlashWriter {
            log,
            collector,
            found,
            ..
        } = writer;
        let at_end = self.search(core, found);
        if !at_end && found.len() < BATCH_RECORDS {
            return Ok(true);
        }
        let (choice, differences) = (self.choice, spills_differences(core));
        let still_applies = |page: u32| choice.takes(core.table.lock(page).get(page), differences);
        while found.pop_front_if(|first| !still_applies(*first)).is_some() {}
        if found.is_empty() {
            return Ok(!at_end);
        }
        if Collector::is_needed(log, flash) {
            return collector.step(log, io).map(|()| true);
        }
        // When memory is low, writes are waiting, so skip the slow dense compression. The exception is a
        // write budget that is not yet spent, because smaller records make the budget last longer.
        let is_within_budget = core.region.get(Word::WriteBudget) != u64::MAX && !io.over_budget;
        let is_hurried = core.frames.room().is_low() && !is_within_budget;
        log.begin(io)?;
        while log.has_room()
            && let Some(page) = found.pop_front()
        {
            if still_applies(page)
                && let Some((watch, object)) = single_page_object(core, scratch, page, is_hurried)
            {
                log.push(flash, watch, object);
                self.sent += 1;
            }
        }
        log.commit(io).map(|_| true)
    }

    /// Adds the selected pages in the next part of the slot table to `found`. Returns true at the end of the
    /// table.
    fn search(&mut self, core: &Core, found: &mut VecDeque<u32>) -> bool {
        let differences = spills_differences(core);
        for _ in 0..WINDOWS_PER_STEP {
            if found.len() >= BATCH_RECORDS {
                break;
            }
            let Some(first) = core.table.next_window(self.next) else {
                return true;
            };
            self.next = (first + 1).next_multiple_of(WINDOW);
            let leaf = core.table.lock(first);
            found.extend(
                (first..self.next).filter(|&page| self.choice.takes(leaf.get(page), differences)),
            );
        }
        false
    }
}

/// Returns a watch on `page`, and the page as a one-page object. `None` if the page is not in RAM, or is
/// damaged.
fn single_page_object<'a>(
    core: &Core,
    scratch: &'a mut Scratch,
    page: u32,
    is_hurried: bool,
) -> Option<(Watch, &'a [u8])> {
    let mut leaf = core.table.lock(page);
    let member = leaf.get(page).member()?;
    // A hot page is about 50% larger than it would be after recompression.
    let is_worth_shrinking =
        member.tier == Tier::Hot && core.algorithm() == Algorithm::Auto && !is_hurried;
    if member.of > 1 || member.tier == Tier::Difference || is_worth_shrinking {
        drop(leaf);
        let watch = scratch.own.watch(core, page, 0)?;
        let effort = if is_hurried {
            Effort::Quick
        } else {
            Effort::Thorough
        };
        return Some((watch, scratch.encode_page(core, effort).0));
    }
    let watch = leaf.watch(page);
    let length = core.slabs.load(member.address, &mut scratch.own.buffer);
    // Leave an object with a damaged header in RAM, where it cannot harm other pages.
    let object = Object(&scratch.own.buffer[..length]);
    object
        .trimmed()
        .filter(|_| object.dictionary() == member.dictionary)
        .map(|object| (watch, object))
}
