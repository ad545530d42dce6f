//! Stores a page as its difference from a similar page, the *reference*.
//!
//! Like processes hold like pages, but address randomisation moves every pointer, so few pages are equal.
//! [`Sketch`] finds candidates, [`Likeness`] ranks them, and [`DifferenceCoder`] does the coding.
//!
//! # The format
//!
//! A payload is one stream of the range coder in [`range`]. It holds *plain* bits, and *decisions* whose
//! probabilities come from [`odds`]. All of `range`, `odds`, `priors`, `tables`, `history`, `number`, `forms` and
//! `words` is frozen, down to the hashes and table sizes. Only `choose` and `search` may change.
//!
//! The stream starts with plain bits: 6 for the *stride* in words less one, 1 for whether the *alignment* is
//! not 0, and if so 9 for the alignment in words. The 512 little-endian words follow in order.
//!
//! The *history* is the reference followed by the page so far. Two cursors start at the alignment, and move on
//! by a word for each word. The *aligned* cursor wraps around within the reference, and reads the *old* word.
//! The *copy* cursor may be at any byte of the history. To *translate* a word of the reference is to replace it
//! by what it last turned into, or else to move a pointer as far as its region last moved.
//!
//! A word is the first of these *guesses* that is right:
//!
//! | Way | Guess |
//! |---|---|
//! | 0 | The old word, translated |
//! | 1 | The word a stride back |
//! | 2 | The word at the copy cursor, translated if that is in the reference |
//! | 3 | Guess 1, plus the reference's change over the last stride |
//! | 4 | Guess 1, plus the page's change over the stride before that |
//! | 5 | Zero |
//! | 6 | The old word, moved as far as the last pointer; if it is no pointer, with each half moved |
//! | 7 | The word at the copy cursor, plus the last pointer's distance from there |
//!
//! One decision says whether guess 0 is right, and the next whether any other is. Guesses 1 to 6 then get a
//! decision each until one is right, except those that equal an earlier guess. If no guess is right, two
//! decisions give the word's *form*:
//!
//! | Way | Form | What follows |
//! |---|---|---|
//! | 8 | Near | One of 8 bases, and a residual |
//! | 9 | Halves | The same for the low 32 bits, and then for the high 32 bits |
//! | 10 | Copy | A distance back in words. The copy cursor moves there, and the word is guess 2 |
//! | 11 | Bytes | Perhaps 13 plain bits for the copy cursor. Then each byte is the cursor's, 0, or 8 decisions |
//!
//! A residual is a decision for 0, three for its trailing zeros and sign, and six for its length (five in a
//! half). The bits below its leading 1 are plain, except for the first three of a length below 8.
//!
//! At every eighth word, if the 8 words before all took way 0 or there are none, one decision says whether the
//! next 8 all take way 0. Such a *run* needs no other decisions.
//!
//! After any way but 0, the history learns from the word, and the copy cursor may jump to an earlier copy of
//! it. But if way 2 took a word other than 0 from the reference, the two cursors change places instead.

/// Repeats `body` for each index below `count`, which is a constant of at most 8. The release build
/// optimises for size, and would leave a `for` loop rolled up.
macro_rules! each {
    ($index:ident < $count:expr => $body:expr) => {
        each!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:expr, $($number:literal)*) => {{
        const { assert!($count <= 8) };
        $(if let Some($index) = const { if ($number as usize) < $count { Some($number as usize) } else { None } } {
            $body;
        })*
    }};
}

mod choose;
mod forms;
mod history;
mod number;
mod odds;
mod priors;
mod range;
mod search;
mod tables;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod training;
mod words;

use zerocopy::FromBytes;

use self::odds::{START, TRAINED};
use self::range::{Reader, Writer};
pub use self::search::{FEATURES, Likeness, Sketch};
use self::words::State;
use crate::object::{Damaged, Object};
use crate::page::{PAGE, Page};

/// Encodes and decodes differences. It keeps nothing from one page to the next, so it can work in any buffer.
pub struct DifferenceCoder<'a>(&'a mut State);

impl<'a> DifferenceCoder<'a> {
    /// The size of a coder's scratch memory in bytes.
    pub const BYTES: usize = size_of::<State>();

    /// Makes a coder that works in `scratch`, which must be aligned to 8 bytes and have [`Self::BYTES`].
    pub fn within(scratch: &'a mut [u8]) -> Self {
        Self(
            State::mut_from_prefix(scratch)
                .expect("the scratch memory fits")
                .0,
        )
    }

    /// Writes the payload to `out`, and returns its length. `None` as soon as it would not fit.
    pub fn encode(
        &mut self,
        page: &Page,
        reference: &Page,
        likeness: Likeness,
        out: &mut [u8],
    ) -> Option<usize> {
        self.encode_from(&START, page, reference, likeness, out)
    }

    fn encode_from(
        &mut self,
        start: &[i16; TRAINED],
        page: &Page,
        reference: &Page,
        likeness: Likeness,
        out: &mut [u8],
    ) -> Option<usize> {
        let mut writer = Writer::new(out);
        self.0.odds.reset(start);
        self.0
            .code(&mut writer, page, reference, likeness.alignment);
        writer.finish()
    }

    /// Rebuilds a page. Most damage, and a wrong reference, can give a wrong page instead of an error, so the
    /// caller must compare a checksum.
    pub fn decode(
        &mut self,
        payload: &[u8],
        reference: &Page,
        page: &mut Page,
    ) -> Result<(), Damaged> {
        let mut reader = Reader::new(payload);
        self.0.odds.reset(&START);
        self.0.code(&mut reader, page, reference, 0);
        page.copy_from_slice(&self.0.history.bytes[PAGE..][..PAGE]);
        reader.is_at_end().then_some(()).ok_or(Damaged)
    }

    /// Rebuilds the page of a difference `object`, and verifies its checksum.
    pub fn page(
        &mut self,
        object: Object,
        reference: &Page,
        page: &mut Page,
    ) -> Result<(), Damaged> {
        match object.difference().ok_or(Damaged)? {
            [] => *page = *reference,
            stream => self.decode(stream, reference, page)?,
        }
        object.verify(0, page)
    }
}
