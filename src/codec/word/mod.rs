//! The dense codec for memory pages, which are mostly aligned pointers and small numbers in objects of a
//! few sizes.
//!
//! A page is 512 words. Each is a *reference* plus a small *residual*. The usual reference is the
//! word one *stride* back, which in a heap is the same field of the previous object. An *op* says
//! which reference it is, and how wide the residual. Ops have Huffman codes, chosen by the op one
//! stride back. Words that fit no op are *literals*, and are kept apart for zstd to work on.
//!
//! Ops and codes are in a [`Model`] that is trained on the store's own pages. The codec is plain
//! integer code, so it gives the same bytes on every processor.

mod classes;
mod decode;
mod dispatch;
mod encode;
mod model;
mod parse;
#[cfg(test)]
mod tests;
mod train;

pub use self::dispatch::{decode, encode};
pub use self::encode::Codebook;
pub use self::model::Model;
pub use self::train::train;
use super::PAGE;

/// A page's tokens, and after them any bytes. Its fixed length spares the bounds checks.
pub type Tokens = [u8; PAGE + 8];
