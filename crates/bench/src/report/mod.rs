//! Writes results as text, CSV, JSON or an HTML page.

mod chart;
mod csv;
mod escape;
mod html;
mod summary;
mod text;

use anyhow::Result;

pub(crate) use self::escape::as_spreadsheet_text;
pub use self::escape::printable;
pub(crate) use self::summary::figure;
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
