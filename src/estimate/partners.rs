//! Finds a *partner* for each page of the trial store: an earlier page, anywhere in the data, that resembles it.
//!
//! A real store keeps the first of several similar pages whole, and the others as differences. A small sample
//! seldom holds two of them. With the partners added, each sampled page costs what it would among all the data.

use std::collections::{BTreeSet, HashMap};

use denseram_codec::Page;
use denseram_codec::difference::Sketch;

/// Where a page was read from. Origins sort in the order of the data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub number: u64,
    /// The index of the page's piece in the reading order.
    pub piece: usize,
}

#[derive(Default)]
pub struct Partners {
    sampled: Vec<(Origin, Sketch)>,
    /// For each hash of a sampled page's sketch, the first page in the data that has it too.
    first_with: HashMap<u32, Origin>,
}

impl Partners {
    /// Notes a page that was read. All the pages that are `sampled` must come before the others.
    pub fn note(&mut self, origin: Origin, page: &Page, is_sampled: bool) {
        let sketch = Sketch::of(page);
        for hash in sketch.0.into_iter().flatten() {
            if is_sampled {
                self.first_with.entry(hash).or_insert(origin);
            }
            self.first_with
                .entry(hash)
                .and_modify(|first| *first = origin.min(*first));
        }
        self.sampled.extend(is_sampled.then_some((origin, sketch)));
    }

    /// The partners that are not in the sample already, in the order of the data.
    pub fn missing(self) -> BTreeSet<Origin> {
        let partner_of = |(origin, sketch): &(Origin, Sketch)| {
            let firsts = sketch.0.iter().flatten().map(|hash| self.first_with[hash]);
            let earlier = Vec::from_iter(firsts.filter(|first| first < origin));
            let shared_hashes =
                |first: &&Origin| earlier.iter().filter(|other| other == first).count();
            earlier.iter().rev().max_by_key(shared_hashes).copied()
        };
        let mut partners = BTreeSet::from_iter(self.sampled.iter().filter_map(partner_of));
        for (origin, _) in &self.sampled {
            partners.remove(origin);
        }
        partners
    }
}
