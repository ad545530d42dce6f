//! Compresses pages into objects, and back. An *object* is one compressed page, or a *cluster* of up to 8
//! pages, after a header that names the codec.
//!
//! Writes use a fast codec: [`stride`] for pages of pointers and numbers, and [`lz4`] for other pages.
//! Recompression uses the [`word`] codec, and [`zstd`] for the data that the word codec cannot predict.

mod decoder;
mod delta;
pub mod dictionary;
mod encoder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod lz4;
mod object;
mod stride;
#[cfg(test)]
mod tests;
mod word;
pub mod zstd;

pub use self::decoder::Decoder;
pub use self::encoder::{ClusterEncoder, EncodeMethod, PageEncoder, SharedCompressor};
pub use self::object::{CLUSTER, Codec, MAX_HEADER, MAX_OBJECT, MAX_SINGLE, Object};

/// The size of a page in bytes. Data is compressed, and written atomically, in units of a page.
pub const PAGE: usize = 4096;
pub type Page = [u8; PAGE];
/// The number of 8-byte words in a page.
const WORDS: usize = PAGE / 8;

/// The output buffer of a fast codec. No page encodes to twice its length. So the encoders can take offsets
/// modulo `2 * PAGE`, which lets the compiler drop the bounds checks.
type Output = [u8; 2 * PAGE + 32];

/// The error for an object that does not decode to the data that was written.
#[derive(Debug)]
pub struct Damaged;

/// The checksum of a page, as stored in object headers.
pub fn check(page: &Page) -> u32 {
    xxhash_rust::xxh3::xxh3_64(page) as u32
}

/// If the page is one 4-byte pattern repeated, returns that pattern.
pub fn pattern(page: &Page) -> Option<u32> {
    let first = *page.first_chunk()?;
    (page[4..8] == first && page[..PAGE - 8] == page[8..]).then(|| u32::from_le_bytes(first))
}

pub fn fill(page: &mut Page, pattern: u32) {
    page.as_chunks_mut().0.fill(pattern.to_le_bytes());
}

/// Reads the 8-byte word at `index`. The index wraps around, so that the hot loops need no bounds checks.
#[inline(always)]
fn word(page: &Page, index: usize) -> u64 {
    u64::from_le_bytes(page.as_chunks().0[index % WORDS])
}

#[inline(always)]
fn put_word(page: &mut Page, index: usize, value: u64) {
    page.as_chunks_mut().0[index % WORDS] = value.to_le_bytes();
}

/// Hashes `value` to a number of `bits` bits.
#[inline(always)]
fn hash_to_bits(value: u64, bits: u32) -> usize {
    (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

/// True if at least `percent` of the sampled words have a zero top byte. Pointers and small numbers have one,
/// and text does not.
fn has_plain_words(page: &Page, percent: usize) -> bool {
    // Sampling every seventh word reaches every field of heap objects of the usual sizes.
    let sampled = (0..WORDS).step_by(7);
    let plain = sampled
        .clone()
        .filter(|&index| word(page, index) >> 56 == 0);
    plain.count() * 100 >= sampled.len() * percent
}
