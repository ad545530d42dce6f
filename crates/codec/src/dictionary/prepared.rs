//! Prepares a dictionary's bytes for encoding or for decoding.

use std::io;
use std::sync::Arc;

use denseram_linux::memory::Buffer;
use zerocopy::{FromBytes, IntoBytes};

use crate::word::{Codebook, WordModel};
use crate::zstd::{CDict, DDict, DictionaryContent, Effort, Parameters};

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
    pub(crate) ddict: DDict,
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

    pub(crate) fn model(&self) -> Option<&WordModel> {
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

    pub(crate) fn effort(&self) -> Effort {
        self.effort
    }

    pub(crate) fn codebook(&self) -> Option<&Codebook> {
        Codebook::ref_from_bytes(&self.codebook)
            .ok()
            .filter(|_| self.has_codebook)
    }

    pub(crate) fn parameters(&self) -> Parameters<'_> {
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
