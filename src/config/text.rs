//! Small text files as people save them, and places in them.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::size::{self, MIB};
use crate::sys::files::open_input;

const MAX_FILE_BYTES: u64 = MIB;
const MAX_DROP_INS: usize = 1024;
/// The most characters of a word, and of a line, that a message shows.
const MAX_WORD: usize = 300;
const MAX_LINE: usize = 1000;

/// A file, or a line in one.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    file: PathBuf,
    line: Option<usize>,
}

impl Place {
    pub fn whole(file: &Path) -> Self {
        Self {
            file: file.into(),
            line: None,
        }
    }

    /// An error about this place.
    pub fn error(&self, message: impl fmt::Display) -> anyhow::Error {
        anyhow::Error::msg(self.remark(message))
    }

    /// A sentence about this place, safe to show whatever it quotes.
    pub fn remark(&self, message: impl fmt::Display) -> String {
        printable(&shortened(&format!("{self}: {message}")))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.file.display())?;
        self.line
            .map_or(Ok(()), |line| write!(formatter, ":{line}"))
    }
}

/// A file's contents, with every line ending as `\n`.
pub struct Text {
    pub path: PathBuf,
    pub content: String,
    line_starts: Vec<usize>,
}

impl Text {
    /// Reads UTF-8, or UTF-16 with a byte order mark. Other bytes become U+FFFD, which does no
    /// harm in a comment and is refused in a path.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        open_input(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?}"))?;
        let place = Place::whole(path);
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let most = size::format(MAX_FILE_BYTES);
            return Err(place.error(format!("a configuration file may have at most {most}")));
        }
        let content = encoding_rs::UTF_8.decode(&bytes).0;
        if content.contains('\0') {
            return Err(place.error("this is not text; if it should be, save it as UTF-8"));
        }
        let content = content.replace("\r\n", "\n").replace('\r', "\n");
        let later_starts = content.match_indices('\n').map(|(offset, _)| offset + 1);
        let line_starts = [0].into_iter().chain(later_starts).collect();
        Ok(Self {
            path: path.into(),
            content,
            line_starts,
        })
    }

    /// The line that holds a byte offset.
    pub fn place(&self, offset: usize) -> Place {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        Place {
            file: self.path.clone(),
            line: Some(line),
        }
    }

    /// The trimmed lines that are neither empty nor comments.
    pub fn statements(&self) -> impl Iterator<Item = (Place, &str)> {
        self.content
            .lines()
            .map(str::trim)
            .zip(&self.line_starts)
            .filter(|(line, _)| !line.is_empty() && !line.starts_with(['#', ';']))
            .map(|(line, &start)| (self.place(start), line))
    }
}

/// Whether there is something to read. What cannot be examined counts, so that reading says why.
pub fn is_present(path: &Path) -> bool {
    !matches!(fs::symlink_metadata(path), Err(error) if error.kind() == ErrorKind::NotFound)
}

/// The files with this extension, ordered by name. Of equal names, the later directory's wins.
pub fn drop_ins(directories: &[PathBuf], extension: &str) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = BTreeMap::new();
    for directory in directories.iter().filter(|path| path.is_dir()) {
        let unreadable = || format!("cannot read {directory:?}");
        for entry in fs::read_dir(directory).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            let (name, path) = (entry.file_name(), entry.path());
            let hidden = name.as_encoded_bytes().starts_with(b".");
            if !hidden && path.extension().is_some_and(|found| found == extension) {
                files.insert(name, path);
            }
            if files.len() > MAX_DROP_INS {
                bail!("{directory:?} has more than {MAX_DROP_INS} drop-ins; merge some");
            }
        }
    }
    Ok(files.into_values().collect())
}

/// Escapes control characters, so that text can neither start a line nor steer a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Cuts the middle out of a message's overlong words and lines, which can only be quoted input.
/// The cause at its start and the advice at its end stay.
pub fn shortened(message: &str) -> String {
    let cut = |text: &str, most: usize, kept: usize| {
        let letters = Vec::from_iter(text.chars());
        if letters.len() <= most {
            return text.to_string();
        }
        let ends = [
            &letters[..kept],
            &['.'; 3],
            &letters[letters.len() - kept..],
        ];
        String::from_iter(ends.concat())
    };
    let line = |line: &str| {
        let words = Vec::from_iter(line.split(' ').map(|word| cut(word, MAX_WORD, 40)));
        cut(&words.join(" "), MAX_LINE, 250)
    };
    Vec::from_iter(message.split('\n').map(line)).join("\n")
}

/// The candidate that `word` most resembles.
pub fn nearest<'a>(word: &str, candidates: &[&'a str]) -> &'a str {
    // Comparing takes memory for every pair of letters.
    let word = String::from_iter(word.chars().take(MAX_WORD))
        .to_lowercase()
        .replace('_', "-");
    // `zram-size` and `swap-priority` are far from `size` and `priority` letter by letter.
    let likeness = |candidate: &str| {
        let shares_part = word.split('-').any(|part| part == candidate);
        let spelling = strsim::normalized_damerau_levenshtein(&word, candidate);
        let bonus = if shares_part || candidate.starts_with(&word) {
            0.25
        } else {
            0.0
        };
        spelling + bonus
    };
    let best = candidates
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.copied().unwrap_or_default()
}
