//! Decides whether a page suits the word codec, and splits the page into tokens and literals for zstd.

use super::dispatch::encode;
use super::encode::Codebook;
use super::tokens::Tokens;
use crate::object::Part;
use crate::page::Page;
use crate::page_words::has_plain_words;

/// The percentage of words with a zero top byte at which the word codec is worth trying.
const PERCENT_FOR_WORD: usize = 33;

/// Splits a page into the word codec's `tokens` and `literals`, and returns their lengths. If that codec does
/// not suit the page, the whole page is copied to `literals`.
pub fn split(codebook: &Codebook, page: &Page, tokens: &mut Tokens, literals: &mut Page) -> Part {
    let part = suits_word_codec(page)
        .then(|| encode(codebook, page, tokens, literals))
        .flatten();
    part.unwrap_or_else(|| {
        *literals = *page;
        Part::PLAIN
    })
}

/// True if enough of the page looks like pointers and small numbers for the word codec to be worth trying.
pub fn suits_word_codec(page: &Page) -> bool {
    has_plain_words(page, PERCENT_FOR_WORD)
}
