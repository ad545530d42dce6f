//! Trains dictionaries, and prepares them for encoding and decoding.
//!
//! A dictionary is a model for the word codec, followed by a zstd dictionary. The zstd dictionary serves the
//! word codec's literals and the pages that do not suit that codec. It may be empty. A dictionary of format 1
//! has no model.

use std::io;
use std::sync::Arc;

use denseram_linux::memory::Buffer;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::encoder::{split, suits_word_codec};
use super::word::{self, Codebook, WordModel};
use super::zstd::{self, CDict, CompressorInput, DDict, DictionaryContent, Effort, Parameters};
use super::{ClusterEncoder, PAGE, Page};

const MODEL_BYTES: usize = size_of::<WordModel>();
/// The most pages that a model is trained on. More pages do not improve the model.
const MODEL_PAGES: usize = 400;
/// A page with fewer bytes of literals than this is left out of zstd's training, which learns nothing from
/// it.
const FEWEST_LITERALS: usize = 64;

pub fn has_model(content: &[u8]) -> bool {
    WordModel::split_from(content).0.is_some()
}

/// The byte offset of the zstd dictionary in `content`.
fn start_of_zstd(content: &DictionaryContent) -> usize {
    WordModel::split_from((**content).as_ref())
        .0
        .map_or(0, size_of_val)
}

/// A dictionary prepared for decoding.
pub struct DecodingDictionary {
    pub(super) ddict: DDict,
    content: Option<DictionaryContent>,
}

impl DecodingDictionary {
    pub fn new() -> io::Result<Self> {
        DDict::new().map(|ddict| Self {
            ddict,
            content: None,
        })
    }

    pub fn bytes() -> usize {
        DDict::bytes()
    }

    /// Prepares `content` for decoding. Returns false if it is not a valid dictionary.
    pub fn load(&mut self, content: DictionaryContent) -> bool {
        self.content = Some(content.clone());
        self.ddict.load(content.clone(), start_of_zstd(&content))
    }

    pub(super) fn model(&self) -> Option<&WordModel> {
        WordModel::split_from(self.content.as_deref()?.as_ref()).0
    }

    pub fn release(&mut self) {
        self.content = None;
        self.ddict.release();
    }
}

/// A dictionary prepared for encoding at one [`Effort`]. With no dictionary loaded, it holds only the effort.
pub struct EncodingDictionary {
    cdict: CDict,
    codebook: Buffer,
    has_codebook: bool,
    /// The dictionary number that goes into object headers, or 0 if no dictionary is loaded.
    id: u8,
    effort: Effort,
}

impl EncodingDictionary {
    /// Reserves enough memory for any effort up to `most`.
    pub fn new(most: Effort) -> io::Result<Self> {
        Ok(Self {
            cdict: CDict::new(most)?,
            codebook: Buffer::scratch(size_of::<Codebook>())?,
            has_codebook: false,
            id: 0,
            effort: most,
        })
    }

    pub fn bytes(most: Effort) -> usize {
        CDict::bytes(most) + Buffer::bytes_for(size_of::<Codebook>())
    }

    /// Loads a dictionary, given as (number, bytes). If `content` is `None` or invalid, encoding uses no
    /// dictionary.
    pub fn load(&mut self, content: Option<(u8, DictionaryContent)>, effort: Effort) {
        (self.id, self.has_codebook, self.effort) = (0, false, effort);
        let Some((id, content)) = content else { return };
        if self
            .cdict
            .load(content.clone(), start_of_zstd(&content), effort)
        {
            let model = WordModel::split_from((*content).as_ref()).0;
            let both = model.zip(Codebook::mut_from_bytes(&mut self.codebook).ok());
            (self.id, self.has_codebook) = (
                id,
                both.is_some_and(|(model, codebook)| codebook.load(model)),
            );
        }
    }

    pub fn id(&self) -> u8 {
        self.id
    }

    pub(super) fn codebook(&self) -> Option<&Codebook> {
        Codebook::ref_from_bytes(&self.codebook)
            .ok()
            .filter(|_| self.has_codebook)
    }

    pub(super) fn parameters(&self) -> Parameters<'_> {
        match self.id {
            0 => Parameters::Effort(self.effort),
            _ => Parameters::Dictionary(&self.cdict),
        }
    }

    pub fn release(&mut self) {
        (self.id, self.has_codebook) = (0, false);
        self.cdict.release();
        self.codebook.release();
    }
}

/// Trains a dictionary of at most `most_bytes` on `pages`. It overwrites `pages`, and it allocates. `None` if
/// training fails.
pub fn train(pages: &mut [Page], most_bytes: usize) -> Option<Vec<u8>> {
    // Shuffle, because both trainers give more weight to the first pages.
    fastrand::Rng::with_seed(0).shuffle(pages);
    let suited = pages.iter().filter(|page| suits_word_codec(page));
    let model = word::train(&Vec::from_iter(suited.take(MODEL_PAGES)))?;
    let mut codebook = Codebook::new_box_zeroed().ok()?;
    codebook.load(&model).then_some(())?;

    let (mut tokens, mut literals, mut lengths, mut end) = ([0; _], [0; PAGE], Vec::new(), 0);
    for number in 0..pages.len() {
        let length = split(&codebook, &pages[number], &mut tokens, &mut literals).literals;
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

/// Copies a dictionary's bytes to 8-byte aligned memory, which its model requires.
pub fn aligned(content: &[u8]) -> DictionaryContent {
    struct AlignedBytes(Vec<u64>, usize);
    impl AsRef<[u8]> for AlignedBytes {
        fn as_ref(&self) -> &[u8] {
            &self.0.as_bytes()[..self.1]
        }
    }
    let mut words = vec![0; content.len().div_ceil(size_of::<u64>())];
    words.as_mut_bytes()[..content.len()].copy_from_slice(content);
    Arc::new(AlignedBytes(words, content.len()))
}

/// Measures the compressed size of sample pages, so that dictionaries can be compared.
pub struct DictionaryTrial(ClusterEncoder, EncodingDictionary);

impl DictionaryTrial {
    pub fn new() -> io::Result<Self> {
        Ok(Self(
            ClusterEncoder::new(CompressorInput::Cluster(Effort::Thorough))?,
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
