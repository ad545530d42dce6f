//! The fuzzer's entry point, and a set of ready-made codecs that the tests share with it.

use super::page_words::{WORDS, put_word};
use std::cell::RefCell;

use zerocopy::IntoBytes;

use super::dictionary::{self, DecodingDictionary, EncodingDictionary};
use super::difference::{DifferenceCoder, Likeness, Sketch};
use super::zstd::{CompressorInput, Effort};
use super::*;

/// Every encoder and decoder, loaded with the same dictionary.
pub struct Codecs {
    pub fast: PageEncoder,
    dense: DenseEncoder,
    encoding: EncodingDictionary,
    decoder: Decoder,
    decoding: DecodingDictionary,
}

impl Codecs {
    pub fn trained_on(mut sample: Vec<Page>) -> Self {
        let content = dictionary::aligned(&dictionary::train(&mut sample, 112 << 10).unwrap());
        let mut this = Self {
            fast: PageEncoder::new(SharedCompressor::new().unwrap()),
            dense: DenseEncoder::new(CompressorInput::Cluster(Effort::Thorough)).unwrap(),
            encoding: EncodingDictionary::new(Effort::Thorough).unwrap(),
            decoder: Decoder::new().unwrap(),
            decoding: DecodingDictionary::new().unwrap(),
        };
        this.encoding
            .load(Some((1, content.clone())), Effort::Thorough);
        assert!(this.decoding.load(content) && this.encoding.codebook().is_some());
        this
    }

    pub fn encode(&mut self, pages: &[Page]) -> Vec<u8> {
        self.dense.encode(pages, &self.encoding).0.to_vec()
    }

    /// Like `encode`, but always tries zstd alone as well as the word codec.
    pub fn encode_twice(&mut self, pages: &[Page]) -> Vec<u8> {
        let object = self.dense.encode_expecting(pages, &self.encoding, 0);
        object.0.to_vec()
    }

    pub fn decode(&mut self, object: &[u8]) -> Result<Vec<Page>, Damaged> {
        let (object, dictionary) = (Object(object), Some(&self.decoding));
        let (mut pages, mut unpacked) = (
            vec![[0xee; PAGE]; object.pages()],
            vec![0xdd; CLUSTER * PAGE],
        );
        if let [page] = &mut pages[..] {
            return self.decoder.page(object, dictionary, page).map(|()| pages);
        }
        self.decoder.unpack(object, dictionary, &mut unpacked)?;
        // Decode every page, even after one has failed, so that the fuzzer reaches them all.
        let extract = |(number, page)| {
            self.decoder
                .extract(object, dictionary, &unpacked, number, page)
        };
        let failures = (0..)
            .zip(&mut pages)
            .map(extract)
            .filter(Result::is_err)
            .count();
        (failures == 0).then_some(pages).ok_or(Damaged)
    }
}

/// Runs two checks. Decoding `input` as an object's payload may fail, but must not panic. And a page filled
/// with repeats of `input` must survive a round trip through every codec.
pub fn fuzz_codecs(input: &[u8]) {
    let counting = |step: u64| {
        let mut page = [0; PAGE];
        (0..WORDS).for_each(|index| {
            put_word(
                &mut page,
                index,
                (index as u64 * step) << (index % 5 * 8) >> 8,
            )
        });
        page
    };
    thread_local!(static CODECS: RefCell<Option<Codecs>> = const { RefCell::new(None) });
    let Some((&[codec, extension], payload)) = input.split_first_chunk() else {
        return;
    };
    CODECS.with_borrow_mut(|codecs| {
        let codecs =
            codecs.get_or_insert_with(|| Codecs::trained_on(Vec::from_iter((1..40).map(counting))));
        let checks = vec![0; 4 * (1 + usize::from(codec >> 5))];
        let _ = codecs.decode(
            &[
                &(payload.len() as u16).to_le_bytes()[..],
                &[codec, extension],
                &checks,
                payload,
            ]
            .concat(),
        );

        let page = std::array::from_fn(|index| input[index % input.len()]);
        let fast = [EncodeMethod::Fastest, EncodeMethod::Lz4]
            .map(|method| codecs.fast.encode(&page, method).0.to_vec());
        let dense = [codecs.encode(&[page]), codecs.encode_twice(&[page])];
        for object in fast.into_iter().chain(dense) {
            assert!(codecs.decode(&object).is_ok_and(|pages| pages == [page]));
        }
    });
}

/// A coder whose scratch memory starts as garbage, and is never freed.
#[cfg(test)]
pub fn difference_coder() -> DifferenceCoder<'static> {
    DifferenceCoder::within(
        vec![u64::MAX / 3; DifferenceCoder::BYTES / 8]
            .leak()
            .as_mut_bytes(),
    )
}

/// Runs two checks on the difference codec. Decoding `input` may fail, but must not panic. And a page made
/// from `input` must survive a round trip against a reference that shares some of it.
pub fn fuzz_difference(input: &[u8]) {
    let Some((&cut, rest)) = input.split_first().filter(|(_, rest)| !rest.is_empty()) else {
        return;
    };
    let repeated =
        |bytes: &[u8]| -> Page { std::array::from_fn(|index| bytes[index % bytes.len()]) };
    let page = repeated(rest);
    let mut reference = repeated(&rest[usize::from(cut) * rest.len() / 256..]);
    let mut scratch = vec![u64::from(cut); DifferenceCoder::BYTES / 8];
    let (mut coder, mut decoded) = (DifferenceCoder::within(scratch.as_mut_bytes()), [0; PAGE]);
    let _ = coder.decode(input, &reference, &mut decoded);
    if input.len() >= 8 {
        let _ = coder.page(Object(input), &reference, &mut decoded);
    }
    Sketch::of(&page);

    reference[..PAGE / 8].copy_from_slice(&page[..PAGE / 8]);
    let mut out = vec![0; 2 * PAGE];
    let likeness = Likeness::of(&page, &reference);
    if let Some(length) = likeness.and_then(|it| coder.encode(&page, &reference, it, &mut out)) {
        assert!(
            coder
                .decode(&out[..length], &reference, &mut decoded)
                .is_ok()
                && decoded == page
        );
    }
}
