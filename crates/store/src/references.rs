//! Keeps a *reference* for as long as a difference needs it.
//!
//! A reference is a shared page whose links are all differences. The page that it was copied from becomes a
//! difference too, an empty one. So no request ever names a reference, and these rules hold:
//!
//! - A reference is one object in RAM, never in a cluster or on flash. Reading a difference takes two objects
//!   and no I/O.
//! - A reference's contents never change. It is freed with its last difference.
//! - A difference that is promoted, clustered or spilled becomes a whole page again.
//!
//! A link is counted before its difference is published, and recovery counts the links afresh. So a crash can
//! only leave a reference that nothing needs, which recovery frees.

use denseram_codec::{MAX_DIFFERENCE, Object, Page};

use super::bit_mask::mask;
use super::core::Core;
use super::frames::Purpose;
use super::slot::{Place, Slot, Tier};
use super::table::Leaf;

/// One counted link to a reference, which no difference has yet. It must be [attached](Self::attach).
#[must_use]
pub struct SpareLink(u32);

impl SpareLink {
    /// Counts one more link to `reference`. `None` if that page's change counter is no longer `version`, or if it
    /// has the most links that it can count.
    pub fn take(core: &Core, reference: u32, version: u32) -> Option<Self> {
        let mut leaf = core.table.lock(reference);
        let slot = leaf.get(reference);
        (leaf.version(reference) == version && takes_links(slot)).then(|| {
            leaf.set(reference, slot.with_links(slot.links() + 1));
            Self(reference)
        })
    }

    /// Counts the first two links to a `reference` that has just been stored.
    pub fn first_two(mut leaf: Leaf, reference: u32) -> [Self; 2] {
        leaf.set(reference, leaf.get(reference).with_links(2));
        [Self(reference), Self(reference)]
    }

    /// Stores user `page`, which has these `contents`, as the difference that `stream` describes. If the page's
    /// change counter is no longer `version`, or there is no memory, this gives the link up instead.
    pub fn attach(self, core: &Core, page: u32, version: u32, contents: &Page, stream: &[u8]) {
        let mut out = [0; MAX_DIFFERENCE];
        let object = Object::of_difference(&mut out, contents, self.0, stream);
        if let Ok(difference) = core.store(object, Tier::Difference, Purpose::Maintenance) {
            let mut leaf = core.table.lock(page);
            let slot = leaf.get(page);
            if leaf.version(page) == version && is_searchable(slot) {
                let slot = slot.with_searched(false).moved_to(Place::Ram(difference));
                return core.replace(&mut leaf, page, slot);
            }
            core.free(difference);
        }
        core.unlink(self.0);
    }
}

/// True if a user page with this slot may become a difference, or be copied to a reference. Hot pages are in use
/// or about to be recompressed, and raw pages seldom resemble anything.
pub fn is_searchable(slot: Slot) -> bool {
    slot.member()
        .is_some_and(|member| (Tier::Warm..=Tier::Densest).contains(&member.tier))
}

/// True if `slot` is that of a reference which can count another link.
pub fn takes_links(slot: Slot) -> bool {
    slot.has_tier(Tier::Reference) && slot.links() < Slot::MAX_LINKS
}

/// True if `slot` is that of a reference with a single difference. The two take more room than one whole page.
pub fn is_wasted(slot: Slot) -> bool {
    slot.has_tier(Tier::Reference) && slot.links() == 1
}

/// A bit mask of the *orphans* in the window at `first`: the differences whose reference [is wasted](is_wasted).
pub fn orphans(core: &Core, leaf: &Leaf, first: u32) -> u64 {
    let is_orphan = |slot: Slot| {
        let difference = slot
            .member()
            .filter(|member| member.tier == Tier::Difference);
        difference
            .and_then(|difference| core.reference_of(difference))
            .is_some_and(|reference| is_wasted(core.table.lock(reference).get(reference)))
    };
    mask(leaf.window(first).map(|(_, slot)| is_orphan(slot)))
}
