//! An lz4 encoder for one page, which writes the standard block format.
//!
//! It runs about half as many instructions as a general encoder, because the input has a fixed length and the
//! hash table is not cleared between pages.

use super::object::Output;
use super::page::{PAGE, Page};

const HASH_BITS: u32 = 12;
const SHORTEST_MATCH: usize = 4;
/// The offset in the page at which the search for matches stops. The lz4 format forbids a match that starts
/// in a block's last 12 bytes, or covers any of its last 5. This limit and `LAST_END` leave a little more
/// room, so that every load can be 8 bytes wide.
const LAST_START: usize = PAGE - 16;
const LAST_END: usize = PAGE - 8;
/// After each this many positions without a match, the search advances in steps of one byte more.
const MISSES_PER_STEP_INCREASE: usize = 32;

/// For each hash, the offset at which it was last seen. Entries left over from an earlier page are harmless,
/// because the bytes of every candidate are compared.
pub type MatchTable = [u16; 1 << HASH_BITS];

/// Hashes the low five bytes. A match of only four bytes saves almost nothing, and takes as long to encode as
/// a longer one.
#[inline(always)]
fn hash(bytes: u64) -> usize {
    (bytes.wrapping_mul(0x9e37_79b9_7f4a_7c15 << 24) >> (64 - HASH_BITS)) as usize
}

/// Writes the extra bytes for a length of 15 or more, which does not fit in the token's four bits. Returns
/// the offset after those bytes.
fn extend(out: &mut Output, mut at: usize, length: usize) -> usize {
    let mut rest = length - 15;
    while rest >= 255 {
        (out[at], at, rest) = (255, at + 1, rest - 255);
    }
    out[at] = rest as u8;
    at + 1
}

/// Writes a token and its literals at offset `at`. Returns the offset after the literals.
fn put_literals(out: &mut Output, at: usize, literals: &[u8], low_bits: usize) -> usize {
    out[at] = (literals.len().min(15) << 4 | low_bits) as u8;
    let start = if literals.len() < 15 {
        at + 1
    } else {
        extend(out, at + 1, literals.len())
    };
    out[start..][..literals.len()].copy_from_slice(literals);
    start + literals.len()
}

/// Compresses `page` into `out`, and returns the compressed length in bytes.
pub fn encode(page: &Page, table: &mut MatchTable, out: &mut Output) -> usize {
    let load =
        |at: usize| u64::from_le_bytes(page[at..].first_chunk().copied().unwrap_or_default());
    let (mut at, mut anchor, mut length) = (0, 0, 0);
    'page: loop {
        // Records offset `at` in the table. If an earlier offset starts with the same four bytes, returns
        // that offset and the XOR of the 8 bytes at the two offsets.
        let mut look_up = |at: usize| {
            let bytes = load(at);
            let earlier = usize::from(std::mem::replace(&mut table[hash(bytes)], at as u16));
            let differing = if earlier < at {
                bytes ^ load(earlier)
            } else {
                1
            };
            (differing as u32 == 0).then_some((earlier, differing))
        };
        let skips_from = (anchor + MISSES_PER_STEP_INCREASE).min(LAST_START);
        let (earlier, mut differing) = 'search: {
            while at < skips_from {
                match look_up(at) {
                    Some(found) => break 'search found,
                    None => at += 1,
                }
            }
            let mut step = 2 * MISSES_PER_STEP_INCREASE;
            while at < LAST_START {
                match look_up(at) {
                    Some(found) => break 'search found,
                    None => (at, step) = (at + step / MISSES_PER_STEP_INCREASE, step + 1),
                }
            }
            break 'page;
        };
        let (distance, mut end) = (at - earlier, at);
        while differing == 0 && end < LAST_START {
            end += 8;
            differing = load(end) ^ load(end - distance);
        }
        end = (end + differing.trailing_zeros() as usize / 8).min(LAST_END);

        let (literals, extra) = (at - anchor, end - at - SHORTEST_MATCH);
        length %= 2 * PAGE;
        length = match page.get(anchor..anchor + 16) {
            Some(bytes) if literals < 15 => {
                out[length] = (literals << 4 | extra.min(15)) as u8;
                out[length + 1..length + 17].copy_from_slice(bytes);
                length + 1 + literals
            }
            _ => put_literals(out, length, &page[anchor..at], extra.min(15)) % (2 * PAGE),
        };
        out[length..length + 2].copy_from_slice(&(distance as u16).to_le_bytes());
        length += 2;
        if extra >= 15 {
            length = extend(out, length, extra);
        }
        (at, anchor) = (end, end);
    }
    put_literals(out, length, &page[anchor..], 0)
}
