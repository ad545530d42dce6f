//! Finds and parses bonnie++'s tables. Pasted columns may not line up, so cells are read by their order.

mod heading;
pub mod refilled;

use self::heading::{Heading, TableKind};
use super::cells::{self, in_cell};
use super::limits::MAX_RUNS;
use super::parsed::{DamagedResult, ParsedRun};
use super::text::InputLine;
use crate::bonnie::UNFINISHED;
use crate::engine::MAX_WORKERS;
use crate::phase::Phase;
use crate::results::{DEFAULT_SEEKS, Run};

/// The most lines that one row may be wrapped over. Each line break doubles the number of ways to join them.
const MAX_WRAPPED_LINES: usize = 10;

/// Finds all tables in `lines`. `rows` are the CSV rows, in order: a table ends where a CSV row begins.
pub fn find(lines: &[InputLine], rows: &[ParsedRun]) -> (Vec<ParsedRun>, Vec<DamagedResult>) {
    let headings = heading::find(lines);
    let (mut found, mut damaged) = (Vec::<ParsedRun>::new(), Vec::new());
    // The indices of the runs from the previous large-file table, which a small-file table may complete.
    let mut awaiting_files = 0..0;
    for (index, heading) in headings.iter().enumerate().take(2 * MAX_RUNS + 2) {
        let next_heading = headings.get(index + 1).map_or(lines.len(), |it| it.first);
        let next_row = rows.get(rows.partition_point(|row| row.first <= heading.last));
        let end = next_heading.min(next_row.map_or(lines.len(), |row| row.first));
        let halves = read_body(heading, &lines[..end.max(heading.last + 1)], &mut damaged);
        let before = found.len();
        for half in halves {
            let mut candidates = awaiting_files
                .clone()
                .filter(|_| heading.half == TableKind::Files);
            match candidates.find(|&it| continues(&found[it].run, &half.run)) {
                Some(owner) => {
                    awaiting_files.start = owner + 1;
                    add_files(&mut found[owner], half);
                }
                None => found.push(half),
            }
        }
        let is_open = heading.half == TableKind::Data && end == next_heading;
        awaiting_files = if is_open { before..found.len() } else { 0..0 };
    }
    (found, damaged)
}

/// True if the small-file results in `files` belong to the same run as the large-file results in `data`.
fn continues(data: &Run, files: &Run) -> bool {
    // 1.03 prints its version above the small-file table only if there is no large-file table.
    let stands_alone = cells::release(files).is_some_and(|release| release < 1.9);
    // Refilling may have lost the spaces of a name in the heading.
    let [a, b] = [data, files].map(|run| run.name.replace(' ', ""));
    !stands_alone
        && (files.version.is_none() || files.version == data.version)
        && (a.starts_with(&b) || b.starts_with(&a))
}

fn add_files(data: &mut ParsedRun, files: ParsedRun) {
    if files.run.name.len() > data.run.name.len() {
        data.run.name = files.run.name;
    }
    data.run.settings.small_files = files.run.settings.small_files;
    data.run.phases.extend(files.run.phases);
    data.last = files.last;
}

/// Reads the rows under a heading: one from the benchmark, or many from `bon_csv2txt`.
fn read_body(
    heading: &Heading,
    lines: &[InputLine],
    damaged: &mut Vec<DamagedResult>,
) -> Vec<ParsedRun> {
    let mut halves = Vec::new();
    let mut first = heading.last + 1;
    let mut complain = |reason: &str, first: usize, last| {
        let message = format!("{reason}; paste the whole table, or better its CSV row");
        damaged.push(DamagedResult {
            message,
            first,
            last,
        });
    };
    loop {
        let row = read_wrapped(heading, &lines[first..], |it| read_row(heading, it));
        let (mut run, used) = match row {
            Ok(row) => row,
            Err(reason) => {
                if halves.is_empty() || resembles_row(lines.get(first)) {
                    let first = first.min(lines.len() - 1);
                    complain(reason, first, first);
                }
                return halves;
            }
        };
        let mut next = first + used;
        if lines
            .get(next)
            .is_some_and(|line| line.text.trim_start().starts_with("Latency"))
        {
            let with_latencies = |text: &str| read_latencies(&run, text);
            match read_wrapped(heading, &lines[next..], with_latencies) {
                Ok((completed, used)) => (run, next) = (completed, next + used),
                Err(_) => {
                    let last = next + continuations(&lines[next..]);
                    if (lines[next..=last].iter()).any(|line| line.text.contains(char::is_numeric))
                    {
                        complain(
                            "these latencies are left out: they are not one for each phase",
                            next,
                            last,
                        );
                    }
                    next = last + 1;
                }
            }
        }
        let last = next - 1;
        if !run.phases.is_empty() {
            halves.push(ParsedRun { run, first, last });
        }
        first = next;
    }
}

/// True if `line` looks like a damaged table row, rather than the prose after a table.
fn resembles_row(line: Option<&InputLine>) -> bool {
    line.is_some_and(|line| {
        let words = || line.text.split_whitespace();
        let cells = words().rev().take_while(|word| word.chars().all(in_cell));
        cells.count() >= 7 && words().count() <= 16
    })
}

/// The number of lines directly after the first that hold only cells, and so may continue a wrapped row.
fn continuations(lines: &[InputLine]) -> usize {
    let only_cells = |line: &&InputLine| {
        line.text.chars().all(|c| c.is_whitespace() || in_cell(c))
            && !line.text.contains("--")
            && !line.text.contains("..")
    };
    lines
        .iter()
        .skip(1)
        .take(MAX_WRAPPED_LINES - 1)
        .take_while(only_cells)
        .count()
}

/// Parses the row at the start of `lines`, and returns how many lines it spans.
///
/// Mail wraps between words but a terminal wraps anywhere, so a line break may fall between two cells or
/// inside one. Each possibility is tried, and the number of cells decides. If two different results fit, the
/// row is rejected as ambiguous.
fn read_wrapped(
    heading: &Heading,
    lines: &[InputLine],
    read: impl Fn(&str) -> Option<Run>,
) -> Result<(Run, usize), &'static str> {
    let first = lines.first().ok_or("this table has no row")?;
    if let Some(run) = read(&first.text).filter(|_| !heading.is_wrapped) {
        return Ok((run, 1));
    }
    let pieces = &lines[..=continuations(lines)];
    let may_split_word = |pair: &[InputLine]| {
        pair[0].text.len() >= heading.width
            && !pair[0].text.ends_with(char::is_whitespace)
            && !pair[1].text.starts_with(char::is_whitespace)
    };
    let doubtful = (pieces.windows(2).enumerate()).fold(0u32, |all, (index, pair)| {
        all | u32::from(may_split_word(pair)) << index
    });
    let reading = |joined: u32| {
        let mut text = first.text.clone();
        for (index, piece) in pieces[1..].iter().enumerate() {
            text += if joined >> index & 1 == 1 { "" } else { "\n" };
            text += &piece.text;
        }
        read(&text)
    };
    if let Some(run) = reading(0) {
        return Ok((run, pieces.len()));
    }
    let mut readings = (1..=doubtful)
        .filter(|it| it & !doubtful == 0)
        .filter_map(reading);
    let run = readings
        .next()
        .ok_or("this table row has missing or unreadable cells")?;
    match readings.all(|other| other == run) {
        true => Ok((run, pieces.len())),
        false => Err("this table row is ambiguous: its line breaks may fall inside numbers"),
    }
}

fn read_row(heading: &Heading, text: &str) -> Option<Run> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let version = heading.version.as_deref();
    let (mut run, phases, found) = match heading.half {
        TableKind::Data => {
            let label = words
                .iter()
                .rposition(|it| cells::size_label(it).is_some())?;
            let mut run = cells::new_run(version, &words[..label].join(" "));
            read_size_label(&mut run, heading, words[label])?;
            let found = &words[label + 1..];
            // With -f, blank cells follow the label. A short row without that gap has been cut off.
            let gap = text.rsplit_once(words[label])?.1;
            let may_be_fast = !heading.is_aligned || heading.is_wrapped || gap.starts_with("     ");
            let is_fast = found.len() == 8 && may_be_fast;
            let mut phases = Phase::DATA.to_vec();
            phases.retain(|phase| !(is_fast && phase.is_per_character()));
            (run, phases, found)
        }
        TableKind::Files => {
            let (start, found) = words.split_at(words.len().checked_sub(12)?);
            let (label, name) = start.split_last()?;
            let name = name.join(" ");
            // If the name looks like a number, the row has one cell too many.
            if !name.is_empty() && cells::files_label(name.split(' ').next()?).is_some() {
                return None;
            }
            let name = if name.is_empty() {
                &heading.name
            } else {
                &name
            };
            let mut run = cells::new_run(version, name);
            run.settings.small_files = Some(cells::files_label(label)?);
            (run, Phase::FILES.to_vec(), found)
        }
    };
    if found.len() != 2 * phases.len() {
        return None;
    }
    // From 1.98 on, bonnie++ prints wrong rates in its small-file table. bon_csv2txt prints the right rates,
    // and its small-file heading has no version.
    let has_false_rates = heading.half == TableKind::Files
        && !run.is_by_denseram()
        && cells::release(&run).is_some_and(|release| release >= 1.98);
    for (phase, pair) in phases.into_iter().zip(found.chunks(2)) {
        if pair != [UNFINISHED; 2] {
            let mut measured = cells::measurement(&run, phase, pair[0], pair[1])?;
            measured.rate = measured.rate.filter(|_| !has_false_rates);
            run.phases.insert(phase, measured);
        }
    }
    Some(run)
}

fn read_size_label(run: &mut Run, heading: &Heading, label: &str) -> Option<()> {
    let (mut file, rest) = cells::size_label(label)?;
    let rest = rest
        .into_iter()
        .map(|part| cells::optional(part, cells::bytes));
    let mut rest: Vec<Option<u64>> = rest.collect::<Option<_>>()?;
    // bon_csv2txt omits the concurrency. A number too large for a concurrency must be the seek count.
    if matches!(rest[..], [Some(seeks), Some(_)] if seeks > MAX_WORKERS) {
        rest.insert(0, None);
    }
    rest.resize(3, None);
    run.settings.concurrency = rest[0].or(heading.concurrency);
    file.seeks = rest[1].unwrap_or(DEFAULT_SEEKS);
    file.seekers = rest[2];
    run.settings.large_file = Some(file);
    Some(())
}

/// Adds a `Latency` line to a copy of `run`. `None` unless the line has one value for each phase that ran.
fn read_latencies(run: &Run, text: &str) -> Option<Run> {
    let mut run = run.clone();
    let mut found = text.split_whitespace().skip(1);
    for measured in run.phases.values_mut() {
        measured.latency_max_us = Some(cells::latency(found.next()?)?);
    }
    found.next().is_none().then_some(run)
}
