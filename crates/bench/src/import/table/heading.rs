//! Finds the three-line headings of bonnie++'s tables.
//!
//! The search runs on the text with all white space removed, so that spacing and wrapping do not matter.

use crate::import::cells;
use crate::import::text::InputLine;

/// How many bytes after a heading's first title are searched for its end. A real heading is far shorter.
const MAX_HEADING_BYTES: usize = 300;
const UNIT: &str = "/sec%CP";

/// Which of bonnie++'s two tables a heading starts: the large file's, or the small files'.
#[derive(Clone, Copy, PartialEq)]
pub enum TableKind {
    Data,
    Files,
}

pub struct Heading {
    pub half: TableKind,
    pub version: Option<String>,
    /// The machine's name, which some small-file headings include.
    pub name: String,
    pub concurrency: Option<u64>,
    /// The indices of the heading's first and last line.
    pub first: usize,
    pub last: usize,
    /// The length of the heading's longest line. A shorter line cannot have been wrapped inside a word.
    pub width: usize,
    pub is_wrapped: bool,
    /// True if runs of spaces were preserved, so that the columns still line up.
    pub is_aligned: bool,
}

pub fn find(lines: &[InputLine]) -> Vec<Heading> {
    let mut unspaced = Unspaced {
        lines,
        text: String::new(),
        line_starts: Vec::new(),
    };
    for line in lines {
        unspaced.line_starts.push(unspaced.text.len());
        unspaced.text.extend(line.text.split_whitespace());
    }
    let titles = unspaced.text.match_indices("Sequential");
    titles
        .filter_map(|(at, _)| unspaced.heading_at(at))
        .collect()
}

struct Unspaced<'a> {
    lines: &'a [InputLine],
    text: String,
    line_starts: Vec<usize>,
}

impl Unspaced<'_> {
    fn line_at(&self, position: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= position) - 1
    }

    fn heading_at(&self, title: usize) -> Option<Heading> {
        let after = &self.text[title..self.text.floor_char_boundary(title + MAX_HEADING_BYTES)];
        let half = match after.strip_prefix("Sequential")?.get(..7)? {
            "Output-" => TableKind::Data,
            "Create-" => TableKind::Files,
            _ => return None,
        };
        let (last_unit, _) = after.match_indices(UNIT).nth(5)?;
        let after = &after[..last_unit];
        // If this heading is cut off, the units that were found belong to the next heading.
        if after.matches("Sequential").count() > if half == TableKind::Data { 2 } else { 1 } {
            return None;
        }

        let before = &self.text[self.text.ceil_char_boundary(title.saturating_sub(40))..title];
        let dashes = before.len() - before.trim_end_matches('-').len();
        let version = (before.trim_end_matches('-').rsplit_once("Version"))
            .map(|(_, version)| version)
            .filter(|version| version.starts_with(|c: char| c.is_ascii_digit()));
        let start = title - dashes.min(6) - version.map_or(0, |it| "Version".len() + it.len());
        let (first, last) = (
            self.line_at(start),
            self.line_at(title + last_unit + UNIT.len() - 1),
        );

        let between = |from: &str, to: &str| Some(after.split_once(from)?.1.split_once(to)?.0);
        let lines = &self.lines[first..=last];
        // Only the pieces of a refilled line share a number.
        let is_refilled =
            (self.lines.get(last + 1)).is_some_and(|next| next.number == self.lines[last].number);
        let name = between("RandomCreate", "-Create-")
            .unwrap_or("")
            .trim_start_matches('-');
        Some(Heading {
            half,
            version: version.map(String::from),
            name: with_its_spaces(name, lines).into(),
            concurrency: between("Concurrency", "-").and_then(cells::whole),
            first,
            last,
            width: lines.iter().map(|line| line.text.len()).max()?,
            is_wrapped: lines.len() > 3 || is_refilled,
            is_aligned: lines.iter().any(|line| line.text.contains("    ")),
        })
    }
}

fn with_its_spaces<'a>(squeezed_name: &'a str, lines: &'a [InputLine]) -> &'a str {
    let mut starts = lines
        .iter()
        .filter_map(|line| line.text.split("-Create-").next());
    let name = starts.find(|start| start.split_whitespace().collect::<String>() == squeezed_name);
    name.map_or(squeezed_name, str::trim)
}
