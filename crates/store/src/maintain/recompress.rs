//! Recompresses the pages of one window. Idle pages move to the warm and cold tiers, and clusters that
//! contain dead (overwritten or discarded) pages are rebuilt without them. A difference that is
//! the last one to need its reference joins a cluster, so that the reference is freed.

use denseram_codec::dictionary::EncodingDictionary;
use denseram_codec::{CLUSTER, Object};

use super::goal::{Form, Goal, outdated_dictionaries};
use super::workspace::Workspace;
use crate::bit_mask::bits;
use crate::core::Core;
use crate::frames::Purpose;
use crate::references;
use crate::slot::{Place, RamPage, Slot, Tier};
use crate::table::WINDOW;
use crate::watch::Watch;

/// What the recompression of one window did.
#[derive(Default)]
pub struct Recompressed {
    /// The number of pages that were due.
    pub pages: usize,
    /// The bytes that the hot and warm pages among them took before, and their share of the new objects.
    pub bytes_before: usize,
    pub bytes_after: usize,
}

/// The pages of one window that are due.
#[derive(Clone, Copy)]
pub struct WindowRecompression {
    first: u32,
    form: Form,
    /// Bit masks of the pages that take `form`, and of the references that need the current dictionary.
    pages: u64,
    references: u64,
}

impl WindowRecompression {
    /// `None` if the window that starts at page `first` has nothing to do for `goal`.
    pub fn of(core: &Core, first: u32, goal: Goal) -> Option<Self> {
        let leaf = core.table.lock(first);
        let slots: [Slot; WINDOW as usize] =
            std::array::from_fn(|number| leaf.get(first + number as u32));
        let (form, outdated) = (goal.form(), outdated_dictionaries(core));
        // During a search, an orphan's reference may be about to get more differences.
        let orphans = match form.pages > 1 && core.sketches.bytes() == 0 {
            true => references::orphans(core, &leaf, first),
            false => 0,
        };
        drop(leaf);
        let pages = goal.due_among(&slots, outdated, orphans);
        let references = goal.references_due_among(&slots, outdated);
        (pages | references != 0).then_some(Self {
            first,
            form,
            pages,
            references,
        })
    }

    pub fn run(
        self,
        core: &Core,
        workspace: &mut Workspace,
        dictionary: &EncodingDictionary,
    ) -> Recompressed {
        let mut done = Recompressed::default();
        let alone = Form {
            pages: 1,
            tier: Tier::Reference,
            ..self.form
        };
        for (due, form) in [(self.pages, self.form), (self.references, alone)] {
            done.pages += due.count_ones() as usize;
            let mut due = bits(due).map(|number| self.first + number as u32);
            while let Some(group) = Group::read(core, workspace, &mut due, form.pages) {
                let (encoder, pages) = (
                    &mut workspace.encoder,
                    &workspace.buffer.as_chunks().0[..group.count],
                );
                let object = match form.tier {
                    Tier::Hot | Tier::Warm => encoder.encode_page(&pages[0], dictionary),
                    _ => encoder.encode_expecting(pages, dictionary, group.expected_bytes),
                };
                group.publish(core, object, form.tier, &mut done);
            }
        }
        done
    }
}

/// Pages of one window that were read in order to become one object.
#[derive(Default)]
struct Group {
    watches: [Option<Watch>; CLUSTER],
    count: usize,
    /// The largest size that the object should have.
    ///
    /// Hot pages normally shrink by far more than an eighth, and other pages barely grow. A larger result
    /// suggests that the dictionary was trained on different data, so the encoder then tries zstd alone.
    /// Without that second try, the pages would be mistaken for pages that cannot shrink.
    expected_bytes: usize,
    /// The number of hot and warm pages, and the bytes that they take now.
    single_pages: usize,
    single_bytes: usize,
}

impl Group {
    /// Reads up to `most` of the next `pages` into the workspace. `None` if none is left in RAM.
    fn read(
        core: &Core,
        workspace: &mut Workspace,
        pages: &mut impl Iterator<Item = u32>,
        most: usize,
    ) -> Option<Self> {
        let mut group = Self::default();
        while group.count < most
            && let Some(page) = pages.next()
        {
            group.watches[group.count] = workspace.watch(core, page, group.count);
            group.count += usize::from(group.watches[group.count].is_some());
        }
        let leaf = core.table.lock(group.watches[0]?.page());
        for member in group
            .watches()
            .filter_map(|watch| leaf.get(watch.page()).member())
        {
            let share = core.slabs.size_at(member.address) / usize::from(member.of);
            group.expected_bytes += match member.tier {
                Tier::Hot => share - share / 8,
                _ => share + share / 8,
            };
            if member.tier < Tier::Cold {
                group.single_pages += 1;
                group.single_bytes += share;
            }
        }
        Some(group)
    }

    fn watches(&self) -> impl Iterator<Item = Watch> + use<> {
        self.watches.into_iter().flatten()
    }

    /// Stores the group's `object`, and points the slots of the pages that have not changed to it.
    fn publish(&self, core: &Core, object: Object, tier: Tier, done: &mut Recompressed) {
        done.bytes_before += self.single_bytes;
        done.bytes_after += object.0.len() * self.single_pages / self.count;
        if matches!(tier, Tier::Hot | Tier::Reference) && object.is_raw() {
            return;
        }
        // If there is no memory for the new object, leave the pages for a later pass.
        let Ok(first) = core.store(object, tier, Purpose::Maintenance) else {
            return;
        };
        let window = self.watches[0].expect("a group has a page").page();
        let mut leaf = core.table.lock(window);
        let mut published = false;
        for (number, watch) in (0..).zip(self.watches()) {
            published |=
                core.publish_copy(&mut leaf, watch, Place::Ram(RamPage { number, ..first }));
        }
        if !published {
            core.free(first);
        }
    }
}
