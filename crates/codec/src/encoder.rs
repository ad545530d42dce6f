//! Compresses pages into objects. [`PageEncoder`] is fast and serves writes. [`DenseEncoder`] serves
//! recompression, and writes while memory is short.

use std::io;
use std::sync::{Arc, Mutex};

use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;

use super::dictionary::prepared::EncodingDictionary;
use super::object::{Codec, Object, Output, Part, header_length};
use super::page::{PAGE, Page};
use super::page_words::has_plain_words;
use super::word::Codebook;
use super::zstd::{Compressor, CompressorInput, Parameters};
use super::{lz4, stride, word};

/// The largest useful compressed size of a page, in bytes. A page that compresses worse is stored raw,
/// because the saving would not pay for decompressing it.
const MAX_COMPRESSED_BYTES: usize = PAGE - PAGE / 32;
/// The percentage of words with a zero top byte at which the stride codec starts to beat lz4.
const PERCENT_FOR_STRIDE: usize = 55;

/// While its dictionary helps, a stream of pages tests that on one page in this many.
const DICTIONARY_TEST_INTERVAL: u8 = 64;

/// How to compress a page when it is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EncodeMethod {
    /// The stride codec or lz4, whichever suits the page. If neither shrinks the page, zstd level 1 is tried,
    /// unless the page looks random.
    Fastest,
    Lz4,
    Zstd(u8),
}

/// A zstd context for single pages. Encoders that rarely use zstd can share one to save memory.
#[derive(Clone)]
pub struct SharedCompressor(Arc<Mutex<Compressor>>);

impl SharedCompressor {
    pub fn new() -> io::Result<Self> {
        Compressor::new(CompressorInput::Page).map(|compressor| Self(Arc::new(compressor.into())))
    }
}

pub struct PageEncoder {
    zstd: SharedCompressor,
    lz4: Box<lz4::MatchTable>,
    out: Box<[u8; header_length(1) + size_of::<Output>()]>,
}

impl PageEncoder {
    /// The size of an encoder's buffers in bytes, not counting the zstd context.
    pub const BYTES: usize = size_of::<lz4::MatchTable>() + size_of::<Output>();

    pub fn new(zstd: SharedCompressor) -> Self {
        Self {
            zstd,
            lz4: Box::new([0; _]),
            out: Box::new([0; _]),
        }
    }

    pub fn encode(&mut self, page: &Page, method: EncodeMethod) -> Object<'_> {
        let payload: &mut Output = self.out.last_chunk_mut().expect("it has the room");
        let mut packed = None;
        if method == EncodeMethod::Fastest && has_plain_words(page, PERCENT_FOR_STRIDE) {
            packed = worthwhile(Codec::Stride, stride::encode(page, payload));
        }
        if packed.is_none() && !matches!(method, EncodeMethod::Zstd(_)) {
            packed = worthwhile(Codec::Lz4, lz4::encode(page, &mut self.lz4, payload));
        }
        let level = match method {
            EncodeMethod::Zstd(level) => Some(level),
            EncodeMethod::Lz4 => None,
            EncodeMethod::Fastest => (packed.is_none() && !looks_random(page)).then_some(1),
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
    (length <= MAX_COMPRESSED_BYTES).then_some((codec, length))
}

/// Finishes a one-page object in `out`. `packed` gives the codec and length of the payload that is already in
/// `out`. If `packed` is `None`, the page is stored raw.
fn seal_page<'a>(out: &'a mut [u8], page: &Page, packed: Option<(Codec, usize)>) -> Object<'a> {
    let (codec, length) = packed.unwrap_or_else(|| {
        out[header_length(1)..][..PAGE].copy_from_slice(page);
        (Codec::Raw, PAGE)
    });
    Object::seal(out, std::slice::from_ref(page), codec, 0, length)
}

/// True if a sample of the page has as many distinct byte values as random data would have. Otherwise entropy
/// coding may shrink the page even if it has no repeats, as with base64 or floating-point numbers.
fn looks_random(page: &Page) -> bool {
    let mut seen = [false; 256];
    page.iter()
        .step_by(13)
        .for_each(|&byte| seen[usize::from(byte)] = true);
    // The 316 sampled bytes of a random page have about 182 distinct values, give or take 5.
    seen.iter().filter(|&&seen| seen).count() >= 168
}

pub struct DenseEncoder {
    zstd: Compressor,
    literals: Buffer,
    out: Buffer,
    /// The number of pages that [`encode_page`](Self::encode_page) encodes before it tests the dictionary again.
    trusted_for: u8,
}

impl DenseEncoder {
    /// The sizes of the buffers for literals and for output, in bytes. The output has an extra page because the
    /// word encoder needs a full page of room for tokens, however few it writes.
    fn buffer_bytes(input: CompressorInput) -> [usize; 2] {
        let pages = input.pages();
        [pages * PAGE, header_length(pages) + (pages + 1) * PAGE]
    }

    pub fn new(input: CompressorInput) -> io::Result<Self> {
        let [literals, out] = Self::buffer_bytes(input).map(Buffer::scratch);
        Ok(Self {
            zstd: Compressor::new(input)?,
            literals: literals?,
            out: out?,
            trusted_for: 0,
        })
    }

    /// The size of an encoder's scratch memory in bytes, when all of it is resident.
    pub fn bytes(input: CompressorInput) -> usize {
        let [literals, out] = Self::buffer_bytes(input).map(Buffer::bytes_for);
        Compressor::bytes(input) + literals + out
    }

    /// Encodes `pages` as one object. There may be as many as this encoder's [`CompressorInput`] has.
    pub fn encode(&mut self, pages: &[Page], dictionary: &EncodingDictionary) -> Object<'_> {
        self.encode_expecting(pages, dictionary, usize::MAX)
    }

    /// Encodes one of a stream of new pages, for which no size can be expected. A dictionary that was trained
    /// on different data does harm. So now and then this also tries zstd without the dictionary, and it goes
    /// on doing so for as long as that wins.
    pub fn encode_page(&mut self, page: &Page, dictionary: &EncodingDictionary) -> Object<'_> {
        let pages = std::slice::from_ref(page);
        if self.trusted_for == 0 && dictionary.id() != 0 {
            let (_, with) = self.compress(pages, dictionary.codebook(), dictionary.parameters());
            let without = self.compress(pages, None, Parameters::Effort(dictionary.effort()));
            if without.1 < with {
                return self.seal(pages, without, 0);
            }
            self.trusted_for = DICTIONARY_TEST_INTERVAL;
        }
        self.trusted_for = self.trusted_for.saturating_sub(1);
        self.encode(pages, dictionary)
    }

    /// Like [`encode`](Self::encode). But if the word codec's object is larger than `expected` bytes, this
    /// also tries zstd alone and keeps the smaller result. With a model that was trained on different data,
    /// the word codec can be a third worse than zstd alone.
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
        self.seal(pages, (codec, length), dictionary.id())
    }

    /// Finishes the object whose payload is in `self.out`, or stores `pages` raw if the payload is too long.
    fn seal(
        &mut self,
        pages: &[Page],
        (codec, length): (Codec, usize),
        dictionary: u8,
    ) -> Object<'_> {
        if length <= pages.len() * MAX_COMPRESSED_BYTES {
            return Object::seal(&mut self.out, pages, codec, dictionary, length);
        }
        self.out[header_length(pages.len())..][..size_of_val(pages)]
            .copy_from_slice(pages.as_flattened());
        // A raw cluster still records the dictionary that was tried. Otherwise maintenance would take the
        // cluster for outdated, and recompress it on every pass.
        let tried_with = if pages.len() > 1 { dictionary } else { 0 };
        Object::seal(
            &mut self.out,
            pages,
            Codec::Raw,
            tried_with,
            size_of_val(pages),
        )
    }

    /// Writes an object's payload to `self.out`. Returns the codec, and the payload's length in bytes.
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
                let part = word::split(codebook, page, token_room, literal_room);
                payload.as_chunks_mut().0[number] = part.to_bytes();
                (tokens, literals) = (tokens + part.tokens, literals + part.literals);
            }
            if literals < rest.len() {
                (codec, length, rest) = (Codec::Word, tokens, &self.literals[..literals]);
            }
        }
        // Keep the zstd frame only if it is shorter than its input. The decoder takes literals of the full
        // length to be uncompressed.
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

    pub fn release(&mut self) {
        self.zstd.release();
        self.literals.release();
        self.out.release();
    }
}
