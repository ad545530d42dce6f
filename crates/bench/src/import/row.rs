//! Finds and parses bonnie++'s CSV rows. Fields are read by position, because bonnie++'s header rows are
//! wrong.

use super::limits::MAX_RUNS;
use super::parsed::{DamagedResult, ParsedRun};
use super::text::InputLine;
use super::{cells, shell};
use crate::bonnie::TOO_FAST;
use crate::phase::Phase;
use crate::results::{DEFAULT_CHUNK, Run};

/// The field separators to try. bonnie++ writes commas, but spreadsheets may save semicolons or tabs.
pub const DELIMITERS: [char; 3] = [',', ';', '\t'];
/// The most lines that one row may be wrapped over. It is enough for a long row wrapped at ten columns.
const MAX_WRAPPED_LINES: usize = 50;
const MAX_ROW_BYTES: usize = 4096;
/// The number of leading fields that may hold free text: the version, the name and the seed are among them.
const TEXT_FIELDS: usize = 5;

pub fn find(lines: &[InputLine]) -> (Vec<ParsedRun>, Vec<DamagedResult>) {
    let (mut found, mut damaged) = (Vec::new(), Vec::new());
    let widest = lines.iter().map(|line| line.text.len()).max().unwrap_or(0);
    let mut first = 0;
    while first < lines.len() && found.len() + damaged.len() <= MAX_RUNS {
        // A narrowly wrapped row can be recognized only together with the following lines. But if such a row
        // then fails to parse, its first line was more likely a title, so report no error.
        let outcome = (DELIMITERS.into_iter())
            .filter(|&delimiter| starts_row(&lines[first..], delimiter))
            .map(|delimiter| (delimiter, read_wrapped(lines, first, delimiter, widest)))
            .filter(|(delimiter, it)| it.is_ok() || starts_row(&lines[first..=first], *delimiter))
            .map(|(_, outcome)| outcome)
            .min_by_key(Result::is_err);
        first = 1 + match &outcome {
            Some(Ok(ParsedRun { last, .. }) | Err(DamagedResult { last, .. })) => *last,
            None => first,
        };
        match outcome {
            Some(Ok(row)) => found.push(row),
            Some(Err(row)) => damaged.push(row),
            None => {}
        }
    }
    (found, damaged)
}

fn piece(line: &InputLine) -> &str {
    line.text.trim_matches(' ')
}

pub fn starts_row(lines: &[InputLine], delimiter: char) -> bool {
    let first = &lines[0].text;
    // A line with only a few tabs is a table whose spaces became tabs, not a row.
    let is_table = delimiter == '\t' && first.split('\t').count() < 15;
    if !first.contains(delimiter) || is_table || first.len() > MAX_ROW_BYTES {
        return false;
    }
    let pieces = lines.iter().take(4).map(piece);
    let start: String = pieces.take_while(|it| it.len() <= MAX_ROW_BYTES).collect();
    may_hold_row(&start) && RowFormat::recognize(&split(&start, delimiter)).is_some()
}

/// A quick filter that avoids splitting most other text. False if `text` has no format version, no size and
/// no empty fields, and so cannot be a row.
fn may_hold_row(text: &str) -> bool {
    text.as_bytes().windows(3).any(|bytes| {
        matches!(
            bytes,
            [b'1', b'.' | b',', b'9']
                | [_, b'0'..=b'9', b'M' | b'G' | b'T']
                | [
                    b',' | b';' | b'\t' | b'"',
                    b',' | b';' | b'\t' | b'"',
                    b',' | b';' | b'\t'
                ]
        )
    })
}

/// Joins the lines from `first` on until they parse as a row. A line break may fall inside a number.
fn read_wrapped(
    lines: &[InputLine],
    first: usize,
    delimiter: char,
    widest: usize,
) -> Result<ParsedRun, DamagedResult> {
    let mut text = lost_start(lines, first, delimiter, widest).to_owned();
    let first_piece = first - usize::from(!text.is_empty());
    let mut best = Err(DamagedResult {
        message: String::new(),
        first,
        last: first,
    });
    for last in first..lines.len().min(first + MAX_WRAPPED_LINES) {
        let next = piece(&lines[last]);
        if last > first && !may_continue(&lines[first..=last], delimiter) {
            break;
        }
        text += next;
        let numbers = text.match_indices(delimiter).nth(TEXT_FIELDS - 1);
        let row = numbers.map_or(&*text, |(at, _)| shell::without_end(&text, at));
        let fields = split(row, delimiter);
        let Some((layout, start)) = RowFormat::recognize(&fields) else {
            continue;
        };
        let is_full = fields.len() - start >= layout.field_count();
        match (layout.read(&fields[start..]), &mut best) {
            (Ok(run), _) => {
                let first = first_piece;
                best = Ok(ParsedRun { run, first, last });
                if is_full && !ends_in_next_line(&lines[last..], widest) {
                    break;
                }
            }
            (Err(reason), Err(damaged)) if last == first || next.contains(delimiter) => {
                damaged.message = format!("this CSV row {reason}; paste the whole row unchanged");
                damaged.last = last;
            }
            (Err(_), _) => {}
        }
    }
    best
}

/// True if the last of `lines` could continue the row that starts on the first.
fn may_continue(lines: &[InputLine], delimiter: char) -> bool {
    let (last, earlier) = lines.split_last().expect("there is a line to judge");
    let last = piece(last);
    let delimiters: usize = earlier
        .iter()
        .map(|it| it.text.matches(delimiter).count())
        .sum();
    let in_numbers = |c: char| c.is_ascii_digit() || "+.,;:/\t \"'kmMGTEeuslinky".contains(c);
    last.len() <= MAX_ROW_BYTES
        && (delimiters < TEXT_FIELDS || shell::without_end(last, 0).chars().all(in_numbers))
}

/// True if the next line holds the last digits of this row. A 1.03 row ends in a bare %CP number, so it looks
/// complete even without those digits.
fn ends_in_next_line(lines: &[InputLine], widest: usize) -> bool {
    let [this, next, ..] = lines else {
        return false;
    };
    let digits = piece(next);
    this.text.len() == widest && digits.len() <= 2 && cells::whole(digits).is_some()
}

/// The previous line, if it holds the start of a long 1.03 name that was wrapped. Otherwise empty.
fn lost_start(lines: &[InputLine], first: usize, delimiter: char, widest: usize) -> &str {
    let previous = lines[..first].last().map_or("", |line| &line.text);
    let is_name = |c: char| c.is_alphanumeric() || "-._".contains(c);
    let is_wrapped = previous.len() == widest && lines[first].text.len() == widest;
    match is_wrapped && delimiter == ',' && previous.chars().all(is_name) {
        true => previous,
        false => "",
    }
}

pub fn split(text: &str, delimiter: char) -> Vec<String> {
    let clean = |field: &str| field.trim().to_owned();
    // Creating a CSV reader is slow, and only rows saved by a spreadsheet have quotes.
    if !text.contains('"') {
        return text.split(delimiter).map(clean).collect();
    }
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter as u8)
        .from_reader(text.as_bytes());
    let record = reader.records().next().and_then(Result::ok);
    match record.unwrap_or_default() {
        // A spreadsheet that did not split the row saves it as one quoted cell.
        record if record.len() == 1 => record[0].split(delimiter).map(clean).collect(),
        record => record.iter().map(clean).collect(),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum RowFormat {
    V1_03,
    V1_96,
    V1_98,
}

impl RowFormat {
    /// Detects the row's format, and the index of its first field: a spreadsheet may add empty columns on the
    /// left. `None` if `fields` are not a bonnie++ row.
    fn recognize(fields: &[String]) -> Option<(Self, usize)> {
        let margin = fields.iter().take_while(|field| field.is_empty()).count();
        let field = |index: usize| fields.get(index).map_or("", String::as_str);
        let format = plain_decimal(field(margin));
        let format = format.trim_end_matches(char::is_alphabetic);
        let has_version = field(margin + 1).starts_with(['1', '2']) && fields.len() > margin + 3;
        if has_version && cells::size_label(field(margin + 1)).is_none() {
            // Progress text or prose may precede the format version on the same line, but digits may not.
            match format.rsplit_once("1.9") {
                Some((before, _)) if before.ends_with(|c: char| c.is_ascii_digit()) => {}
                Some((_, "8")) => return Some((Self::V1_98, margin)),
                Some((_, "3" | "4" | "5" | "6" | "7")) => return Some((Self::V1_96, margin)),
                _ => {}
            }
        }
        // Look for a 1.03 row. Its name may be empty, and with `-s 0` so are all fields before the files
        // label.
        let starts = [Some(margin), margin.checked_sub(1), margin.checked_sub(14)];
        let start = starts.into_iter().flatten().find(|&start| {
            let is_cell = |index| field(index).starts_with(|c: char| !c.is_alphabetic());
            let has_data = cells::size_label(field(start + 1)).is_some()
                && (start + 2..start + 6).any(is_cell);
            let only_files = (start + 1..start + 14).all(|index| field(index).is_empty())
                && cells::files_label(field(start + 14)).is_some();
            has_data || only_files
        });
        start.map(|start| (Self::V1_03, start))
    }

    fn field_count(self) -> usize {
        match self {
            Self::V1_03 => 27,
            Self::V1_96 => 48,
            Self::V1_98 => 50,
        }
    }

    /// Parses the fields into a run. An error is a phrase that completes the sentence "this CSV row ...".
    fn read(self, fields: &[String]) -> Result<Run, String> {
        let (found, expected) = (fields.len(), self.field_count());
        let mut fields: Vec<&str> = fields.iter().map(String::as_str).collect();
        // Spreadsheets add and drop empty fields at the end.
        fields.resize(found.max(expected), "");
        let lacks_a_field = self == Self::V1_96 && fields[5].is_empty() && !fields[18].is_empty();
        if lacks_a_field {
            fields.insert(5, "");
        }
        let miscounted = format!("has {found} fields where its version has {expected}");
        // Allow extra columns of remarks. An extra number means that the fields have shifted.
        if (fields.drain(expected..))
            .any(|it| !it.is_empty() && !it.starts_with(char::is_alphabetic))
        {
            return Err(miscounted);
        }
        let run = self.read_fields(&mut FieldCursor { fields, taken: 0 });
        match run {
            Ok(run) if found >= expected || is_whole(&run) => Ok(run),
            Err(reason) if found >= expected => Err(reason),
            _ => Err(miscounted),
        }
    }

    fn read_fields(self, fields: &mut FieldCursor) -> Result<Run, String> {
        let mut run = match self {
            Self::V1_03 => {
                let mut run = cells::new_run(None, text(fields.next()));
                let label = fields.read("a size", |it| Some(cells::size_label(it)?.0))?;
                run.settings.large_file = label;
                run
            }
            _ => self.read_start(fields)?,
        };
        fields.read_phases(&mut run, Phase::DATA)?;
        run.settings.small_files = match self {
            Self::V1_03 => fields.read("a number of files", |it| {
                cells::files_label(&plain_number(it))
            })?,
            _ => {
                let mut parts = [(); 5].map(|()| plain_number(fields.next()));
                // bonnie++ puts the number of directories where the chunk size belongs.
                if !run.is_by_denseram() && parts[3].is_empty() {
                    parts.swap(3, 4);
                }
                let read = |_: &str| cells::small_files(parts.each_ref().map(String::as_str));
                cells::optional(&parts[0], read).ok_or("has unreadable small-file settings")?
            }
        };
        fields.read_phases(&mut run, Phase::FILES)?;
        for phase in Phase::all().filter(|_| self != Self::V1_03) {
            let slowest = fields.read("a latency", cells::latency)?;
            if let Some(measured) = run.phases.get_mut(&phase) {
                measured.latency_max_us = Some(slowest.ok_or_else(|| fields.wrong("a latency"))?);
            }
        }
        match run.phases.is_empty() {
            true => Err("holds no rate".into()),
            false => Ok(run),
        }
    }

    /// Parses the fields before the first rate, in rows of version 1.9 and later.
    fn read_start(self, fields: &mut FieldCursor) -> Result<Run, String> {
        let count = |text: &str| cells::whole(&plain_number(text));
        fields.next();
        let version = plain_decimal(fields.next());
        let version = if version == "2" { "2.00" } else { &version };
        let mut run = cells::new_run(Some(version), text(fields.next()));
        run.settings.concurrency = fields.read("a concurrency", count)?;
        run.settings.seed = fields.read("a seed", |seed| Some(text(seed).to_owned()))?;
        let mut file = fields.read("a size", |it| Some(cells::size_label(it)?.0))?;
        let chunk = fields.read("a chunk size", |it| cells::bytes(&plain_number(it)))?;
        let (seeks, seekers) = match self {
            Self::V1_98 => (
                fields.read("a count", count)?,
                fields.read("a count", count)?,
            ),
            _ => (None, None),
        };
        if let Some(file) = &mut file {
            let omits_chunk = self == Self::V1_98 && !run.is_by_denseram();
            file.chunk_bytes = chunk.or((!omits_chunk).then_some(DEFAULT_CHUNK));
            file.seeks = seeks.unwrap_or(file.seeks);
            file.seekers = seekers;
        }
        run.settings.large_file = file;
        Ok(run)
    }
}

/// True if the run has the last phase of each of its groups, so that a short row has lost only empty fields.
fn is_whole(run: &Run) -> bool {
    let has = |phase| run.phases.contains_key(&phase);
    run.settings.large_file.is_some() == has(Phase::Seeks)
        && run.settings.small_files.is_some() == has(Phase::RanDel)
}

struct FieldCursor<'a> {
    fields: Vec<&'a str>,
    taken: usize,
}

impl<'a> FieldCursor<'a> {
    fn next(&mut self) -> &'a str {
        self.taken += 1;
        self.fields[self.taken - 1]
    }

    fn wrong(&self, expected: &str) -> String {
        let (position, found) = (self.taken, self.fields[self.taken - 1]);
        format!("has {found:?} in field {position}, where {expected} belongs")
    }

    fn read<T>(
        &mut self,
        what: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        cells::optional(self.next(), read).ok_or_else(|| self.wrong(what))
    }

    fn read_phases(&mut self, run: &mut Run, phases: [Phase; 6]) -> Result<(), String> {
        for phase in phases {
            let found = [self.next(), self.next()];
            if found == ["", ""] {
                continue;
            }
            let [rate, cpu] = match found.map(is_too_fast) {
                [true, true] => TOO_FAST.map(String::from),
                _ => found.map(plain_number),
            };
            let measured = cells::measurement(run, phase, &rate, &cpu).ok_or_else(|| {
                let (first, key) = (self.taken - 1, phase.key());
                format!("has {found:?} from field {first}, where the rate and %CP of {key} belong")
            })?;
            run.phases.insert(phase, measured);
        }
        Ok(())
    }
}

/// True if `field` is bonnie++'s `+++++` or `+++`, or the error that a spreadsheet saves after reading those
/// as a formula.
fn is_too_fast(field: &str) -> bool {
    let signs = field.trim_start_matches(['\'', '=']);
    TOO_FAST.contains(&signs)
        || field.starts_with("Err:")
        || field.starts_with('#') && field.ends_with(['!', '?'])
}

/// Removes the leading apostrophe that stops a spreadsheet from treating a name as a formula.
pub fn text(field: &str) -> &str {
    let bare = field.strip_prefix('\'');
    bare.filter(|it| it.starts_with(['=', '+', '-', '@']))
        .unwrap_or(field)
}

/// Removes a spreadsheet's number formatting from a version, which has no thousands to group.
fn plain_decimal(field: &str) -> String {
    cells::scientific(field).map_or_else(|| field.replace(',', "."), |number| number.to_string())
}

/// Removes a spreadsheet's number formatting. bonnie++ prints at most one decimal, so a separator before
/// three digits groups thousands, and a separator before one or two digits is the decimal point.
fn plain_number(field: &str) -> String {
    let field = field.trim_start_matches('\'');
    if let Some(number) = cells::scientific(field) {
        return number.to_string();
    }
    let (integer, fraction) = match field.rsplit_once(['.', ',']) {
        Some((integer, fraction)) if matches!(fraction.len(), 1 | 2) => (integer, fraction),
        _ => (field, ""),
    };
    let mut groups = integer.split(['.', ',', ' ', '\'', '’']);
    let leading = groups.next().unwrap_or("");
    if leading.len() > 3 && leading != integer || !groups.clone().all(|group| group.len() == 3) {
        return field.into();
    }
    let integer = groups.fold(leading.to_owned(), |all, group| all + group);
    match fraction.trim_end_matches('0') {
        "" => integer,
        fraction => format!("{integer}.{fraction}"),
    }
}
