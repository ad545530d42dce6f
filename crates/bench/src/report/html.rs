//! Formats results as one HTML page, with no scripts or external files. The template escapes all text.

use anyhow::Result;
use askama::Template;

use super::chart::Chart;
use super::summary::{ReportSummary, SummaryTable};
use crate::results::Results;

#[derive(Template)]
#[template(path = "report.html")]
struct HtmlPage<'a> {
    summary: &'a ReportSummary,
    sections: Vec<HtmlSection<'a>>,
}

struct HtmlSection<'a> {
    band: &'a SummaryTable,
    charts: Vec<Chart<'a>>,
}

pub fn render(results: &Results) -> Result<String> {
    let summary = &ReportSummary::of(results);
    let sections = summary.bands.iter().map(|band| {
        let chart = |column| Chart::new(column, &results.runs, &summary.labels);
        let charts = band.columns.iter().map(chart).collect();
        HtmlSection { band, charts }
    });
    let sections = sections.collect();
    Ok(HtmlPage { summary, sections }.render()? + "\n")
}
