//! Trains dictionaries, and prepares them for encoding and decoding.
//!
//! A dictionary is a model for the word codec, followed by a zstd dictionary. The zstd dictionary serves the
//! word codec's literals and the pages that do not suit that codec. It may be empty. A dictionary of format 1
//! has no model.

pub(crate) mod prepared;
mod training;

pub use self::prepared::{DecodingDictionary, EncodingDictionary, aligned, has_model};
pub use self::training::{DictionaryTrial, train};
