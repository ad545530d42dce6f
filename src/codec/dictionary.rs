//! A dictionary: a model for the word codec, then a zstd dictionary for its literals and for other
//! pages. One of format 1 has only the second. The second may be empty.

use std::io;
use std::sync::Arc;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::encoder::{split, suits_word_codec};
use super::word::{self, Codebook, Model};
use super::zstd::{self, CDict, Content, DDict, Effort, Input, Parameters};
use super::{ClusterEncoder, PAGE, Page};
use crate::sys::memory::Buffer;

const MODEL_BYTES: usize = size_of::<Model>();
/// More pages give no better a model.
const MODEL_PAGES: usize = 400;
/// zstd's trainer learns nothing from fewer bytes of literals.
const FEWEST_LITERALS: usize = 64;

pub fn has_model(content: &[u8]) -> bool {
    Model::split_from(content).0.is_some()
}

/// Where zstd's part starts.
fn start_of_zstd(content: &Content) -> usize {
    Model::split_from((**content).as_ref())
        .0
        .map_or(0, size_of_val)
}

/// A dictionary prepared for decoding.
pub struct DecodingDictionary {
    pub(super) ddict: DDict,
    content: Option<Content>,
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

    /// False if `content` is not a dictionary.
    pub fn load(&mut self, content: Content) -> bool {
        self.content = Some(content.clone());
        self.ddict.load(content.clone(), start_of_zstd(&content))
    }

    pub(super) fn model(&self) -> Option<&Model> {
        Model::split_from(self.content.as_deref()?.as_ref()).0
    }

    pub fn release(&mut self) {
        self.content = None;
        self.ddict.release();
    }
}

/// A dictionary prepared for encoding with one effort, or just the effort.
pub struct EncodingDictionary {
    cdict: CDict,
    codebook: Buffer,
    has_codebook: bool,
    /// The number that objects know it by; 0 for none.
    id: u8,
    effort: Effort,
}

impl EncodingDictionary {
    /// With room for efforts up to `most`.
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

    /// Takes `content` with its number. If that is no dictionary, it goes on with none.
    pub fn load(&mut self, content: Option<(u8, Content)>, effort: Effort) {
        (self.id, self.has_codebook, self.effort) = (0, false, effort);
        let Some((id, content)) = content else { return };
        if self
            .cdict
            .load(content.clone(), start_of_zstd(&content), effort)
        {
            let model = Model::split_from((*content).as_ref()).0;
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

/// Trains a dictionary of at most `most_bytes` on `pages`, which it leaves changed. It allocates.
pub fn train(pages: &mut [Page], most_bytes: usize) -> Option<Vec<u8>> {
    // The trainers favour the pages that come first.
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

/// A copy of a dictionary's bytes, aligned as a model must be.
pub fn aligned(content: &[u8]) -> Content {
    struct Copy(Vec<u64>, usize);
    impl AsRef<[u8]> for Copy {
        fn as_ref(&self) -> &[u8] {
            &self.0.as_bytes()[..self.1]
        }
    }
    let mut words = vec![0; content.len().div_ceil(size_of::<u64>())];
    words.as_mut_bytes()[..content.len()].copy_from_slice(content);
    Arc::new(Copy(words, content.len()))
}

/// Measures how well dictionaries do.
pub struct Trial(ClusterEncoder, EncodingDictionary);

impl Trial {
    pub fn new() -> io::Result<Self> {
        Ok(Self(
            ClusterEncoder::new(Input::Cluster(Effort::Thorough))?,
            EncodingDictionary::new(Effort::Thorough)?,
        ))
    }

    /// What `pages` come to, one by one, with this dictionary or, if it is empty, with none.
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
