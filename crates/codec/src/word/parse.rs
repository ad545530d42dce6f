//! Chooses a token for each word of a page. Both the encoder and the trainer use this parser.
//!
//! The release build optimises for size, and does not inline iterator adapters. So the search avoids them.

use std::mem::replace;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::classes::{self, RANGES, SHAPES, SOURCES, range_of, shape_of};
use super::model::{COMMON_WORDS, OP_BITS, OPS, kind};
use crate::page::Page;
use crate::page_words::{WORDS, hash_to_bits, word};

/// The most bits to spend on one word. A costlier word becomes a literal, because zstd encodes it in fewer.
const MOST_BITS: u32 = 30;
/// The lower limit, in bits, for a word that follows a literal. A token there would cut a string in two.
const MOST_BITS_AFTER_LITERAL: u32 = 24;
const COMMON_HASH_BITS: u32 = 12;
const RECENT_HASH_BITS: u32 = 9;
/// The low bits that the search for a similar word ignores. Words that agree in the other bits are probably
/// pointers to the same area of memory.
const IGNORED_LOW_BITS: u32 = 12;
/// The number of following words that are used to estimate the gain from a new stride.
const LOOK_AHEAD: usize = 4;
/// A new stride is considered only if its token costs at most this many bits more than the best one. Costlier
/// tokens hardly ever pay off, and estimating the gain takes much of the parser's time.
const MOST_EXTRA_BITS_TO_RESTRIDE: i32 = 4;
/// The search ends at once if the usual token costs at most this many bits. It tries a similar word, and the
/// previous word, only while the best token costs more than the next two numbers. None of this costs density.
const CHEAP_BITS: u32 = 8;
const BITS_TO_TRY_SIMILAR: i32 = 12;
const BITS_TO_TRY_PREVIOUS: i32 = 16;

/// An op's number in the low bits, and the token's cost in bits above that. So the cheapest choice sorts
/// first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct OpChoice(u16);

impl OpChoice {
    pub const NONE: Self = Self(u16::MAX);

    pub fn new(op: usize, bits: u32) -> Self {
        Self((bits.min(126) << OP_BITS) as u16 | op as u16)
    }

    #[inline(always)]
    pub fn op(self) -> usize {
        usize::from(self.0) % OPS
    }

    #[inline(always)]
    fn bits(self) -> u32 {
        u32::from(self.0) >> OP_BITS
    }
}

/// The lookup tables that the search for tokens uses.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Parser {
    common: [u64; COMMON_WORDS],
    /// The cheapest op for each source and shape.
    pub choices: [[OpChoice; SHAPES]; SOURCES],
    /// The cheapest op for each range of counts: row 0 for runs, and row 1 for literals.
    pub counting: [[OpChoice; RANGES]; 2],
    /// Indices into `common`: row 0 by the hash of the whole word, and row 1 by the hash of its upper bits.
    by_hash: [[u16; 1 << COMMON_HASH_BITS]; 2],
}

#[derive(Clone, Copy)]
pub struct Token {
    pub choice: OpChoice,
    /// The token's source class, or [`SOURCES`] for a run or for literals.
    pub source: usize,
    pub argument: usize,
    /// For a run or for literals, this is the number of words.
    pub residual: u64,
}

/// Receives a page's tokens and literals in order.
pub trait Sink {
    /// Receives the token that starts at word `index`. `back` is the index one stride earlier, whose op is
    /// the context.
    fn token(&mut self, index: usize, back: usize, token: Token);

    fn literal(&mut self, value: u64);
}

/// The indices of recently searched words in the page, hashed in the same two ways as [`Parser::by_hash`].
type Recent = [[u16; 1 << RECENT_HASH_BITS]; 2];

impl Parser {
    pub fn set_common(&mut self, common: &[u64; COMMON_WORDS]) {
        self.common = *common;
        self.by_hash.as_flattened_mut().fill(0);
        // `common` has the most common words first. Insert in reverse, so that those win any hash collision.
        for (number, &value) in common.iter().enumerate().rev() {
            self.by_hash[0][hash_to_bits(value, COMMON_HASH_BITS)] = number as u16;
            self.by_hash[1][hash_to_bits(value >> IGNORED_LOW_BITS, COMMON_HASH_BITS)] =
                number as u16;
        }
    }

    #[inline(always)]
    pub fn parse(&self, page: &Page, sink: &mut impl Sink) {
        let mut recent: Recent = [[0; _]; _];
        let (mut index, mut stride, mut before, mut literals) = (0, 1, 0, 0);
        while index < WORDS {
            let (token, length) = if word(page, index) == before {
                let is_equal = |&at: &usize| word(page, at) == word(page, at - stride);
                let length = 1 + (index + 1..WORDS).take_while(is_equal).count();
                (self.counted(kind::RUN, length), length)
            } else {
                (self.search(page, index, stride, before, &mut recent), 1)
            };
            let most = if literals == 0 {
                MOST_BITS
            } else {
                MOST_BITS_AFTER_LITERAL
            };
            if token.source < SOURCES && token.choice.bits() > most {
                sink.literal(word(page, index));
                literals += 1;
            } else {
                self.end_literals(index, stride, std::mem::take(&mut literals), sink);
                sink.token(index, index.wrapping_sub(stride), token);
                if (classes::RESTRIDE..classes::COMMON).contains(&token.source) {
                    stride = token.argument;
                }
            }
            index += length;
            // This cannot underflow: `index` is at least 1 here, and a stride never reaches before the page.
            before = word(page, index - stride);
        }
        self.end_literals(WORDS, stride, literals, sink);
    }

    #[inline(always)]
    fn end_literals(&self, end: usize, stride: usize, count: usize, sink: &mut impl Sink) {
        if count > 0 {
            let start = end - count;
            sink.token(
                start,
                start.wrapping_sub(stride),
                self.counted(kind::LITERALS, count),
            );
        }
    }

    #[inline(always)]
    fn counted(&self, kind: u8, count: usize) -> Token {
        Token {
            choice: self.counting[usize::from(kind - kind::RUN)][range_of(count)],
            source: SOURCES,
            argument: 0,
            residual: count as u64,
        }
    }

    #[inline(always)]
    fn token(&self, source: usize, argument: usize, residual: u64) -> Token {
        let source = source + range_of(argument);
        Token {
            choice: self.choices[source][shape_of(residual)],
            source,
            argument,
            residual,
        }
    }

    /// Finds a cheap token for the word at `index`. That word differs from `before`, the word one stride
    /// back.
    #[inline(always)]
    fn search(
        &self,
        page: &Page,
        index: usize,
        stride: usize,
        before: u64,
        recent: &mut Recent,
    ) -> Token {
        let value = word(page, index);
        let difference = value.wrapping_sub(before);
        if value == 0 {
            return self.token(classes::ZERO, 0, 0);
        }
        if index >= 2 * stride && difference == before.wrapping_sub(word(page, index - 2 * stride))
        {
            return self.token(classes::STEP, 0, 0);
        }
        let usual = self.token(classes::STRIDE, 0, difference);
        if usual.choice.bits() <= CHEAP_BITS {
            recent[0][hash_to_bits(value, RECENT_HASH_BITS)] = index as u16;
            return usual;
        }
        let mut best = Cheapest(usual, 2 * usual.choice.bits() as i32);
        best.offer(self.token(classes::ZERO, 0, value), 0);

        let upper = value >> IGNORED_LOW_BITS;
        let same =
            usize::from(self.by_hash[0][hash_to_bits(value, COMMON_HASH_BITS)]) % COMMON_WORDS;
        let similar =
            usize::from(self.by_hash[1][hash_to_bits(upper, COMMON_HASH_BITS)]) % COMMON_WORDS;
        let number = if self.common[same] == value {
            same
        } else {
            similar
        };
        best.offer(
            self.token(
                classes::COMMON,
                number,
                value.wrapping_sub(self.common[number]),
            ),
            0,
        );

        let same = usize::from(replace(
            &mut recent[0][hash_to_bits(value, RECENT_HASH_BITS)],
            index as u16,
        ));
        let similar = usize::from(replace(
            &mut recent[1][hash_to_bits(upper, RECENT_HASH_BITS)],
            index as u16,
        ));
        let found = if word(page, same) == value {
            same
        } else {
            similar
        };
        if best.1 > 2 * BITS_TO_TRY_SIMILAR || word(page, found) == value {
            self.offer_earlier(page, index, stride, found, &mut best);
        }
        if best.1 > 2 * BITS_TO_TRY_PREVIOUS && found != index.wrapping_sub(1) {
            self.offer_earlier(page, index, stride, index.wrapping_sub(1), &mut best);
        }
        best.0
    }

    /// Offers the tokens that refer to the word at `earlier`, with and without making its distance the stride.
    #[inline(always)]
    fn offer_earlier(
        &self,
        page: &Page,
        index: usize,
        stride: usize,
        earlier: usize,
        best: &mut Cheapest,
    ) {
        let residual = word(page, index).wrapping_sub(word(page, earlier));
        if earlier >= index || length_of(residual) > 24 {
            return;
        }
        let distance = index - earlier;
        best.offer(self.token(classes::NEAR, distance, residual), 0);
        let restride = self.token(classes::RESTRIDE, distance, residual);
        if distance != stride
            && 2 * (restride.choice.bits() as i32 - MOST_EXTRA_BITS_TO_RESTRIDE) <= best.1
        {
            let gain = cost_ahead(page, index, stride) - cost_ahead(page, index, distance);
            best.offer(restride, gain);
        }
    }
}

/// The cheapest token so far, and its cost in half bits.
struct Cheapest(Token, i32);

impl Cheapest {
    /// Takes `token` if it is cheaper, after a `gain` in half bits on the following words.
    #[inline(always)]
    fn offer(&mut self, token: Token, gain: i32) {
        let cost = 2 * token.choice.bits() as i32 - gain;
        if cost < self.1 && token.choice != OpChoice::NONE {
            *self = Self(token, cost);
        }
    }
}

/// Estimates the bits needed for `residual`. Its low 32 bits are not counted if they are all zero.
#[inline(always)]
fn length_of(residual: u64) -> i32 {
    let number = if residual as u32 == 0 {
        residual as i64 >> 32
    } else {
        residual as i64
    };
    (number.unsigned_abs() | 1).ilog2() as i32
}

/// Estimates the bits needed for the [`LOOK_AHEAD`] words after `index`, if the stride were `stride`.
#[inline(always)]
fn cost_ahead(page: &Page, index: usize, stride: usize) -> i32 {
    let mut bits = 0;
    for at in index + 1..index + 1 + LOOK_AHEAD {
        bits += match word(page, at).wrapping_sub(word(page, at - stride)) {
            0 => 0,
            residual => 6 + length_of(residual).min(24),
        };
    }
    bits
}
