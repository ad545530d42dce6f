//! Choosing pages for flash. Each becomes a record of its own, so that no dead page is ever kept
//! alive there by its neighbours.

use super::tools::Tools;
use crate::store::codec::Object;
use crate::store::codec::zstd::Effort;
use crate::store::core::Core;
use crate::store::flash::collector::Collector;
use crate::store::flash::log::{Halt, Log, Session};
use crate::store::slot::{Slot, Tier};
use crate::store::table::WINDOW;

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

    /// Writes one batch, or collects garbage to make room for it. False at the end of the walk.
    pub fn step(
        &mut self,
        (log, collector): &mut (Log, Collector),
        session: Session,
        tools: &mut Tools,
    ) -> Result<bool, Halt> {
        let Session { core, flash, .. } = session;
        if !self.seek(core) {
            return Ok(false);
        }
        if Collector::is_needed(log, flash) {
            return collector.step(log, session).map(|()| true);
        }
        log.begin(session)?;
        while log.has_room() && self.seek(core) {
            if let Some(object) = single(core, tools, self.next) {
                log.push(flash, self.next, object);
                self.sent += 1;
            }
            self.next += 1;
        }
        log.commit(session).map(|_| true)
    }

    /// Moves on to a page that the choice takes.
    fn seek(&mut self, core: &Core) -> bool {
        while let Some(page) = core.table.next_present(self.next) {
            let (leaf, end) = (core.table.lock(page), (page + 1).next_multiple_of(WINDOW));
            self.next = (page..end)
                .find(|&page| self.choice.takes(leaf.get(page)))
                .unwrap_or(end);
            if self.next < end {
                return true;
            }
        }
        false
    }
}

/// Watches a page, and returns it as an object of its own.
fn single<'a>(core: &Core, tools: &'a mut Tools, page: u32) -> Option<&'a [u8]> {
    let mut leaf = core.table.lock(page);
    let slot = leaf.get(page);
    let member = slot.member()?;
    if member.of > 1 {
        drop(leaf);
        return tools
            .watch(core, page, 0)
            .then(|| tools.encode(core, 1, Effort::Quick).0);
    }
    leaf.set(page, slot.watched());
    let length = core.slabs.load(member.address, &mut tools.bytes);
    // An object whose header is damaged stays in RAM, where it harms nothing else.
    let object = Object(&tools.bytes[..length]);
    object
        .trimmed()
        .filter(|_| object.dictionary() == member.dictionary)
}
