//! Reads, writes and hashes the 8-byte words of a page, for the codecs that work word by word.

use super::page::{PAGE, Page};

/// The number of 8-byte words in a page.
pub const WORDS: usize = PAGE / 8;

/// Reads the 8-byte word at `index`. The index wraps around, so that the hot loops need no bounds checks.
#[inline(always)]
pub fn word(page: &Page, index: usize) -> u64 {
    u64::from_le_bytes(page.as_chunks().0[index % WORDS])
}

#[inline(always)]
pub fn put_word(page: &mut Page, index: usize, value: u64) {
    page.as_chunks_mut().0[index % WORDS] = value.to_le_bytes();
}

/// Hashes `value` to a number of `bits` bits.
#[inline(always)]
pub fn hash_to_bits(value: u64, bits: u32) -> usize {
    (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

/// True if at least `percent` of the sampled words have a zero top byte. Pointers and small numbers have one,
/// and text does not.
pub fn has_plain_words(page: &Page, percent: usize) -> bool {
    // Sampling every seventh word reaches every field of heap objects of the usual sizes.
    let sampled = (0..WORDS).step_by(7);
    let plain = sampled
        .clone()
        .filter(|&index| word(page, index) >> 56 == 0);
    plain.count() * 100 >= sampled.len() * percent
}
