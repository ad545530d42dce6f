//! Holds the pages that were found in some processes or files, before any page is read.

use super::limits::Limits;
use super::population::Population;

/// The result of listing the pages of some processes or files.
pub struct PageListing {
    pub population: Population,
    pub sources: u64,
    /// The number of inodes that a directory tree needs.
    pub inodes: u64,
    pub notes: Vec<String>,
}

impl PageListing {
    pub fn new(limits: &Limits) -> Self {
        Self {
            population: Population::new(limits.list_bytes),
            sources: 0,
            inodes: 0,
            notes: Vec::new(),
        }
    }
}
