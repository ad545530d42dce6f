//! Parses INI files: `[section]` headers and `key = value` lines.

use crate::section::Setting;
use crate::text::{FileLocation, Text};

pub enum IniLine {
    Section(String, FileLocation),
    Key(String, Setting),
}

/// The lines that are neither empty nor comments. A line that ends in a backslash is joined to the next.
pub fn joined_statements(text: &Text) -> impl Iterator<Item = (FileLocation, String)> {
    let mut lines = text.statements();
    std::iter::from_fn(move || {
        let (place, line) = lines.next()?;
        let mut line = String::from(line);
        while line.ends_with('\\') {
            line.pop();
            line += lines.next().map_or("", |(_, next)| next);
        }
        Some((place, line))
    })
}

pub fn lines(text: &Text) -> impl Iterator<Item = anyhow::Result<IniLine>> {
    joined_statements(text).map(|(place, line)| {
        if let Some(name) = section_name(&line) {
            return Ok(IniLine::Section(name.into(), place));
        }
        let Some((key, value)) = line.split_once(['=', ':']) else {
            return Err(place.error("this is neither a [section] nor a key = value"));
        };
        // The value of `set!` is a shell command, so keep its quotes, `#` and `;`.
        let text = match key.starts_with("set!") {
            true => value.trim(),
            false => bare(value),
        };
        let text = text.into();
        Ok(IniLine::Key(key.trim().into(), Setting { text, place }))
    })
}

pub fn section_name(line: &str) -> Option<&str> {
    Some(line.strip_prefix('[')?.split_once(']')?.0.trim())
}

/// Removes the quotes or a trailing comment from a value. Inside a path, `#` and `;` do not start a comment.
fn bare(value: &str) -> &str {
    let value = value.trim();
    for quote in ['"', '\''] {
        if let Some((quoted, _)) = value
            .strip_prefix(quote)
            .and_then(|rest| rest.split_once(quote))
        {
            return quoted.trim();
        }
    }
    let mut heads = value
        .match_indices(['#', ';'])
        .map(|(offset, _)| &value[..offset]);
    let head = heads.find(|head| !head.starts_with('/') || head.ends_with(char::is_whitespace));
    head.unwrap_or(value).trim_end()
}
