//! The word codec: the dense codec for memory pages. Such pages hold mostly aligned pointers and small
//! numbers, in heap objects of a few sizes.
//!
//! A page is 512 words of 8 bytes. Each word is encoded as a *reference* (a predicted value) plus a small
//! *residual*. The usual reference is the word one *stride* back, which in a heap is the same field of the
//! previous object.
//!
//! The output is a series of *tokens*, each an *op* and its operands. The op says which reference to use, and
//! how many bits the residual has. Ops are Huffman coded. The op one stride back is the *context*, which
//! selects the table of codes. Words that no op predicts cheaply are *literals*. They are collected
//! separately, and compressed with zstd.
//!
//! The ops and their codes form a [`WordModel`], which is trained on the store's own pages. The codec uses
//! only integer arithmetic, so its output is the same on every CPU.

mod classes;
mod decode;
mod dispatch;
mod encode;
mod model;
mod parse;
mod split;
#[cfg(test)]
mod tests;
mod tokens;
mod train;

pub use self::dispatch::decode;
pub use self::encode::Codebook;
pub use self::model::WordModel;
pub use self::split::{split, suits_word_codec};
pub use self::train::train;
