//! The stride codec: the fast codec for pages of pointers and numbers.
//!
//! Like the [word codec](super::word), it treats a page as 8-byte words. It expects each word to resemble the
//! word one *stride* back, which in a heap is the same field of the previous object. Unlike the word codec,
//! it writes whole bytes and needs no training. So it is less dense, but several times as fast.
//!
//! A token is one byte. It copies up to three words from one stride back, and then produces one more word: a
//! *reference* word, XORed with the few bytes that follow the token. Bits 6 and 7 of a token hold the number
//! of copies. Bits 4 and 5 choose the reference. Bits 0 to 3 index [`SHAPES`].

use super::object::Output;
use super::page::{PAGE, Page};
use super::page_words::{WORDS, hash_to_bits, put_word, word};

/// The most words that an ordinary token copies.
const MOST_COPIES: usize = 3;
/// Reference: the word one stride back.
const STRIDE: u8 = 0x00;
/// Reference: zero.
const ZERO: u8 = 0x10;
/// Reference: an earlier word. The byte after the token gives its distance in words.
const NEAR: u8 = 0x20;
/// Reference: as for [`NEAR`], and the distance also becomes the new stride.
const RESTRIDE: u8 = 0x30;

/// The ways to store the XOR of a word and its reference, as (shift in bits, length in bytes).
const SHAPES: [(u8, u8); 15] = [
    (0, 0),
    (0, 1),
    (3, 1),
    (8, 1),
    (32, 1),
    (0, 2),
    (3, 2),
    (32, 2),
    (0, 3),
    (3, 3),
    (0, 4),
    (32, 4),
    (0, 5),
    (0, 6),
    (0, 8),
];
/// A value of the shape bits that is not a shape. With the [`STRIDE`] reference, the word continues an
/// arithmetic sequence: it differs from its reference as the reference differs from the word one stride
/// earlier. With any other reference, the token only copies words, and [`RUNS`] says how many.
const SPECIAL: u8 = 15;
const RUNS: [u16; 12] = [1, 4, 8, 12, 16, 20, 24, 28, 32, 64, 128, 256];

/// If a word differs from the word one stride back only in this many low bits, the encoder does not search
/// for a better reference.
const CLOSE_BITS: u32 = 11;
/// The low bits that the search for a similar word ignores. Words that agree in the other bits are probably
/// pointers to the same area of memory.
const IGNORED_LOW_BITS: u32 = 11;
const HASH_BITS: u32 = 8;

#[derive(Clone, Copy)]
#[repr(align(4))]
struct DifferenceShape {
    number: u8,
    shift: u8,
    bytes: u8,
}

/// The shortest shape that holds a difference. It is indexed by the difference's lowest set bit (capped at
/// 32), and then by its length in bits.
static SHAPE_OF: [[DifferenceShape; 65]; 33] = {
    let mut table = [[DifferenceShape {
        number: 0,
        shift: 0,
        bytes: 0,
    }; 65]; 33];
    let mut at = 0;
    while at < 33 * 65 {
        let (lowest, length, mut number) = (at / 65, at % 65, 0);
        while SHAPES[number].0 as usize > lowest
            || ((SHAPES[number].0 + 8 * SHAPES[number].1) as usize) < length
        {
            number += 1;
        }
        let (shift, bytes) = SHAPES[number];
        table[lowest][length] = DifferenceShape {
            number: number as u8,
            shift,
            bytes,
        };
        at += 1;
    }
    table
};

/// For each count of words to copy, the token of the longest run that fits, and that run's length in words.
static RUN_WITHIN: [(u8, u16); WORDS] = {
    let (mut table, mut words, mut number) = ([(0, 0); WORDS], 0, 0);
    while words < WORDS {
        if number + 1 < RUNS.len() && RUNS[number + 1] as usize == words {
            number += 1;
        }
        table[words] = (
            (number % 4 * 64 + (1 + number / 4) * 16) as u8 | SPECIAL,
            RUNS[number],
        );
        words += 1;
    }
    table
};

/// Compresses `page` into `out`. Returns the length in bytes, which is at most ten for each word.
pub fn encode(page: &Page, out: &mut Output) -> usize {
    let mut recent = [0_u16; 1 << HASH_BITS];
    let (mut index, mut stride, mut length) = (1, 1, 8);
    out[..8].copy_from_slice(&page[..8]);
    // The start of the current run of words that equal the word one stride back.
    let mut equal_from = 1;
    while index < WORDS {
        let (value, before) = (word(page, index), word(page, index - stride));
        let mut difference = value ^ before;
        if difference == 0 {
            index += 1;
            continue;
        }
        let mut copies = index - equal_from;
        while copies > MOST_COPIES {
            let (token, words) = RUN_WITHIN[copies % WORDS];
            out[length % (2 * PAGE)] = token;
            (length, copies) = (length + 1, copies - usize::from(words));
        }
        let (at, mut token) = (length % (2 * PAGE), (copies << 6) as u8);
        let (here, mut next) = (index, at + 1);
        index += 1;
        equal_from = index;
        if value.wrapping_add(word(page, here.wrapping_sub(2 * stride))) == before << 1
            && here >= 2 * stride
        {
            (out[at], length) = (token | SPECIAL, next);
            continue;
        }
        if difference >> CLOSE_BITS != 0 {
            let earlier = std::mem::replace(
                &mut recent[hash_to_bits(value >> IGNORED_LOW_BITS, HASH_BITS)],
                here as u16,
            );
            let (near, distance) = (
                value ^ word(page, earlier.into()),
                here - usize::from(earlier),
            );
            // Storing the distance costs one byte, so the earlier word must save at least one.
            if near < difference.min(value) >> 8 && distance <= 255 {
                (difference, out[next]) = (near, distance as u8);
                next += 1;
                let with = |stride: usize| word(page, index) ^ word(page, index - stride);
                if with(distance) < with(stride) {
                    (token, stride) = (token | RESTRIDE, distance);
                } else {
                    token |= NEAR;
                }
            } else if value <= difference {
                (token, difference) = (token | ZERO, value);
            }
        }
        let lowest = (difference | 1 << 32).trailing_zeros();
        let highest = difference.checked_ilog2().map_or(0, |bit| bit as usize + 1);
        let shape = &SHAPE_OF[lowest as usize][highest];
        out[at] = token | shape.number;
        out[next..next + 8]
            .copy_from_slice(&difference.wrapping_shr(shape.shift.into()).to_le_bytes());
        length = next + usize::from(shape.bytes);
    }
    // Copies at the end of the page need no token: the decoder fills the rest from one stride back.
    length
}

/// The decoded fields of a token.
#[derive(Clone, Copy)]
struct TokenAction {
    mask: u64,
    copies: u16,
    shift: u8,
    /// The length in bytes of the token and its operands.
    length: u8,
    /// The token's reference bits, plus [`SPECIAL`] if the token has that value in place of a shape.
    kind: u8,
}

static ACTIONS: [TokenAction; 256] = {
    let mut table = [TokenAction {
        mask: 0,
        copies: 0,
        shift: 0,
        length: 1,
        kind: 0,
    }; 256];
    let mut token = 0;
    while token < table.len() {
        let (action, reference) = (&mut table[token], token as u8 & RESTRIDE);
        (action.copies, action.kind) = (token as u16 >> 6, reference);
        if token as u8 & SPECIAL != SPECIAL {
            let (shift, bytes) = SHAPES[token % 16];
            (action.mask, action.shift) = (!u64::MAX.unbounded_shl(8 * bytes as u32), shift);
            action.length += bytes + (reference >= NEAR) as u8;
        } else {
            action.kind |= SPECIAL;
            if reference != STRIDE {
                action.copies = RUNS[(reference as usize / 16 - 1) * 4 + token / 64];
            }
        }
        token += 1;
    }
    table
};

/// Decodes the first `length` bytes of `input`, and ignores the rest. `None` if those bytes are invalid.
///
/// Any input is safe: the code has no `unsafe`, and it always ends because each token consumes a byte.
pub fn decode(input: &[u8; PAGE + 16], length: usize, page: &mut Page) -> Option<()> {
    let load =
        |at: usize| u64::from_le_bytes(input[at..].first_chunk().copied().unwrap_or_default());
    put_word(page, 0, load(0));
    let (mut index, mut stride, mut at, length) = (1_usize, 1_usize, 8, length.min(PAGE));
    while at < length {
        let action = &ACTIONS[usize::from(input[at])];
        let end = index + usize::from(action.copies);
        while index != end {
            put_word(page, index, word(page, index.wrapping_sub(stride)));
            index += 1;
        }
        let (mut reference, mut bytes) = (word(page, index.wrapping_sub(stride)), load(at + 1));
        let start = at;
        at += usize::from(action.length);
        if action.kind != STRIDE {
            if action.kind & SPECIAL != 0 {
                if action.kind != SPECIAL {
                    continue;
                }
                reference =
                    (reference << 1).wrapping_sub(word(page, index.wrapping_sub(2 * stride)));
            } else if action.kind == ZERO {
                reference = 0;
            } else {
                let distance = usize::from(bytes as u8);
                (reference, bytes) = (word(page, index.wrapping_sub(distance)), load(start + 2));
                stride = if action.kind == RESTRIDE {
                    distance
                } else {
                    stride
                };
            }
        }
        put_word(
            page,
            index,
            reference ^ (bytes & action.mask).wrapping_shl(action.shift.into()),
        );
        index += 1;
    }
    for index in index..WORDS {
        put_word(page, index, word(page, index.wrapping_sub(stride)));
    }
    (at == length && index <= WORDS).then_some(())
}
