//! Codes a *residual*, which is a value's signed distance from a base.

use super::odds::Odds;
use super::range::Channel;
use super::tables::{EXACT, LENGTH, SCALE, TOP};

/// The counts of trailing zero bits that a residual can leave out. Heap objects are aligned to 8 or 16 bytes,
/// and mappings to pages.
const ZEROS: [u32; 4] = [0, 3, 4, 12];

/// The most trailing zeros that `magnitude` can leave out, as (index in `ZEROS`, count).
#[inline(always)]
pub fn zeros_of(magnitude: u64) -> (usize, u32) {
    let has = |index: usize| usize::from(magnitude & ((1 << ZEROS[index]) - 1) == 0);
    let index = has(1) + has(2) + has(3);
    (index, ZEROS[index])
}

/// Codes the residual of a word, or of a `half`. `class` is below 16 and says what the base is like. `field`
/// tells apart the uses within a page.
#[inline(always)]
pub fn residual(
    odds: &mut Odds,
    channel: &mut impl Channel,
    half: bool,
    class: usize,
    field: u64,
    value: i64,
) -> i64 {
    // A word that equals a base is rare, because most bases are also guesses.
    let row = class + 16 * usize::from(half);
    if odds.decide(channel, ([EXACT.row(row)], []), 0, value == 0) {
        return 0;
    }
    let magnitude = value.unsigned_abs();
    let scale = 2 * zeros_of(magnitude).0 + usize::from(value < 0);
    let scale = odds.symbol(channel, ([SCALE.row(row)], [SCALE.local(field)]), 3, scale);
    let zeros = ZEROS[scale / 2];
    let digits = magnitude >> zeros;

    let row = class % 4 * 3 + [0, 1, 1, 2][scale / 2];
    let row = if half { 12 + class % 4 } else { row };
    let rows = (
        [LENGTH.row(row)],
        [LENGTH.local(field << 2 | (scale / 2) as u64)],
    );
    let length = odds.symbol(
        channel,
        rows,
        6 - u32::from(half),
        (digits | 1).ilog2() as usize,
    ) as u32;

    // Small residuals recur, so their first bits are worth predicting.
    let predicted = if length < 8 { length.min(3) } else { 0 };
    let rest = length - predicted;
    let rows = (
        [TOP.row(length as usize % 8)],
        [TOP.local(field << 6 | u64::from(length))],
    );
    let top = odds.symbol(channel, rows, predicted, (digits >> rest) as usize) as u64;
    let magnitude = ((1 << predicted | top) << rest | channel.plain(rest, digits)) << zeros;
    if scale % 2 == 1 {
        (magnitude as i64).wrapping_neg()
    } else {
        magnitude as i64
    }
}
