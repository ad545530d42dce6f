//! The fast codec for memory pages. Like the [word codec](super::word) it takes a page as words,
//! and expects each to resemble the one a *stride* back. But it works in whole bytes and needs no
//! training, so it is less dense and several times as quick.
//!
//! A token is one byte. It copies up to three words from a stride back, and then makes one more: a
//! reference word, XOR the few bytes that follow the token.

use super::{Output, PAGE, Page, WORDS, put_word, scatter, word};

/// Bits 6 and 7 of a token are its count of copies, bits 4 and 5 its reference, and the rest its shape.
const MOST_COPIES: usize = 3;
const STRIDE: u8 = 0x00;
const ZERO: u8 = 0x10;
/// The word as far back as the next byte says.
const NEAR: u8 = 0x20;
/// The same, and that distance becomes the stride.
const RESTRIDE: u8 = 0x30;

/// Which bits differ from the reference: how far they are shifted, and how many bytes they fill.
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
/// In place of a shape. With [`STRIDE`], the word steps as far as its reference did. With another
/// reference the token only copies, as many words as [`RUNS`] has for it.
const SPECIAL: u8 = 15;
const RUNS: [u16; 12] = [1, 4, 8, 12, 16, 20, 24, 28, 32, 64, 128, 256];

/// A word that differs from the stride's only below this bit is not searched for.
const CLOSE_BITS: u32 = 11;
/// Words that agree above this bit are likely pointers to the same part of memory.
const UPPER: u32 = 11;
const HASH_BITS: u32 = 8;

#[derive(Clone, Copy)]
#[repr(align(4))]
struct Shape {
    number: u8,
    shift: u8,
    bytes: u8,
}

/// The shortest shape, by the lowest bit that differs (32 at most) and the length up to the highest.
static SHAPE_OF: [[Shape; 65]; 33] = {
    let mut table = [[Shape {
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
        table[lowest][length] = Shape {
            number: number as u8,
            shift,
            bytes,
        };
        at += 1;
    }
    table
};

/// The token for the longest run that fits a count of words, and that run's length.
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

/// Returns the length, which is at most ten bytes for each word.
pub fn encode(page: &Page, out: &mut Output) -> usize {
    let mut recent = [0_u16; 1 << HASH_BITS];
    let (mut index, mut stride, mut length) = (1, 1, 8);
    out[..8].copy_from_slice(&page[..8]);
    // Where the words start that equal those a stride back.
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
            let earlier =
                std::mem::replace(&mut recent[scatter(value >> UPPER, HASH_BITS)], here as u16);
            let (near, distance) = (
                value ^ word(page, earlier.into()),
                here - usize::from(earlier),
            );
            // A distance costs a byte, so it must save one.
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
    // The words after the last token are copies.
    length
}

/// What a token does.
#[derive(Clone, Copy)]
struct Action {
    mask: u64,
    copies: u16,
    shift: u8,
    /// Its bytes, with those that follow it.
    length: u8,
    /// The token without its copies, and without its shape unless that is [`SPECIAL`].
    kind: u8,
}

static ACTIONS: [Action; 256] = {
    let mut table = [Action {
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

/// Decodes the first `length` bytes of `input`; the others may be anything. It has no `unsafe`, and
/// each token takes a byte, so no input can take it out of bounds or keep it from ending.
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
