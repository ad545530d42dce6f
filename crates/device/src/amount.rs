//! Parses and writes the sizes in configuration files. A size is an amount (`2G`), a share of RAM (`50%`) or
//! an expression (`min(ram / 2, 4G)`).
//!
//! Plain numbers in an expression are MiB, as in zram-generator, so that its formulas work unchanged.

use denseram_size::{self as size, KIB, MIB};

const SHARE_ADVICE: &str = "in an expression, write a share of RAM like ram / 2 or ram * 0.5";

/// The size in bytes that `text` stands for on a machine with `ram` bytes.
pub fn parse(text: &str, ram: u64) -> Result<u64, String> {
    if text.parse::<f64>().is_ok_and(|number| number != 0.0) {
        return Err(format!(
            "{text} needs a unit: write it like \"512M\", \"2G\" or \"50%\""
        ));
    }
    let is_expression = text.contains("ram") || text.contains(['(', '*', '/', '+', '-', '^']);
    if !is_expression {
        return size::parse_with_ram(text, ram);
    }
    if has_percentage(text) {
        return Err(SHARE_ADVICE.into());
    }
    let in_mebibytes = rewrite_units(text, |number, unit| {
        Ok(size::parse_with_ram(&format!("{number}{unit}"), ram)? as f64 / MIB as f64)
    })?;
    let bytes = evaluate(&in_mebibytes, ram)? * MIB as f64;
    if !(0.0..(1u64 << 53) as f64).contains(&bytes) {
        let mebibytes = bytes / MIB as f64;
        return Err(format!(
            "{text:?} comes to {mebibytes} MiB, which is no possible size"
        ));
    }
    Ok(bytes as u64)
}

/// True if some `%` in the expression looks like a percentage. The evaluator would treat it as the remainder
/// operator, as in `ram % 1024`.
fn has_percentage(expression: &str) -> bool {
    expression.match_indices('%').any(|(at, _)| {
        let (before, after) = (&expression[..at], expression[at + 1..].trim_start());
        before.ends_with(|c: char| c.is_ascii_digit())
            || !after.starts_with(|c: char| c.is_ascii_alphanumeric() || "([.".contains(c))
    })
}

/// Returns `text`, trimmed, if its value depends on the machine's RAM. `None` for a fixed size.
pub fn formula(text: &str) -> Option<String> {
    (text.contains("ram") || text.contains('%')).then(|| text.trim().into())
}

/// Formats `bytes` so that [`parse`] reads back exactly the same number.
pub fn write(bytes: u64) -> String {
    let units = [(KIB.pow(4), "T"), (KIB.pow(3), "G"), (MIB, "M"), (KIB, "K")];
    match units
        .into_iter()
        .find(|(scale, _)| bytes >= *scale && bytes.is_multiple_of(*scale))
    {
        Some((scale, unit)) => format!("{}{unit}", bytes / scale),
        None => format!("{bytes}B"),
    }
}

/// Returns the text of a size that is `count` times the size `text`.
pub fn times(text: &str, count: u64) -> String {
    match (
        text.strip_suffix('%').map(str::parse::<f64>),
        size::parse(text),
    ) {
        (Some(Ok(percent)), _) => format!("{}%", percent * count as f64),
        (_, Ok(bytes)) => write(bytes.saturating_mul(count)),
        _ => format!("({text}) * {count}"),
    }
}

/// Evaluates an expression that has no units. The variable `ram` is the machine's RAM in whole MiB.
pub fn evaluate(expression: &str, ram: u64) -> Result<f64, String> {
    // Text pasted from a web page may contain non-ASCII spaces.
    let expression = &expression.replace(char::is_whitespace, " ");
    // Reject the evaluator's `print` function, which would write to our terminal.
    if !expression.is_ascii() || expression.contains("print") {
        return Err(format!("{expression:?} is not plain arithmetic"));
    }
    let mut variables = |name: &str, arguments: Vec<f64>| {
        (name == "ram" && arguments.is_empty()).then_some((ram / MIB) as f64)
    };
    fasteval::ez_eval(expression, &mut variables).map_err(|error| match error {
        fasteval::Error::Undefined(name) => {
            format!("{name:?} is unknown; the only variable is ram")
        }
        fasteval::Error::TooLong | fasteval::Error::TooDeep | fasteval::Error::SlabOverflow => {
            "the expression is too long or too deeply nested".into()
        }
        _ if expression.contains('%') => SHARE_ADVICE.into(),
        _ => "this is not arithmetic; write it like min(ram / 2, 4096), in MiB".into(),
    })
}

/// Replaces each number with a unit, such as `4G`, by the plain number that `value(number, unit)` returns.
pub fn rewrite_units(
    expression: &str,
    mut value: impl FnMut(&str, &str) -> Result<f64, String>,
) -> Result<String, String> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "._".contains(c);
    let mut rewritten = String::new();
    for piece in expression.split_inclusive(|c| !in_word(c)) {
        let word = piece.trim_end_matches(|c| !in_word(c));
        let number = word.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = &word[number.len()..];
        // A lone `e` is no unit. It begins a signed exponent, as in `25e-2`.
        if number.parse::<f64>().is_ok() && !matches!(unit, "" | "e" | "E") {
            rewritten += &value(number, unit)?.to_string();
            rewritten += &piece[word.len()..];
        } else {
            rewritten += piece;
        }
    }
    Ok(rewritten)
}

#[cfg(test)]
mod tests {
    use denseram_size::GIB;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn amounts_shares_and_expressions_agree() {
        for text in [
            "2G",
            "25%",
            "ram / 4",
            "min(ram / 2, 2G)",
            "min(ram,\u{a0}2048)",
            "ram - 6GiB",
            "1.5g + 512M",
            "ram * 25e-2",
            "(ram > 4G) * 2G",
            "ram % 3G",
            "(ram + 100)%(3 * 1024) - 100",
        ] {
            assert_eq!(parse(text, 8 * GIB), Ok(2 * GIB), "{text}");
        }
    }

    #[test]
    fn ambiguous_sizes_are_refused_with_advice() {
        for (text, advice) in [
            ("4096", "needs a unit"),
            ("0.5", "needs a unit"),
            ("min(50%, 4G)", "ram / 2"),
            ("50% + 1G", "ram / 2"),
            ("50 % + 1G", "ram / 2"),
            ("50% ram", "ram / 2"),
            ("mem / 2", "only variable is ram"),
            ("ram - 9G", "-1024 MiB"),
            ("ram / 0", "no possible size"),
            ("min(ram, 4X)", "\"4X\" is not a size"),
            ("print(ram)", "not plain arithmetic"),
        ] {
            let problem = parse(text, 8 * GIB).unwrap_err();
            assert!(problem.contains(advice), "{text}: {problem}");
        }
    }

    proptest! {
        #[test]
        fn written_amounts_read_back(count in 0..1u64 << 22, shift in 0..30u32) {
            prop_assert_eq!(parse(&write(count << shift), GIB), Ok(count << shift));
        }

        #[test]
        fn any_text_gives_a_bounded_size_or_a_reason(
            text in r"(ram|min|log|[0-9]{1,3}|[-+*/^%(),. GeKµ<>!\[\]]){0,12}",
        ) {
            match parse(&text, GIB) {
                Ok(bytes) => prop_assert!(bytes < 1 << 53),
                Err(problem) => prop_assert!(!problem.is_empty()),
            }
        }
    }
}
