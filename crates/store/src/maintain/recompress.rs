//! Recompresses the pages of one window. Idle pages move to the warm and cold tiers, and clusters that
//! contain dead (overwritten or discarded) pages are rebuilt without them.

use denseram_codec::CLUSTER;
use denseram_codec::zstd::Effort;

use super::age;
use super::scratch::Scratch;
use crate::core::Core;
use crate::frames::Purpose;
use crate::slot::{Place, RamPage, Slot, Tier};
use crate::table::{Leaf, WINDOW};
use crate::watch::Watch;

/// Which pages to recompress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Pages that have been unused for long enough.
    Idle,
    /// Pages of at least this age, to free memory under pressure.
    Room(u8),
    /// Pages in clusters that are at least half dead.
    HalfDead,
    /// All pages that could be compressed more densely.
    Densest,
    /// Pages that are stored raw, because a stronger codec may be able to compress them.
    Raw,
}

/// The pages of a window that are due for recompression, as one bit mask for each target tier.
#[derive(Default)]
pub struct DuePages {
    warm: u64,
    cold: u64,
}

impl DuePages {
    pub fn any(&self) -> bool {
        self.warm | self.cold != 0
    }

    /// Selects the pages among one window's `slots` that are due for `goal`. `superseded` is a bit mask of
    /// the dictionaries that pages should stop using.
    pub fn among(slots: &[Slot], goal: Goal, superseded: u8) -> Self {
        let mut due = Self::default();
        let mut unpacked = 0;
        for (number, slot) in slots.iter().enumerate() {
            let Some(member) = slot.member().filter(|member| member.tier != Tier::Raw) else {
                continue;
            };
            let (age, bit) = (slot.age(), 1 << number);
            let alive = || {
                slots
                    .iter()
                    .filter(|slot| slot.is_in(member.address))
                    .count()
            };
            let has_dead = || member.of > 1 && alive() < member.of.into();
            let outdated = superseded >> member.dictionary & 1 != 0;
            let cold = match goal {
                Goal::Idle if age >= age::COLD => {
                    member.tier < Tier::Cold || outdated || has_dead()
                }
                Goal::Idle => age >= age::WARM && has_dead(),
                Goal::Room(youngest) => {
                    // Keep often-read pages fast to read, unless a write is waiting (`youngest` is then 0).
                    let is_spared = youngest > 0 && slot.heat() == Slot::MAX_HEAT;
                    age >= youngest
                        && !is_spared
                        && (member.tier < Tier::Cold
                            || has_dead()
                            || (outdated && member.dictionary == 0))
                }
                Goal::HalfDead => member.of > 1 && 2 * alive() <= member.of.into(),
                Goal::Densest => member.tier < Tier::Densest || outdated || has_dead(),
                Goal::Raw => false,
            };
            if cold {
                due.cold |= bit;
            } else if goal == Goal::Idle && member.tier == Tier::Hot && age >= age::WARM {
                due.warm |= bit;
            } else if member.tier >= Tier::Cold && usize::from(member.of) < CLUSTER {
                unpacked |= bit;
            }
        }
        // When building clusters anyway, also take in the pages of undersized clusters. And take all the live
        // pages of any cluster that is touched, so that its old object can be freed.
        if due.cold != 0 {
            due.cold |= unpacked;
            for number in bits(due.cold) {
                let Some(RamPage {
                    address, of: 2.., ..
                }) = slots[number].member()
                else {
                    continue;
                };
                due.cold |= (0..).zip(slots).fold(0, |all, (other, slot)| {
                    all | u64::from(slot.is_in(address)) << other
                });
            }
        }
        due
    }
}

fn bits(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// Recompresses the due pages in the window that starts at page `first`. Returns the number of due pages.
pub fn window(core: &Core, scratch: &mut Scratch, first: u32, goal: Goal) -> usize {
    let leaf = core.table.lock(first);
    let slots: [Slot; WINDOW as usize] =
        std::array::from_fn(|number| leaf.get(first + number as u32));
    drop(leaf);
    if goal == Goal::Raw {
        let is_raw = |slot: &Slot| slot.member().is_some_and(|member| member.tier == Tier::Raw);
        let raw = (first..)
            .zip(&slots)
            .filter(|(_, slot)| is_raw(slot))
            .map(|(page, _)| page);
        pack_all(core, scratch, raw.clone(), 1, (Tier::Hot, Effort::Thorough));
        return raw.count();
    }
    let due = DuePages::among(&slots, goal, outdated_dictionaries(core));
    let pages = |set| bits(set).map(|number| first + number as u32);
    let cold = match goal {
        Goal::Densest => (Tier::Densest, Effort::Densest),
        _ => (Tier::Cold, Effort::Thorough),
    };
    pack_all(
        core,
        scratch,
        pages(due.warm),
        1,
        (Tier::Warm, Effort::Thorough),
    );
    pack_all(core, scratch, pages(due.cold), CLUSTER, cold);
    (due.warm | due.cold).count_ones() as usize
}

/// A bit mask of every dictionary number except the current one. Bit 0 stands for pages that were compressed
/// without a dictionary. The mask is 0 if there is no current dictionary.
pub fn outdated_dictionaries(core: &Core) -> u8 {
    match core.dictionaries.current().id {
        0 => 0,
        current => !(1 << current),
    }
}

fn pack_all(
    core: &Core,
    scratch: &mut Scratch,
    pages: impl Iterator<Item = u32>,
    most: usize,
    form: (Tier, Effort),
) {
    let (mut members, mut count) = ([None; CLUSTER], 0);
    for page in pages {
        members[count] = scratch.watch(core, page, count);
        count += usize::from(members[count].is_some());
        if count == most {
            pack(core, scratch, &members[..std::mem::take(&mut count)], form);
        }
    }
    pack(core, scratch, &members[..count], form);
}

/// The largest size in bytes that the watched pages should have after recompression.
///
/// Hot pages normally shrink by far more than an eighth, and other pages barely change. A larger result
/// suggests that the dictionary was trained on different data, so the encoder then tries zstd alone. Without
/// that second try, the pages would be mistaken for pages that cannot shrink.
fn expected_bytes(core: &Core, leaf: Leaf, watches: impl Iterator<Item = Watch>) -> usize {
    let members = watches.filter_map(|watch| leaf.get(watch.page()).member());
    let expected = members.map(|member| {
        let share = core.slabs.size_at(member.address) / usize::from(member.of);
        match member.tier {
            Tier::Hot => share - share / 8,
            _ => share + share / 8,
        }
    });
    expected.sum()
}

/// Compresses the first `members.len()` scratch pages into one object, and publishes it. `members` has a
/// watch for each of those pages, which must all be in one window.
fn pack(
    core: &Core,
    scratch: &mut Scratch,
    members: &[Option<Watch>],
    (tier, effort): (Tier, Effort),
) {
    let watches = || members.iter().copied().flatten();
    let Some(window) = watches().next().map(Watch::page) else {
        return;
    };
    let expected = expected_bytes(core, core.table.lock(window), watches());
    let object = scratch.encode_expecting(core, members.len(), effort, expected);
    if tier == Tier::Hot && object.is_raw() {
        return;
    }
    // If there is no memory for the new object, leave the pages for a later pass.
    let Ok(first) = core.store(object, tier, Purpose::Maintenance) else {
        return;
    };
    let mut leaf = core.table.lock(window);
    let mut published = false;
    for (number, watch) in (0..).zip(watches()) {
        published |= core.publish_copy(&mut leaf, watch, Place::Ram(RamPage { number, ..first }));
    }
    if !published {
        core.free(first);
    }
}
