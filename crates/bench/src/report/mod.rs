//! Writes results as text, CSV, JSON or an HTML page.

mod chart;
mod csv;
mod html;
mod summary;
mod text;

use anyhow::Result;

pub use self::summary::figure;
pub use self::text::aligned;
use super::results::Results;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    /// A table, with ratios relative to the first run
    #[default]
    Text,
    /// A header row, and one row for each run
    Csv,
    /// All details; `denseram report` can read it back
    Json,
    /// One self-contained page with charts
    Html,
}

pub fn render(results: &Results, format: Format) -> Result<String> {
    Ok(match format {
        Format::Text => text::render(&summary::ReportSummary::of(results)),
        Format::Csv => csv::render(results)?,
        Format::Json => serde_json::to_string_pretty(results)? + "\n",
        Format::Html => html::render(results)?,
    })
}

/// Replaces control characters, so that imported text cannot send commands to the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Prefixes an apostrophe if a spreadsheet would otherwise run `text` as a formula.
pub fn as_spreadsheet_text(text: &str) -> String {
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}"),
        false => text.into(),
    }
}
