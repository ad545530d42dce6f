//! Reads saved results: denseram's JSON and CSV, and bonnie++ output pasted from terminals, mail or web
//! pages.

mod cells;
mod imported;
mod json;
mod limits;
mod parsed;
mod row;
mod sheet;
mod shell;
mod table;
mod text;

use std::collections::BTreeSet;

pub use self::imported::ImportedResults;
use self::imported::Problem;
use self::limits::MAX_LINES;
pub use self::limits::{MAX_INPUT_BYTES, MAX_RUNS};
use self::parsed::ParsedRun;
use super::phase::Phase;
use super::results::Run;

/// Finds all results in `bytes`. Fails only if the input has too many lines; other errors become `problems`.
pub fn read(bytes: &[u8]) -> Result<ImportedResults, String> {
    let (mut imported, rest) = json::extract(text::decode(bytes));
    let lines =
        text::lines(&rest, MAX_LINES).and_then(|lines| table::refilled::split(lines, MAX_LINES));
    let lines = lines.ok_or_else(|| {
        format!("has more than the limit of {MAX_LINES} lines; cut out the results")
    })?;
    let (own, damaged_own) = sheet::find(&lines);
    let (mut rows, mut damaged_rows) = row::find(&lines);
    // A row of denseram's CSV with reordered columns can look like a bonnie++ row, so do not read it twice.
    let own_lines = own.iter().map(|it| it.first..=it.last);
    let own_lines = own_lines.chain(damaged_own.iter().map(|it| it.first..=it.last));
    let own_lines = BTreeSet::from_iter(own_lines.flatten());
    rows.retain(|row| !own_lines.contains(&row.first));
    damaged_rows.retain(|row| !own_lines.contains(&row.first));
    let (tables, mut damaged) = table::find(&lines, &rows);

    // Ignore a damaged table if its CSV row follows, since the row has the same results.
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

/// True if a CSV row comes soon after the line `last`, and no new run starts in between.
fn row_follows(last: usize, rows: &[ParsedRun], lines: &[text::InputLine]) -> bool {
    const MAX_GAP_LINES: usize = 40;
    let next = rows.get(rows.partition_point(|row| row.first <= last));
    next.filter(|row| row.first - last <= MAX_GAP_LINES)
        .is_some_and(|row| {
            let between = &lines[last + 1..row.first];
            let starts_run =
                |line: &text::InputLine| line.text.contains("Output") || line.text.contains("...");
            !between.iter().any(starts_run)
        })
}

fn nothing_found(lines: &[text::InputLine]) -> Problem {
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

/// Merges each table with the CSV row of the same run. The row takes precedence, because tables round rates,
/// truncate names, and in some versions show wrong rates.
fn merge(mut rows: Vec<ParsedRun>, tables: Vec<ParsedRun>) -> Vec<ParsedRun> {
    /// How many CSV rows before and after a table are searched for the table's own row.
    const SEARCH_ROWS: usize = 100;
    let mut claimed = vec![false; rows.len()];
    let mut found = Vec::new();
    for table in tables {
        let next = rows.partition_point(|row| row.first < table.first);
        let mut near = (next..rows.len().min(next + SEARCH_ROWS))
            .chain(next.saturating_sub(SEARCH_ROWS)..next);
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

fn is_same_run(table: &ParsedRun, row: &ParsedRun) -> bool {
    /// The number of equal rates that shows that a table and a row are the same run, even if their names
    /// differ.
    const MIN_MATCHING_RATES: usize = 3;
    let is_next = row.first == table.last + 1;
    let (table, row) = (&table.run, &row.run);
    let size = |run: &Run| run.settings.large_file.map(|file| file.size_bytes);
    if size(table).is_some() && size(table) != size(row) {
        return false;
    }
    // Compare only a prefix of the letters and digits. Tables truncate names, pasting changes spaces, and
    // denseram's rows replace some punctuation.
    let letters = |run: &Run| run.name.replace(|c: char| !c.is_alphanumeric(), "");
    let (agreeing, compared) = (agreeing_phases(table, row), table.phases.len());
    if letters(row).starts_with(&letters(table)) {
        return is_next || 4 * agreeing >= 3 * compared;
    }
    // The names differ, but people sometimes shorten or hide the name in only the table or the row.
    let rates = table.phases.values().filter(|it| it.rate.is_some()).count();
    agreeing == compared && rates >= MIN_MATCHING_RATES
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

/// Copies into `row` the details that only its table has.
fn complete(row: &mut Run, table: Run) {
    // Prefer the table's version. A spreadsheet turns the row's `2.00` into `2`, and 1.03's row has none.
    if table.version.is_some() {
        (row.program, row.version, row.data) = (table.program, table.version, table.data);
    }
    if let (Some(file), Some(shown)) = (&mut row.settings.large_file, table.settings.large_file) {
        file.chunk_bytes = file.chunk_bytes.or(shown.chunk_bytes);
    }
    // The row may have been cut off, so take missing results from the table.
    row.settings.small_files = row.settings.small_files.or(table.settings.small_files);
    for (phase, shown) in table.phases {
        row.phases.entry(phase).or_insert(shown);
    }
}
