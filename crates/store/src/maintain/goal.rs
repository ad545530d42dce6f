//! Says which pages of a window are due for recompression, and what form they then take.

use std::cell::LazyCell;

use denseram_codec::CLUSTER;
use denseram_codec::zstd::Effort;

use super::age::IdleAges;
use crate::bit_mask::{bits, mask};
use crate::core::Core;
use crate::slot::{RamPage, Slot, Tier};
use crate::table::WINDOW;

/// Which pages to recompress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Hot pages of at least this age, unless they are read often. They move to the warm tier.
    Hot(u8),
    /// Pages that have been unused for long enough to be clustered.
    Idle(IdleAges),
    /// Pages of at least this age, to free memory under pressure.
    Room(u8),
    /// Pages in clusters that are at least half dead.
    HalfDead,
    /// All pages that could be compressed more densely.
    Densest,
    /// Pages that are stored raw, because a stronger codec may be able to compress them.
    Raw,
}

impl Goal {
    /// The form that the pages take.
    pub fn form(self) -> Form {
        let (pages, tier, effort) = match self {
            Self::Raw => (1, Tier::Hot, Effort::Thorough),
            Self::Hot(_) => (1, Tier::Warm, Effort::Quick),
            Self::Idle(_) | Self::Room(_) | Self::HalfDead => {
                (CLUSTER, Tier::Cold, Effort::Thorough)
            }
            Self::Densest => (CLUSTER, Tier::Densest, Effort::Densest),
        };
        Form {
            pages,
            tier,
            effort,
        }
    }

    /// A bit mask of the pages among one window's `slots` that are due. `outdated` is a bit mask of the
    /// dictionaries that pages should stop using. The pages in the mask `orphans` are due in any case.
    pub fn due_among(self, slots: &[Slot; WINDOW as usize], outdated: u8, orphans: u64) -> u64 {
        let matching = |holds: &dyn Fn(usize, RamPage) -> bool| {
            let members = slots.iter().map(|slot| slot.member()).enumerate();
            mask(members.map(|(number, member)| member.is_some_and(|member| holds(number, member))))
        };
        let clusters = LazyCell::new(|| cluster_members(slots));
        let mut due = orphans
            | matching(&|number, member| {
                let (slot, alive) = (slots[number], || clusters[number].count_ones());
                let has_dead = || member.of > 1 && alive() < member.of.into();
                let is_outdated = outdated >> member.dictionary & 1 != 0;
                let (age, is_read_often) = (slot.age(), slot.heat() == Slot::MAX_HEAT);
                match self {
                    Self::Raw => member.tier == Tier::Raw,
                    _ if member.tier >= Tier::Raw => false,
                    Self::Hot(youngest) => {
                        member.tier == Tier::Hot && age >= youngest && !is_read_often
                    }
                    Self::Idle(ages) if age >= ages.cold => {
                        member.tier < Tier::Cold || is_outdated || has_dead()
                    }
                    Self::Idle(ages) => age >= ages.warm && has_dead(),
                    // Keep often-read pages fast to read, unless a write is waiting (`youngest` is then 0).
                    Self::Room(youngest) => {
                        age >= youngest
                            && !(youngest > 0 && is_read_often)
                            && (member.tier < Tier::Cold
                                || has_dead()
                                || (is_outdated && member.dictionary == 0))
                    }
                    Self::HalfDead => member.of > 1 && 2 * alive() <= member.of.into(),
                    Self::Densest => member.tier < Tier::Densest || is_outdated || has_dead(),
                }
            });
        // When building clusters anyway, also take in the pages of undersized clusters. And take all the live
        // pages of any cluster that is touched, so that its old object can be freed.
        if due != 0 && self.form().pages > 1 {
            due |= matching(&|_, member| {
                matches!(member.tier, Tier::Cold | Tier::Densest)
                    && usize::from(member.of) < CLUSTER
            });
            due |= bits(due).fold(0, |all, number| all | clusters[number]);
        }
        due
    }

    /// Like [`due_among`](Self::due_among), for the references that need the current dictionary.
    pub fn references_due_among(self, slots: &[Slot; WINDOW as usize], outdated: u8) -> u64 {
        let is_due = |slot: &Slot| {
            matches!(self, Self::Idle(_) | Self::Densest)
                && slot.has_tier(Tier::Reference)
                && outdated >> slot.dictionary() & 1 != 0
        };
        mask(slots.iter().map(is_due))
    }
}

/// For each of a window's `slots`, a bit mask of the live pages in its cluster, or 0 if it is in no cluster.
fn cluster_members(slots: &[Slot; WINDOW as usize]) -> [u64; WINDOW as usize] {
    let addresses: [_; WINDOW as usize] = std::array::from_fn(|number| {
        let member = slots[number].member().filter(|member| member.of > 1);
        member.map(|member| member.address)
    });
    let mut clusters = [0; WINDOW as usize];
    for (first, address) in addresses.iter().enumerate() {
        if address.is_some() && clusters[first] == 0 {
            let members = mask(addresses.iter().map(|other| other == address));
            bits(members).for_each(|number| clusters[number] = members);
        }
    }
    clusters
}

/// How pages are recompressed.
#[derive(Clone, Copy)]
pub struct Form {
    /// The most pages in one object.
    pub pages: usize,
    pub tier: Tier,
    pub effort: Effort,
}

/// A bit mask of every dictionary number except the current one. Bit 0 stands for pages that were compressed
/// without a dictionary. The mask is 0 if there is no current dictionary.
pub fn outdated_dictionaries(core: &Core) -> u8 {
    match core.dictionaries.current().id {
        0 => 0,
        current => !(1 << current),
    }
}
