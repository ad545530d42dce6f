//! Undoes the pointer delta filter, which objects of format 1 may use.
//!
//! The filter applies to words that look like pointers. It stores their low 12 bits as the difference from
//! the previous word that has the same upper bits.

use super::page::Page;
use super::page_words::hash_to_bits;

const LOW: u64 = 0xfff;

pub fn undo(page: &mut Page) {
    let mut recent = [0_u64; 256];
    for bytes in page.as_chunks_mut::<8>().0 {
        let word = u64::from_le_bytes(*bytes);
        if (1 << 20..1 << 48).contains(&word) {
            let last = &mut recent[hash_to_bits(word >> 12, 8)];
            let base = if *last >> 12 == word >> 12 {
                *last & LOW
            } else {
                0
            };
            *last = word & !LOW | (word + base) & LOW;
            *bytes = last.to_le_bytes();
        }
    }
}
