//! Making objects: quickly for a write, and densely for recompression.

use std::io;
use std::sync::{Arc, Mutex};

use super::dictionary::EncodingDictionary;
use super::object::{CLUSTER, Codec, MAX_OBJECT, Object, Part, header_length};
use super::word::{self, Codebook, Tokens};
use super::zstd::{Compressor, Input, Parameters};
use super::{Output, PAGE, Page, has_plain_words, lz4, stride};
use crate::sys::Unpoisoned;
use crate::sys::memory::Buffer;

/// A page that compresses to more than this is not worth decompressing.
const WORTHWHILE: usize = PAGE - PAGE / 32;
/// The share of plain words from which the stride codec beats lz4, and the word codec is tried.
const PERCENT_FOR_STRIDE: usize = 55;
const PERCENT_FOR_WORD: usize = 33;

/// What to compress a written page with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// The fast codec that suits it, or else fast zstd if that may do.
    Fastest,
    /// The same without the stride codec, which format 1 lacks.
    FastestOfFormat1,
    Lz4,
    Zstd(u8),
}

/// A zstd context for single pages. Encoders that seldom need one can share it.
#[derive(Clone)]
pub struct SharedCompressor(Arc<Mutex<Compressor>>);

impl SharedCompressor {
    pub fn new() -> io::Result<Self> {
        Compressor::new(Input::Page).map(|compressor| Self(Arc::new(compressor.into())))
    }
}

pub struct PageEncoder {
    zstd: SharedCompressor,
    lz4: Box<lz4::Table>,
    out: Box<[u8; header_length(1) + size_of::<Output>()]>,
}

impl PageEncoder {
    /// Its memory, without the zstd context's.
    pub const BYTES: usize = size_of::<lz4::Table>() + size_of::<Output>();

    pub fn new(zstd: SharedCompressor) -> Self {
        Self {
            zstd,
            lz4: Box::new([0; _]),
            out: Box::new([0; _]),
        }
    }

    pub fn encode(&mut self, page: &Page, method: Method) -> Object<'_> {
        let payload: &mut Output = self.out.last_chunk_mut().expect("it has the room");
        let mut packed = None;
        if method == Method::Fastest && has_plain_words(page, PERCENT_FOR_STRIDE) {
            packed = worthwhile(Codec::Stride, stride::encode(page, payload));
        }
        if packed.is_none() && !matches!(method, Method::Zstd(_)) {
            packed = worthwhile(Codec::Lz4, lz4::encode(page, &mut self.lz4, payload));
        }
        let level = match method {
            Method::Zstd(level) => Some(level),
            Method::Lz4 => None,
            _ => (packed.is_none() && !looks_random(page)).then_some(1),
        };
        if let Some(level) = level {
            let length =
                self.zstd
                    .0
                    .lock()
                    .unpoisoned()
                    .compress(page, payload, Parameters::Level(level));
            packed = length.and_then(|length| worthwhile(Codec::Zstd, length));
        }
        seal_page(&mut *self.out, page, packed)
    }

    pub fn release(&mut self) {
        self.zstd.0.lock().unpoisoned().release();
    }
}

fn worthwhile(codec: Codec, length: usize) -> Option<(Codec, usize)> {
    (length <= WORTHWHILE).then_some((codec, length))
}

/// Makes an object of the payload that was `packed` into `out`, or else of the page as it is.
fn seal_page<'a>(out: &'a mut [u8], page: &Page, packed: Option<(Codec, usize)>) -> Object<'a> {
    let (codec, length) = packed.unwrap_or_else(|| {
        out[header_length(1)..][..PAGE].copy_from_slice(page);
        (Codec::Raw, PAGE)
    });
    Object::seal(out, std::slice::from_ref(page), codec, 0, length)
}

/// Whether a sample has as many different bytes as chance gives. If not, entropy coding may shrink a
/// page that has no matches, such as one of base64 or of floating-point numbers.
fn looks_random(page: &Page) -> bool {
    let mut seen = [false; 256];
    page.iter()
        .step_by(13)
        .for_each(|&byte| seen[usize::from(byte)] = true);
    // Chance gives 182, give or take 5.
    seen.iter().filter(|&&seen| seen).count() >= 168
}

/// Encodes a page with the word codec, if that suits it, and leaves its literals at the page's start.
pub(super) fn split(
    codebook: &Codebook,
    page: &Page,
    tokens: &mut Tokens,
    literals: &mut Page,
) -> Part {
    let suits = has_plain_words(page, PERCENT_FOR_WORD);
    let part = suits
        .then(|| word::encode(codebook, page, tokens, literals))
        .flatten();
    part.unwrap_or_else(|| {
        *literals = *page;
        Part::PLAIN
    })
}

pub(super) fn suits_word_codec(page: &Page) -> bool {
    has_plain_words(page, PERCENT_FOR_WORD)
}

pub struct ClusterEncoder {
    zstd: Compressor,
    literals: Buffer,
    out: Buffer,
}

impl ClusterEncoder {
    /// Tokens need more room while they are written than afterwards.
    const OUT_BYTES: usize = MAX_OBJECT + PAGE;

    pub fn new(input: Input) -> io::Result<Self> {
        Ok(Self {
            zstd: Compressor::new(input)?,
            literals: Buffer::scratch(CLUSTER * PAGE)?,
            out: Buffer::scratch(Self::OUT_BYTES)?,
        })
    }

    /// The memory that it takes if all of it is touched.
    pub fn bytes(input: Input) -> usize {
        Compressor::bytes(input)
            + Buffer::bytes_for(CLUSTER * PAGE)
            + Buffer::bytes_for(Self::OUT_BYTES)
    }

    /// Encodes one to [`CLUSTER`] pages.
    pub fn encode(&mut self, pages: &[Page], dictionary: &EncodingDictionary) -> Object<'_> {
        self.encode_expecting(pages, dictionary, usize::MAX)
    }

    /// The same, but if the word codec takes more than the `expected` bytes, zstd alone is tried too.
    /// With a model of other data, the word codec can do a third worse than that.
    pub fn encode_expecting(
        &mut self,
        pages: &[Page],
        dictionary: &EncodingDictionary,
        expected: usize,
    ) -> Object<'_> {
        let codebook = dictionary.codebook();
        let (mut codec, mut length) = self.compress(pages, codebook, dictionary.parameters());
        if codec == Codec::Word && header_length(pages.len()) + length > expected {
            (codec, length) = match self.compress(pages, None, dictionary.parameters()) {
                plain @ (_, shorter) if shorter <= length => plain,
                _ => self.compress(pages, codebook, dictionary.parameters()),
            };
        }
        if length <= pages.len() * WORTHWHILE {
            return Object::seal(&mut self.out, pages, codec, dictionary.id(), length);
        }
        self.out[header_length(pages.len())..][..size_of_val(pages)]
            .copy_from_slice(pages.as_flattened());
        // A cluster names the dictionary that it was tried with, or it would be tried again and again.
        let tried_with = if pages.len() > 1 { dictionary.id() } else { 0 };
        Object::seal(
            &mut self.out,
            pages,
            Codec::Raw,
            tried_with,
            size_of_val(pages),
        )
    }

    /// Writes an object's payload, and returns its codec and length.
    fn compress(
        &mut self,
        pages: &[Page],
        codebook: Option<&Codebook>,
        parameters: Parameters,
    ) -> (Codec, usize) {
        let payload = &mut self.out[header_length(pages.len())..];
        let (mut codec, mut length, mut rest) = (Codec::Zstd, 0, pages.as_flattened());
        if let Some(codebook) = codebook {
            let (mut tokens, mut literals) = (pages.len() * Part::BYTES, 0);
            for (number, page) in pages.iter().enumerate() {
                let rooms = payload[tokens..]
                    .first_chunk_mut()
                    .zip(self.literals[literals..].first_chunk_mut());
                let (token_room, literal_room) = rooms.expect("no part is longer than a page");
                let part = split(codebook, page, token_room, literal_room);
                payload.as_chunks_mut().0[number] = part.to_bytes();
                (tokens, literals) = (tokens + part.tokens, literals + part.literals);
            }
            if literals < rest.len() {
                (codec, length, rest) = (Codec::Word, tokens, &self.literals[..literals]);
            }
        }
        // A frame must be shorter than its contents, since that tells the two apart.
        let room = &mut payload[length..][..rest.len()];
        let frame = (!rest.is_empty()).then(|| self.zstd.compress(rest, room, parameters));
        length += frame
            .flatten()
            .filter(|&frame| frame < rest.len())
            .unwrap_or_else(|| {
                room.copy_from_slice(rest);
                rest.len()
            });
        (codec, length)
    }

    /// Encodes one page with zstd's first level, in a quarter of the time.
    pub fn encode_quickly(&mut self, page: &Page) -> Object<'_> {
        let payload = &mut self.out[header_length(1)..];
        let frame = self.zstd.compress(page, payload, Parameters::Level(1));
        let packed = frame.and_then(|length| worthwhile(Codec::Zstd, length));
        seal_page(&mut self.out, page, packed)
    }

    pub fn release(&mut self) {
        self.zstd.release();
        self.literals.release();
        self.out.release();
    }
}
