//! Objects: one page or a cluster of them, compressed, behind a header that says how.
//!
//! The header has a check of each page as it was written, so damage anywhere on the way (the
//! object, its dictionary, a codec) shows as a failed check.

pub mod delta;
pub mod zstd;

use std::io;

use lz4_flex::block::{CompressTable, compress_into_with_table, decompress_into};

use self::zstd::{Compressor, DDict, Decompressor, Input, Parameters};
use crate::sys::memory::Buffer;

/// The unit of compression and of atomicity.
pub const PAGE: usize = 4096;
pub type Page = [u8; PAGE];

/// An object that does not decode to what was written.
#[derive(Debug)]
pub struct Damaged;

/// The most pages in one object.
pub const CLUSTER: usize = 8;
pub const MAX_HEADER: usize = header_length(CLUSTER);
pub const MAX_OBJECT: usize = MAX_HEADER + CLUSTER * PAGE;
/// The longest object of one page.
pub const MAX_SINGLE: usize = header_length(1) + PAGE;
/// A page that compresses to more than this is not worth decompressing.
const WORTHWHILE: usize = PAGE - PAGE / 32;

const RAW: u8 = 0;
const LZ4: u8 = 1;
const ZSTD: u8 = 2;

const fn header_length(pages: usize) -> usize {
    4 + 4 * pages
}

pub fn check(page: &Page) -> u32 {
    xxhash_rust::xxh3::xxh3_64(page) as u32
}

/// The four bytes that a page repeats, if it does.
pub fn pattern(page: &Page) -> Option<u32> {
    let first = *page.first_chunk()?;
    (page[4..8] == first && page[..PAGE - 8] == page[8..]).then(|| u32::from_le_bytes(first))
}

pub fn fill(page: &mut Page, pattern: u32) {
    page.as_chunks_mut().0.fill(pattern.to_le_bytes());
}

/// An object's bytes, or at least its header's.
#[derive(Clone, Copy)]
pub struct Object<'a>(pub &'a [u8]);

impl<'a> Object<'a> {
    pub fn is_raw(self) -> bool {
        self.0[2] & 3 == RAW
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

    /// The object without the padding of its size class.
    pub fn trimmed(self) -> Option<&'a [u8]> {
        let payload = usize::from(u16::from_le_bytes([self.0[0], self.0[1]]));
        self.0.get(..header_length(self.pages()) + payload)
    }

    /// Turns member `number`, as decompressed, into the page that was written.
    pub fn finish(self, number: u8, page: &mut Page) -> Result<(), Damaged> {
        if self.0[3] >> number & 1 != 0 {
            delta::undo(page);
        }
        if self.check_of(number) == Some(check(page)) {
            Ok(())
        } else {
            Err(Damaged)
        }
    }
}

/// What to compress one page with.
#[derive(Clone, Copy)]
pub enum Method<'a> {
    Lz4,
    Zstd(Parameters<'a>),
}

pub struct Encoder {
    zstd: Compressor,
    lz4: Box<CompressTable>,
    out: Buffer,
}

impl Encoder {
    pub fn new(input: Input) -> io::Result<Self> {
        Ok(Self {
            zstd: Compressor::new(input)?,
            lz4: Box::default(),
            out: Buffer::new(Self::output_bytes(input))?,
        })
    }

    /// The memory that it takes if all of it is touched.
    pub fn bytes(input: Input) -> usize {
        Compressor::bytes(input) + Self::output_bytes(input) + size_of::<CompressTable>()
    }

    fn output_bytes(input: Input) -> usize {
        match input {
            Input::Page => 2 * PAGE,
            Input::Cluster => MAX_OBJECT,
        }
    }

    /// Encodes a page as it is.
    pub fn page(&mut self, page: &Page, method: Method) -> Object<'_> {
        self.out[4..8].copy_from_slice(&check(page).to_le_bytes());
        self.pack(page, 0, method)
    }

    /// Encodes pages with pointer delta where that helps, which leaves them changed.
    pub fn cluster(&mut self, pages: &mut [Page], parameters: Parameters) -> Object<'_> {
        let mut deltas = 0;
        for (number, page) in pages.iter_mut().enumerate() {
            self.out[header_length(number)..][..4].copy_from_slice(&check(page).to_le_bytes());
            deltas |= u8::from(delta::apply_if_useful(page)) << number;
        }
        self.pack(pages.as_flattened(), deltas, Method::Zstd(parameters))
    }

    pub fn release(&mut self) {
        self.zstd.release();
        self.out.release();
    }

    fn pack(&mut self, input: &[u8], deltas: u8, method: Method) -> Object<'_> {
        let pages = input.len() / PAGE;
        let (header, payload) = self.out.split_at_mut(header_length(pages));
        let packed = match method {
            Method::Lz4 => compress_into_with_table(input, payload, &mut self.lz4)
                .ok()
                .map(|length| (LZ4, length)),
            Method::Zstd(parameters) => {
                let dictionary = if let Parameters::Dictionary(id, _) = parameters {
                    id
                } else {
                    0
                };
                let length = self.zstd.compress(input, payload, parameters);
                length.map(|length| (ZSTD | dictionary << 2, length))
            }
        };
        let (codec, length) = packed
            .filter(|&(_, length)| length <= pages * WORTHWHILE)
            .unwrap_or_else(|| {
                payload[..input.len()].copy_from_slice(input);
                (RAW, input.len())
            });
        header[..2].copy_from_slice(&(length as u16).to_le_bytes());
        header[2] = codec | (pages as u8 - 1) << 5;
        header[3] = deltas;
        Object(&self.out[..header_length(pages) + length])
    }
}

pub struct Decoder(Decompressor);

impl Decoder {
    pub fn new() -> io::Result<Self> {
        Decompressor::new().map(Self)
    }

    /// Decompresses exactly `out`. Each page still needs [`Object::finish`].
    pub fn unpack(
        &mut self,
        object: Object,
        ddict: Option<&DDict>,
        out: &mut [u8],
    ) -> Result<(), Damaged> {
        let payload = &object.trimmed().ok_or(Damaged)?[header_length(object.pages())..];
        let length = match object.0[2] & 3 {
            RAW if payload.len() == out.len() => {
                out.copy_from_slice(payload);
                Some(payload.len())
            }
            LZ4 => decompress_into(payload, out).ok(),
            ZSTD => self.0.decompress(payload, out, ddict),
            _ => None,
        };
        if length == Some(out.len()) {
            Ok(())
        } else {
            Err(Damaged)
        }
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}
