//! An lz4 encoder for one page. Knowing the length, and keeping its table from page to page, it
//! takes about half the instructions of a general one. It writes the standard block format.

use super::{Output, PAGE, Page};

const HASH_BITS: u32 = 12;
const SHORTEST_MATCH: usize = 4;
/// The format wants no match to start in a block's last 12 bytes, nor to cover its last 5. A little
/// more lets every load be of whole words.
const LAST_START: usize = PAGE - 16;
const LAST_END: usize = PAGE - 8;
/// The search's step grows by a byte for each so many places without a match.
const BEFORE_SKIPPING: usize = 32;

/// Where each hash was last seen. An entry from another page is a candidate that fails.
pub type Table = [u16; 1 << HASH_BITS];

/// Of five bytes, since matches of four save almost nothing and take as long as any.
#[inline(always)]
fn hash(bytes: u64) -> usize {
    (bytes.wrapping_mul(0x9e37_79b9_7f4a_7c15 << 24) >> (64 - HASH_BITS)) as usize
}

/// Writes the rest of a length that did not fit its four bits.
fn extend(out: &mut Output, mut at: usize, length: usize) -> usize {
    let mut rest = length - 15;
    while rest >= 255 {
        (out[at], at, rest) = (255, at + 1, rest - 255);
    }
    out[at] = rest as u8;
    at + 1
}

/// Writes a token with its literals, and returns where they end.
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

/// Returns the length.
pub fn encode(page: &Page, table: &mut Table, out: &mut Output) -> usize {
    let load =
        |at: usize| u64::from_le_bytes(page[at..].first_chunk().copied().unwrap_or_default());
    let (mut at, mut anchor, mut length) = (0, 0, 0);
    'page: loop {
        // Notes a place, and gives an earlier one that starts alike, with the bits that differ.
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
        let skips_from = (anchor + BEFORE_SKIPPING).min(LAST_START);
        let (earlier, mut differing) = 'search: {
            while at < skips_from {
                match look_up(at) {
                    Some(found) => break 'search found,
                    None => at += 1,
                }
            }
            let mut step = 2 * BEFORE_SKIPPING;
            while at < LAST_START {
                match look_up(at) {
                    Some(found) => break 'search found,
                    None => (at, step) = (at + step / BEFORE_SKIPPING, step + 1),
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
