//! Stores new shared pages, in the free slots past the end of the device.

use denseram_codec::Object;

use crate::core::Core;
use crate::frames::Purpose;
use crate::slot::{Place, Slot, Tier};
use crate::table::{Leaf, WINDOW};

/// The most windows that one call searches for a free slot.
const WINDOWS_SEARCHED: usize = 256;

/// The place at which the search for a free slot resumes. No slot below it was free when it was visited.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SharedSlots(u32);

impl SharedSlots {
    pub fn new(core: &Core) -> Self {
        Self(core.region.geometry.shared_pages().start)
    }

    /// Stores `object` as a shared page with no links, and returns the page with its leaf still locked. `None` if
    /// there is no memory, or no free slot within [`WINDOWS_SEARCHED`] windows.
    pub fn store<'a>(
        &mut self,
        core: &'a Core,
        object: Object,
        tier: Tier,
        age: u8,
    ) -> Option<(Leaf<'a>, u32)> {
        let member = core.store(object, tier, Purpose::Maintenance).ok()?;
        let Some((mut leaf, page)) = self.find(core) else {
            core.free(member);
            return None;
        };
        core.change(&mut leaf, page, Slot::new(Place::Ram(member)).with_age(age));
        Some((leaf, page))
    }

    fn find<'a>(&mut self, core: &'a Core) -> Option<(Leaf<'a>, u32)> {
        let end = core.region.geometry.shared_pages().end;
        for first in (self.0..end)
            .step_by(WINDOW as usize)
            .take(WINDOWS_SEARCHED)
        {
            let mut leaf = core.table.lock(first);
            let free = leaf.window(first).find(|&(_, slot)| slot == Slot::EMPTY);
            if let Some((page, _)) = free {
                return leaf
                    .ensure(Purpose::Maintenance)
                    .ok()
                    .map(|()| (leaf, page));
            }
            self.0 = first + WINDOW;
        }
        None
    }
}
