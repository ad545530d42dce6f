//! Checks a store: the invariants between its tables, and whether each page can be read.

use std::sync::atomic::AtomicU64;

use denseram_codec::PAGE;
use denseram_linux::Unpoisoned;

use super::core::Core;
use super::counters::{CounterId, PageKind, StoreCounters};
use super::flash::backing::Flash;
use super::flash::layout::segment_of;
use super::invariant::{Fingerprint, Violation, require};
use super::reader::{Access, PageReader};
use super::region::Word;
use super::shared_atomic::SharedAtomic;
use super::slot::{Place, RamPage, Slot, Tier};
use super::table::{Leaf, WINDOW};

/// The totals that are recomputed from the slots, to compare with the store's own records.
#[derive(Default)]
struct SlotTotals {
    counts: StoreCounters,
    objects: Fingerprint,
    /// Has each shared page once for every link that points to it.
    links: Fingerprint,
    /// Has each shared page as many times as its slot's link count says.
    link_counts: Fingerprint,
    /// Has each flash segment once for every live byte in it.
    segments: Fingerprint,
}

/// Checks every invariant between slots, slabs, frames, links and counters. All changes are paused meanwhile.
pub fn invariants(core: &Core) -> Result<(), Violation> {
    // Pause requests last. Maintenance and the refill thread may be waiting for memory that only a finished
    // write request can free.
    let _maintenance = core.maintenance_quiesce.lock().unpoisoned();
    let _refill = core.frames.pause();
    let _requests = core
        .request_quiesce
        .each_ref()
        .map(|quiesce_lock| quiesce_lock.0.write().unpoisoned());

    // Check the slabs first, because the checks of the slots trust the slab records.
    let mut frames = Fingerprint::default();
    let live_objects = core.slabs.verify(&mut frames)?;
    for frame in core
        .region
        .leaves()
        .iter()
        .map(SharedAtomic::get)
        .filter(|&frame| frame != 0)
    {
        frames.add(frame, 1);
        require(
            u64::from(frame) <= core.region.get(Word::TopFrame),
            "a leaf is outside the arena",
        )?;
        let slots = core.region.table::<AtomicU64>(frame);
        require(
            slots.iter().any(|slot| slot.get() != 0),
            "an empty leaf was not freed",
        )?;
    }
    core.sketches
        .borrowed_frames()
        .for_each(|frame| frames.add(frame, 1));
    require(
        frames.count == u64::from(core.frames.room().used),
        "the count of used frames is wrong",
    )?;
    core.frames
        .free_frames()
        .for_each(|frame| frames.add(frame, 1));
    let mut all_frames = Fingerprint::default();
    (1..=core.region.get(Word::TopFrame)).for_each(|frame| all_frames.add(frame, 1));
    require(frames == all_frames, "a frame is lost, or has two owners")?;

    let (mut totals, mut next) = (SlotTotals::default(), 0);
    while let Some(first) = core.table.next_window(next) {
        let leaf = core.table.lock(first);
        leaf.window(first)
            .try_for_each(|(page, slot)| totals.add(core, &leaf, page, slot))?;
        next = first + WINDOW;
    }
    require(
        totals.objects == live_objects,
        "an object has no slot, or slots in two windows",
    )?;
    require(
        totals.links == totals.link_counts,
        "a shared page's count of links is wrong",
    )?;
    let mut segments = Fingerprint::default();
    for (segment, bytes) in (0_u32..).zip(core.flash.iter().flat_map(Flash::live_bytes)) {
        segments.add(segment, bytes);
    }
    require(
        totals.segments == segments,
        "a flash segment's count of live bytes is wrong",
    )?;
    let counts = PageKind::ALL
        .iter()
        .flat_map(|&kind| [CounterId::Pages(kind), CounterId::Bytes(kind)]);
    let agree = counts
        .chain([CounterId::Data])
        .all(|count| totals.counts.get(count) == core.counters.get(count));
    require(agree, "a count of pages or bytes is wrong")
}

impl SlotTotals {
    fn add(&mut self, core: &Core, leaf: &Leaf, page: u32, slot: Slot) -> Result<(), Violation> {
        if slot == Slot::EMPTY {
            return Ok(());
        }
        let (is_shared, geometry) = (core.table.is_shared(page), core.region.geometry);
        require(
            is_shared || geometry.user_pages().contains(&page),
            "a page is past the end",
        )?;
        require(
            if is_shared {
                slot.links() > 0
            } else {
                slot.with_searched(false).links() == 0
            },
            "a shared page has no link, or a user page has some",
        )?;
        require(
            core.dictionaries.has(slot.dictionary()),
            "a page needs a dictionary that is gone",
        )?;
        self.link_counts
            .add(page, u64::from(is_shared) * u64::from(slot.links()));
        self.counts.add(CounterId::Data, (!is_shared).into());
        PageKind::of(slot.place()).inspect(|&kind| _ = self.counts.add(CounterId::Pages(kind), 1));
        match slot.place() {
            Place::Empty => return Err("an empty slot has other bits set"),
            Place::Filled(_) | Place::Lost => {}
            Place::Ram(member) => self.add_member(core, leaf, page, member)?,
            Place::Flash(record) => {
                let fits = core.flash.as_ref().is_some_and(|flash| flash.holds(record));
                require(fits, "a record is outside the backing store")?;
                self.segments.add(segment_of(record), record.bytes() as u64);
                self.counts
                    .add(CounterId::Bytes(PageKind::Flash), record.bytes() as i64);
            }
            Place::Link(shared) => self.add_link(core, page, shared, false)?,
        }
        Ok(())
    }

    fn add_link(
        &mut self,
        core: &Core,
        page: u32,
        shared: u32,
        is_difference: bool,
    ) -> Result<(), Violation> {
        require(
            !core.table.is_shared(page),
            "a shared page is itself a link",
        )?;
        self.links.add(shared, 1);
        let exists = core.region.geometry.shared_pages().contains(&shared);
        let target = exists.then(|| core.table.lock(shared).get(shared));
        require(
            target.is_none_or(|slot| {
                matches!(slot.place(), Place::Empty | Place::Lost)
                    || slot.has_tier(Tier::Reference) == is_difference
            }),
            "a duplicate links to a reference, or a difference to another page",
        )
    }

    fn add_member(
        &mut self,
        core: &Core,
        leaf: &Leaf,
        page: u32,
        member: RamPage,
    ) -> Result<(), Violation> {
        require(
            member.number < member.of,
            "a page is past the end of its cluster",
        )?;
        let earlier = leaf
            .window(page)
            .take_while(|&(other, _)| member.of > 1 && other < page);
        let mut is_first = true;
        for other in earlier
            .filter_map(|(_, slot)| slot.member())
            .filter(|other| other.address == member.address)
        {
            let agrees = RamPage {
                number: member.number,
                ..other
            } == member;
            require(
                agrees && other.number != member.number,
                "the slots of one cluster disagree",
            )?;
            is_first = false;
        }
        if is_first {
            let bytes = core
                .slabs
                .size_if_live(member.address)
                .ok_or("a slot points at no object")?;
            self.counts.add(
                CounterId::Bytes(PageKind::of_tier(member.tier)),
                bytes as i64,
            );
            self.objects.add_object(member.address);
        }
        match member.tier {
            Tier::Difference => {
                let reference = core
                    .reference_of(member)
                    .ok_or("a difference names no shared page")?;
                self.add_link(core, page, reference, true)
            }
            Tier::Reference => require(
                core.table.is_shared(page) && member.of == 1,
                "a reference is a user page, or is in a cluster",
            ),
            _ => Ok(()),
        }
    }
}

/// The result of reading every page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadReport {
    pub pages: u64,
    pub unreadable: u64,
    /// The byte offset of the first unreadable page.
    pub first_unreadable: Option<u64>,
}

/// Reads every page that holds data, without changing its age or promoting it. `progress` is called with the
/// fraction done, in thousandths.
pub fn read_all(core: &Core, reader: &mut PageReader, mut progress: impl FnMut(u32)) -> ReadReport {
    let (mut report, mut next, mut page_bytes) = (ReadReport::default(), 0, [0; PAGE]);
    let total = core.counters.get(CounterId::Data).max(1);
    while let Some(first) = core
        .table
        .next_window(next)
        .filter(|&first| !core.table.is_shared(first))
    {
        next = first + WINDOW;
        for page in (first..next).filter(|&page| core.table.lock(page).get(page) != Slot::EMPTY) {
            report.pages += 1;
            if reader
                .read(core, page, Access::None, &mut page_bytes)
                .is_err()
            {
                report.unreadable += 1;
                report
                    .first_unreadable
                    .get_or_insert(u64::from(page) * PAGE as u64);
            }
        }
        progress((report.pages * 1000 / total).min(999) as u32);
    }
    report
}
