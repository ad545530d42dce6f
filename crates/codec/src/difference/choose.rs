//! The encoder's choices. None of this is part of the format, so all of it may be improved.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::history::{BASES, GUESSES, History, PLACES, is_pointer};
use super::number::zeros_of;
use super::tables::{BYTES, COPY, HALVES, NEAR, STRIDES};
use crate::page::{PAGE, Page};
use crate::page_words::{WORDS, hash_to_bits, word};

/// How to spell out a word that no guess got right.
#[derive(Clone, Copy, Default)]
pub struct Spelling {
    pub form: usize,
    /// The base of the word, or of each half.
    pub bases: [usize; 2],
    /// Where to move the copy cursor.
    pub source: Option<usize>,
}

/// Has the top bit of each byte set where `word` has a zero byte.
#[inline(always)]
pub fn zero_bytes(word: u64) -> u64 {
    const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    !(((word & LOW) + LOW) | word | LOW)
}

/// Counts the bytes of `flags` whose top bit is set.
#[inline(always)]
fn count(flags: u64) -> u32 {
    ((flags >> 7 & 0x0101_0101_0101_0101).wrapping_mul(0x0101_0101_0101_0101) >> 56) as u32
}

/// The distance in words at which the page best resembles itself.
pub fn stride(page: &Page) -> usize {
    let marks: [u8; WORDS] = std::array::from_fn(|index| {
        let word = word(page, index);
        hash_to_bits(
            if word >> 16 == 0 {
                word.min(1)
            } else {
                word >> 20 | 1 << 50
            },
            8,
        ) as u8
    });
    let alike = |stride: usize| {
        let pairs = marks[STRIDES..]
            .as_chunks()
            .0
            .iter()
            .zip(marks[STRIDES - stride..].as_chunks().0);
        let mut sums = 0;
        for (&here, &before) in pairs {
            sums += zero_bytes(u64::from_le_bytes(here) ^ u64::from_le_bytes(before)) >> 7;
        }
        sums.to_le_bytes()
            .into_iter()
            .map(usize::from)
            .sum::<usize>()
    };
    // Of two strides that do as well, the shorter starts to help sooner.
    (1..=STRIDES)
        .max_by_key(|&stride| 4 * alike(stride) + (STRIDES - stride) * 2)
        .unwrap_or(1)
}

/// About the bits that a residual takes.
#[inline(always)]
fn cost(residual: i64) -> u32 {
    let magnitude = residual.unsigned_abs();
    let bits = 64 - (magnitude >> zeros_of(magnitude).1).leading_zeros();
    if residual == 0 { 0 } else { bits + 4 }
}

/// The cheapest base as (cost, number). The base that this field `usually` has is cheaper to name.
#[inline(always)]
fn nearest(residual: impl Fn(usize) -> i64, usually: usize) -> (u32, usize) {
    let mut best = u32::MAX;
    each!(base < BASES => {
        let naming = if base == usually || base < 2 { 1 } else { 3 };
        best = best.min((cost(residual(base)) + naming) << 3 | base as u32);
    });
    (best >> 3, best as usize % BASES)
}

/// Finds earlier bytes at any alignment. It indexes nothing until a page turns out to have text.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Finder {
    places: [u16; 2048],
    indexed: u64,
}

impl Finder {
    /// Two places from which `word` may be a copy: one by its first half, and one by its second.
    #[inline(always)]
    fn find(&mut self, history: &History, place: usize, word: u64) -> [usize; 2] {
        let slot = |bytes: u64| hash_to_bits(bytes << 32, 11);
        let mut next = self.indexed as usize;
        while next + 8 <= place {
            // Pointers and small numbers are not text.
            let here = history.at(next);
            if here >> 16 != 0 && !is_pointer(here) {
                each!(byte < 8 => self.places[slot(history.at(next + byte))] = (next + byte) as u16);
            }
            next += 8;
        }
        self.indexed = next as u64;
        let found = |bytes| usize::from(self.places[slot(bytes)]);
        [found(word), found(word >> 32).wrapping_sub(4) % PLACES]
    }

    /// Chooses the spelling of the word at `place`. `usually` is the base of the word one stride earlier.
    #[inline(always)]
    pub fn spell(
        &mut self,
        history: &History,
        page: &Page,
        place: usize,
        guesses: &[u64; GUESSES],
        usually: usize,
    ) -> Spelling {
        let index = (place - PAGE) / 8;
        let (word, next) = (word(page, index), word(page, index + 1));
        let bases = history.bases(place, guesses);
        let (mut least, base) = nearest(|base| word.wrapping_sub(bases[base]) as i64, usually);
        let mut best = Spelling {
            form: NEAR,
            bases: [base, 0],
            source: None,
        };
        let mut offer = |cost, form, bases, source| {
            if cost < least {
                (least, best) = (
                    cost,
                    Spelling {
                        form,
                        bases,
                        source,
                    },
                );
            }
            least
        };

        let source = history.last_place(word);
        if history.copied(source) == word {
            let continues = next != 0 && history.copied(source + 8) == next;
            offer(if continues { 6 } else { 12 }, COPY, [0; 2], Some(source));
        }
        // Text that ends after six bytes looks like a pointer, but few pointers have only ASCII bytes.
        if word >> 16 == 0 || is_pointer(word) && word & 0x8080_8080_8080 != 0 {
            return best;
        }

        let (low, high) = (word as u32, (word >> 32) as u32);
        let lows = history.half_bases(guesses, 0, (history.at(place - 8) >> 32) as u32);
        let highs = history.half_bases(guesses, 1, low);
        let low = nearest(|base| i64::from(low.wrapping_sub(lows[base]) as i32), 0);
        let high = nearest(|base| i64::from(high.wrapping_sub(highs[base]) as i32), 0);
        if offer(low.0 + high.0 + 1, HALVES, [low.1, high.1], None) < 16 {
            return best;
        }

        let bytes_cost = |source: usize| {
            let wrong = !zero_bytes(word ^ history.at(source));
            let literals = wrong & !zero_bytes(word);
            7 + count(wrong) + 5 * count(literals) + 4 * count(literals & word)
        };
        offer(bytes_cost(history.copy), BYTES, [0; 2], None);
        for source in self.find(history, place, word) {
            // The bytes that match in the next word pay for part of the move.
            let ahead = (next ^ history.at(source + 8)).trailing_zeros() / 8;
            let ahead = if next == 0 || history.at(history.copy + 8) == next {
                0
            } else {
                ahead
            };
            offer(
                (bytes_cost(source) + 14).saturating_sub(2 * ahead),
                BYTES,
                [0; 2],
                Some(source),
            );
        }
        best
    }
}
