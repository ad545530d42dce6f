//! Parses files in the format of fstab(5).

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// A line of `/etc/fstab`.
pub struct FstabLine {
    pub source: String,
    pub directory: PathBuf,
    pub kind: String,
    pub options: String,
}

impl FstabLine {
    /// `None` for a comment, or a line with fewer than three fields.
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        Some(Self {
            source: fields
                .next()
                .filter(|first| !first.starts_with('#'))?
                .into(),
            directory: unescape(fields.next()?.as_bytes()),
            kind: fields.next()?.into(),
            options: fields.next().unwrap_or_default().into(),
        })
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|given| given == option)
    }
}

/// The lines of the file at `path`. A missing file counts as empty, as some systems have no fstab.
pub fn read(path: &Path) -> Vec<FstabLine> {
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .lines()
        .filter_map(FstabLine::parse)
        .collect()
}

/// Undoes the `\040` escapes of paths in fstab and in `/proc`.
pub fn unescape(field: &[u8]) -> PathBuf {
    let (mut path, mut rest) = (Vec::new(), field);
    while let [first, tail @ ..] = rest {
        let code = tail
            .get(..3)
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let escaped = code.filter(|_| *first == b'\\');
        path.push(escaped.unwrap_or(*first));
        rest = &tail[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}
