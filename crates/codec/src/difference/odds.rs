//! Estimates the probability of each decision, and learns from its outcome.
//!
//! A decision has a few *contexts*, each of which selects a *weight*. The weights add up to the logarithm of
//! the odds, in 1/512 of a bit. Afterwards each weight moves in proportion to the error. This is logistic
//! regression, which needs far smaller tables than one probability for each combination of contexts.
//!
//! *Trained* weights start each page from [`PRIORS`]. *Local* weights start from 0 and are selected by a
//! hash, so they learn what is peculiar to the page.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::priors::PRIORS;
use super::range::Channel;
use crate::page_words::hash_to_bits;

pub const TRAINED: usize = 4096;
const LOCAL_BITS: u32 = 11;
const LOCAL: usize = 1 << LOCAL_BITS;
/// How far a weight moves after the largest possible error. A page is short, so learning must be quick.
const TRAINED_RATE: i32 = 240;
const LOCAL_RATE: i32 = 320;
/// A weight's value for a prior of 1.
pub const PRIOR_UNIT: i16 = 64;

/// The probability in 65536 for each logarithm of the odds from -16 to 16 bits, in steps of 1/16.
static CHANCES: [u16; 512] = {
    /// 2^(-1/16), times 2^32.
    const STEP: u64 = 4_112_874_773;
    let (mut chances, mut against, mut index) = ([1; 512], (1 << 32) - 1, 0);
    while index < 256 {
        let chance = (1 << 48) / ((1 << 32) + against);
        let chance = if chance > 65520 { 65520 } else { chance };
        chances[256 + index] = chance as u16;
        chances[255 - index] = (65536 - chance) as u16;
        against = (against * STEP) >> 32;
        index += 1;
    }
    chances
};

/// A table of trained weights, with one row for each value of a context.
#[derive(Clone, Copy)]
pub struct Table {
    start: usize,
    rows: usize,
    width: usize,
}

impl Table {
    pub const NONE: Self = Self {
        start: 0,
        rows: 0,
        width: 0,
    };

    /// The table that follows this one.
    pub const fn then(self, rows: usize, width: usize) -> Self {
        let start = self.start + self.rows * self.width;
        assert!(start + rows * width <= TRAINED);
        Self { start, rows, width }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> usize {
        debug_assert!(row < self.rows);
        self.start + row * self.width
    }

    /// The start of the local weights for `context`. Rows may overlap, which only costs a little density.
    #[inline(always)]
    pub fn local(self, context: u64) -> usize {
        hash_to_bits(context << 12 | self.start as u64, LOCAL_BITS)
    }
}

/// The starts of a decision's rows of trained weights, and of local weights.
pub type Rows<const T: usize, const L: usize> = ([usize; T], [usize; L]);

#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Odds {
    pub trained: [i16; TRAINED],
    local: [i16; LOCAL],
}

impl Odds {
    pub fn reset(&mut self, start: &[i16; TRAINED]) {
        self.trained = *start;
        self.local.fill(0);
    }

    /// Codes one decision, with the weights at `column` of each row.
    #[inline(always)]
    pub fn decide<const T: usize, const L: usize>(
        &mut self,
        channel: &mut impl Channel,
        (trained, local): Rows<T, L>,
        column: usize,
        value: bool,
    ) -> bool {
        let mut sum = 0;
        each!(index < T => sum += i32::from(self.trained[(trained[index] + column) % TRAINED]));
        each!(index < L => sum += i32::from(self.local[(local[index] + column) % LOCAL]));
        let chance = CHANCES[((sum >> 5).clamp(-256, 255) + 256) as usize];
        let value = channel.decision(chance, value);
        let error = (i32::from(value) << 16) - i32::from(chance);
        let step = ((error * TRAINED_RATE + (1 << 15)) >> 16) as i16;
        each!(index < T => {
            let weight = &mut self.trained[(trained[index] + column) % TRAINED];
            *weight = weight.wrapping_add(step);
        });
        let step = ((error * LOCAL_RATE + (1 << 15)) >> 16) as i16;
        each!(index < L => {
            let weight = &mut self.local[(local[index] + column) % LOCAL];
            *weight = weight.wrapping_add(step);
        });
        value
    }

    /// Codes a number of `bits` bits, highest first. A bit's column is a 1 followed by the bits before it.
    #[inline(always)]
    pub fn symbol<const T: usize, const L: usize>(
        &mut self,
        channel: &mut impl Channel,
        rows: Rows<T, L>,
        bits: u32,
        value: usize,
    ) -> usize {
        let mut node = 1;
        for bit in (0..bits).rev() {
            node = 2 * node + usize::from(self.decide(channel, rows, node, value >> bit & 1 == 1));
        }
        node - (1 << bits)
    }
}

/// The trained weights at the start of every page.
pub static START: [i16; TRAINED] = {
    let (mut weights, mut index) = ([0; TRAINED], 0);
    while index < TRAINED {
        weights[index] = PRIORS[index] as i16 * PRIOR_UNIT;
        index += 1;
    }
    weights
};
