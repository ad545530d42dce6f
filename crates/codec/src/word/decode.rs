//! The word codec's decoder. Any input is safe: the code has no `unsafe`, and it always ends because every
//! token produces at least one word.

use super::model::{CODES, COMMON_WORDS, CONTEXTS, OPS, WordModel, kind};
use super::tokens::Tokens;
use crate::page::{PAGE, Page};
use crate::page_words::{WORDS, put_word, word};

/// Loads at least 57 bits of `tokens`, starting at bit `position`.
#[inline(always)]
fn peek(tokens: &Tokens, position: usize) -> u64 {
    let next = tokens[position / 8 % PAGE..].first_chunk();
    u64::from_le_bytes(next.copied().unwrap_or_default()) >> (position % 8)
}

/// Returns the bytes of `tokens` consumed, or `None` for invalid input. Some damage is not detected here, and
/// is caught by the page's checksum.
#[inline(always)]
pub fn decode(
    model: &WordModel,
    tokens: &Tokens,
    mut literals: &[u8],
    page: &mut Page,
) -> Option<usize> {
    let mut contexts = [0_u8; WORDS];
    let (mut index, mut stride, mut position) = (0, 1_usize, 0);
    // The first word's reference is zero. Index -1 wraps around to the page's last word.
    put_word(page, WORDS - 1, 0);
    while index < WORDS {
        let back = index.wrapping_sub(stride) % WORDS;
        let mut bits = peek(tokens, position);
        let entry = &model.tables[usize::from(contexts[back]) % CONTEXTS][bits as usize % CODES];
        let mut op = &model.ops[usize::from(entry.op)];
        bits = bits.wrapping_shr(entry.length.into());
        position += usize::from(entry.length) + usize::from(op.bits);
        if op.kind >= kind::ESCAPE {
            op = &model.ops[op.residual(bits) as usize % OPS];
            bits = peek(tokens, position);
            position += usize::from(op.bits);
        }
        contexts[index] = op.context;
        let residual = op.residual(bits);
        let reference = match op.kind % 8 {
            kind::STRIDE => word(page, back),
            kind::ZERO => 0,
            kind::STEP => {
                (word(page, back) << 1).wrapping_sub(word(page, back.wrapping_sub(stride)))
            }
            kind::NEAR => word(page, index.wrapping_sub(op.argument(bits))),
            kind::RESTRIDE => {
                stride = op.argument(bits);
                word(page, index.wrapping_sub(stride))
            }
            kind::COMMON => model.common[op.argument(bits) % COMMON_WORDS],
            kind::RUN => {
                let end = index.wrapping_add(residual as usize);
                loop {
                    put_word(page, index, word(page, index.wrapping_sub(stride)));
                    index += 1;
                    if index == end || index == WORDS {
                        break;
                    }
                }
                continue;
            }
            _ => {
                let count = 1 + residual.wrapping_sub(1) as usize % WORDS;
                for literal in literals.split_off(..count * 8)?.as_chunks().0 {
                    put_word(page, index, u64::from_le_bytes(*literal));
                    index += 1;
                }
                continue;
            }
        };
        put_word(page, index, reference.wrapping_add(residual));
        index += 1;
    }
    (index == WORDS && literals.is_empty()).then_some(position.div_ceil(8))
}
