//! Formats results as a text table for a terminal.

use unicode_width::UnicodeWidthStr;

use super::summary::{Cell, ReportSummary, SummaryTable};

pub fn render(summary: &ReportSummary) -> String {
    let mut paragraphs: Vec<String> = (summary.bands.iter())
        .map(|band| aligned(&rows(band, &summary.labels)))
        .collect();
    let setups = (summary.setups.iter()).map(|it| format!("{}: {}\n", it.labels, it.description));
    paragraphs.push(
        summary
            .notes
            .iter()
            .map(|note| format!("{note}\n"))
            .collect(),
    );
    paragraphs.push(setups.collect());
    paragraphs.push(
        summary
            .conclusion
            .iter()
            .map(|it| format!("{it}\n"))
            .collect(),
    );
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs.join("\n")
}

fn rows<'a>(band: &'a SummaryTable, labels: &'a [String]) -> Vec<Vec<&'a str>> {
    let titles = band.columns.iter().map(|column| column.title.as_str());
    let mut rows = vec![[band.title].into_iter().chain(titles).collect()];
    for (run, label) in labels.iter().enumerate() {
        let mut add = |label, part: fn(&Cell) -> &str| {
            let cells = band.columns.iter().map(|column| part(&column.cells[run]));
            if cells.clone().any(|cell| !cell.is_empty()) {
                rows.push([label].into_iter().chain(cells).collect());
            }
        };
        add(label, |cell| &cell.value);
        add("  spread", |cell| &cell.spread);
        add("  ratio", |cell| &cell.ratio);
    }
    rows
}

/// Formats `rows` in columns, with the first column aligned left and the others aligned right.
pub fn aligned(rows: &[Vec<&str>]) -> String {
    let width_of = |column: usize| {
        rows.iter()
            .map(|row| row[column].width())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows[0].len()).map(width_of).collect();
    let mut text = String::new();
    for row in rows {
        let padding = |column: usize| " ".repeat(widths[column] - row[column].width());
        let line = (1..row.len()).fold(format!("{}{}", row[0], padding(0)), |line, column| {
            line + "  " + &padding(column) + row[column]
        });
        text += line.trim_end();
        text.push('\n');
    }
    text
}
