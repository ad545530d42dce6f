//! Undoes what editors, terminals and mail do to text, short of rejoining its lines.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// A line that is not blank, without its mail quoting. Its other spaces are kept.
pub struct Line {
    /// From 1, in the input.
    pub number: usize,
    pub text: String,
}

pub fn decode(bytes: &[u8]) -> String {
    let encoding = match (Encoding::for_bom(bytes), bytes) {
        (Some((encoding, _)), _) => encoding,
        (None, [1..=255, 0, _, 0, ..]) => UTF_16LE,
        (None, [0, 1..=255, 0, _, ..]) => UTF_16BE,
        (None, _) if str::from_utf8(bytes).is_ok() => encoding_rs::UTF_8,
        (None, _) => WINDOWS_1252,
    };
    // Files joined with cat have byte-order marks in the middle.
    let mut text = encoding.decode(bytes).0.into_owned();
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

/// `None` if there are more than `most`.
pub fn lines(text: &str, most: usize) -> Option<Vec<Line>> {
    let mut lines: Vec<Line> = Vec::new();
    let mut continues = false;
    for (number, raw) in (1..).zip(text.lines()) {
        if raw.is_empty() {
            continues = false;
            continue;
        }
        let plain = without_escapes(raw)
            .replace("=20", " ")
            .replace("&gt;", ">");
        let plain = plain.replace("&nbsp;", " ").replace(is_odd_space, " ");
        let plain = plain.replace(['`', '\u{200b}', '\u{1a}'], "");
        // Quoted-printable mail ends a line that goes on with one equals sign.
        let piece = plain
            .strip_suffix('=')
            .filter(|it| it.len() > 60 && !it.ends_with('='));
        match (continues, lines.last_mut()) {
            (true, Some(last)) => last.text += piece.unwrap_or(&plain),
            _ => {
                lines.pop_if(|last| last.text.trim().is_empty());
                (lines.len() < most).then_some(())?;
                let text = unquoted(piece.unwrap_or(&plain)).into();
                lines.push(Line { number, text });
            }
        }
        continues = piece.is_some();
    }
    lines.pop_if(|last| last.text.trim().is_empty());
    Some(lines)
}

fn is_odd_space(character: char) -> bool {
    character.is_whitespace() && !matches!(character, ' ' | '\t')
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
