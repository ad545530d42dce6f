//! Finds and parses denseram's JSON results inside a text.

use serde::de::IgnoredAny;

use super::imported::{ImportedResults, Problem};
use super::limits::MAX_RUNS;
use crate::results::{FORMAT_VERSION, Results};

/// Returns the results, and the text without its JSON documents. The remaining lines keep their line numbers.
pub fn extract(text: String) -> (ImportedResults, String) {
    let mut imported = ImportedResults {
        results: Results::new(Vec::new()),
        problems: Vec::new(),
    };
    if !text.contains("\"runs\"") && !text.contains("\"format_version\":") {
        return (imported, text);
    }
    let (mut other_text, mut rest, mut line) = (String::new(), &*text, 1);
    while !rest.is_empty() && imported.problems.len() <= MAX_RUNS {
        let length = if starts_object(rest) {
            let (length, outcome) = document(rest);
            match outcome {
                Ok(results) => imported.results.append(results),
                Err(mut problem) => {
                    problem.line += line - 1;
                    imported.problems.push(problem);
                }
            }
            other_text.extend(rest[..length].matches('\n'));
            length
        } else {
            let length = rest.find('\n').map_or(rest.len(), |end| end + 1);
            other_text += &rest[..length];
            length
        };
        line += rest[..length].matches('\n').count();
        rest = &rest[length..];
    }
    (imported, other_text)
}

fn starts_object(text: &str) -> bool {
    let inside = text.trim_start_matches([' ', '\t']).strip_prefix('{');
    inside.is_some_and(|inside| inside.trim_start().starts_with('"'))
}

/// Parses the JSON document at the start of `text`. Also returns its length in bytes, or the length of all of
/// `text` if the JSON is invalid.
fn document(text: &str) -> (usize, Result<Results, Problem>) {
    #[derive(serde::Deserialize)]
    struct ResultsVersion {
        format_version: u64,
    }
    // Only skip over the document at first. Building a `Value` would take 30 times the size of the text.
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    if let Some(Err(error)) = values.next() {
        return (text.len(), Err(problem("damaged JSON", &error)));
    }
    let length = values.byte_offset();
    let versioned = serde_json::from_str::<ResultsVersion>(&text[..length]);
    let results = match versioned.ok().map(|document| document.format_version) {
        Some(version) if version > FORMAT_VERSION.into() => Err(Problem {
            line: 1,
            message: format!(
                "these results have format version {version}, and this denseram reads up to \
                 {FORMAT_VERSION}; use a newer one"
            ),
        }),
        _ => serde_json::from_str(&text[..length])
            .map_err(|error| problem("not denseram's results", &error)),
    };
    (length, results)
}

fn problem(what: &str, error: &serde_json::Error) -> Problem {
    let detail = error.to_string();
    let detail = detail.rsplit_once(" at line ").map_or(&*detail, |it| it.0);
    Problem {
        line: error.line().max(1),
        message: format!("{what}: {detail}"),
    }
}
