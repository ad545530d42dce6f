//! Formats a run as bonnie++'s CSV row, which has 50 fields, or 27 in version 1.03.

use super::cells::{
    chunk_cell, colon_list, empty_if_default, files_label, is_version_1_03, latency_cell,
    max_size_cell, phase_cells, plain_rate, size_cell, version_cell,
};
use crate::phase::Phase;
use crate::report::as_spreadsheet_text;
use crate::results::Run;

/// The header line for [`row`]. It has one name for each field, unlike the header of bonnie++ 2.00a.
pub fn header(with_27_fields: bool) -> String {
    let pairs = |phases: [Phase; 6]| phases.map(|it| format!("{0},{0}_cpu", it.key())).join(",");
    let (data, files) = (pairs(Phase::DATA), pairs(Phase::FILES));
    if with_27_fields {
        return format!("name,file_size,{data},num_files,{files}");
    }
    let latencies: String = Phase::all()
        .map(|phase| format!(",{}_latency", phase.key()))
        .collect();
    format!(
        "format_version,bonnie_version,name,concurrency,seed,file_size,io_chunk_size,\
         seek_count,seeker_count,{data},num_files,max_size,min_size,num_dirs,file_chunk_size,\
         {files}{latencies}"
    )
}

pub fn row(run: &Run) -> String {
    match is_version_1_03(run) {
        true => fields_27(run).join(","),
        false => fields_50(run).join(","),
    }
}

fn fields_27(run: &Run) -> Vec<String> {
    let size = (run.settings.large_file)
        .map(|file| colon_list(&[size_cell(file.size_bytes), chunk_cell(file.chunk_bytes)]));
    let files = run.settings.small_files.as_ref().map(files_label);
    let mut fields = vec![text_field(&run.name), size.unwrap_or_default()];
    fields.extend(pairs(run, Phase::DATA));
    fields.push(files.unwrap_or_default());
    fields.extend(pairs(run, Phase::FILES));
    fields
}

fn fields_50(run: &Run) -> Vec<String> {
    let settings = &run.settings;
    let large = settings.large_file.map(|file| {
        [
            size_cell(file.size_bytes),
            chunk_cell(file.chunk_bytes),
            file.seeks.to_string(),
            file.seekers.map(|it| it.to_string()).unwrap_or_default(),
        ]
    });
    let small = settings.small_files.map(|files| {
        [
            (files.count / 1024).to_string(),
            max_size_cell(&files),
            empty_if_default(0, files.min_bytes),
            empty_if_default(1, files.directories),
            chunk_cell(files.chunk_bytes),
        ]
    });
    let mut fields = vec![
        "1.98".into(),
        version_cell(run),
        text_field(&run.name),
        settings.concurrency.unwrap_or(1).to_string(),
        text_field(settings.seed.as_deref().unwrap_or_default()),
    ];
    fields.extend(large.unwrap_or_default());
    fields.extend(pairs(run, Phase::DATA));
    fields.extend(small.unwrap_or_default());
    fields.extend(pairs(run, Phase::FILES));
    fields.extend(Phase::all().map(|phase| latency_cell(run, phase)));
    fields
}

fn pairs(run: &Run, phases: [Phase; 6]) -> impl Iterator<Item = String> {
    phases.into_iter().flat_map(move |phase| {
        let show = |rate| match phase {
            Phase::Seeks if is_version_1_03(run) => format!("{rate:.1}"),
            _ => plain_rate(phase, rate),
        };
        phase_cells(run, phase, show).unwrap_or_default()
    })
}

/// Replaces commas, quotes and control characters with `_`, as bonnie++'s tools do not understand CSV
/// quoting.
fn text_field(text: &str) -> String {
    as_spreadsheet_text(&text.replace(|c: char| c.is_control() || c == ',' || c == '"', "_"))
}
