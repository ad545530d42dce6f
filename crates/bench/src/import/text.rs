//! Decodes pasted text, and removes the markup that editors, terminals, mail and forums add.
//!
//! Wrapped lines are rejoined later, by the parsers of rows and tables.

use std::borrow::Cow;
use std::char::REPLACEMENT_CHARACTER;

use quoted_printable::ParseMode;

use super::shell;

/// The tags that forums and mail archives put around pasted text.
const TAGS: [&str; 8] = [
    "[code]", "[/code]", "<pre>", "</pre>", "<code>", "</code>", "<br>", "<br />",
];

/// A non-blank line, without mail quoting or a shell prompt. Other spaces are kept.
pub struct InputLine {
    /// The line number in the input, counted from 1.
    pub number: usize,
    pub text: String,
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, and ends every line with `\n`. Invalid bytes become
/// U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let mut text = encoding_rs::UTF_8.decode(bytes).0.into_owned();
    // Files joined with cat have byte order marks in the middle.
    for (odd, plain) in [
        ("\u{feff}", ""),
        ("\r\r\n", "\n"),
        ("\r\n", "\n"),
        ("\r", "\n"),
    ] {
        if text.contains(odd) {
            text = text.replace(odd, plain);
        }
    }
    text
}

/// Splits `text` into cleaned, non-blank lines. `None` if there are more than `most` of them.
pub fn lines(text: &str, most: usize) -> Option<Vec<InputLine>> {
    let mut lines = Vec::new();
    let (mut rest, mut is_encoded) = (text.lines(), None);
    let mut number = 0;
    while let Some(raw) = rest.next() {
        number += 1;
        if raw.is_empty() {
            is_encoded = None;
            continue;
        }
        // Detect quoted-printable for each paragraph. A mailbox can mix encodings, and decoding plain text
        // would damage a name such as `-m stripe=64`.
        let mut paragraph =
            std::iter::once(raw).chain(rest.clone().take_while(|it| !it.is_empty()));
        let is_encoded = *is_encoded.get_or_insert_with(|| paragraph.any(shows_quoted_printable));
        let (first, mut text) = (number, plain(raw));
        if is_encoded {
            let mut piece = raw;
            while is_soft_break(piece) {
                text.truncate(text.trim_end().len().saturating_sub(1));
                piece = rest.next().unwrap_or_default();
                number += 1;
                text += unquoted(&plain(piece));
            }
            text = plain(&decode_quoted_printable(text));
        }
        let text = shell::without_start(unquoted(&text));
        let text = without_end_marks(text);
        if !text.trim().is_empty() {
            (lines.len() < most).then_some(())?;
            let (number, text) = (first, text.into());
            lines.push(InputLine { number, text });
        }
    }
    Some(lines)
}

/// Removes terminal escape sequences, HTML and forum tags, and unusual spaces.
fn plain(line: &str) -> String {
    let mut line = with_plain_microseconds(&without_escapes(line)).replace(is_odd_space, " ");
    line.retain(|c| !matches!(c, '`' | '\u{200b}' | '\u{1a}'));
    if line.contains(['&', '<', '[']) {
        line = line.replace("&gt;", ">").replace("&nbsp;", " ");
        for tag in TAGS {
            line = line.replace(tag, "");
        }
    }
    line
}

/// True if `line` ends in a quoted-printable soft line break: a single `=` at the end of a long line.
fn is_soft_break(line: &str) -> bool {
    (line.trim_end().strip_suffix('=')).is_some_and(|it| it.len() > 60 && !it.ends_with('='))
}

fn shows_quoted_printable(line: &str) -> bool {
    let has_space = line.trim_end().ends_with("=20") || line.starts_with("=20");
    is_soft_break(line) || has_space || line.contains("=C2=A0")
}

fn decode_quoted_printable(line: String) -> String {
    // Real quoted-printable is pure ASCII. Leave other lines alone, as the decoder would drop characters.
    match quoted_printable::decode(&line, ParseMode::Robust) {
        Ok(bytes) if line.is_ascii() => decode(&bytes),
        _ => line,
    }
}

/// Removes a stray mail quoting mark or a shell's backslash from the end of `line`.
fn without_end_marks(line: &str) -> &str {
    match line.trim_end().strip_suffix(['>', '|', '\\']) {
        Some(rest) => rest.trim_end_matches(['>', '|', '\\', ' ']),
        None => line,
    }
}

/// Rewrites a latency such as `586µs` as `586us`, also if the `µ` was decoded as U+FFFD.
fn with_plain_microseconds(line: &str) -> String {
    let mut plain = String::with_capacity(line.len());
    for (at, character) in line.char_indices() {
        let is_micro = matches!(character, 'µ' | REPLACEMENT_CHARACTER)
            && line[..at].ends_with(|c: char| c.is_ascii_digit())
            && (line[at + character.len_utf8()..].strip_prefix('s'))
                .is_some_and(|rest| !rest.starts_with(char::is_alphanumeric));
        plain.push(if is_micro { 'u' } else { character });
    }
    plain
}

/// U+FFFD counts as a space, because a Windows-1252 no-break space is decoded as U+FFFD. Such spaces pad
/// tables and group thousands.
fn is_odd_space(character: char) -> bool {
    character == REPLACEMENT_CHARACTER
        || character.is_whitespace() && !matches!(character, ' ' | '\t')
}

fn unquoted(mut line: &str) -> &str {
    while let Some(rest) = line.trim_start().strip_prefix(['>', '|']) {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

/// Removes a terminal's colour and cursor sequences.
fn without_escapes(line: &str) -> Cow<'_, str> {
    let Some((plain, rest)) = line.split_once("\x1b[") else {
        return line.into();
    };
    let after_sequence = |piece| str::split_once(piece, |c| ('@'..='~').contains(&c));
    let pieces = rest.split("\x1b[").filter_map(after_sequence);
    pieces
        .fold(plain.to_owned(), |all, (_, text)| all + text)
        .into()
}
