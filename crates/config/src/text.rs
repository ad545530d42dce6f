//! Reads configuration files as text, and builds messages that point at their lines.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, bail};
use denseram_linux::files::open_input;
use denseram_size::{self as size, MIB};

const MAX_FILE_BYTES: u64 = MIB;
const MAX_DROP_INS: usize = 1024;
/// The most characters that a message shows of one word, and of one line.
const MAX_WORD: usize = 300;
const MAX_LINE: usize = 1000;

/// A location for a message: a file, and optionally a line number.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLocation {
    file: PathBuf,
    line: Option<usize>,
}

impl FileLocation {
    pub fn whole(file: &Path) -> Self {
        Self {
            file: file.into(),
            line: None,
        }
    }

    /// An error whose message starts with this location.
    pub fn error(&self, message: impl fmt::Display) -> anyhow::Error {
        anyhow::Error::msg(self.remark(message))
    }

    /// Formats `FILE:LINE: MESSAGE`, escaped and shortened so that it is safe to print whatever it quotes.
    pub fn remark(&self, message: impl fmt::Display) -> String {
        printable(&shortened(&format!("{self}: {message}")))
    }
}

impl fmt::Display for FileLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.file.display())?;
        self.line
            .map_or(Ok(()), |line| write!(formatter, ":{line}"))
    }
}

/// A file's contents, with all line endings converted to `\n`.
pub struct Text {
    pub path: PathBuf,
    pub content: String,
    line_starts: Vec<usize>,
}

impl Text {
    /// Reads a file in UTF-8, or in UTF-16 with a byte order mark. Invalid bytes become U+FFFD, which is
    /// harmless in a comment and is rejected in a path.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        open_input(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?}"))?;
        let place = FileLocation::whole(path);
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

    /// The location of the line that contains the byte at `offset`.
    pub fn place(&self, offset: usize) -> FileLocation {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        FileLocation {
            file: self.path.clone(),
            line: Some(line),
        }
    }

    /// The trimmed lines that are neither empty nor comments.
    pub fn statements(&self) -> impl Iterator<Item = (FileLocation, &str)> {
        self.content
            .lines()
            .map(str::trim)
            .zip(&self.line_starts)
            .filter(|(line, _)| !line.is_empty() && !line.starts_with(['#', ';']))
            .map(|(line, &start)| (self.place(start), line))
    }
}

/// False only if `path` is known not to exist. Any other error gives true, so that reading the file reports
/// that error.
pub fn is_present(path: &Path) -> bool {
    !matches!(fs::symlink_metadata(path), Err(error) if error.kind() == ErrorKind::NotFound)
}

/// Lists the files with `extension` in `directories`, sorted by name. If several directories have the same
/// name, the last directory's file is used.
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

/// Escapes control characters, so that quoted text cannot add lines or send commands to the terminal.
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

/// Cuts the middle out of very long words and lines, which can only come from quoted input. The cause at the
/// start of the message and the advice at its end are kept.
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

/// The candidate that is most similar to `word`, to suggest for a mistyped key.
pub fn nearest<'a>(word: &str, candidates: &[&'a str]) -> &'a str {
    // Limit the length, as the edit distance needs memory for every pair of letters.
    let word = String::from_iter(word.chars().take(MAX_WORD))
        .to_lowercase()
        .replace('_', "-");
    // Give a bonus for a shared part or a prefix. By edit distance alone, `zram-size` is far from `size`.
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
