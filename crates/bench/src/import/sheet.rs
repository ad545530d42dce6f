//! Finds and parses denseram's own `--format csv`. Columns are found by name, so they may be moved or
//! removed.

use std::collections::HashMap;

use super::cells;
use super::limits::MAX_RUNS;
use super::parsed::{DamagedResult, ParsedRun};
use super::row::{self, DELIMITERS};
use super::text::InputLine;
use crate::phase::Phase;
use crate::results::{
    DEFAULT_SEEKS, FileKind, LargeFile, Measurement, Run, RunSettings, SmallFiles,
};

/// The longest line that is parsed, in bytes. It is several times the length of denseram's header line.
const MAX_LINE_BYTES: usize = 16 << 10;
/// A line with at least this many fields, but fewer than the header, is reported as a damaged row.
const MIN_ROW_FIELDS: usize = 9;
/// The limit for numbers. It is above any real result, and an `f64` holds every integer up to it exactly.
const LARGEST_NUMBER: f64 = (1_u64 << 53) as f64;

/// The names of summary rows that people add below the runs. Such rows are skipped.
const SUMMARIES: [&str; 6] = ["total", "totals", "sum", "average", "mean", "median"];

struct SheetHeader {
    delimiter: char,
    /// The index of each column, by name.
    columns: HashMap<String, usize>,
    width: usize,
}

pub fn find(lines: &[InputLine]) -> (Vec<ParsedRun>, Vec<DamagedResult>) {
    let (mut found, mut damaged, mut current) = (Vec::new(), Vec::new(), None);
    // True directly after the header or a row. After any other line, only complete rows are accepted, and
    // short ones are not reported as damaged.
    let mut is_in_sheet = false;
    let mut first = 0;
    while first < lines.len() && found.len() + damaged.len() <= MAX_RUNS {
        let mut last = first;
        if let Some(header) = SheetHeader::read(&lines[first].text) {
            (current, is_in_sheet) = (Some(header), true);
        } else if let Some(header) = &current {
            last += usize::from(has_break_in_a_cell(&lines[first..]));
            let outcome = header.read_row(&lines[first..=last], is_in_sheet);
            is_in_sheet = outcome.is_some();
            match outcome {
                Some(Ok(run)) => found.extend(run.map(|run| ParsedRun { run, first, last })),
                Some(Err(reason)) => damaged.push(DamagedResult {
                    message: format!("this row of denseram's CSV {reason}"),
                    first,
                    last,
                }),
                None => last = first,
            }
        }
        first = last + 1;
    }
    (found, damaged)
}

fn has_break_in_a_cell(lines: &[InputLine]) -> bool {
    let is_open = |line: &InputLine| line.text.matches('"').count() % 2 == 1;
    matches!(lines, [one, next, ..] if is_open(one) && is_open(next))
}

impl SheetHeader {
    fn read(line: &str) -> Option<Self> {
        // Require a `program` column. bonnie++'s headers also have the name and the phases, but not that one.
        let has_word = |word| line.contains(word);
        if line.len() > MAX_LINE_BYTES
            || !["program", "Program", "PROGRAM"].into_iter().any(has_word)
        {
            return None;
        }
        DELIMITERS.into_iter().find_map(|delimiter| {
            let names = row::split(&line.to_lowercase(), delimiter);
            let width = names.iter().rposition(|name| !name.is_empty())? + 1;
            let columns: HashMap<_, _> = (names.iter().map(|name| name.replace([' ', '-'], "_")))
                .zip(0..)
                .collect();
            let has = |name| columns.contains_key(name);
            let is_ours = has("name") && has("program") && Phase::all().any(|it| has(it.key()));
            is_ours.then_some(Self {
                delimiter,
                columns,
                width,
            })
        })
    }

    /// Parses one row. `None` if `lines` are not a row of this sheet, and `Some(Ok(None))` if the row has no
    /// run.
    fn read_row(
        &self,
        lines: &[InputLine],
        is_in_sheet: bool,
    ) -> Option<Result<Option<Run>, String>> {
        let text = Vec::from_iter(lines.iter().map(|line| line.text.as_str())).join(" ");
        let text = Some(text).filter(|text| text.len() <= MAX_LINE_BYTES)?;
        let fields = row::split(&text, self.delimiter);
        let (found, expected) = (fields.len(), self.width);
        if fields.iter().all(String::is_empty) {
            return Some(Ok(None));
        }
        let is_surplus = |it: &String| !it.is_empty() && !it.starts_with(char::is_alphabetic);
        if found >= expected && !fields[expected..].iter().any(is_surplus) {
            return Some(
                SheetRow {
                    header: self,
                    fields,
                }
                .read(),
            );
        }
        let is_own = is_in_sheet
            && found >= MIN_ROW_FIELDS.min(expected)
            && !row::starts_row(lines, self.delimiter);
        is_own.then(|| {
            Err(format!(
                "has {found} fields where its header has {expected}; paste it unchanged"
            ))
        })
    }
}

struct SheetRow<'a> {
    header: &'a SheetHeader,
    fields: Vec<String>,
}

impl SheetRow<'_> {
    fn cell(&self, column: &str) -> Option<&str> {
        let cell = &self.fields[*self.header.columns.get(column)?];
        Some(cell.as_str()).filter(|cell| !cell.is_empty())
    }

    fn text(&self, column: &str) -> Option<String> {
        self.cell(column).map(|cell| row::text(cell).into())
    }

    fn parse<T>(
        &self,
        column: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = |cell| format!("has {cell:?} under {column}, where {expected} belongs");
        let parsed = self
            .cell(column)
            .map(|cell| parse(cell).ok_or_else(|| wrong(cell)));
        parsed.transpose()
    }

    /// Parses the number in `column`. A rate may have three decimals, so `1,234` is ambiguous. Such a comma,
    /// or such a point in a semicolon-separated file, is an error unless other cells show that it is the
    /// decimal mark.
    fn number(&self, column: &str) -> Result<Option<f64>, String> {
        let groups_thousands = |(integer, fraction): (&str, &str)| {
            fraction.len() == 3 && integer.len() <= 3 && integer != "0"
        };
        let shows_decimals = |mark| {
            let mut halves = self.fields.iter().filter_map(|cell| cell.split_once(mark));
            let is_number = |text: &str| text.parse::<u64>().is_ok();
            halves.any(|it| is_number(it.0) && is_number(it.1) && !groups_thousands(it))
        };
        self.parse(column, "a number without thousands separators", |cell| {
            let uses_commas = cell.contains([',', '.']) && shows_decimals(',');
            // Semicolon-separated files come from locales in which a point groups thousands.
            let is_doubtful = self.header.delimiter == ';'
                && cell.split_once('.').is_some_and(groups_thousands)
                && !shows_decimals('.');
            let number = match uses_commas {
                // A number with an exponent has no thousands to group.
                _ if cells::scientific(cell).is_some() => cell.replace(',', ".").parse(),
                _ if is_doubtful || uses_commas && cell.contains('.') => return None,
                true => cell.replace(',', ".").parse(),
                false => cell.parse(),
            };
            number.ok().filter(|it| (0.0..LARGEST_NUMBER).contains(it))
        })
    }

    fn whole(&self, column: &str) -> Result<Option<u64>, String> {
        match self.number(column)? {
            Some(number) if number.fract() != 0.0 => self.parse(
                column,
                "a whole number without thousands separators",
                |_| None,
            ),
            number => Ok(number.map(|number| number as u64)),
        }
    }

    /// Parses the row into a run. `None` if the row is only a title, a remark or a summary of other rows.
    fn read(&self) -> Result<Option<Run>, String> {
        let mut run = Run {
            name: self.text("name").unwrap_or_default(),
            program: self.text("program").unwrap_or_default(),
            version: self.text("version"),
            data: self.text("data"),
            settings: self.settings()?,
            memory_bytes: self.whole("memory_bytes")?,
            incomplete: self.text("incomplete"),
            ..Run::default()
        };
        let label = run.name.trim_end_matches(':').to_lowercase();
        if run.program.is_empty() && run.data.is_none() && SUMMARIES.contains(&label.as_str()) {
            return Ok(None);
        }
        for phase in Phase::all() {
            let measured = self.measurement(phase)?;
            if measured != Measurement::default() {
                run.phases.insert(phase, measured);
            }
        }
        Ok(Some(run).filter(|run| !run.phases.is_empty() || run.incomplete.is_some()))
    }

    fn settings(&self) -> Result<RunSettings, String> {
        let file = LargeFile {
            size_bytes: self.whole("size_bytes")?.unwrap_or(0),
            chunk_bytes: self.whole("chunk_bytes")?,
            seeks: self.whole("seek_count")?.unwrap_or(DEFAULT_SEEKS),
            seekers: None,
        };
        let kind = self.parse("file_kind", "regular, link or symlink", |cell| {
            let kinds = [FileKind::Regular, FileKind::Link, FileKind::Symlink];
            kinds
                .into_iter()
                .find(|kind| kind.key().eq_ignore_ascii_case(cell))
        })?;
        let files = SmallFiles {
            count: self.whole("files")?.unwrap_or(0),
            kind: kind.unwrap_or(FileKind::Regular),
            max_bytes: self.whole("file_max_bytes")?.unwrap_or(0),
            min_bytes: self.whole("file_min_bytes")?.unwrap_or(0),
            directories: self.whole("directories")?.unwrap_or(1),
            chunk_bytes: None,
        };
        Ok(RunSettings {
            large_file: Some(file).filter(|file| file.size_bytes > 0),
            small_files: Some(files).filter(|files| files.count > 0),
            concurrency: self.whole("concurrency")?,
            ..RunSettings::default()
        })
    }

    /// Parses the columns of one phase. The ratio column is ignored, as reports compute ratios again.
    fn measurement(&self, phase: Phase) -> Result<Measurement, String> {
        let column = |detail| format!("{}_{detail}", phase.key());
        let number = |detail| self.number(&column(detail));
        Ok(Measurement {
            rate: self.number(phase.key())?,
            rate_at_least: number("at_least")?,
            repeat_rates: number("min")?.into_iter().chain(number("max")?).collect(),
            cpu_percent: number("cpu")?,
            latency_p50_us: number("latency_p50_us")?,
            latency_p99_us: number("latency_p99_us")?,
            latency_max_us: number("latency_max_us")?,
            cached: self.parse(&column("cached"), "true or false", |cell| {
                cell.to_lowercase().parse().ok()
            })?,
            ..Measurement::default()
        })
    }
}
