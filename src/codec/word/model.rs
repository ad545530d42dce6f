//! The trained tables, as the decoder uses them and as they are stored. Any bytes are a model that
//! is safe to decode with; [`Codebook`](super::Codebook) checks one before it encodes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const OPS: usize = 512;
/// Only the first ops can have codes. The others are reached through an escape.
pub const CODED_OPS: usize = 256;
pub const OP_BITS: u32 = OPS.ilog2();
pub const CONTEXTS: usize = 64;
/// The longest code.
pub const CODE_BITS: u32 = 8;
pub const CODES: usize = 1 << CODE_BITS;
pub const COMMON_WORDS: usize = 1024;
/// With its code, that is what one unaligned load is sure to give.
pub const MAX_OPERAND_BITS: u32 = 48;
pub const MAGIC: [u8; 8] = *b"words v1";

/// What an op does. All but the last three make one word, and name its reference.
pub mod kind {
    /// The word one stride back.
    pub const STRIDE: u8 = 0;
    pub const ZERO: u8 = 1;
    /// The word one stride back, plus its difference from the one a stride before it.
    pub const STEP: u8 = 2;
    /// The word as far back as the argument says.
    pub const NEAR: u8 = 3;
    /// The same, and the argument becomes the stride.
    pub const RESTRIDE: u8 = 4;
    /// The common word with the argument's number.
    pub const COMMON: u8 = 5;
    /// As many words as the residual says, each equal to the word one stride back.
    pub const RUN: u8 = 6;
    /// As many literals as the residual says.
    pub const LITERALS: u8 = 7;
    /// The residual is the number of another op, whose operands follow.
    pub const ESCAPE: u8 = 8;
}

/// After an op's code come its *operands*: `width` bits for the residual, then the argument's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Op {
    /// The residual is `(operands & mask) * scale + bias`.
    pub mask: u64,
    pub scale: u64,
    pub bias: u64,
    /// The argument is `(operands >> width & argument_mask) + base`.
    pub base: u16,
    pub argument_mask: u16,
    pub kind: u8,
    pub width: u8,
    /// The length of both operands.
    pub bits: u8,
    /// The context of the token that starts one stride later.
    pub context: u8,
}

impl Op {
    pub const ESCAPE: Self = Self::new(kind::ESCAPE, (0, 0, OP_BITS), (0, 0));

    /// An op for `2^width` residuals from `bias` in steps of `2^shift`, and for
    /// `2^argument_bits` arguments from `base`.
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

    /// Whether its fields agree, and each range is aligned, so that an operand is a field of bits.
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

    /// Whether it can stand for every token that `other` can.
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

/// What some bits decode to.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub op: u8,
    /// How many of the bits are its code.
    pub length: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Model {
    pub(super) magic: [u8; 8],
    pub(super) ops: [Op; OPS],
    /// By context, and by the next bits.
    pub(super) tables: [[Entry; CODES]; CONTEXTS],
    pub(super) common: [u64; COMMON_WORDS],
    /// The usual length of each op's code, for the encoder to choose by.
    pub(super) costs: [u8; OPS],
}

impl Model {
    /// The model that `bytes` start with, if they do, and the rest. They must be aligned.
    pub fn split_from(bytes: &[u8]) -> (Option<&Self>, &[u8]) {
        match Self::ref_from_prefix(bytes) {
            Ok((model, rest)) if model.magic == MAGIC => (Some(model), rest),
            _ => (None, bytes),
        }
    }
}
