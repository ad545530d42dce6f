//! Pointer delta. Heaps are full of pointers that advance in steps, which no match finder sees.
//! A pointer-like word's low 12 bits become the difference from the last word with the same
//! upper bits. The upper bits stay, so the way back sees the same words as pointers.

use super::Page;

const LOW: u64 = 0xfff;

fn scatter(value: u64, bits: u32) -> usize {
    (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

/// Rewrites each pointer-like word. `step` takes it and the low bits that precede it, and gives
/// the word to store and the true pointer.
#[inline]
fn rewrite(page: &mut Page, mut step: impl FnMut(u64, u64) -> (u64, u64)) {
    let mut recent = [0_u64; 256];
    for bytes in page.as_chunks_mut::<8>().0 {
        let word = u64::from_le_bytes(*bytes);
        if (1 << 20..1 << 48).contains(&word) {
            let last = &mut recent[scatter(word >> 12, 8)];
            let base = if *last >> 12 == word >> 12 {
                *last & LOW
            } else {
                0
            };
            let stored;
            (stored, *last) = step(word, base);
            *bytes = stored.to_le_bytes();
        }
    }
}

/// Applies the delta if it leaves clearly fewer different pointers, and says whether it did.
pub fn apply_if_useful(page: &mut Page) -> bool {
    let mut seen = [[0_u64; 128]; 2];
    let mut changed = *page;
    rewrite(&mut changed, |word, base| {
        let stored = word & !LOW | word.wrapping_sub(base) & LOW;
        for (seen, value) in seen.iter_mut().zip([word, stored]) {
            let bit = scatter(value, 13);
            seen[bit / 64] |= 1 << (bit % 64);
        }
        (stored, word)
    });
    let [before, after] = seen.map(|bits| bits.iter().map(|word| word.count_ones()).sum::<u32>());
    let useful = after * 10 < before * 9;
    if useful {
        *page = changed;
    }
    useful
}

pub fn undo(page: &mut Page) {
    rewrite(page, |word, base| {
        let pointer = word & !LOW | (word + base) & LOW;
        (pointer, pointer)
    });
}
