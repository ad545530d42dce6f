//! Compresses pages into objects, and back. An *object* is one compressed page, or a *cluster* of up to 8
//! pages, after a header that names the codec.
//!
//! Writes use a fast codec: [`stride`] for pages of pointers and numbers, and [`lz4`] for other pages.
//! Recompression, and writes while memory is short, use the [`word`] codec, and [`zstd`] for the data that the word codec cannot predict.
//! An idle page that resembles another page is stored as its [`difference`] from that page.

mod decoder;
pub mod dictionary;
pub mod difference;
mod encoder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod lz4;
mod object;
mod page;
mod page_words;
mod pointer_filter;
mod stride;
#[cfg(test)]
mod tests;
mod word;
pub mod zstd;

pub use self::decoder::Decoder;
pub use self::encoder::{DenseEncoder, EncodeMethod, PageEncoder, SharedCompressor};
pub use self::object::{
    CLUSTER, Codec, DIFFERENCE_OVERHEAD, Damaged, MAX_DIFFERENCE, MAX_HEADER, MAX_OBJECT,
    MAX_SINGLE, Object,
};
pub use self::page::{PAGE, Page, check, fill, pattern};
