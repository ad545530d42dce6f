//! What both directions know before each word, and the guesses that follow from it.

use std::hint::select_unpredictable as select;

use zerocopy::{FromBytes, FromZeros, IntoBytes, KnownLayout};

use crate::page::{PAGE, Page};
use crate::page_words::{WORDS, hash_to_bits, word};

pub const GUESSES: usize = 8;
/// The number of the guess that reads at the copy cursor.
pub const COPY_GUESS: usize = 2;
pub const BASES: usize = 8;
/// The number of places in the history, which are bytes.
pub const PLACES: usize = 2 * PAGE;

/// True for a word in the range of user addresses that randomisation moves.
#[inline(always)]
pub fn is_pointer(word: u64) -> bool {
    (word >> 40).wrapping_sub(1) < 0xff
}

/// 0 for zero, 1 for a number below 2^16, 2 for a pointer, and 3 for anything else.
#[inline(always)]
pub fn kind(word: u64) -> usize {
    usize::from(word != 0) + 2 * usize::from(word >> 16 != 0) - usize::from(is_pointer(word))
}

/// The word without the bits that address randomisation changes.
#[inline(always)]
pub fn canonical(word: u64) -> u64 {
    select(is_pointer(word), word & 0xfff | 1 << 40, word)
}

/// A small map that forgets an entry when another key has the same hash.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(transparent)]
struct Cache<const N: usize>([[u64; 2]; N]);

impl<const N: usize> Cache<N> {
    #[inline(always)]
    fn get_or(&self, key: u64, default: u64) -> u64 {
        let [held, value] = self.0[hash_to_bits(key, N.ilog2())];
        select(held == key, value, default)
    }

    #[inline(always)]
    fn put(&mut self, key: u64, value: u64) {
        self.0[hash_to_bits(key, N.ilog2())] = [key, value];
    }
}

#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct History {
    /// The reference, then the page so far, then zeros. The spare word lets a read start at any place.
    pub bytes: [u8; PLACES + 8],
    /// The place of the reference's word that lines up with the next word.
    pub aligned: usize,
    /// The place from which the page may be repeating earlier bytes.
    pub copy: usize,
    /// The distance to the same field of the previous object, in bytes.
    stride: usize,
    /// The last half of a word that could be a compressed pointer.
    large_half: usize,
    /// What words of the reference turned into.
    became: Cache<128>,
    /// How far the pointers of each region have moved, and the same for halves of other words.
    shifts: Cache<64>,
    /// The last move of a pointer by whole pages, and by any distance.
    last_shift: u64,
    last_move: u64,
    /// How far the last pointer that differed from the copy cursor's was from it.
    copy_shift: u64,
    /// The last pointers into two different regions, the later first.
    pointers: [u64; 2],
    /// The last place of a word, by a hash of its canonical form.
    seen: [u16; 1024],
}

impl History {
    /// `alignment` and `stride` count words.
    pub fn reset(&mut self, reference: &Page, alignment: usize, stride: usize) {
        self.zero();
        self.bytes[..PAGE].copy_from_slice(reference);
        (self.aligned, self.copy, self.stride) = (8 * alignment, 8 * alignment, 8 * stride);
        for index in 0..WORDS {
            self.seen[Self::slot(word(reference, index))] = 8 * index as u16;
        }
    }

    #[inline(always)]
    fn slot(word: u64) -> usize {
        hash_to_bits(canonical(word), 10)
    }

    /// The place of a word that may be like `word`.
    #[inline(always)]
    pub fn last_place(&self, word: u64) -> usize {
        usize::from(self.seen[Self::slot(word)])
    }

    #[inline(always)]
    pub fn at(&self, place: usize) -> u64 {
        let bytes = self.bytes[place % PLACES..].first_chunk();
        u64::from_le_bytes(*bytes.expect("there is a spare word"))
    }

    /// What a word of the reference probably is in this page.
    #[inline(always)]
    pub fn translate(&self, old: u64) -> u64 {
        let shift = select(
            is_pointer(old),
            self.shifts.get_or(region(old), self.last_shift),
            0,
        );
        self.became.get_or(old, old.wrapping_add(shift))
    }

    /// The word at `place`, translated if it is in the reference.
    #[inline(always)]
    pub fn copied(&self, place: usize) -> u64 {
        let old = self.at(place);
        if place < PAGE {
            self.translate(old)
        } else {
            old
        }
    }

    #[inline(always)]
    fn shifted_half(&self, old: u32) -> u32 {
        old.wrapping_add(self.shifts.get_or(half_region(old), 0) as u32)
    }

    /// The word one stride before `place`.
    #[inline(always)]
    pub fn back(&self, place: usize) -> u64 {
        self.at(place - self.stride)
    }

    /// The guesses for the word at `place`, likeliest first. The caller already has three of them.
    #[inline(always)]
    pub fn guesses(&self, place: usize, first: u64, copied: u64, back: u64) -> [u64; GUESSES] {
        let old = self.at(self.aligned);
        let change = old.wrapping_sub(self.at(self.aligned.wrapping_sub(self.stride) % PAGE));
        let other = if is_pointer(old) {
            old.wrapping_add(self.last_move)
        } else {
            u64::from(self.shifted_half((old >> 32) as u32)) << 32
                | u64::from(self.shifted_half(old as u32))
        };
        [
            first,
            back,
            copied,
            back.wrapping_add(change),
            back.wrapping_mul(2)
                .wrapping_sub(self.back(place - self.stride)),
            0,
            other,
            self.at(self.copy).wrapping_add(self.copy_shift),
        ]
    }

    /// The values that the word at `place` may be near to.
    #[inline(always)]
    pub fn bases(&self, place: usize, guesses: &[u64; GUESSES]) -> [u64; BASES] {
        let [first, back, copied, changed, ..] = *guesses;
        [
            first,
            0,
            back,
            self.pointers[0],
            self.pointers[1],
            copied,
            changed,
            self.at(place - 8),
        ]
    }

    /// The values that half number `half` of a word may be near to. `before` is the half before it.
    #[inline(always)]
    pub fn half_bases(&self, guesses: &[u64; GUESSES], half: usize, before: u32) -> [u32; BASES] {
        let of = |guess: usize| (guesses[guess] >> (32 * half)) as u32;
        [
            of(0),
            0,
            of(1),
            of(6),
            of(4),
            of(2),
            self.large_half as u32,
            before,
        ]
    }

    /// Appends a word that the first guess got right, which teaches nothing new.
    #[inline(always)]
    pub fn push(&mut self, place: usize, word: u64) {
        self.bytes[place % PLACES..][..8].copy_from_slice(&word.to_le_bytes());
        self.aligned = (self.aligned + 8) % PAGE;
        self.copy = (self.copy + 8) % PLACES;
    }

    /// Learns from a word that the first guess got wrong. `push` must follow.
    #[inline(always)]
    pub fn learn(&mut self, place: usize, word: u64, follows_copy: bool) {
        let old = self.at(self.aligned);
        if old >> 16 != 0 && kind(old) == kind(word) {
            self.became.put(old, word);
        }
        if is_pointer(word) {
            if is_pointer(old) {
                self.last_move = word.wrapping_sub(old);
                // Randomisation moves whole pages. Any other move may be just one object's.
                if self.last_move.is_multiple_of(PAGE as u64) {
                    self.last_shift = self.last_move;
                    self.shifts.put(region(old), self.last_shift);
                }
            }
            let source = self.at(self.copy);
            if is_pointer(source) && source != word {
                self.copy_shift = word.wrapping_sub(source);
            }
            let moved = (word ^ self.pointers[0]) >> 20 != 0;
            self.pointers = [word, select(moved, self.pointers[0], self.pointers[1])];
        } else {
            each!(half < 2 => {
                let (old, new) = ((old >> (32 * half)) as u32, (word >> (32 * half)) as u32);
                if old >> 16 != 0 && new >> 16 != 0 {
                    self.shifts.put(half_region(old), u64::from(new.wrapping_sub(old)));
                    self.large_half = new as usize;
                }
            });
        }
        let earlier = self.last_place(word);
        if !follows_copy && word != 0 && self.at(earlier) == word {
            self.copy = earlier;
        }
        self.seen[Self::slot(word)] = place as u16;
    }
}

#[inline(always)]
fn region(pointer: u64) -> u64 {
    pointer >> 20
}

/// The top bit keeps these keys apart from those of pointers.
#[inline(always)]
fn half_region(half: u32) -> u64 {
    u64::from(half >> 16) | 1 << 63
}
