//! What the parsers of rows, tables and sheets find in a range of lines: a run, or a damaged result.

use crate::results::Run;

/// A parsed run. `first` and `last` are its indices in the list of non-blank lines.
pub struct ParsedRun {
    pub run: Run,
    pub first: usize,
    pub last: usize,
}

/// Lines that look like the start of a result, but could not be parsed.
pub struct DamagedResult {
    pub message: String,
    pub first: usize,
    pub last: usize,
}
