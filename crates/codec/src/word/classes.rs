//! Groups the encoder's tokens into classes.
//!
//! A class is a *source* and a *shape*. A source is an op kind with a range of arguments. A shape is a range
//! of residuals. The trainer makes an op for each of the most common classes. Classes are not part of the
//! stored format, so they may change.

use super::model::{COMMON_WORDS, MAX_OPERAND_BITS, WordOp, kind};
use crate::page_words::WORDS;

/// Each number below this has a range to itself. Each later range ends at twice its start.
const SINGLE_VALUE_RANGES: usize = 16;
/// The number of ranges. They cover every count, every distance and every index of a common word.
pub const RANGES: usize =
    SINGLE_VALUE_RANGES + (COMMON_WORDS / SINGLE_VALUE_RANGES).ilog2() as usize;

/// Describes range `number` as (its first value, the bits needed to pick a value in it).
const fn range(number: usize) -> (u16, u32) {
    if number < SINGLE_VALUE_RANGES {
        return (number as u16, 0);
    }
    let first = (SINGLE_VALUE_RANGES << (number - SINGLE_VALUE_RANGES)) as u16;
    (first, first.ilog2())
}

static RANGE_OF: [u8; COMMON_WORDS] = {
    let (mut table, mut value, mut number) = ([0; COMMON_WORDS], 0, 0);
    while value < COMMON_WORDS {
        if value == range(number + 1).0 as usize {
            number += 1;
        }
        table[value] = number as u8;
        value += 1;
    }
    table
};

#[inline(always)]
pub fn range_of(value: usize) -> usize {
    RANGE_OF[value % COMMON_WORDS].into()
}

/// The op of `kind` (`RUN` or `LITERALS`) for the counts in range `number`. `None` if no page can have such a
/// count.
pub fn counting_op(kind: u8, number: usize) -> Option<WordOp> {
    let (first, bits) = range(number);
    // A run has at least two words. A single equal word uses a `STRIDE` op.
    let least = 1 + usize::from(kind == kind::RUN);
    (least..=WORDS)
        .contains(&first.into())
        .then(|| WordOp::new(kind, (first.into(), 0, bits), (0, 0)))
}

pub const ZERO: usize = 0;
pub const STRIDE: usize = 1;
pub const STEP: usize = 2;
/// `NEAR`, `RESTRIDE` and `COMMON` each start a block of [`RANGES`] sources, one for each range of arguments.
pub const NEAR: usize = 3;
pub const RESTRIDE: usize = NEAR + RANGES;
pub const COMMON: usize = RESTRIDE + RANGES;
pub const SOURCES: usize = COMMON + RANGES;

/// The numbers of low zero bits that a residual can leave out. Pointers are aligned, and some numbers are in
/// the upper half of a word.
const SHIFTS: [u32; 5] = [0, 3, 4, 8, 32];
const WIDTHS: [u32; 12] = [2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48];
/// The number of shapes. Shape 0 means no residual. Then come a positive and a negative shape for each shift
/// and width. The last shapes are for residuals that are too wide for any op.
pub const SHAPES: usize = 128;
pub const EXACT: usize = 0;
const TOO_WIDE: usize = 1 + 2 * SHIFTS.len() * WIDTHS.len();

/// The shape of a positive residual. It is indexed by the residual's trailing zeros (capped at 32), and then
/// by its length in bits. For a negative residual, add one to the shape.
static SHAPE_OF: [[u8; 64]; 33] = {
    let (mut table, mut at, mut row) = ([[0; 64]; 33], 0, 0);
    while at < 64 * table.len() {
        let (zeros, length, mut width) = (at / 64, at % 64, 0);
        if row + 1 < SHIFTS.len() && SHIFTS[row + 1] == zeros as u32 {
            row += 1;
        }
        while width < WIDTHS.len() && SHIFTS[row] + WIDTHS[width] < length as u32 {
            width += 1;
        }
        table[zeros][length] = match width < WIDTHS.len() {
            true => 1 + 2 * (row * WIDTHS.len() + width),
            false => TOO_WIDE,
        } as u8;
        at += 1;
    }
    table
};

#[inline(always)]
pub fn shape_of(residual: u64) -> usize {
    if residual == 0 {
        return EXACT;
    }
    let length = (residual ^ residual << 1).checked_ilog2().unwrap_or(0);
    let zeros = (residual | 1 << 32).trailing_zeros();
    (usize::from(SHAPE_OF[zeros as usize][length as usize]) + (residual >> 63) as usize) % SHAPES
}

/// The op with the fewest operand bits that covers `source` and `shape`. `None` if the operands would be too
/// wide.
pub fn op_for(source: usize, shape: usize) -> Option<WordOp> {
    let (kind, arguments) = match source {
        ZERO => (kind::ZERO, (0, 0)),
        STRIDE => (kind::STRIDE, (0, 0)),
        STEP => (kind::STEP, (0, 0)),
        NEAR..RESTRIDE => (kind::NEAR, range(source - NEAR)),
        RESTRIDE..COMMON => (kind::RESTRIDE, range(source - RESTRIDE)),
        _ => (kind::COMMON, range(source - COMMON)),
    };
    let residuals = match shape {
        EXACT => (0, 0, 0),
        TOO_WIDE.. => return None,
        _ => {
            let (pair, is_negative) = ((shape - 1) / 2, shape.is_multiple_of(2));
            let (shift, width) = (SHIFTS[pair / WIDTHS.len()], WIDTHS[pair % WIDTHS.len()]);
            let width = width.min(63 - shift);
            (
                if is_negative {
                    u64::MAX << (shift + width)
                } else {
                    0
                },
                shift,
                width,
            )
        }
    };
    (residuals.2 + arguments.1 <= MAX_OPERAND_BITS).then(|| WordOp::new(kind, residuals, arguments))
}
