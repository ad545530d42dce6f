//! Restores the line breaks of a table that a mailer has refilled as one paragraph.
//!
//! Each heading, row and line of latencies gets a line of its own to start on. The breaks that the mailer added
//! stay, because the table's parser joins wrapped lines anyway.

use crate::import::cells::in_cell;
use crate::import::text::InputLine;

/// The fewest cells that a row or a line of latencies has. Fewer may be part of a machine's name.
const MIN_CELLS: usize = 4;
/// After this many words in a row that are not cells, the table is over. It allows for a long machine name.
const MAX_OTHER_WORDS: usize = 8;

/// Splits the refilled lines among `lines`. The pieces keep their line's number. `None` if that gives more than
/// `most` lines.
pub fn split(lines: Vec<InputLine>, most: usize) -> Option<Vec<InputLine>> {
    let (mut pieces, mut position) = (Vec::with_capacity(lines.len()), Position::default());
    for InputLine { number, mut text } in lines {
        let mut start = 0;
        let mut words = words(&text).enumerate().peekable();
        while let Some((index, (offset, word))) = words.next() {
            if position.advance(word, index == 0, words.peek().is_none()) {
                let text = text[start..offset].trim_end().into();
                pieces.push(InputLine { number, text });
                start = offset;
            }
            (pieces.len() < most).then_some(())?;
        }
        drop(words);
        text.drain(..start);
        pieces.push(InputLine { number, text });
    }
    Some(pieces)
}

/// The words of `text`, with their offsets. Tabs do not separate words, as no mailer refills with them.
fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut end = 0;
    let all = text.split(' ').map(move |word| {
        end += word.len() + 1;
        (end - word.len() - 1, word)
    });
    all.filter(|(_, word)| !word.is_empty())
}

/// What the words so far say about the place in a table.
#[derive(Default)]
struct Position {
    /// True if the last word was the `%CP` of a heading.
    follows_unit: bool,
    is_in_table: bool,
    /// True once a line of this table had to be split.
    is_refilled: bool,
    /// How many of the last words were cells, and how many were not. One of the two is 0.
    cells: usize,
    other_words: usize,
}

impl Position {
    /// Moves past `word`. Returns true if a line should start with it, and does not.
    fn advance(&mut self, word: &str, starts_line: bool, ends_line: bool) -> bool {
        let is_cell = word.chars().all(in_cell) && !word.starts_with("--");
        // A terminal may have wrapped the line inside the unit.
        let is_unit = word.contains("/sec")
            || ends_line && ["K/sec", "/sec"].iter().any(|it| it.starts_with(word));
        let ends_heading = self.follows_unit && !is_unit;
        let is_csv = word.matches(',').count() > 1;
        // Any other word ends a row only in a refilled table, and only if it cannot be a damaged number.
        // Otherwise a row with a damaged cell could pass for a shorter row.
        let ends_row = is_csv
            || matches!(word, "Latency" | "Version")
            || word.ends_with("-Sequential")
            || self.is_refilled && !is_cell && !word.starts_with(|c: char| c.is_ascii_digit());
        let needs_break = !starts_line
            && (ends_heading || self.is_in_table && self.cells >= MIN_CELLS && ends_row);

        self.follows_unit = word == "%CP";
        (self.cells, self.other_words) = match is_cell {
            true => (self.cells + 1, 0),
            false if self.follows_unit => (0, 0),
            false => (0, self.other_words + 1),
        };
        self.is_in_table = (self.is_in_table || self.follows_unit)
            && !is_csv
            && self.other_words <= MAX_OTHER_WORDS;
        self.is_refilled = (self.is_refilled || needs_break) && self.is_in_table;
        needs_break
    }
}
