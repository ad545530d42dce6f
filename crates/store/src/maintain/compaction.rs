//! Runs a slab compaction, which moves the objects of the emptiest slabs into the holes of the other slabs.
//! An object does not point back to its slots, so compaction walks the slot table to find the objects.

use super::scratch::Scratch;
use crate::core::Core;
use crate::counters::{CounterId, PageKind};
use crate::region::Word;
use crate::slabs::CLASSES;
use crate::slot::{Place, RamPage};
use crate::table::WINDOW;

/// A round that ran out of memory is repeated if it cut the waste by more than one part in this many.
const REPEAT_GAIN_DIVISOR: u64 = 64;

enum CompactionStage {
    /// Marks the slabs to be emptied as draining. Holds the next size class to look at.
    Select(usize),
    /// Moves the objects out of the draining slabs. Holds the next page to look at.
    Move(u32),
    /// Reopens the slabs that could not be emptied. Holds the next size class to look at.
    Reopen(usize),
}

pub struct Compaction {
    stage: CompactionStage,
    moved_all: bool,
    waste_before: u64,
    live_before: u64,
}

fn live_bytes(core: &Core) -> u64 {
    core.frames.used_bytes().saturating_sub(core.slabs.waste())
}

impl Compaction {
    pub fn new(core: &Core) -> Self {
        Self {
            stage: CompactionStage::Select(0),
            moved_all: true,
            waste_before: core.slabs.waste(),
            live_before: live_bytes(core),
        }
    }

    /// The wasted bytes that this compaction could not remove. Call this when it has ended. Holes left by
    /// objects that were freed during the compaction do not count, because it had no chance to fill them.
    pub fn unavoidable_waste(&self, core: &Core) -> u64 {
        let freed = self.live_before.saturating_sub(live_bytes(core));
        core.slabs.waste().saturating_sub(freed)
    }

    /// Does one step. Returns the work done, in window visits, or `None` when the compaction has ended.
    pub fn step(&mut self, core: &Core, scratch: &mut Scratch) -> Option<usize> {
        let mut work = 1;
        self.stage = match self.stage {
            CompactionStage::Select(CLASSES) => CompactionStage::Move(0),
            CompactionStage::Select(class) => {
                let (slabs, at_end) = core.slabs.select_for_draining(class);
                work += slabs / 4;
                CompactionStage::Select(class + usize::from(at_end))
            }
            CompactionStage::Move(next) => match core.table.next_window(next) {
                Some(first) => {
                    work += 2 * self.move_objects(core, scratch, first);
                    CompactionStage::Move(first + WINDOW)
                }
                None => CompactionStage::Reopen(0),
            },
            CompactionStage::Reopen(CLASSES) => {
                // Objects that found no memory in this round may fit in the frames that the round has freed.
                let waste = core.slabs.waste();
                if self.moved_all || waste + waste / REPEAT_GAIN_DIVISOR >= self.waste_before {
                    return None;
                }
                *self = Self::new(core);
                return Some(work);
            }
            CompactionStage::Reopen(class) => {
                let (slabs, at_end) = core.slabs.reopen(class);
                work += slabs / 4;
                CompactionStage::Reopen(class + usize::from(at_end))
            }
        };
        Some(work)
    }

    /// Moves one window's objects out of draining slabs. Returns the number of moves that it tried.
    fn move_objects(&mut self, core: &Core, scratch: &mut Scratch, first: u32) -> usize {
        let (mut leaf, mut tried, mut moved) = (core.table.lock(first), 0, 0);
        for page in first..first + WINDOW {
            let Some(old) = leaf
                .get(page)
                .member()
                .filter(|old| core.slabs.is_draining(old.address))
            else {
                continue;
            };
            tried += 1;
            let length = core.slabs.load(old.address, &mut scratch.own.buffer);
            let Some((address, bytes)) = core.slabs.store_moved(&scratch.own.buffer[..length])
            else {
                self.moved_all = false;
                continue;
            };
            core.counters
                .add(CounterId::Bytes(PageKind::of_tier(old.tier)), bytes as i64);
            let users = if old.of == 1 {
                page..page + 1
            } else {
                first..first + WINDOW
            };
            for page in users {
                let slot = leaf.get(page);
                if let Some(member) = slot.member().filter(|member| member.address == old.address) {
                    core.replace(
                        &mut leaf,
                        page,
                        slot.moved_to(Place::Ram(RamPage { address, ..member })),
                    );
                }
            }
            moved += 1;
        }
        if moved > 0 {
            core.region.add(Word::Moved, moved);
        }
        tried
    }
}
