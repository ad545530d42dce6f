//! Prepares the labels, rounded figures and notes that both the text table and the HTML page show.

use std::collections::HashMap;

use denseram_size as size;

use super::escape::printable;
use crate::phase::Phase::{self, *};
use crate::results::{FileKind, Measurement, Results, Run};

pub const CACHED_MARK: &str = "*";
pub const PROCESSOR_MARK: &str = "†";

/// The order of the large-file columns. The per-character phases come last, as they measure only the CPU.
const DATA_COLUMNS: [Phase; 6] = [PutBlock, Rewrite, GetBlock, Seeks, Putc, Getc];

pub struct ReportSummary {
    /// A unique label for each run.
    pub labels: Vec<String>,
    /// The large-file table and the small-file table. A table with no results is left out.
    pub bands: Vec<SummaryTable>,
    /// Descriptions of each run's workload, device and machine. Consecutive equal descriptions are merged.
    pub setups: Vec<Setup>,
    pub notes: Vec<String>,
    pub conclusion: Vec<String>,
}

pub struct SummaryTable {
    pub title: &'static str,
    pub columns: Vec<SummaryColumn>,
}

pub struct SummaryColumn {
    pub title: String,
    /// `None` for the column of RAM use.
    pub phase: Option<Phase>,
    /// One cell for each run.
    pub cells: Vec<Cell>,
}

/// The formatted figures of one run in one column. A figure that does not apply is empty.
#[derive(Default)]
pub struct Cell {
    pub value: String,
    pub ratio: String,
    pub spread: String,
}

pub struct Setup {
    pub labels: String,
    pub description: String,
}

impl ReportSummary {
    pub fn of(results: &Results) -> Self {
        let runs = &results.runs;
        let labels = distinct_labels(runs);
        let columns =
            |phases: [Phase; 6]| phases.into_iter().filter_map(|it| phase_column(runs, it));
        let data = columns(DATA_COLUMNS).chain(memory_column(runs)).collect();
        let files = columns(Phase::FILES).collect();
        let bands = [("Large file", data), ("Small files", files)]
            .map(|(title, columns)| SummaryTable { title, columns });
        Self {
            bands: bands
                .into_iter()
                .filter(|it| !it.columns.is_empty())
                .collect(),
            setups: setups(runs, &labels),
            notes: notes(results, &labels),
            conclusion: results.conclusion.iter().map(|it| printable(it)).collect(),
            labels,
        }
    }
}

fn distinct_labels(runs: &[Run]) -> Vec<String> {
    let mut uses = HashMap::<&str, usize>::new();
    runs.iter()
        .for_each(|run| *uses.entry(&run.name).or_default() += 1);
    let label = |(number, run): (usize, &Run)| match run.name.as_str() {
        "" => format!("run {number}"),
        name if uses[name] > 1 => format!("{} #{number}", printable(name)),
        name => printable(name),
    };
    (1..).zip(runs).map(label).collect()
}

fn phase_column(runs: &[Run], phase: Phase) -> Option<SummaryColumn> {
    runs.iter().find(|run| run.phases.contains_key(&phase))?;
    let first = runs[0].phases.get(&phase);
    let cell = |(index, run): (usize, &Run)| {
        let measured = run.phases.get(&phase)?;
        let ratio = first
            .filter(|_| index > 0)
            .and_then(|it| ratio(measured, it));
        Some(Cell {
            value: value(phase, measured),
            ratio: ratio.unwrap_or_default(),
            spread: spread(measured).unwrap_or_default(),
        })
    };
    let mark = if phase.is_per_character() {
        PROCESSOR_MARK
    } else {
        ""
    };
    Some(SummaryColumn {
        title: format!("{}{mark}", phase.title()),
        phase: Some(phase),
        cells: (runs.iter().enumerate().map(cell))
            .map(Option::unwrap_or_default)
            .collect(),
    })
}

fn memory_column(runs: &[Run]) -> Option<SummaryColumn> {
    runs.iter().find(|run| run.memory_bytes.is_some())?;
    let cell = |run: &Run| Cell {
        value: run.memory_bytes.map(size::format).unwrap_or_default(),
        ..Cell::default()
    };
    Some(SummaryColumn {
        title: "RAM held".into(),
        phase: None,
        cells: runs.iter().map(cell).collect(),
    })
}

fn value(phase: Phase, measured: &Measurement) -> String {
    let mark = if measured.cached == Some(true) {
        CACHED_MARK
    } else {
        ""
    };
    match (measured.rate, measured.rate_at_least) {
        (Some(exact), _) => format!("{}{mark}", rate(phase, exact)),
        (None, Some(bound)) => format!(">{}", rate(phase, bound)),
        (None, None) => "unknown".into(),
    }
}

fn rate(phase: Phase, rate: f64) -> String {
    match rate {
        _ if !phase.moves_bytes() => format!("{}/s", figure(rate)),
        ..1000.0 => format!("{} KiB/s", figure(rate)),
        ..1_024_000.0 => format!("{} MiB/s", figure(rate / 1024.0)),
        _ => format!("{} GiB/s", figure(rate / 1024.0 / 1024.0)),
    }
}

/// Formats a number to three significant digits. Larger numbers keep all their whole digits, with commas.
pub fn figure(value: f64) -> String {
    if value.fract() != 0.0 && value < 99.95 {
        let decimals = (2.0 - value.log10().floor()).clamp(1.0, 6.0) as usize;
        return format!("{value:.decimals$}");
    }
    let mut digits = format!("{value:.0}");
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    digits
}

/// Formats the rate of `measured` relative to `first`. If one rate is only a lower bound, the ratio gets `>`
/// or `<`. `None` if no ratio can be computed.
fn ratio(measured: &Measurement, first: &Measurement) -> Option<String> {
    let (sign, own, base) = match (measured.rate, first.rate) {
        (Some(own), Some(base)) => ("", own, base),
        (None, Some(base)) => (">", measured.rate_at_least?, base),
        (Some(own), None) => ("<", own, first.rate_at_least?),
        (None, None) => return None,
    };
    (base > 0.0).then(|| format!("{sign}{}x", figure(own / base)))
}

fn spread(measured: &Measurement) -> Option<String> {
    let ((slowest, fastest), median) = (measured.range()?, measured.rate?);
    (median > 0.0).then(|| format!("±{:.0}%", 50.0 * (fastest - slowest) / median))
}

fn setups(runs: &[Run], labels: &[String]) -> Vec<Setup> {
    let mut setups: Vec<Setup> = Vec::new();
    for describe in [describe_work, describe_place, describe_machine] {
        for (run, label) in runs.iter().zip(labels) {
            let description = printable(&describe(run));
            match setups.last_mut() {
                _ if description.is_empty() => {}
                Some(last) if last.description == description => {
                    last.labels += &format!(", {label}")
                }
                _ => {
                    let labels = label.clone();
                    setups.push(Setup {
                        labels,
                        description,
                    });
                }
            }
        }
    }
    setups
}

fn describe_work(run: &Run) -> String {
    let settings = &run.settings;
    let program = match (&run.version, run.is_by_denseram()) {
        (Some(method), true) => format!("{} like bonnie++ {method}", run.program),
        (Some(version), false) => format!("{} {version}", run.program),
        (None, _) => run.program.clone(),
    };
    let data =
        (run.data_file.as_ref().or(run.data.as_ref())).map(|data| match run.data_lz4_ratio {
            Some(ratio) => format!("{data} data (lz4 {ratio:.1}:1)"),
            None => format!("{data} data"),
        });
    let files = settings.small_files.map(|files| {
        let count = figure(files.count as f64);
        match (files.kind, files.max_bytes) {
            (FileKind::Link, _) => format!("{count} hard links"),
            (FileKind::Symlink, _) => format!("{count} symbolic links"),
            (FileKind::Regular, 0) => format!("{count} empty files"),
            (FileKind::Regular, max) => format!("{count} files of up to {}", size::format(max)),
        }
    });
    let flag = |value: Option<bool>, when, words: &str| (value == Some(when)).then(|| words.into());
    let parts = [
        Some(program).filter(|it| !it.is_empty()),
        data,
        (settings.large_file).map(|file| format!("{} file", size::format(file.size_bytes))),
        files,
        (settings.concurrency.filter(|&it| it > 1)).map(|it| format!("concurrency {it}")),
        flag(settings.direct, true, "direct I/O"),
        flag(settings.fsync_each, true, "extra fsyncs"),
        flag(settings.evict_cache, false, "page cache kept"),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn describe_place(run: &Run) -> String {
    let mounted = run.machine.as_ref().and_then(|machine| {
        let (kind, source) = machine
            .file_system
            .as_ref()
            .zip(machine.mount_source.as_ref())?;
        Some(format!("{}, {kind} on {source}", machine.directory))
    });
    run.device.clone().or(mounted).unwrap_or_default()
}

fn describe_machine(run: &Run) -> String {
    run.machine.as_ref().map_or_else(String::new, |machine| {
        format!(
            "{} x {}, {} of RAM, Linux {}",
            machine.processors,
            machine.processor.as_ref().unwrap_or(&machine.architecture),
            size::format(machine.ram_bytes),
            machine.kernel
        )
    })
}

fn notes(results: &Results, labels: &[String]) -> Vec<String> {
    let runs = &results.runs;
    let any = |test: fn(Phase, &Measurement) -> bool| {
        (runs.iter().flat_map(|run| &run.phases)).any(|(&phase, measured)| test(phase, measured))
    };
    let known_data = || runs.iter().filter_map(|run| run.data.as_ref());
    let mixes_data = known_data().min() != known_data().max();
    let legend = [
        (
            any(|_, it| it.range().is_some()),
            "Rates are medians; ± is half the range of the repeats.".into(),
        ),
        (
            any(|phase, _| phase.is_per_character()),
            format!("{PROCESSOR_MARK} A processor test: one call for each byte."),
        ),
        (
            any(|_, it| it.cached == Some(true)),
            format!("{CACHED_MARK} Served from the kernel's caches, where tmpfs keeps everything."),
        ),
        (
            any(|_, it| it.rate.is_none() && it.rate_at_least.is_some()),
            "> A lower bound: bonnie++ printed +++++, as the phase took under half a second."
                .into(),
        ),
        (
            any(|_, it| it.rate.or(it.rate_at_least).is_none()),
            "unknown: this version's table has false small-file rates; its CSV row is right."
                .into(),
        ),
        (
            mixes_data,
            "These runs wrote different data, which matters on a device that compresses.".into(),
        ),
    ];
    let legend = legend.into_iter().filter(|it| it.0).map(|it| it.1);
    let incomplete = runs.iter().zip(labels).filter_map(|(run, label)| {
        Some(format!(
            "{label} is incomplete: {}",
            run.incomplete.as_ref()?
        ))
    });
    let skipped =
        (results.skipped.iter()).map(|it| format!("{} was skipped: {}", it.name, it.reason));
    legend
        .chain(incomplete)
        .chain(skipped)
        .map(|note| printable(&note))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_and_group_thousands() {
        let shown = [0.0, 0.04321, 3.876, 65.9, 208.32, 13728.4, 1234567.0].map(figure);
        assert_eq!(
            shown,
            ["0", "0.0432", "3.88", "65.9", "208", "13,728", "1,234,567"]
        );
    }
}
