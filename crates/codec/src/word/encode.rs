//! The word codec's encoder, and the lookup tables that it builds from a model.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::classes::{self, RANGES, SHAPES, SOURCES};
use super::model::{CODE_BITS, CODED_OPS, CODES, CONTEXTS, OP_BITS, OPS, WordModel, WordOp, kind};
use super::parse::{OpChoice, Parser, Sink, Token};
use super::tokens::Tokens;
use crate::object::Part;
use crate::page::{PAGE, Page};
use crate::page_words::{WORDS, put_word};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Code {
    bits: u8,
    /// The code's length in bits, or 0 if the op has no code in this context.
    length: u8,
}

/// The fields of a [`WordOp`] that the encoder needs.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct OpFields {
    mask: u64,
    argument_mask: u32,
    shift: u8,
    width: u8,
    bits: u8,
    context: u8,
}

/// A model, prepared for encoding.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Codebook {
    parser: Parser,
    ops: [OpFields; OPS],
    codes: [[Code; CONTEXTS]; CODED_OPS],
    escapes: [Code; CONTEXTS],
}

impl Codebook {
    /// Builds the tables from `model`. Returns false if the model is damaged so that an encoded page might
    /// not decode.
    pub fn load(&mut self, model: &WordModel) -> bool {
        self.codes.as_flattened_mut().fill(Code::default());
        self.escapes.fill(Code::default());
        for (context, table) in model.tables.iter().enumerate() {
            for (bits, &entry) in table.iter().enumerate() {
                let is_code = (1..=CODE_BITS).contains(&entry.length.into())
                    && bits >> entry.length == 0
                    && (bits..CODES)
                        .step_by(1 << entry.length)
                        .all(|other| table[other] == entry);
                let (code, op) = (
                    Code {
                        bits: bits as u8,
                        length: entry.length,
                    },
                    usize::from(entry.op),
                );
                if is_code
                    && (WordOp {
                        context: 0,
                        ..model.ops[op]
                    }) == WordOp::ESCAPE
                {
                    self.escapes[context] = code;
                } else if is_code {
                    self.codes[op][context] = code;
                }
            }
        }
        self.ops = model.ops.map(|op| OpFields {
            mask: op.mask,
            argument_mask: op.argument_mask.into(),
            shift: op.scale.trailing_zeros() as u8,
            width: op.width,
            bits: op.bits,
            context: op.context % CONTEXTS as u8,
        });
        self.escapes.iter().all(|code| code.length > 0) && self.parser.load(model)
    }
}

impl Parser {
    /// Builds the tables of the cheapest ops from `model`. Returns false if an op is invalid, or if some
    /// length of a run or of literals has no op.
    pub(super) fn load(&mut self, model: &WordModel) -> bool {
        let ops = &model.ops;
        if !ops.iter().all(WordOp::is_sound) {
            return false;
        }
        let choice = |number: usize| {
            OpChoice::new(
                number,
                u32::from(model.costs[number]) + u32::from(ops[number].bits),
            )
        };
        self.set_common(&model.common);
        self.choices.as_flattened_mut().fill(OpChoice::NONE);
        for source in 0..SOURCES {
            let narrowest: [_; SHAPES] =
                std::array::from_fn(|shape| classes::op_for(source, shape));
            let Some(exact) = narrowest[classes::EXACT] else {
                continue;
            };
            let has_arguments = |op: &WordOp| {
                WordOp {
                    mask: 0,
                    bias: 0,
                    ..*op
                }
                .covers(&exact)
            };
            for (number, op) in ops
                .iter()
                .enumerate()
                .filter(|(_, op)| op.kind == exact.kind && has_arguments(op))
            {
                for (best, wanted) in self.choices[source].iter_mut().zip(&narrowest) {
                    if wanted.as_ref().is_some_and(|wanted| op.covers(wanted)) {
                        *best = choice(number).min(*best);
                    }
                }
            }
        }
        // Encode a run of one word as a `STRIDE` op with no residual, which is faster to decode.
        let is_single = |op: &WordOp| {
            Some(WordOp { context: 0, ..*op }) == classes::op_for(classes::STRIDE, classes::EXACT)
        };
        let Some(single) = ops.iter().position(is_single) else {
            return false;
        };
        self.counting[0][1] = choice(single);
        [kind::RUN, kind::LITERALS].into_iter().all(|kind| {
            (0..RANGES).all(|range| {
                let Some(wanted) = classes::counting_op(kind, range) else {
                    return true;
                };
                let best = (0..ops.len())
                    .filter(|&number| ops[number].covers(&wanted))
                    .map(choice)
                    .min();
                self.counting[usize::from(kind - kind::RUN)][range] =
                    best.unwrap_or(OpChoice::NONE);
                best.is_some()
            })
        })
    }
}

struct TokenWriter<'a> {
    codebook: &'a Codebook,
    contexts: &'a mut [u8; WORDS],
    tokens: &'a mut Tokens,
    /// The number of bits written. After a page's worth, writing wraps around to the start of `tokens`, and
    /// `encode` discards the result.
    position: usize,
    literals: &'a mut Page,
    literal_count: usize,
}

impl TokenWriter<'_> {
    /// Appends up to 56 bits.
    #[inline(always)]
    fn push(&mut self, bits: u64, length: u32) {
        let at = self.position / 8 % PAGE;
        let joined = u64::from(self.tokens[at]) | bits << (self.position % 8);
        self.tokens[at..at + 8].copy_from_slice(&joined.to_le_bytes());
        self.position += length as usize;
    }
}

impl Sink for TokenWriter<'_> {
    #[inline(always)]
    fn token(&mut self, index: usize, back: usize, token: Token) {
        let (number, context) = (
            token.choice.op(),
            usize::from(self.contexts[back % WORDS]) % CONTEXTS,
        );
        let op = &self.codebook.ops[number];
        self.contexts[index % WORDS] = op.context;
        let residual = token.residual.wrapping_shr(op.shift.into()) & op.mask;
        let argument = u64::from(token.argument as u32 & op.argument_mask);
        let operands = residual | argument.wrapping_shl(op.width.into());
        match self.codebook.codes.get(number).map(|codes| codes[context]) {
            Some(Code {
                bits,
                length: length @ 1..,
            }) => {
                self.push(
                    u64::from(bits) | operands << length,
                    (length + op.bits).into(),
                );
            }
            _ => {
                let Code { bits, length } = self.codebook.escapes[context];
                self.push(
                    u64::from(bits) | (number as u64) << length,
                    u32::from(length) + OP_BITS,
                );
                self.push(operands, op.bits.into());
            }
        }
    }

    #[inline(always)]
    fn literal(&mut self, value: u64) {
        put_word(self.literals, self.literal_count, value);
        self.literal_count += 1;
    }
}

/// Returns `None` if the page should be stored without this codec.
#[inline(always)]
pub fn encode(
    codebook: &Codebook,
    page: &Page,
    tokens: &mut Tokens,
    literals: &mut Page,
) -> Option<Part> {
    tokens[0] = 0;
    let mut writer = TokenWriter {
        codebook,
        contexts: &mut [0; WORDS],
        tokens,
        position: 0,
        literals,
        literal_count: 0,
    };
    codebook.parser.parse(page, &mut writer);
    let (tokens, literals) = (writer.position.div_ceil(8), writer.literal_count * 8);
    // If the page is mostly literals, the few tokens gain little, and they break up zstd's matches.
    (tokens + literals < PAGE && literals <= PAGE / 2).then_some(Part { tokens, literals })
}
