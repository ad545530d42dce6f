//! Rebuilds a store's free lists and counters from its slots, each time the region is opened.
//!
//! A crash can leave objects, frames or shared pages that no slot points to. Recovery frees them.

use std::io;

use super::core::Core;
use super::counters::{CounterId, PageKind};
use super::pool::NumberPool;
use super::region::Word;
use super::shared_atomic::SharedAtomic;
use super::slot::{Place, RamPage, Slot, Tier};
use super::table::{Leaf, WINDOW};

pub fn recover(core: &Core) -> io::Result<()> {
    let (region, table) = (&core.region, &core.table);
    let top = region.get(Word::TopFrame) as u32;
    let in_use = NumberPool::temporary(top)?;
    let keep_frame = |frame| {
        if frame > top || in_use.contains(frame) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the store's tables are damaged",
            ));
        }
        in_use.put(frame);
        Ok(())
    };

    let mut next = region.geometry.shared_pages().start;
    while let Some(window) = table.next_window(next) {
        let mut leaf = table.lock(window);
        for page in window..window + WINDOW {
            let slot = leaf.get(page);
            if slot.links() > 0 {
                leaf.set(page, slot.with_links(0));
            }
        }
        next = window + WINDOW;
    }

    // Shared pages come last in the table, so all links to one are counted before the walk reaches it.
    core.slabs.forget_objects();
    table.for_each_window(|leaf, window| {
        (window..window + WINDOW).for_each(|page| adopt(core, leaf, page))
    });
    core.slabs.adopt(keep_frame)?;

    for entry in region.leaves() {
        match entry.get() {
            0 => {}
            frame
                if region
                    .table::<std::sync::atomic::AtomicU64>(frame)
                    .iter()
                    .all(|slot| slot.get() == 0) =>
            {
                entry.publish(0)
            }
            frame => keep_frame(frame)?,
        }
    }
    core.frames.adopt(&in_use)
}

fn adopt(core: &Core, leaf: &mut Leaf, page: u32) {
    let mut slot = leaf.get(page);
    if slot == Slot::EMPTY {
        return;
    }
    if core.table.is_shared(page) && slot.links() == 0 {
        leaf.forget(page);
        return;
    }
    let sound = match slot.place() {
        Place::Ram(member) => adopt_member(core, page, member),
        Place::Flash(record) => core.flash.as_ref().is_some_and(|flash| flash.holds(record)),
        Place::Link(shared) => count_link(core, page, shared, false),
        _ => true,
    };
    if !sound {
        slot = slot.moved_to(Place::Lost);
        leaf.set(page, slot);
    }
    core.count(page, slot, 1);
}

fn adopt_member(core: &Core, page: u32, member: RamPage) -> bool {
    let has_its_reference = || {
        let reference = core.reference_of(member);
        reference.is_some_and(|reference| count_link(core, page, reference, true))
    };
    let sound = core.slabs.can_adopt(member.address)
        && (member.tier != Tier::Difference || has_its_reference());
    if sound {
        let bytes = core.slabs.adopt_object(member.address);
        core.counters.add(
            CounterId::Bytes(PageKind::of_tier(member.tier)),
            bytes as i64,
        );
    }
    sound
}

/// Counts the link from `page` to `shared`. Returns false if there can be no such link.
fn count_link(core: &Core, page: u32, shared: u32, is_difference: bool) -> bool {
    if core.table.is_shared(page) || !core.region.geometry.shared_pages().contains(&shared) {
        return false;
    }
    let mut leaf = core.table.lock(shared);
    let slot = leaf.get(shared);
    let sound = slot != Slot::EMPTY
        && slot.links() < Slot::MAX_LINKS
        && slot.has_tier(Tier::Reference) == is_difference;
    if sound {
        leaf.set(shared, slot.with_links(slot.links() + 1));
    }
    sound
}
