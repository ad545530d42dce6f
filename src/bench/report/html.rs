//! Formats results as one HTML page, with no scripts or external files. The template escapes all text.

use anyhow::Result;
use askama::Template;

use super::chart::Chart;
use super::summary::{Band, Summary};
use crate::bench::results::Results;

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    summary: &'a Summary,
    sections: Vec<Section<'a>>,
}

struct Section<'a> {
    band: &'a Band,
    charts: Vec<Chart<'a>>,
}

pub fn render(results: &Results) -> Result<String> {
    let summary = &Summary::of(results);
    let sections = summary.bands.iter().map(|band| {
        let chart = |column| Chart::new(column, &results.runs, &summary.labels);
        let charts = band.columns.iter().map(chart).collect();
        Section { band, charts }
    });
    let sections = sections.collect();
    Ok(Page { summary, sections }.render()? + "\n")
}
