//! Decodes the pages of an object.
//!
//! A cluster is decoded in two steps. [`Decoder::unpack`] runs zstd once for the whole cluster, and
//! [`Decoder::extract`] then builds one page from that output.

use std::io;

use super::dictionary::prepared::DecodingDictionary;
use super::object::{Codec, Damaged, Object, Part};
use super::page::{PAGE, Page};
use super::zstd::Decompressor;
use super::{pointer_filter, stride, word};

pub struct Decoder {
    zstd: Decompressor,
    /// A copy of the input, with spare bytes at the end. The stride and word decoders load 8 bytes at a time,
    /// so they may read past the end of their input.
    padded: Box<[u8; PAGE + 16]>,
}

/// Splits the payload of a word codec object into each page's [`Part`] and the bytes after those. `None` if
/// the object is truncated.
fn parts(object: Object<'_>) -> Option<(impl Iterator<Item = Part> + Clone, &[u8])> {
    let (parts, rest) = object
        .payload()?
        .split_at_checked(object.pages() * Part::BYTES)?;
    Some((parts.as_chunks().0.iter().map(Part::from_bytes), rest))
}

/// Sums `parts` to (bytes of tokens, bytes of literals).
fn total(parts: impl Iterator<Item = Part>) -> (usize, usize) {
    parts.fold((0, 0), |(tokens, literals), part| {
        (tokens + part.tokens, literals + part.literals)
    })
}

impl Decoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            zstd: Decompressor::new()?,
            padded: Box::new([0; _]),
        })
    }

    /// The size of a decoder's scratch memory in bytes, when all of it is resident.
    pub fn bytes() -> usize {
        Decompressor::bytes()
    }

    /// Decodes an object that holds a single page.
    pub fn page(
        &mut self,
        object: Object,
        dictionary: Option<&DecodingDictionary>,
        page: &mut Page,
    ) -> Result<(), Damaged> {
        if object.codec() != Some(Codec::Word) {
            self.unpack(object, dictionary, page)?;
            return finish(object, 0, page);
        }
        let mut unpacked = [0; PAGE];
        self.unpack(object, dictionary, &mut unpacked)?;
        self.extract(object, dictionary, &unpacked, 0, page)
    }

    /// Decompresses the object into `unpacked`, which must have room for all of the object's pages. For a
    /// word codec object, this decompresses only the literals.
    pub fn unpack(
        &mut self,
        object: Object,
        dictionary: Option<&DecodingDictionary>,
        unpacked: &mut [u8],
    ) -> Result<(), Damaged> {
        let mut attempt = || {
            let (mut payload, mut codec) = (object.payload()?, object.codec()?);
            let mut out = unpacked.get_mut(..object.pages() * PAGE)?;
            if codec == Codec::Word {
                let (parts, rest) = parts(object)?;
                let (tokens, literals) = total(parts);
                (payload, out) = (rest.get(tokens..)?, &mut out[..literals]);
                codec = if payload.len() == literals {
                    Codec::Raw
                } else {
                    Codec::Zstd
                };
            }
            let length = match codec {
                Codec::Lz4 => lz4_flex::block::decompress_into(payload, out).ok()?,
                Codec::Zstd => self.zstd.decompress(
                    payload,
                    out,
                    dictionary.map(|dictionary| &dictionary.ddict),
                )?,
                Codec::Stride => {
                    self.padded
                        .get_mut(..payload.len())?
                        .copy_from_slice(payload);
                    stride::decode(&self.padded, payload.len(), out.first_chunk_mut()?)
                        .map(|()| PAGE)?
                }
                Codec::Difference => return None,
                Codec::Raw | Codec::Word => {
                    out.get_mut(..payload.len())?.copy_from_slice(payload);
                    payload.len()
                }
            };
            (length == out.len()).then_some(())
        };
        attempt().ok_or(Damaged)
    }

    /// Builds page `number` of `object` from the output of [`unpack`](Self::unpack), and verifies its
    /// checksum.
    pub fn extract(
        &mut self,
        object: Object,
        dictionary: Option<&DecodingDictionary>,
        unpacked: &[u8],
        number: u8,
        page: &mut Page,
    ) -> Result<(), Damaged> {
        let mut attempt = || {
            let number = usize::from(number);
            if object.codec() != Some(Codec::Word) {
                return unpacked
                    .as_chunks()
                    .0
                    .get(number)
                    .map(|plain| *page = *plain);
            }
            let (mut parts, rest) = parts(object)?;
            let (before, part) = (total(parts.clone().take(number)), parts.nth(number)?);
            let literals = unpacked.get(before.1..)?.get(..part.literals)?;
            if part.tokens == 0 {
                return literals.first_chunk().map(|plain| *page = *plain);
            }
            self.padded[..part.tokens].copy_from_slice(rest.get(before.0..)?.get(..part.tokens)?);
            let taken = word::decode(
                dictionary?.model()?,
                self.padded.first_chunk()?,
                literals,
                page,
            )?;
            (taken == part.tokens).then_some(())
        };
        attempt().ok_or(Damaged)?;
        finish(object, number, page)
    }

    pub fn release(&mut self) {
        self.zstd.release();
    }
}

fn finish(object: Object, number: u8, page: &mut Page) -> Result<(), Damaged> {
    if object.has_delta(number) {
        pointer_filter::undo(page);
    }
    object.verify(number, page)
}
