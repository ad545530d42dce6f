//! Slab compaction. Objects have no pointer back to their slots, so it walks the slot table.

use super::tools::Tools;
use crate::store::core::Core;
use crate::store::region::Word;
use crate::store::slot::{Member, Place};
use crate::store::table::WINDOW;
use crate::store::tally::{Count, Kind};

/// Moves the objects of the emptiest slabs into the holes of the others. False if some found
/// no room.
pub fn run(core: &Core, tools: &mut Tools) -> bool {
    core.slabs.start_draining();
    let (mut moved, mut moved_all) = (0, true);
    core.table.for_each_window(|leaf, first| {
        for page in first..first + WINDOW {
            let Some(old) = leaf
                .get(page)
                .member()
                .filter(|old| core.slabs.is_draining(old.address))
            else {
                continue;
            };
            let length = core.slabs.load(old.address, &mut tools.bytes);
            let Some((address, bytes)) = core.slabs.store_moved(&tools.bytes[..length]) else {
                moved_all = false;
                continue;
            };
            core.tally
                .add(Count::Bytes(Kind::of_tier(old.tier)), bytes as i64);
            let users = if old.of == 1 {
                page..page + 1
            } else {
                first..first + WINDOW
            };
            for page in users {
                let slot = leaf.get(page);
                if let Some(member) = slot.member().filter(|member| member.address == old.address) {
                    core.replace(
                        leaf,
                        page,
                        slot.moved_to(Place::Ram(Member { address, ..member })),
                    );
                }
            }
            moved += 1;
        }
    });
    core.slabs.stop_draining();
    core.region.add(Word::Moved, moved);
    moved_all
}
