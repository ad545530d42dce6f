//! Reads and writes an object's header.
//!
//! The header holds a checksum of each page before compression. So a read detects damage to the object,
//! damage to its dictionary, and a bug in a codec.

use super::page::PAGE;
use super::page_words::WORDS;

/// The most pages in one object.
pub const CLUSTER: usize = 8;
pub const MAX_HEADER: usize = header_length(CLUSTER);
pub const MAX_OBJECT: usize = MAX_HEADER + CLUSTER * PAGE;
/// The largest size of a one-page object, in bytes.
pub const MAX_SINGLE: usize = header_length(1) + PAGE;

/// The output buffer of a fast codec. No page encodes to twice its length. So the encoders can take offsets
/// modulo `2 * PAGE`, which lets the compiler drop the bounds checks.
pub type Output = [u8; 2 * PAGE + 32];

pub const fn header_length(pages: usize) -> usize {
    4 + 4 * pages
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Raw,
    Lz4,
    Zstd,
    Stride,
    /// The payload has a [`Part`] for each page, then the tokens of each page, then the literals of all
    /// pages. The literals are one zstd frame, or are uncompressed if they have their full length.
    Word,
    /// The payload names another page, the *reference*, and has the [difference](super::difference) from it.
    Difference,
}

/// The largest size of a difference object, in bytes.
pub const MAX_DIFFERENCE: usize = 1032;
/// The bytes of a difference object that come before its stream: the header, and the reference's number.
pub const DIFFERENCE_OVERHEAD: usize = header_length(1) + 4;
/// A reference's number is stored multiplied by the first of these, which the second undoes. So damage gives
/// a wild number, and not that of a neighbouring reference.
const SCRAMBLE: [u32; 2] = [0x9e37_79b1, 0x0e8b_2f51];
const _: () = assert!(SCRAMBLE[0].wrapping_mul(SCRAMBLE[1]) == 1);

/// The value of the header's two codec bits which means that the next header byte names the codec.
const EXTENDED: u8 = 3;

/// The bytes of tokens and of literals that one page has in a word codec object. A page with no tokens is
/// stored entirely as literals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub tokens: usize,
    pub literals: usize,
}

impl Part {
    pub const BYTES: usize = 3;
    pub const PLAIN: Self = Self {
        tokens: 0,
        literals: PAGE,
    };

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let [bytes @ .., _] = ((self.tokens | (self.literals / 8) << 12) as u32).to_le_bytes();
        bytes
    }

    pub fn from_bytes(&[low, middle, high]: &[u8; Self::BYTES]) -> Self {
        let both = u32::from_le_bytes([low, middle, high, 0]) as usize;
        Self {
            tokens: both % PAGE,
            literals: (both >> 12).min(WORDS) * 8,
        }
    }
}

/// The error for an object that does not decode to the data that was written.
#[derive(Debug)]
pub struct Damaged;

/// The bytes of an object. The slice may end after the header if only the header is needed.
#[derive(Clone, Copy)]
pub struct Object<'a>(pub &'a [u8]);

impl<'a> Object<'a> {
    /// Writes the header for `pages` at the start of `out`. The `length` bytes of payload must already be in
    /// `out`, after the room for the header.
    pub(super) fn seal(
        out: &'a mut [u8],
        pages: &[super::Page],
        codec: Codec,
        dictionary: u8,
        length: usize,
    ) -> Self {
        let (bits, extension) = match codec {
            Codec::Stride => (EXTENDED, 0),
            Codec::Word => (EXTENDED, 1),
            Codec::Difference => (EXTENDED, 2),
            _ => (codec as u8, 0),
        };
        out[..2].copy_from_slice(&(length as u16).to_le_bytes());
        (out[2], out[3]) = (
            bits | dictionary << 2 | (pages.len() as u8 - 1) << 5,
            extension,
        );
        for (check, page) in out[header_length(0)..]
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(pages)
        {
            *check = super::check(page).to_le_bytes();
        }
        Self(&out[..header_length(pages.len()) + length])
    }

    /// Writes the object for `page`, as its difference from page number `reference`. An empty `stream` means
    /// that the two pages are equal.
    pub fn of_difference(
        out: &'a mut [u8; MAX_DIFFERENCE],
        page: &super::Page,
        reference: u32,
        stream: &[u8],
    ) -> Self {
        let number = reference.wrapping_mul(SCRAMBLE[0]).to_le_bytes();
        out[header_length(1)..DIFFERENCE_OVERHEAD].copy_from_slice(&number);
        out[DIFFERENCE_OVERHEAD..][..stream.len()].copy_from_slice(stream);
        let pages = std::slice::from_ref(page);
        Self::seal(
            out,
            pages,
            Codec::Difference,
            0,
            number.len() + stream.len(),
        )
    }

    /// The number of a difference object's reference. It does not depend on the header, which may be damaged.
    pub fn reference(self) -> Option<u32> {
        let number = self.0.get(header_length(1)..)?.first_chunk()?;
        Some(u32::from_le_bytes(*number).wrapping_mul(SCRAMBLE[1]))
    }

    /// The stream of a difference object.
    pub(super) fn difference(self) -> Option<&'a [u8]> {
        let is_difference = self.codec() == Some(Codec::Difference) && self.pages() == 1;
        self.trimmed()
            .filter(|_| is_difference)?
            .get(DIFFERENCE_OVERHEAD..)
    }

    /// Compares `page` with the checksum of the object's page `number`.
    pub(super) fn verify(self, number: u8, page: &super::Page) -> Result<(), Damaged> {
        (self.check_of(number) == Some(super::check(page)))
            .then_some(())
            .ok_or(Damaged)
    }

    /// The object's codec, or `None` if the header names a codec that this release does not know.
    pub fn codec(self) -> Option<Codec> {
        match self.0[2] & 3 {
            EXTENDED => [Codec::Stride, Codec::Word, Codec::Difference]
                .get(usize::from(self.0[3]))
                .copied(),
            bits => Some([Codec::Raw, Codec::Lz4, Codec::Zstd][usize::from(bits)]),
        }
    }

    pub fn is_raw(self) -> bool {
        self.codec() == Some(Codec::Raw)
    }

    pub fn dictionary(self) -> u8 {
        self.0[2] >> 2 & 7
    }

    pub fn pages(self) -> usize {
        usize::from(self.0[2] >> 5) + 1
    }

    pub fn check_of(self, number: u8) -> Option<u32> {
        let bytes = self.0.get(header_length(number.into())..)?.first_chunk()?;
        Some(u32::from_le_bytes(*bytes))
    }

    /// The object without the padding that its size class added. `None` if the header claims more bytes than
    /// there are.
    pub fn trimmed(self) -> Option<&'a [u8]> {
        let payload = usize::from(u16::from_le_bytes([self.0[0], self.0[1]]));
        self.0.get(..header_length(self.pages()) + payload)
    }

    pub(super) fn payload(self) -> Option<&'a [u8]> {
        self.trimmed()?.get(header_length(self.pages())..)
    }

    pub(super) fn has_delta(self, number: u8) -> bool {
        self.0[2] & 3 != EXTENDED && self.0[3] >> number & 1 != 0
    }
}
