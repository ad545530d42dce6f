//! The word codec's trained tables. The decoder uses them directly in their stored form.
//!
//! Decoding is safe with any bytes as a model. Before encoding, [`Codebook`](super::Codebook) validates the
//! model.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const OPS: usize = 512;
/// The number of ops that can have a Huffman code. A later op is written as an escape and the op's number.
pub const CODED_OPS: usize = 256;
pub const OP_BITS: u32 = OPS.ilog2();
pub const CONTEXTS: usize = 64;
/// The length of the longest Huffman code, in bits.
pub const CODE_BITS: u32 = 8;
pub const CODES: usize = 1 << CODE_BITS;
pub const COMMON_WORDS: usize = 1024;
/// The most bits in an op's operands. One unaligned 8-byte load always covers this many bits plus the op's
/// code.
pub const MAX_OPERAND_BITS: u32 = 48;
pub const MAGIC: [u8; 8] = *b"words v1";

/// The kinds of op. The first six each produce one word, and are named after that word's reference.
pub mod kind {
    /// The word one stride back.
    pub const STRIDE: u8 = 0;
    pub const ZERO: u8 = 1;
    /// The word one stride back, plus the difference between that word and the word two strides back.
    pub const STEP: u8 = 2;
    /// An earlier word. The argument is its distance in words.
    pub const NEAR: u8 = 3;
    /// As for `NEAR`, and the distance also becomes the new stride.
    pub const RESTRIDE: u8 = 4;
    /// A word from the model's table of common words. The argument is its index.
    pub const COMMON: u8 = 5;
    /// Copies words from one stride back. The residual is the number of words.
    pub const RUN: u8 = 6;
    /// Takes words from the literals. The residual is the number of words.
    pub const LITERALS: u8 = 7;
    /// The residual is the number of another op, whose operands follow.
    pub const ESCAPE: u8 = 8;
}

/// One op of a model. In the token stream, the op's code is followed by its *operands*: `width` bits for the
/// residual, and then the bits for the argument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WordOp {
    /// The residual is `(operands & mask) * scale + bias`.
    pub mask: u64,
    pub scale: u64,
    pub bias: u64,
    /// The argument is `(operands >> width & argument_mask) + base`.
    pub base: u16,
    pub argument_mask: u16,
    pub kind: u8,
    pub width: u8,
    /// The total length of both operands, in bits.
    pub bits: u8,
    /// Selects the table of codes for the token that starts one stride after this op's token.
    pub context: u8,
}

impl WordOp {
    pub const ESCAPE: Self = Self::new(kind::ESCAPE, (0, 0, OP_BITS), (0, 0));

    /// An op that covers `2^width` residuals, starting at `bias` in steps of `2^shift`. It covers
    /// `2^argument_bits` arguments, starting at `base`.
    pub const fn new(
        kind: u8,
        (bias, shift, width): (u64, u32, u32),
        (base, argument_bits): (u16, u32),
    ) -> Self {
        Self {
            mask: (1 << width) - 1,
            scale: 1 << shift,
            bias,
            base,
            argument_mask: (1 << argument_bits) - 1,
            kind,
            width: width as u8,
            bits: (width + argument_bits) as u8,
            context: 0,
        }
    }

    #[inline(always)]
    pub fn residual(&self, operands: u64) -> u64 {
        (operands & self.mask)
            .wrapping_mul(self.scale)
            .wrapping_add(self.bias)
    }

    #[inline(always)]
    pub fn argument(&self, operands: u64) -> usize {
        usize::from(operands.wrapping_shr(self.width.into()) as u16 & self.argument_mask)
            + usize::from(self.base)
    }

    /// True if the fields are consistent, and the ranges of residuals and arguments are aligned. The encoder
    /// relies on the alignment: it extracts operands with only a shift and a mask.
    pub fn is_sound(&self) -> bool {
        let (width, argument_bits) = (u32::from(self.width), self.argument_mask.count_ones());
        let residuals = (self.bias, self.scale.trailing_zeros(), width);
        width + argument_bits <= MAX_OPERAND_BITS
            && argument_bits < u16::BITS
            && self.scale.trailing_zeros() + width < u64::BITS
            && self.bias & (self.mask.wrapping_mul(self.scale) | (self.scale - 1)) == 0
            && self.base & self.argument_mask == 0
            && *self
                == Self {
                    context: self.context,
                    ..Self::new(self.kind, residuals, (self.base, argument_bits))
                }
    }

    /// True if this op can encode every token that `other` can.
    pub fn covers(&self, other: &Self) -> bool {
        let residuals = |op: &Self| {
            let first = i128::from(op.bias as i64);
            (first, first + i128::from(op.mask) * i128::from(op.scale))
        };
        let arguments = |op: &Self| {
            (
                u32::from(op.base),
                u32::from(op.base) + u32::from(op.argument_mask),
            )
        };
        let is_multiple = |number: u64| number & (self.scale - 1) == 0;
        self.kind == other.kind
            && arguments(self).0 <= arguments(other).0
            && arguments(other).1 <= arguments(self).1
            && residuals(self).0 <= residuals(other).0
            && residuals(other).1 <= residuals(self).1
            && is_multiple(other.bias.wrapping_sub(self.bias))
            && (other.mask == 0 || is_multiple(other.scale))
    }
}

/// An entry of a Huffman decoding table.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DecodeEntry {
    pub op: u8,
    /// The length of the op's code, in bits.
    pub length: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WordModel {
    pub(super) magic: [u8; 8],
    pub(super) ops: [WordOp; OPS],
    /// The Huffman decoding tables, indexed by context and then by the next [`CODE_BITS`] bits of input.
    pub(super) tables: [[DecodeEntry; CODES]; CONTEXTS],
    pub(super) common: [u64; COMMON_WORDS],
    /// The typical length of each op's code, in bits. The encoder uses it to pick the cheapest op.
    pub(super) costs: [u8; OPS],
}

impl WordModel {
    /// Splits `bytes` into the model at their start and the rest. The model is `None` if there is none, or if
    /// `bytes` is not 8-byte aligned.
    pub fn split_from(bytes: &[u8]) -> (Option<&Self>, &[u8]) {
        match Self::ref_from_prefix(bytes) {
            Ok((model, rest)) if model.magic == MAGIC => (Some(model), rest),
            _ => (None, bytes),
        }
    }
}
