//! Trains a dictionary on sample pages, and measures how well a dictionary compresses.

use std::io;

use zerocopy::{FromZeros, IntoBytes};

use super::prepared::{EncodingDictionary, aligned};
use crate::encoder::DenseEncoder;
use crate::page::{PAGE, Page};
use crate::word;
use crate::word::{Codebook, WordModel};
use crate::zstd::{self, CompressorInput, Effort};

const MODEL_BYTES: usize = size_of::<WordModel>();
/// The most pages that a model is trained on. More pages do not improve the model.
const MODEL_PAGES: usize = 400;
/// A page with fewer bytes of literals than this is left out of zstd's training, which learns nothing from
/// it.
const FEWEST_LITERALS: usize = 64;

/// Trains a dictionary of at most `most_bytes` on `pages`. It overwrites `pages`, and it allocates. `None` if
/// training fails.
pub fn train(pages: &mut [Page], most_bytes: usize) -> Option<Vec<u8>> {
    // Shuffle, because both trainers give more weight to the first pages.
    fastrand::Rng::with_seed(0).shuffle(pages);
    let suited = pages.iter().filter(|page| word::suits_word_codec(page));
    let model = word::train(&Vec::from_iter(suited.take(MODEL_PAGES)))?;
    let mut codebook = Codebook::new_box_zeroed().ok()?;
    codebook.load(&model).then_some(())?;

    let (mut tokens, mut literals, mut lengths, mut end) = ([0; _], [0; PAGE], Vec::new(), 0);
    for number in 0..pages.len() {
        let length = word::split(&codebook, &pages[number], &mut tokens, &mut literals).literals;
        if length >= FEWEST_LITERALS {
            pages.as_flattened_mut()[end..][..length].copy_from_slice(&literals[..length]);
            lengths.push(length);
            end += length;
        }
    }
    let text = zstd::train(
        &pages.as_flattened()[..end],
        &lengths,
        most_bytes.checked_sub(MODEL_BYTES)?,
    );
    Some([model.as_bytes(), &text.unwrap_or_default()].concat())
}

/// Measures the compressed size of sample pages, so that dictionaries can be compared.
pub struct DictionaryTrial(DenseEncoder, EncodingDictionary);

impl DictionaryTrial {
    pub fn new() -> io::Result<Self> {
        Ok(Self(
            DenseEncoder::new(CompressorInput::Cluster(Effort::Thorough))?,
            EncodingDictionary::new(Effort::Thorough)?,
        ))
    }

    /// The total bytes of `pages` when each is compressed alone with the dictionary `content`. An empty
    /// `content` means no dictionary.
    pub fn total_size(&mut self, pages: &[Page], content: &[u8]) -> usize {
        let Self(encoder, dictionary) = self;
        let content = (!content.is_empty()).then(|| (1, aligned(content)));
        dictionary.load(content, Effort::Thorough);
        let sizes = pages
            .chunks(1)
            .map(|page| encoder.encode(page, dictionary).0.len());
        sizes.sum()
    }
}
