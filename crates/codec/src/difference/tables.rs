//! The format's numbers, and where each decision's trained weights are. A table's comment names
//! the context that selects a row.

use super::odds::Table;

/// The longest stride, in words.
pub const STRIDES: usize = 64;

// The forms of a word that no guess got right.
pub const NEAR: usize = 0;
pub const HALVES: usize = 1;
pub const COPY: usize = 2;
pub const BYTES: usize = 3;

/// The number of ways in which a word can be coded: 8 guesses and 4 forms.
pub const WAYS: usize = 12;

/// Which guess is right, by the ways of the last word and of the word a stride earlier.
pub const BY_WAYS: Table = Table::NONE.then(WAYS * WAYS, 8);
/// Which guess is right, by the guess's kind and by which values agree with it.
pub const BY_AGREEMENT: Table = BY_WAYS.then(64, 8);
/// Whether a run follows, by the number of runs just before.
pub const RUN: Table = BY_AGREEMENT.then(4, 1);
/// The form, by the first guess's kind and the last word's way.
pub const FORM: Table = RUN.then(4 * WAYS, 4);
/// The base, by the first guess's kind, for a word and for each half.
pub const BASE: Table = FORM.then(4 * 3, 8);
/// Whether a residual is 0, by the base's class.
pub const EXACT: Table = BASE.then(32, 1);
/// A residual's sign and trailing zeros, by the base's class.
pub const SCALE: Table = EXACT.then(32, 8);
/// A residual's length, by the base's kind and the trailing zeros.
pub const LENGTH: Table = SCALE.then(16, 64);
/// A short residual's first bits, by its length.
pub const TOP: Table = LENGTH.then(8, 8);
/// The top bits of the distance to a word that is copied.
pub const DISTANCE: Table = TOP.then(1, 16);
/// Whether the copy cursor moves before a word's bytes, by the last word's way.
pub const MOVE: Table = DISTANCE.then(WAYS, 1);
/// Whether a byte is the copy cursor's, and whether it is 0, by the bytes before it.
pub const BYTE_FLAGS: Table = MOVE.then(64, 2);
/// A byte's bits, by whether the byte before is a small letter.
pub const LITERAL: Table = BYTE_FLAGS.then(2, 256);
