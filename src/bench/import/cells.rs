//! The cells and labels that bonnie++'s tables and CSV rows have in common.

use crate::bench::bonnie::{DATA_SEPARATOR, TOO_FAST};
use crate::bench::phase::Phase;
use crate::bench::results::{
    DEFAULT_CHUNK, DEFAULT_SEEKS, FileKind, LargeFile, Measurement, Run, SmallFiles,
};
use crate::size::{GIB, KIB, MIB};

/// A run of which only the version cell, if any, and the name are known so far.
pub fn new_run(version_cell: Option<&str>, name: &str) -> Run {
    let (program, version, data) = match version_cell.map(|it| it.split_once(DATA_SEPARATOR)) {
        Some(Some((method, data))) => ("denseram", Some(method), Some(data)),
        Some(None) => ("bonnie++", version_cell, Some("bonnie")),
        // Our rows in 1.03's form cannot be told from bonnie++'s.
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

/// The number in a version: 1.03 for `1.03e`.
pub fn release(run: &Run) -> Option<f64> {
    let version = run.version.as_deref()?;
    version.trim_end_matches(char::is_alphabetic).parse().ok()
}

/// Digits alone, and few enough that no later product overflows.
pub fn whole(text: &str) -> Option<u64> {
    let plausible = text.len() <= 12 && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| plausible)
}

/// `Some(None)` for an empty cell, `None` for an unreadable one.
pub fn optional<T>(text: &str, read: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    match text {
        "" => Some(None),
        _ => read(text).map(Some),
    }
}

/// `512`, `64k` or `1m`.
pub fn bytes(text: &str) -> Option<u64> {
    scaled(text, &[("k", KIB), ("m", MIB), ("g", GIB), ("", 1)])
}

fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let read = |&(suffix, unit): &(&str, u64)| whole(text.strip_suffix(suffix)?)?.checked_mul(unit);
    units.iter().find_map(read)
}

/// Reads `200M` or `15M:1k`, and returns what follows a further colon.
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

/// Reads `16`, `16:link` or `10:1000000:100000/10`.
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

/// Reads a rate and its %CP. The run's settings must already be known.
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

/// bonnie++ prints one decimal at most.
fn decimal(text: &str) -> Option<f64> {
    let (integer, tenths) = text.split_once('.').unwrap_or((text, "0"));
    whole(integer).and(whole(tenths).filter(|_| tenths.len() == 1))?;
    text.parse().ok()
}

/// The least KiB or operations that a phase can have done.
fn work(run: &Run, phase: Phase) -> Option<u64> {
    if Phase::FILES.contains(&phase) {
        return Some(run.settings.small_files?.count);
    }
    let file = run.settings.large_file?;
    let is_1_03 = release(run).is_none_or(|release| release < 1.9);
    Some(match phase {
        Phase::Seeks => file.seeks,
        // Later versions take this size from -f, and do not report it.
        _ if phase.is_per_character() && !is_1_03 => MIB / KIB,
        _ => file.size_bytes / KIB,
    })
}

/// Reads `586us`, `1451ms` or `120s` as microseconds.
pub fn latency(text: &str) -> Option<f64> {
    scaled(text, &[("us", 1), ("ms", 1000), ("s", 1_000_000)]).map(|us| us as f64)
}
