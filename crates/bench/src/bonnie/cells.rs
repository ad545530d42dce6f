//! Formats the cells that appear in both bonnie++'s table and its CSV row.

use denseram_size::{GIB, KIB, MIB};

use crate::phase::Phase;
use crate::results::{DEFAULT_CHUNK, FileKind, Run, SmallFiles};

/// What bonnie++ prints as the rate and %CP (CPU use) of a phase that was too short to time.
pub const TOO_FAST: [&str; 2] = ["+++++", "+++"];
/// The table cell for a phase that did not finish. A blank cell would mean that `-f` skipped the phase.
pub const UNFINISHED: &str = "-";
/// Separates the method from the kind of data in denseram's version cell, as in `2.00a+mixed`.
pub const DATA_SEPARATOR: char = '+';

/// True if the run is in the format of bonnie++ 1.03. A run with no version is, as only 1.03's rows omit it.
pub fn is_version_1_03(run: &Run) -> bool {
    (run.version.as_deref()).is_none_or(|version| version.starts_with("1.0"))
}

pub fn version_cell(run: &Run) -> String {
    let version = run.version.as_deref().unwrap_or("1.03");
    match &run.data {
        Some(data) if run.is_by_denseram() => format!("{version}{DATA_SEPARATOR}{data}"),
        _ => version.into(),
    }
}

pub fn size_cell(bytes: u64) -> String {
    match bytes % GIB {
        0 => format!("{}G", bytes / GIB),
        _ => format!("{}M", bytes / MIB),
    }
}

/// Formats a chunk size. Empty if the size is the default or unknown.
pub fn chunk_cell(bytes: Option<u64>) -> String {
    match bytes {
        None | Some(DEFAULT_CHUNK) => String::new(),
        Some(bytes @ MIB..) => format!("{}m", bytes / MIB),
        Some(bytes @ KIB..) => format!("{}k", bytes / KIB),
        Some(bytes) => bytes.to_string(),
    }
}

/// Formats `value`, or returns an empty string if it equals `default`.
pub fn empty_if_default(default: u64, value: u64) -> String {
    match value == default {
        true => String::new(),
        false => value.to_string(),
    }
}

/// Joins `parts` with colons, without trailing colons.
pub fn colon_list(parts: &[String]) -> String {
    parts.join(":").trim_end_matches(':').into()
}

pub fn max_size_cell(files: &SmallFiles) -> String {
    match files.kind {
        FileKind::Regular => empty_if_default(0, files.max_bytes),
        FileKind::Link => "link".into(),
        FileKind::Symlink => "symlink".into(),
    }
}

pub fn files_label(files: &SmallFiles) -> String {
    let mut label = (files.count / 1024).to_string();
    if files.max_bytes > 0 {
        label += &format!(":{}:{}", files.max_bytes, files.min_bytes);
    } else if files.kind != FileKind::Regular {
        label += &format!(":{}", max_size_cell(files));
    }
    if files.directories > 1 {
        label += &format!("/{}", files.directories);
    }
    label
}

/// The rate and %CP cells of a phase. `None` if the phase has neither a rate nor a lower bound.
pub fn phase_cells(run: &Run, phase: Phase, show: impl Fn(f64) -> String) -> Option<[String; 2]> {
    let measured = run.phases.get(&phase)?;
    let cpu = measured.cpu_percent.unwrap_or(0.0) as u64;
    match measured.rate {
        Some(rate) => Some([show(rate), cpu.to_string()]),
        None => measured.rate_at_least.map(|_| TOO_FAST.map(String::from)),
    }
}

pub fn plain_rate(phase: Phase, rate: f64) -> String {
    match phase {
        Phase::Seeks if rate < 999.95 => format!("{rate:.1}"),
        Phase::Seeks => format!("{rate:.0}"),
        _ => (rate as u64).to_string(),
    }
}

pub fn latency_cell(run: &Run, phase: Phase) -> String {
    let slowest = run.phases.get(&phase).and_then(|it| it.latency_max_us);
    match slowest.map(|microseconds| microseconds as u64) {
        None => String::new(),
        Some(us @ ..100_000) => format!("{us}us"),
        Some(us @ ..100_000_000) => format!("{}ms", us / 1000),
        Some(us) => format!("{}s", us / 1_000_000),
    }
}
