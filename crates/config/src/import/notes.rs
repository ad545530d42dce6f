//! Collects an import's messages about settings that were changed or dropped.

use std::collections::HashSet;
use std::fmt::Display;

use crate::text::FileLocation;

/// The messages for the user, one line each, in the order in which they were added.
#[derive(Default)]
pub struct ImportNotes(Vec<String>);

impl ImportNotes {
    pub fn add(&mut self, place: &FileLocation, note: impl Display) {
        self.0.push(place.remark(note));
    }

    /// Adds a note without a location in front. The note is not escaped, so the note must be safe to print.
    pub fn add_verbatim(&mut self, note: impl Into<String>) {
        self.0.push(note.into());
    }

    /// Keeps only the first of several equal notes.
    pub fn remove_repeats(&mut self) {
        let mut seen = HashSet::new();
        self.0.retain(|note| seen.insert(note.clone()));
    }

    pub fn lines(&self) -> &[String] {
        &self.0
    }
}
