//! Tests that `verify` detects each kind of broken invariant.

use denseram_codec::Object;

use super::crashes::varied;
use super::*;
use crate::core::Core;
use crate::frames::Purpose;
use crate::region::Word;
use crate::shared_atomic::SharedAtomic;
use crate::slot::{Place, RamPage, SlabAddress, Slot, Tier};

/// The first page, shared pages included, whose slot satisfies `is_it`.
fn find(core: &Core, is_it: impl Fn(Slot) -> bool) -> (u32, Slot) {
    let slots = (0..core.region.geometry.shared_pages().end)
        .map(|page| (page, core.table.lock(page).get(page)));
    slots.into_iter().find(|&(_, slot)| is_it(slot)).unwrap()
}

fn edit(core: &Core, is_it: impl Fn(Slot) -> bool, change: impl Fn(Slot) -> Slot) {
    let (page, slot) = find(core, is_it);
    core.table.lock(page).set(page, change(slot));
}

fn edit_member(core: &Core, is_it: impl Fn(RamPage) -> bool, change: impl Fn(RamPage) -> RamPage) {
    let changed = |slot: Slot| slot.moved_to(Place::Ram(change(slot.member().unwrap())));
    edit(core, |slot| slot.member().is_some_and(&is_it), changed);
}

#[test]
fn each_broken_invariant_is_named() {
    let is_link = |slot: Slot| matches!(slot.place(), Place::Link(_));
    let on_flash = |slot: Slot| matches!(slot.place(), Place::Flash(_));
    type Fault<'a> = &'a dyn Fn(&Core);
    let faults: [(&str, Fault); 17] = [
        ("count of pages or bytes", &|core| {
            _ = core.counters.add(CounterId::Data, 1)
        }),
        ("count of pages or bytes", &|core| {
            _ = core.counters.add(CounterId::Bytes(PageKind::Hot), 8)
        }),
        ("count of used frames", &|core| {
            _ = core.frames.take(Purpose::Write)
        }),
        ("a frame is lost", &|core| {
            _ = core.region.add(Word::TopFrame, 1)
        }),
        ("an object has no slot", &|core| {
            _ = core.store(Object(&[0; 99]), Tier::Hot, Purpose::Write)
        }),
        ("points at no object", &|core| {
            edit_member(
                core,
                |member| member.of == 1,
                |member| RamPage {
                    address: SlabAddress {
                        index: 255,
                        ..member.address
                    },
                    ..member
                },
            )
        }),
        ("one cluster disagree", &|core| {
            edit_member(
                core,
                |member| member.number == 1,
                |member| RamPage {
                    number: 0,
                    ..member
                },
            )
        }),
        ("end of its cluster", &|core| {
            edit_member(
                core,
                |member| member.of == 1,
                |member| RamPage {
                    number: 1,
                    ..member
                },
            )
        }),
        ("dictionary that is gone", &|core| {
            edit_member(
                core,
                |_| true,
                |member| RamPage {
                    dictionary: 5,
                    ..member
                },
            )
        }),
        ("count of links", &|core| {
            edit(core, |slot| slot.links() > 1, |slot| slot.with_links(99))
        }),
        ("count of links", &|core| {
            edit(core, is_link, |_| Slot::new(Place::Link(1)))
        }),
        ("a user page has some", &|core| {
            edit(core, is_link, |slot| slot.with_links(2))
        }),
        ("a duplicate links to a reference", &|core| {
            let reference = find(core, |slot| slot.has_tier(Tier::Reference)).0;
            edit(core, is_link, |_| Slot::new(Place::Link(reference)))
        }),
        ("a reference is a user page", &|core| {
            let tier = Tier::Reference;
            edit_member(
                core,
                |member| member.tier == Tier::Hot,
                |member| RamPage { tier, ..member },
            )
        }),
        ("count of live bytes", &|core| {
            edit(core, on_flash, |_| Slot::new(Place::Lost))
        }),
        ("outside the backing store", &|core| {
            edit(core, on_flash, |slot| Slot(slot.0 | 1 << 63))
        }),
        ("slab lacks a frame", &|core| {
            let records = core
                .region
                .table::<std::sync::atomic::AtomicU32>(core.region.slab_frames()[0].get());
            let slab = find(core, |slot| {
                slot.member().is_some_and(|member| member.address.slab < 13)
            })
            .1
            .member()
            .unwrap()
            .address
            .slab;
            records[slab as usize * 76 + 12..][..32]
                .iter()
                .for_each(|frame| frame.publish(0));
        }),
    ];
    for (words, fault) in faults {
        let (fixture, _) = varied();
        fixture.store.verify().unwrap();
        fault(&fixture.store.0.core);
        let verdict = fixture.store.verify().map_err(|error| error.to_string());
        assert!(
            verdict.as_ref().is_err_and(|said| said.contains(words)),
            "{words}: {verdict:?}"
        );
    }
}
