//! Objects: one page or a cluster of them, compressed, behind a header that says how.
//!
//! Writes use a fast codec: [`stride`] for pages of words, and [`lz4`] for others. Recompression
//! uses the [`word`] codec, and [`zstd`] for what that leaves.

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
pub use self::encoder::{ClusterEncoder, Method, PageEncoder, SharedCompressor};
#[cfg(test)]
pub use self::object::Codec;
pub use self::object::{CLUSTER, MAX_HEADER, MAX_OBJECT, MAX_SINGLE, Object};

/// The unit of compression and of atomicity.
pub const PAGE: usize = 4096;
pub type Page = [u8; PAGE];
const WORDS: usize = PAGE / 8;

/// Where a fast codec writes. No page takes twice its length, so offsets that wrap there spare the
/// bounds checks.
type Output = [u8; 2 * PAGE + 32];

/// An object that does not decode to what was written.
#[derive(Debug)]
pub struct Damaged;

pub fn check(page: &Page) -> u32 {
    xxhash_rust::xxh3::xxh3_64(page) as u32
}

/// The four bytes that a page repeats, if it does.
pub fn pattern(page: &Page) -> Option<u32> {
    let first = *page.first_chunk()?;
    (page[4..8] == first && page[..PAGE - 8] == page[8..]).then(|| u32::from_le_bytes(first))
}

pub fn fill(page: &mut Page, pattern: u32) {
    page.as_chunks_mut().0.fill(pattern.to_le_bytes());
}

/// Word `index` of a page. Indices wrap, which spares the hot loops their bounds checks.
#[inline(always)]
fn word(page: &Page, index: usize) -> u64 {
    u64::from_le_bytes(page.as_chunks().0[index % WORDS])
}

#[inline(always)]
fn put_word(page: &mut Page, index: usize, value: u64) {
    page.as_chunks_mut().0[index % WORDS] = value.to_le_bytes();
}

/// A hash of so many `bits`.
#[inline(always)]
fn scatter(value: u64, bits: u32) -> usize {
    (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

/// Whether about `percent` of a page's words have a zero top byte, as pointers and small numbers
/// have and text has not.
fn has_plain_words(page: &Page, percent: usize) -> bool {
    // A step of seven meets every field of objects of the usual sizes.
    let sampled = (0..WORDS).step_by(7);
    let plain = sampled
        .clone()
        .filter(|&index| word(page, index) >> 56 == 0);
    plain.count() * 100 >= sampled.len() * percent
}
