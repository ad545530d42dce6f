//! Formats results as CSV for spreadsheets, with one row for each run. Scripts should find columns by name.

use anyhow::Result;

use super::escape::{as_spreadsheet_text, printable};
use crate::phase::Phase;
use crate::results::{Measurement, Results, Run};

pub fn render(results: &Results) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let blank = Run::default();
    let first = results.runs.first().unwrap_or(&blank);
    writer.write_record(columns(&blank, &blank).into_iter().map(|(name, _)| name))?;
    for run in &results.runs {
        writer.write_record(columns(run, first).into_iter().map(|(_, value)| value))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// The name and value of each column for `run`, with ratios relative to `first`. The twelve rates come before
/// their details.
fn columns(run: &Run, first: &Run) -> Vec<(String, String)> {
    let settings = &run.settings;
    let about = [
        ("name", text(Some(&run.name))),
        ("program", text(Some(&run.program))),
        ("version", text(run.version.as_ref())),
        ("data", text(run.data.as_ref())),
        (
            "size_bytes",
            number(settings.large_file.map(|it| it.size_bytes)),
        ),
        ("files", number(settings.small_files.map(|it| it.count))),
        ("concurrency", number(settings.concurrency)),
        ("memory_bytes", number(run.memory_bytes)),
        ("incomplete", text(run.incomplete.as_ref())),
    ];
    let mut columns: Vec<_> = about.map(|(name, value)| (name.into(), value)).into();
    columns.extend(Phase::all().map(|phase| (phase.key().into(), number(run.rate(phase)))));
    let absent = Measurement::default();
    for phase in Phase::all() {
        let measured = run.phases.get(&phase).unwrap_or(&absent);
        let ratio = measured
            .rate
            .zip(first.rate(phase).filter(|&base| base > 0.0));
        let details = [
            ("at_least", number(measured.rate_at_least)),
            (
                "ratio",
                number(ratio.map(|(own, base)| (own / base) as f32)),
            ),
            ("min", number(measured.range().map(|range| range.0))),
            ("max", number(measured.range().map(|range| range.1))),
            ("cpu", number(measured.cpu_percent)),
            ("latency_p50_us", number(measured.latency_p50_us)),
            ("latency_p99_us", number(measured.latency_p99_us)),
            ("latency_max_us", number(measured.latency_max_us)),
            ("cached", number(measured.cached)),
        ];
        columns.extend(details.map(|(name, value)| (format!("{}_{name}", phase.key()), value)));
    }
    let (file, files) = (settings.large_file, settings.small_files);
    let work = [
        ("chunk_bytes", number(file.and_then(|it| it.chunk_bytes))),
        ("seek_count", number(file.map(|it| it.seeks))),
        ("file_kind", number(files.map(|it| it.kind.key()))),
        ("file_max_bytes", number(files.map(|it| it.max_bytes))),
        ("file_min_bytes", number(files.map(|it| it.min_bytes))),
        ("directories", number(files.map(|it| it.directories))),
    ];
    columns.extend(work.map(|(name, value)| (name.into(), value)));
    columns
}

fn text(value: Option<&String>) -> String {
    value.map_or_else(String::new, |it| as_spreadsheet_text(&printable(it)))
}

fn number(value: Option<impl ToString>) -> String {
    value.map_or_else(String::new, |it| it.to_string())
}
