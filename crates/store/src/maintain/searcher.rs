//! Looks for a reference for each page of one window, and stores the page as a difference if that pays.
//!
//! Several threads may do so at once, so this uses the leaves' change counters and not watches.

use denseram_codec::dictionary::EncodingDictionary;
use denseram_codec::difference::{FEATURES, Likeness, Sketch};
use denseram_codec::{DIFFERENCE_OVERHEAD, DenseEncoder, MAX_DIFFERENCE, Page};

use super::shared_slots::SharedSlots;
use super::workspace::Workspace;
use crate::bit_mask::{bits, mask};
use crate::core::Core;
use crate::reader::{Access, PageReader, PageSnapshot};
use crate::references::{SpareLink, is_searchable, takes_links};
use crate::slot::{Slot, Tier};

/// A difference may take this percentage of the page's size when compressed alone. A cluster would save most of
/// the rest.
const MOST_PERCENT: usize = 70;
/// The bytes that a new reference costs, with its slot and the empty difference of its page.
const NEW_REFERENCE_BYTES: usize = 32;
/// Encoding is slow, and seldom succeeds unless the likeness scores 1 for each this many bytes of the page alone.
const BYTES_PER_SCORE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Walk {
    /// Index the pages that were tried before, and the references.
    Index,
    /// Try the other pages, and index those that stay whole.
    Try,
}

/// True if a user page with this slot should be tried, now that pages of `age` are.
pub fn is_due(slot: Slot, age: u8) -> bool {
    is_searchable(slot) && !slot.is_searched() && slot.age() >= age
}

/// The work for one thread.
#[derive(Clone, Copy)]
pub struct WindowSearch {
    first: u32,
    /// A bit mask of the window's pages to visit.
    due: u64,
    walk: Walk,
    free_slots: SharedSlots,
}

impl WindowSearch {
    /// `None` if the window at `first` has nothing for this `walk`.
    pub fn of(
        core: &Core,
        first: u32,
        walk: Walk,
        age: u8,
        free_slots: SharedSlots,
    ) -> Option<Self> {
        let takes = |slot: Slot| match walk {
            Walk::Index if core.table.is_shared(first) => takes_links(slot),
            Walk::Index => is_searchable(slot) && slot.is_searched(),
            Walk::Try => !core.table.is_shared(first) && is_due(slot, age),
        };
        let leaf = core.table.lock(first);
        let due = mask(leaf.window(first).map(|(_, slot)| takes(slot)));
        (due != 0).then_some(Self {
            first,
            due,
            walk,
            free_slots,
        })
    }

    pub fn pages(self) -> usize {
        self.due.count_ones() as usize
    }

    /// The window's first page, if its pages are tried and not only indexed.
    pub fn tried_window(self) -> Option<u32> {
        (self.walk == Walk::Try).then_some(self.first)
    }
}

/// One thread's scratch memory for a search.
pub struct Searcher<'a> {
    core: &'a Core,
    reader: &'a mut PageReader,
    encoder: &'a mut DenseEncoder,
    dictionary: &'a EncodingDictionary,
    /// The page that is being tried, its best candidate so far, and a spare page.
    pages: &'a mut [Page; 3],
}

const TRIED: usize = 0;
const BEST: usize = 1;
const SPARE: usize = 2;

/// A page that could be the reference, or be copied to one.
#[derive(Clone, Copy)]
struct Candidate {
    /// The number under which the index knows the page.
    found_as: u32,
    seen: PageSnapshot,
    likeness: Likeness,
}

impl<'a> Searcher<'a> {
    pub fn new(
        core: &'a Core,
        workspace: &'a mut Workspace,
        dictionary: &'a EncodingDictionary,
    ) -> Self {
        let Workspace {
            reader,
            encoder,
            buffer,
        } = workspace;
        let pages = buffer
            .as_chunks_mut()
            .0
            .first_chunk_mut()
            .expect("it has the room");
        Self {
            core,
            reader,
            encoder,
            dictionary,
            pages,
        }
    }

    /// Returns the place at which the next search for a free shared slot should start.
    pub fn run(&mut self, search: WindowSearch) -> SharedSlots {
        let (mut free_slots, mut last_match) = (search.free_slots, None);
        for page in bits(search.due).map(|number| search.first + number as u32) {
            let Some(seen) = self.read(page, TRIED) else {
                continue;
            };
            let hashes = Sketch::of(&self.pages[TRIED]).0;
            if search.walk == Walk::Try {
                // Like processes lay out their pages alike, so the next page may match the next page.
                let found = hashes
                    .iter()
                    .flatten()
                    .filter_map(|&hash| self.core.sketches.find(hash));
                let best = self.best_among(page, found.chain(last_match.map(|page| page + 1)));
                last_match = best
                    .filter(|&best| self.store(seen, best, &mut free_slots))
                    .map(|best| best.found_as);
                if last_match.is_some() {
                    continue;
                }
            }
            let mut is_indexed = true;
            for hash in hashes.into_iter().flatten() {
                is_indexed &= self.core.sketches.record(hash, page);
            }
            // An index that lacks frames also lacks the page's likes, so the page keeps its try.
            if search.walk == Walk::Try && is_indexed {
                let mut leaf = self.core.table.lock(page);
                if leaf.version(page) == seen.version && is_searchable(leaf.get(page)) {
                    leaf.set(page, leaf.get(page).with_searched(true));
                }
            }
        }
        free_slots
    }

    /// Reads `page` into one of the scratch pages. `None` unless it is a searchable user page, or a reference.
    fn read(&mut self, page: u32, into: usize) -> Option<PageSnapshot> {
        let seen = self
            .reader
            .read(self.core, page, Access::None, &mut self.pages[into])
            .ok()?;
        let suits = if self.core.table.is_shared(page) {
            takes_links
        } else {
            is_searchable
        };
        (seen.resolved_page == page && suits(seen.slot)).then_some(seen)
    }

    /// Compares the tried `page` with each page that was `found`, and leaves the likest in its scratch page.
    fn best_among(&mut self, page: u32, found: impl Iterator<Item = u32>) -> Option<Candidate> {
        let (mut compared, mut best) = ([page; FEATURES + 2], None::<Candidate>);
        for (count, found_as) in (1..).zip(found) {
            let Some(other) = self
                .resolve(found_as)
                .filter(|other| !compared.contains(other))
            else {
                continue;
            };
            compared[count] = other;
            if let Some(seen) = self.read(other, SPARE)
                && let Some(likeness) = Likeness::of(&self.pages[TRIED], &self.pages[SPARE])
                && best.is_none_or(|best| likeness.score > best.likeness.score)
            {
                self.pages[BEST] = self.pages[SPARE];
                best = Some(Candidate {
                    found_as,
                    seen,
                    likeness,
                });
            }
        }
        best
    }

    /// The page to compare with in place of `page`. That is its reference if it has become a difference.
    fn resolve(&self, page: u32) -> Option<u32> {
        let leaf = (page < self.core.region.geometry.shared_pages().end)
            .then(|| self.core.table.lock(page))?;
        match leaf.get(page).member()? {
            member if member.tier == Tier::Difference => self.core.reference_of(member),
            _ => Some(page),
        }
    }

    /// About the bytes that a searchable `page` takes when compressed alone.
    fn bytes_alone(&self, page: u32) -> Option<usize> {
        let leaf = self.core.table.lock(page);
        let member = leaf.get(page).member()?;
        let share = self.core.slabs.size_at(member.address) / usize::from(member.of);
        Some(if member.of > 1 {
            share + share / 5
        } else {
            share
        })
    }

    /// Stores the tried page as its difference from `best`, which is first copied to a new reference if it is a user
    /// page. Returns false if that does not pay. If it pays, but a page has changed or memory is short, the page is left for the next search.
    fn store(
        &mut self,
        tried: PageSnapshot,
        best: Candidate,
        free_slots: &mut SharedSlots,
    ) -> bool {
        let mut out = [0; MAX_DIFFERENCE];
        let room = self.room_for_stream(tried.resolved_page, best);
        let Some(stream) = room.and_then(|room| self.encode(best.likeness, &mut out[..room]))
        else {
            return false;
        };
        let (core, similar) = (self.core, best.seen);
        let link = if core.table.is_shared(similar.resolved_page) {
            SpareLink::take(core, similar.resolved_page, similar.version)
        } else {
            let expected = self
                .bytes_alone(similar.resolved_page)
                .map_or(0, |alone| alone + alone / 8);
            let object =
                self.encoder
                    .encode_expecting(&self.pages[BEST..=BEST], self.dictionary, expected);
            if object.is_raw() {
                return false;
            }
            free_slots
                .store(core, object, Tier::Reference, 0)
                .map(|(leaf, reference)| {
                    let [own, link] = SpareLink::first_two(leaf, reference);
                    own.attach(
                        core,
                        similar.resolved_page,
                        similar.version,
                        &self.pages[BEST],
                        &[],
                    );
                    link
                })
        };
        if let Some(link) = link {
            link.attach(
                core,
                tried.resolved_page,
                tried.version,
                &self.pages[TRIED],
                stream,
            );
        }
        true
    }

    /// The most bytes that the stream of `page` may take. `None` if `best` is not worth trying.
    fn room_for_stream(&self, page: u32, best: Candidate) -> Option<usize> {
        let is_promising = |&alone: &usize| best.likeness.score as usize * BYTES_PER_SCORE >= alone;
        let alone = self.bytes_alone(page).filter(is_promising)?;
        let is_new = !self.core.table.is_shared(best.seen.resolved_page);
        let room =
            (alone * MOST_PERCENT / 100).checked_sub(usize::from(is_new) * NEW_REFERENCE_BYTES)?;
        room.min(MAX_DIFFERENCE).checked_sub(DIFFERENCE_OVERHEAD)
    }

    /// The stream for the tried page's difference from the best candidate. `None` if it does not fit in `out`.
    fn encode<'b>(&mut self, likeness: Likeness, out: &'b mut [u8]) -> Option<&'b [u8]> {
        let [tried, best, decoded] = self.pages;
        if tried == best {
            return Some(&[]);
        }
        let mut coder = self.reader.difference_coder();
        let length = coder.encode(tried, best, likeness, out)?;
        // This makes the search a tenth slower, and turns any fault of the encoder into a page that stays whole.
        let comes_back = coder.decode(&out[..length], best, decoded).is_ok() && decoded == tried;
        debug_assert!(comes_back);
        comes_back.then_some(&out[..length])
    }
}
