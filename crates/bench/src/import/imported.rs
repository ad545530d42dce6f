//! What reading one input gives to the caller.

use crate::results::Results;

/// The results read from one input, and the problems found in it.
pub struct ImportedResults {
    pub results: Results,
    pub problems: Vec<Problem>,
}

#[derive(Debug, PartialEq)]
pub struct Problem {
    /// The line number in the input, counted from 1.
    pub line: usize,
    pub message: String,
}
