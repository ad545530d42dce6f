//! Parses shell variable assignments without running a shell.

use std::collections::BTreeMap;

use denseram_device::amount;

use super::notes::ImportNotes;
use crate::section::Setting;
use crate::text::Text;

/// Variables are no longer substituted into a value once it has this many bytes.
const MAX_VALUE_BYTES: usize = 4096;

/// The last value assigned to each shell variable. An array has one line for each element.
#[derive(Default)]
pub struct ShellVariables(BTreeMap<String, Setting>);

impl ShellVariables {
    pub fn read(text: &Text, notes: &mut ImportNotes) -> anyhow::Result<Self> {
        let mut variables = Self::default();
        variables.read_more(text, notes)?;
        Ok(variables)
    }

    /// Reads another file. Its variables override those of earlier files.
    pub fn read_more(&mut self, text: &Text, notes: &mut ImportNotes) -> anyhow::Result<()> {
        let mut statements = text.statements();
        while let Some((place, line)) = statements.next() {
            if let Some((name, is_added, first)) = array_start(line) {
                let elements = self.elements(first, statements.by_ref().map(|it| it.1));
                let elements =
                    elements.map_err(|problem| place.error(format!("{name}: {problem}")))?;
                let earlier = self.0.remove(name).filter(|_| is_added).map(|it| it.text);
                let text = Vec::from_iter(earlier.into_iter().chain(elements)).join("\n");
                self.0.insert(name.into(), Setting { text, place });
                continue;
            }
            if line.starts_with("if ") || line.starts_with("case ") {
                return Err(place.error(
                    "only a shell can decide this condition, and nothing in the file is run; \
                     import a copy with just the assignments that apply",
                ));
            }
            let mut rest = line;
            while let Some(name) = assigned_name(rest) {
                let (before, after) = rest.split_once('=').unwrap_or_default();
                let mut after = after;
                if before.ends_with(char::is_whitespace) || is_spaced_value(after) {
                    let note = "spaces around = hid it from the shell; it is imported as meant";
                    notes.add(&place, format!("{name}: {note}"));
                    after = after.trim_start();
                }
                let (word, tail) = first_word(after)
                    .ok_or_else(|| place.error("a quote or bracket is not closed on this line"))?;
                let text = self.expand(word);
                self.0.insert(
                    name.into(),
                    Setting {
                        text,
                        place: place.clone(),
                    },
                );
                let next = tail.trim_start();
                if !next.is_empty()
                    && !next.starts_with(['#', ';'])
                    && assigned_name(next).is_none()
                {
                    return Err(
                        place.error(format!("{name} has more than one word; join or quote them"))
                    );
                }
                rest = tail.trim_start_matches(|c: char| c.is_whitespace() || c == ';');
            }
            if !rest.is_empty() && !rest.starts_with('#') {
                notes.add(
                    &place,
                    format!("`{rest}` is not an assignment, and was not run"),
                );
            }
        }
        Ok(())
    }

    /// Reads an array's elements up to its closing bracket. `rest` follows the opening bracket, and `lines` are
    /// the later lines.
    fn elements<'a>(
        &self,
        mut rest: &'a str,
        mut lines: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<String>, String> {
        let mut elements = Vec::new();
        loop {
            rest = rest.trim_start();
            if rest.starts_with(')') {
                return Ok(elements);
            }
            if rest.is_empty() || rest == "\\" || rest.starts_with('#') {
                rest = lines.next().ok_or("the list's bracket is not closed")?;
                continue;
            }
            let word = first_word(rest).filter(|(word, _)| !word.is_empty());
            let (word, tail) = word.ok_or("a quote is not closed, or the list has a semicolon")?;
            if word.ends_with(',') || word.contains("','") || word.contains("\",\"") {
                return Err("separate the names with spaces, without commas".into());
            }
            let mut unquoted = word.split(['"', '\'']).step_by(2);
            if unquoted.any(|part| part.replace("${", "").contains(['*', '?', '[', '{', '~'])) {
                return Err(format!(
                    "only a shell can work out {word}, and nothing in the file is run; import a copy \
                     with the names written out"
                ));
            }
            elements.push(self.expand(word));
            rest = tail;
        }
    }

    /// A variable's value, even if it needs a shell to evaluate.
    pub fn peek(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|it| it.text.as_str())
    }

    /// Forgets the variables for which `keeps` returns false.
    pub fn retain(&mut self, mut keeps: impl FnMut(&str, &Setting) -> bool) {
        self.0.retain(|name, setting| keeps(name, setting));
    }

    /// Like [`Self::take`], but returns the elements of an array. A plain value counts as one element.
    pub fn take_array(&mut self, name: &str) -> anyhow::Result<Vec<Setting>> {
        let Some(Setting { text, place }) = self.take(name)? else {
            return Ok(Vec::new());
        };
        let element = |text: &str| Setting {
            text: text.into(),
            place: place.clone(),
        };
        Ok(text
            .lines()
            .filter(|it| !it.is_empty())
            .map(element)
            .collect())
    }

    /// Removes a variable and returns it, even if it is empty or needs a shell to evaluate.
    pub fn take_as_written(&mut self, name: &str) -> Option<Setting> {
        self.0.remove(name)
    }

    /// Removes a variable and returns it. `None` if it is unset or empty, which the tools' scripts treat
    /// alike. Fails if the value needs a shell to evaluate.
    pub fn take(&mut self, name: &str) -> anyhow::Result<Option<Setting>> {
        match self.0.remove(name) {
            Some(Setting { text, place }) if text.contains(['$', '`']) => Err(place.error(format!(
                "only a shell can work out {name}={text}, and nothing in the file is run; import \
                 a copy with the value written out"
            ))),
            setting => Ok(setting.filter(|setting| !setting.text.is_empty())),
        }
    }

    /// Adds a note for each variable that was not imported. `reason` may give a specific explanation for a
    /// name.
    pub fn note_the_rest(
        self,
        notes: &mut ImportNotes,
        reason: impl Fn(&str) -> Option<&'static str>,
    ) {
        for (name, Setting { place, .. }) in self.0 {
            let reason = reason(&name).unwrap_or("has no equivalent");
            notes.add(&place, format!("{name} {reason}"));
        }
    }

    /// Removes quotes, substitutes known variables and evaluates simple arithmetic. Anything else keeps its
    /// `$`, so that `take` rejects the value.
    fn expand(&self, word: &str) -> String {
        let unquoted = shlex::split(word).map_or_else(|| word.into(), |words| words.join(" "));
        let mut pieces = unquoted.trim().split('$');
        let mut value = String::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let braced = piece
                .strip_prefix('{')
                .and_then(|inner| inner.split_once('}'));
            let (name, tail) = braced.unwrap_or_else(|| {
                piece.split_at(piece.find(|c| !in_name(c)).unwrap_or(piece.len()))
            });
            match self.0.get(name).filter(|_| value.len() < MAX_VALUE_BYTES) {
                Some(known) => value.extend([&known.text, tail]),
                None => value.extend(["$", piece]),
            }
        }
        let sum = value
            .strip_prefix("$((")
            .and_then(|inner| inner.strip_suffix("))"));
        sum.and_then(whole_number)
            .map_or(value, |number| number.to_string())
    }
}

/// Evaluates shell arithmetic using floating point. `None` if the shell might get a different result.
pub fn whole_number(sum: &str) -> Option<u64> {
    if !sum
        .chars()
        .all(|c| c.is_ascii_digit() || "+-*/() ".contains(c))
    {
        return None;
    }
    // The shell truncates every quotient. That matches only if the sole division is the last operation.
    if sum
        .split_once('/')
        .is_some_and(|(_, divisor)| divisor.trim().parse::<u64>().is_err())
    {
        return None;
    }
    amount::evaluate(sum, 0)
        .ok()
        .filter(|value| value.is_finite() && *value >= 0.0)
        .map(|value| value as u64)
}

/// The name of the variable assigned at the start of `line`. `None` if `line` does not start with an
/// assignment.
fn assigned_name(line: &str) -> Option<&str> {
    let before = line.split_once('=')?.0.trim();
    let name = match before.split_once(char::is_whitespace) {
        Some(("export" | "readonly", name)) => name.trim_start(),
        _ => before,
    };
    (!name.is_empty() && name.chars().all(in_name)).then_some(name)
}

/// If `line` starts like `NAME=(` or `NAME+=(`, returns the name, whether the elements are added to earlier
/// ones, and the text after the bracket.
fn array_start(line: &str) -> Option<(&str, bool, &str)> {
    let (before, after) = line.split_once('=')?;
    let name = before.trim_end().trim_end_matches('+');
    let name = name.strip_prefix("export ").unwrap_or(name);
    let rest = after.trim_start().strip_prefix('(')?;
    (!name.is_empty() && name.chars().all(in_name)).then_some((name, before.ends_with('+'), rest))
}

/// The names of all variables assigned on `line`.
pub fn assigned_names(line: &str) -> Vec<&str> {
    let (mut names, mut rest) = (Vec::new(), line);
    while let Some(name) = assigned_name(rest) {
        names.push(name);
        let value = rest.split_once('=').unwrap_or_default().1;
        let tail = first_word(value).map_or("", |(_, tail)| tail);
        rest = tail.trim_start_matches(|c: char| c.is_whitespace() || c == ';');
    }
    names
}

fn in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// True if `after`, the text after `=`, is a space followed by a value, as in `SIZE= 512`. False if the space
/// is followed by a comment or another assignment.
fn is_spaced_value(after: &str) -> bool {
    let next = after.trim_start();
    next != after && !next.starts_with(['#', ';']) && assigned_name(next).is_none()
}

/// Splits `text` at the first space, `;` or `)` outside quotes and brackets. `None` if those are not closed.
fn first_word(text: &str) -> Option<(&str, &str)> {
    let (mut quote, mut depth, mut escaped) = (None, 0u32, false);
    for (offset, character) in text.char_indices() {
        match (character, quote) {
            _ if escaped => escaped = false,
            ('\\', None | Some('"')) => escaped = true,
            (_, Some(open)) => quote = (character != open).then_some(open),
            ('"' | '\'' | '`', _) => quote = Some(character),
            ('(', _) => depth += 1,
            (')', _) if depth == 0 => return Some(text.split_at(offset)),
            (')', _) => depth -= 1,
            _ if depth == 0 && (character.is_whitespace() || character == ';') => {
                return Some(text.split_at(offset));
            }
            _ => {}
        }
    }
    (quote.is_none() && depth == 0).then_some((text, ""))
}
