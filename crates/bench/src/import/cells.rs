//! Parses the cells and labels that appear in both bonnie++'s tables and its CSV rows.

use denseram_size::{GIB, KIB, MIB};

use crate::bonnie::{DATA_SEPARATOR, TOO_FAST};
use crate::phase::Phase;
use crate::results::{
    DEFAULT_CHUNK, DEFAULT_SEEKS, FileKind, LargeFile, Measurement, Run, SmallFiles,
};

/// Creates a run that has only a name, and whatever the version cell reveals.
pub fn new_run(version_cell: Option<&str>, name: &str) -> Run {
    let (program, version, data) = match version_cell.map(|it| it.split_once(DATA_SEPARATOR)) {
        Some(Some((method, data))) => ("denseram", Some(method), Some(data)),
        Some(None) => ("bonnie++", version_cell, Some("bonnie")),
        // A 1.03 row has no version cell, so it could come from either denseram or bonnie++.
        None => ("", None, None),
    };
    Run {
        name: name.into(),
        program: program.into(),
        version: version.map(String::from),
        data: data.map(String::from),
        ..Run::default()
    }
}

/// The run's version as a number: 1.03 for `1.03e`. `None` if it is missing or unreadable.
pub fn release(run: &Run) -> Option<f64> {
    let version = run.version.as_deref()?;
    version.trim_end_matches(char::is_alphabetic).parse().ok()
}

/// Parses at most 12 digits, a limit that keeps later multiplications from overflowing. `None` for other
/// text.
pub fn whole(text: &str) -> Option<u64> {
    let plausible = text.len() <= 12 && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| plausible)
}

/// Parses a number that a spreadsheet has saved like `1.52E+05` or `1,52E+05`. `None` for other text. The
/// exponent must have its sign, so that a mistyped digit is not taken for an exponent.
pub fn scientific(text: &str) -> Option<f64> {
    let (digits, exponent) = text.split_once(['E', 'e'])?;
    let is_it =
        digits.starts_with(|c: char| c.is_ascii_digit()) && exponent.starts_with(['+', '-']);
    is_it.then(|| text.replace(',', ".").parse().ok())?
}

/// True if a table's cell may have `character`.
pub fn in_cell(character: char) -> bool {
    character.is_ascii_digit() || "+-.:/kmgMGTus".contains(character)
}

/// Parses a cell that may be empty. `Some(None)` for an empty cell, `None` for an unreadable one.
pub fn optional<T>(text: &str, read: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    match text {
        "" => Some(None),
        _ => read(text).map(Some),
    }
}

/// Parses a size such as `512`, `64k` or `1m` into bytes.
pub fn bytes(text: &str) -> Option<u64> {
    scaled(text, &[("k", KIB), ("m", MIB), ("g", GIB), ("", 1)])
}

fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let read = |&(suffix, unit): &(&str, u64)| whole(text.strip_suffix(suffix)?)?.checked_mul(unit);
    units.iter().find_map(read)
}

/// Parses a large-file label such as `200M` or `15M:1k`. Also returns any further colon-separated parts.
pub fn size_label(label: &str) -> Option<(LargeFile, Vec<&str>)> {
    let mut parts = label.split(':');
    let size = scaled(parts.next()?, &[("M", MIB), ("G", GIB), ("T", 1024 * GIB)]);
    let file = LargeFile {
        size_bytes: size.filter(|&bytes| bytes > 0)?,
        chunk_bytes: optional(parts.next().unwrap_or(""), bytes)?.or(Some(DEFAULT_CHUNK)),
        seeks: DEFAULT_SEEKS,
        seekers: None,
    };
    Some((file, parts.collect()))
}

/// Parses a small-file label such as `16`, `16:link` or `10:1000000:100000/10`.
pub fn files_label(label: &str) -> Option<SmallFiles> {
    let (sizes, directories) = label.split_once('/').unwrap_or((label, ""));
    let mut sizes = sizes.split(':');
    let mut next = || sizes.next().unwrap_or("");
    let [count, max, min, misplaced_directories] = [next(), next(), next(), next()];
    match directories.split_once(':').unwrap_or((directories, "")) {
        ("", _) => small_files([count, max, min, misplaced_directories, ""]),
        (directories, chunk) => small_files([count, max, min, directories, chunk]),
    }
}

pub fn small_files([count, max, min, directories, chunk]: [&str; 5]) -> Option<SmallFiles> {
    let (kind, max) = match max {
        "link" => (FileKind::Link, ""),
        "symlink" => (FileKind::Symlink, ""),
        _ => (FileKind::Regular, max),
    };
    Some(SmallFiles {
        count: whole(count).filter(|&count| count > 0)? * 1024,
        kind,
        max_bytes: optional(max, bytes)?.unwrap_or(0),
        min_bytes: optional(min, bytes)?.unwrap_or(0),
        directories: optional(directories, whole)?.unwrap_or(1),
        chunk_bytes: optional(chunk, bytes)?,
    })
}

/// Parses a phase's rate and %CP cells. `None` if they are unreadable. `run.settings` must already be set.
pub fn measurement(run: &Run, phase: Phase, rate: &str, cpu: &str) -> Option<Measurement> {
    // bon_csv2txt turns a data rate of `+++++` into `0k`.
    if cpu == TOO_FAST[1] && (rate == TOO_FAST[0] || rate == "0k") {
        return Some(Measurement {
            rate_at_least: Some(2.0 * work(run, phase)? as f64),
            ..Measurement::default()
        });
    }
    let unit = [("k", 1.0), ("m", 1024.0), ("g", 1024.0 * 1024.0)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((rate.strip_suffix(suffix)?, unit)));
    let rate = match (phase, unit) {
        (Phase::Seeks, _) => decimal(rate)?,
        (_, Some((number, unit))) if phase.moves_bytes() => (decimal(number)? * unit).round(),
        _ => whole(rate)? as f64,
    };
    Some(Measurement {
        rate: Some(rate),
        cpu_percent: Some(whole(cpu).filter(|&percent| percent < 25_000)? as f64),
        ..Measurement::default()
    })
}

/// Parses a number with at most one decimal, which is all that bonnie++ prints.
fn decimal(text: &str) -> Option<f64> {
    let (integer, tenths) = text.split_once('.').unwrap_or((text, "0"));
    whole(integer).and(whole(tenths).filter(|_| tenths.len() == 1))?;
    text.parse().ok()
}

/// A lower bound on the work of a phase, in KiB or operations. `None` if the run's settings do not give it.
fn work(run: &Run, phase: Phase) -> Option<u64> {
    if Phase::FILES.contains(&phase) {
        return Some(run.settings.small_files?.count);
    }
    let file = run.settings.large_file?;
    let is_1_03 = release(run).is_none_or(|release| release < 1.9);
    Some(match phase {
        Phase::Seeks => file.seeks,
        // Versions after 1.03 take this size from -f and do not report it, so assume the minimum of 1 MiB.
        _ if phase.is_per_character() && !is_1_03 => MIB / KIB,
        _ => file.size_bytes / KIB,
    })
}

/// Reads `586us`, `1451ms` or `120s` as microseconds.
pub fn latency(text: &str) -> Option<f64> {
    scaled(text, &[("us", 1), ("ms", 1000), ("s", 1_000_000)]).map(|us| us as f64)
}
