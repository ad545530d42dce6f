//! Formats bonnie++'s text table: as `bonnie++` prints it for one run, and as `bon_csv2txt` does for several.

use unicode_width::UnicodeWidthStr;

use super::cells::{
    UNFINISHED, chunk_cell, colon_list, empty_if_default, files_label, is_version_1_03,
    latency_cell, phase_cells, plain_rate, size_cell, version_cell,
};
use crate::phase::Phase;
use crate::report::printable;
use crate::results::{DEFAULT_SEEKS, FileKind, LargeFile, Run};

const LABEL_WIDTH: usize = 19;
const DATA_GROUPS: &str = "------Sequential Output------ --Sequential Input- --Random-";
const DATA_PHASES: &str = "-Per Chr- --Block-- -Rewrite- -Per Chr- --Block-- --Seeks--";
const FILE_GROUPS: &str = "------Sequential Create------ --------Random Create--------";
const FILE_PHASES: &str = "-Create-- --Read--- -Delete-- -Create-- --Read--- -Delete--";
const UNITS: &str = " /sec %CP  /sec %CP  /sec %CP  /sec %CP  /sec %CP  /sec %CP";
const UNITS_1_03: &str = "K/sec %CP K/sec %CP K/sec %CP K/sec %CP K/sec %CP  /sec %CP";

pub fn table(run: &Run) -> String {
    let mut table = BonnieTable::for_runs(std::slice::from_ref(run));
    let version = format!("Version {:>5}", version_cell(run));
    if let Some(file) = run.settings.large_file {
        table.data_heading(&version, !chunk_cell(file.chunk_bytes).is_empty());
        let label = colon_list(&[
            size_cell(file.size_bytes),
            chunk_cell(file.chunk_bytes),
            empty_if_default(
                1,
                run.settings
                    .concurrency
                    .filter(|_| !table.is_1_03)
                    .unwrap_or(1),
            ),
            empty_if_default(DEFAULT_SEEKS, file.seeks),
            empty_if_default(5, file.seekers.filter(|_| !table.is_1_03).unwrap_or(5)),
        ]);
        table.row(run, &run.name, &label, Phase::DATA);
    }
    if let Some(files) = run.settings.small_files {
        let heading = match (files.max_bytes, files.min_bytes, files.kind) {
            (0, _, FileKind::Regular) => "              files",
            (_, 0, _) => "files:max",
            _ => "files:max:min",
        };
        match table.is_1_03 && run.settings.large_file.is_some() {
            true => table.files_heading("", "", heading),
            false => table.files_heading(&version, &cut(&run.name, LABEL_WIDTH), heading),
        }
        table.row(run, "", &files_label(&files), Phase::FILES);
    } else if !table.is_1_03 {
        table.text.push('\n');
    }
    table.text
}

/// The table of `bon_csv2txt`: the large-file rows of all runs, and then their small-file rows.
pub fn converted_table(runs: &[Run]) -> String {
    let mut table = BonnieTable::for_runs(runs);
    let with_data = || (runs.iter()).filter_map(|run| Some((run, run.settings.large_file?)));
    let with_files = || (runs.iter()).filter_map(|run| Some((run, run.settings.small_files?)));
    if let Some((first, _)) = with_data().next() {
        table.data_heading(&format!("Version {:>9}", version_cell(first)), false);
    }
    for (run, file) in with_data() {
        table.row(run, &run.name, &converted_size_label(file), Phase::DATA);
    }
    if with_files().next().is_some() {
        table.files_heading("", "", "      files:max:min");
    }
    for (run, files) in with_files() {
        table.row(run, &run.name, &files_label(&files), Phase::FILES);
    }
    table.text
}

fn converted_size_label(file: LargeFile) -> String {
    let mut parts = vec![size_cell(file.size_bytes), chunk_cell(file.chunk_bytes)];
    if let Some(seekers) = file.seekers {
        parts.extend([file.seeks.to_string(), seekers.to_string()]);
    }
    colon_list(&parts)
}

struct BonnieTable {
    text: String,
    is_1_03: bool,
}

impl BonnieTable {
    fn for_runs(runs: &[Run]) -> Self {
        Self {
            text: String::new(),
            is_1_03: runs.iter().all(is_version_1_03),
        }
    }

    fn line(&mut self, label: &str, rest: &str) {
        let padding = " ".repeat(LABEL_WIDTH.saturating_sub(label.width()));
        self.text += &format!("{label}{padding} {rest}\n");
    }

    fn data_heading(&mut self, version: &str, has_chunk: bool) {
        self.line(version, DATA_GROUPS);
        self.line("", DATA_PHASES);
        match (self.is_1_03, has_chunk) {
            (true, true) => self.line("Machine   Size:chnk", UNITS_1_03),
            (true, false) => self.line("Machine        Size", UNITS_1_03),
            (false, _) => self.line("Name:Size etc", UNITS),
        }
    }

    fn files_heading(&mut self, version: &str, name: &str, files: &str) {
        self.line(version, FILE_GROUPS);
        self.line(name, FILE_PHASES);
        self.line(files, UNITS);
    }

    fn row(&mut self, run: &Run, name: &str, work: &str, phases: [Phase; 6]) {
        let name = cut(name, LABEL_WIDTH.saturating_sub(work.len() + 1));
        let width = LABEL_WIDTH - name.width();
        let cells = phases.map(|phase| {
            let [rate, cpu] = self.cells(run, phase);
            format!("{rate:>5} {cpu:>3}")
        });
        self.line(&format!("{name}{work:>width$}"), &cells.join(" "));
        if !self.is_1_03 {
            let cells = phases.map(|phase| format!("{:>10}", latency_cell(run, phase)));
            self.text += &format!("{:17}{}\n", "Latency", cells.concat());
        }
    }

    fn cells(&self, run: &Run, phase: Phase) -> [String; 2] {
        let show = |rate| match phase.moves_bytes() && !self.is_1_03 {
            true => abbreviated(rate),
            false => plain_rate(phase, rate),
        };
        let absent = if phase.is_per_character() {
            ""
        } else {
            UNFINISHED
        };
        // Blank cells mean that -f skipped both per-character phases. If the first one ran, -f was not given.
        let absent = if run.phases.contains_key(&Phase::Putc) {
            UNFINISHED
        } else {
            absent
        };
        phase_cells(run, phase, show).unwrap_or_else(|| [absent.into(), absent.into()])
    }
}

fn abbreviated(kib_per_second: f64) -> String {
    let mib = kib_per_second / 1024.0;
    match kib_per_second as u64 {
        kib @ ..10_000 => format!("{kib}k"),
        10_000..102_400 => format!("{mib:.1}m"),
        102_400..1_024_000 => format!("{mib:.0}m"),
        _ => format!("{:.1}g", mib / 1024.0),
    }
}

fn cut(name: &str, columns: usize) -> String {
    let mut name: String = printable(name).chars().take(2 * columns).collect();
    while name.width() > columns {
        name.pop();
    }
    name
}
