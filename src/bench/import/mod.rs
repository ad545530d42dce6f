//! Reads our JSON and CSV, and bonnie++ results as people paste them.

mod cells;
mod json;
mod row;
mod sheet;
mod shell;
mod table;
mod text;

use std::collections::BTreeSet;

use super::phase::Phase;
use super::results::{Results, Run};
use crate::size::MIB;

/// Thousands of runs, or a whole mailbox of them.
pub const MAX_INPUT_BYTES: u64 = 64 * MIB;
/// Each line that is not blank costs memory, however short it is.
const MAX_LINES: usize = 2_000_000;
/// The most runs in one report.
pub const MAX_RUNS: usize = 10_000;

/// What could be read from one input, and what could not.
pub struct Imported {
    pub results: Results,
    pub problems: Vec<Problem>,
}

#[derive(Debug, PartialEq)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

/// A run and its place in the text: indices into the lines that are not blank.
struct Found {
    run: Run,
    first: usize,
    last: usize,
}

/// Something that began like a result, but does not read as one.
struct Damaged {
    message: String,
    first: usize,
    last: usize,
}

/// Fails only if the input is past a limit.
pub fn read(bytes: &[u8]) -> Result<Imported, String> {
    let (mut imported, rest) = json::extract(text::decode(bytes));
    let lines = text::lines(&rest, MAX_LINES).ok_or_else(|| {
        format!("has more than the limit of {MAX_LINES} lines; cut out the results")
    })?;
    let (own, damaged_own) = sheet::find(&lines);
    let (mut rows, mut damaged_rows) = row::find(&lines);
    // With its columns moved, a row of ours may look like one of bonnie++'s.
    let own_lines = own.iter().map(|it| it.first..=it.last);
    let own_lines = own_lines.chain(damaged_own.iter().map(|it| it.first..=it.last));
    let own_lines = BTreeSet::from_iter(own_lines.flatten());
    rows.retain(|row| !own_lines.contains(&row.first));
    damaged_rows.retain(|row| !own_lines.contains(&row.first));
    let (tables, mut damaged) = table::find(&lines, &rows);

    // A table does not matter when its own row follows: the latency line may lie between them.
    damaged.retain(|table| !row_follows(table.last, &rows, &lines));
    damaged.extend(damaged_rows.into_iter().chain(damaged_own));
    imported
        .problems
        .extend(damaged.into_iter().map(|it| Problem {
            line: lines[it.first].number,
            message: it.message,
        }));
    let mut found = merge(rows, tables);
    found.extend(own);
    found.sort_by_key(|it| it.first);
    imported
        .results
        .runs
        .extend(found.into_iter().map(|it| it.run));
    imported.problems.sort_by_key(|problem| problem.line);
    if imported.results.runs.is_empty() && imported.problems.is_empty() {
        imported.problems.push(nothing_found(&lines));
    }
    Ok(imported)
}

/// Whether only the rest of a table lies between the line `last` and a CSV row.
fn row_follows(last: usize, rows: &[Found], lines: &[text::Line]) -> bool {
    const MOST_LINES: usize = 40;
    let next = rows.get(rows.partition_point(|row| row.first <= last));
    next.filter(|row| row.first - last <= MOST_LINES)
        .is_some_and(|row| {
            let between = &lines[last + 1..row.first];
            let starts_run =
                |line: &text::Line| line.text.contains("Output") || line.text.contains("...");
            !between.iter().any(starts_run)
        })
}

fn nothing_found(lines: &[text::Line]) -> Problem {
    let expected =
        "expected denseram's JSON or CSV, or a bonnie++ table with its heading or CSV row";
    let message = match lines.first() {
        None => format!("no result, the input is empty; {expected}"),
        Some(line) => {
            let start: String = line.text.trim().chars().take(40).collect();
            format!("no result in the text that begins {start:?}; {expected}")
        }
    };
    let line = lines.first().map_or(1, |line| line.number);
    Problem { line, message }
}

/// A table and its CSV row are one run. The row wins: it is not rounded, cut or false.
fn merge(mut rows: Vec<Found>, tables: Vec<Found>) -> Vec<Found> {
    /// How many rows before and after a table may be its own.
    const REACH: usize = 100;
    let mut claimed = vec![false; rows.len()];
    let mut found = Vec::new();
    for table in tables {
        let next = rows.partition_point(|row| row.first < table.first);
        let mut near = (next..rows.len().min(next + REACH)).chain(next.saturating_sub(REACH)..next);
        let own = near.find(|&index| !claimed[index] && is_same_run(&table, &rows[index]));
        match own {
            Some(index) => {
                claimed[index] = true;
                complete(&mut rows[index].run, table.run);
            }
            None => found.push(table),
        }
    }
    found.extend(rows);
    found
}

fn is_same_run(table: &Found, row: &Found) -> bool {
    /// So many equal rates are no accident.
    const TELLING_RATES: usize = 3;
    let is_next = row.first == table.last + 1;
    let (table, row) = (&table.run, &row.run);
    let size = |run: &Run| run.settings.large_file.map(|file| file.size_bytes);
    if size(table).is_some() && size(table) != size(row) {
        return false;
    }
    // Tables cut names; pasting changes their spaces, and our own rows their punctuation.
    let letters = |run: &Run| run.name.replace(|c: char| !c.is_alphanumeric(), "");
    let (agreeing, compared) = (agreeing_phases(table, row), table.phases.len());
    if letters(row).starts_with(&letters(table)) {
        return is_next || 4 * agreeing >= 3 * compared;
    }
    // People shorten or hide the name in only one of the two.
    let rates = table.phases.values().filter(|it| it.rate.is_some()).count();
    agreeing == compared && rates >= TELLING_RATES
}

fn agreeing_phases(table: &Run, row: &Run) -> usize {
    let mut agreeing = 0;
    for (phase, shown) in &table.phases {
        let exact = row.phases.get(phase);
        agreeing += usize::from(exact.is_some_and(|exact| {
            let rounding = if Phase::moves_bytes(*phase) {
                0.06
            } else {
                0.001
            };
            let close = |(shown, exact): (f64, f64)| (shown - exact).abs() <= exact * rounding;
            shown.cpu_percent == exact.cpu_percent && shown.rate.zip(exact.rate).is_none_or(close)
        }));
    }
    agreeing
}

/// Adds what only the table tells.
fn complete(row: &mut Run, table: Run) {
    // A spreadsheet turns the row's `2.00` into `2`, and 1.03's row has no version.
    if table.version.is_some() {
        (row.program, row.version, row.data) = (table.program, table.version, table.data);
    }
    if let (Some(file), Some(shown)) = (&mut row.settings.large_file, table.settings.large_file) {
        file.chunk_bytes = file.chunk_bytes.or(shown.chunk_bytes);
    }
    // The row may have lost its end.
    row.settings.small_files = row.settings.small_files.or(table.settings.small_files);
    for (phase, shown) in table.phases {
        row.phases.entry(phase).or_insert(shown);
    }
}
