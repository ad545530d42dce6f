//! Finds similar pages and lines them up. None of this is part of the format.

use std::hint::select_unpredictable as select;

use super::history::{canonical, kind};
use crate::page::Page;
use crate::page_words::{WORDS, hash_to_bits, word};

/// The number of hashes in a [`Sketch`]. With only the first four, the store is about 2.5% larger.
pub const FEATURES: usize = 6;
/// What a distinct word that both pages have adds to a score. A word that is equal and in line adds 1.
const SHARED_WEIGHT: u32 = 6;
/// Collisions of hashes alone give unrelated pages a score of about 25, and sometimes three times that.
const LEAST_SCORE: u32 = 80;

/// Hashes of a page, of which similar pages probably share at least one. A page of zeros has none.
///
/// Each is the least hash over a set of the page's pieces. Two pages agree on it about as often as a piece of
/// either is in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sketch(pub [Option<u32>; FEATURES]);

#[inline(always)]
fn mix(value: u64, salt: u64) -> u64 {
    let product =
        u128::from(value ^ 0x2d35_8dcc_aa6c_78a5) * u128::from(salt ^ 0x9e37_79b9_7f4a_7c15);
    (product >> 64) as u64 ^ product as u64
}

impl Sketch {
    pub fn of(page: &Page) -> Self {
        // The last two words in canonical form, and a byte that sums up each of the last eight.
        let (mut least, mut last, mut outline) = ([u64::MAX; FEATURES], [0; 2], 0_u64);
        for index in 0..WORDS {
            let here = canonical(word(page, index));
            outline = outline << 8 | select(here >> 8 == 0, here, 252 + kind(here) as u64);
            if here != 0 {
                // A piece that many unlike pages have finds a poor reference, so rare sorts of piece go first.
                let pair = mix(here, last[0]);
                let preferring = |rare: bool, hash: u64| select(rare, hash >> 1, pair | 1 << 63);
                let is_text = (here & 0x8080_8080_8080_8080 == 0) & (here >> 48 != 0);
                let hashes = [
                    preferring(
                        (here >> 16 != 0) & (last[0] >> 16 != 0),
                        pair.rotate_left(16),
                    ),
                    preferring(is_text, mix(here, WORDS as u64)),
                    mix(pair, index as u64),
                    // This one finds objects of the same type with other contents.
                    mix(outline, 1),
                    mix(pair, last[1]),
                    mix(here, index as u64),
                ];
                each!(feature < FEATURES => least[feature] = least[feature].min(hashes[feature]));
            }
            last = [here, last[0]];
        }
        // A least hash has many leading zeros, so it is mixed again.
        Self(least.map(|hash| (hash != u64::MAX).then(|| mix(hash, 0) as u32)))
    }
}

/// How alike two pages are, and how they line up.
#[derive(Clone, Copy, Debug)]
pub struct Likeness {
    /// Higher for a better reference. Only scores of the same page can be compared.
    pub score: u32,
    /// The word of the reference that lines up with the page's first word.
    pub(super) alignment: usize,
}

impl Likeness {
    /// `None` if the pages have too little in common to be worth encoding.
    pub fn of(page: &Page, reference: &Page) -> Option<Self> {
        // Each entry has a piece's index in the reference, under 7 more bits of the piece's hash.
        let mut places = [0_u16; 1024];
        let locate = |piece: u64| {
            let hash = hash_to_bits(piece, 17);
            (hash >> 7, (hash << 9) as u16)
        };
        for index in 0..WORDS {
            let (slot, tag) = locate(canonical(word(reference, index)));
            places[slot] = tag | index as u16;
        }
        // A piece votes only once, or repeated values would outvote those that tell objects apart.
        let (mut votes, mut shared) = ([0_u16; WORDS], 0);
        for index in (0..WORDS).rev() {
            let (slot, tag) = locate(canonical(word(page, index)));
            let entry = places[slot];
            let found = usize::from(entry ^ tag) < WORDS;
            votes[usize::from(entry).wrapping_sub(index) % WORDS] += u16::from(found);
            shared += u32::from(found);
            places[slot] = select(found, !entry, entry);
        }
        let in_line = |alignment: usize| {
            let mut count = 0;
            for index in 0..WORDS {
                let (here, there) = (word(page, index), word(reference, index + alignment));
                count += u32::from((here != 0) & (canonical(here) == canonical(there)));
            }
            (count, alignment)
        };
        let mut voted = 0;
        for (alignment, &count) in votes.iter().enumerate() {
            voted = voted.max(usize::from(count) * WORDS + alignment);
        }
        let (unmoved, moved) = (
            in_line(0),
            if voted % WORDS == 0 {
                (0, 0)
            } else {
                in_line(voted % WORDS)
            },
        );
        let (equal, alignment) = if moved.0 > unmoved.0 { moved } else { unmoved };
        let score = equal + SHARED_WEIGHT * shared;
        (score >= LEAST_SCORE).then_some(Self { score, alignment })
    }
}
