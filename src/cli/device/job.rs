//! `denseram compact`, `writeback` and `check`: long-running jobs that show a progress bar on a terminal.

use std::time::Duration;

use anyhow::bail;
use denseram_device::{self as device, CheckReport};
use denseram_size as size;
use indicatif::{ProgressBar, ProgressStyle};

use super::arguments::DeviceName;
use crate::cli::output::{note, print};

#[derive(clap::Args)]
pub struct WriteBack {
    #[command(flatten)]
    device: DeviceName,
    /// Move all data
    #[arg(long, conflicts_with = "idle")]
    all: bool,
    /// Move data that has not been read or written for about this long
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    idle: Duration,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    device: DeviceName,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().map(Duration::from_secs);
    seconds.or_else(|_| device::parse_duration(text))
}

pub fn compact(name: &str) -> anyhow::Result<()> {
    run_and_report(name, "compacting", |progress| {
        device::compact(name, progress)
    })
}

pub fn write_back(arguments: &WriteBack) -> anyhow::Result<()> {
    let (name, idle) = (
        &arguments.device.name,
        if arguments.all {
            Duration::ZERO
        } else {
            arguments.idle
        },
    );
    run_and_report(name, "writing back", |progress| {
        device::write_back(name, idle, progress)
    })
}

pub fn check(arguments: &Check) -> anyhow::Result<()> {
    let name = &arguments.device.name;
    let report = with_bar("checking", |progress| device::check(name, progress))?;
    if arguments.json {
        print(&(serde_json::to_string_pretty(&report)? + "\n"))?;
    }
    let CheckReport {
        violation,
        pages,
        unreadable_pages,
        first_unreadable_offset,
    } = report;
    if let Some(violation) = violation {
        bail!(
            "{name} is inconsistent: {violation}. That is a bug or faulty RAM; copy off what you need, and remove it"
        );
    }
    if let Some(offset) = first_unreadable_offset {
        bail!(
            "{name}: {unreadable_pages} of {} cannot be read, the first at byte {offset}; \
             check the RAM and the backing store. Overwriting or discarding a page repairs it",
            size::counted(pages, "page", "pages")
        );
    }
    if arguments.json {
        return Ok(());
    }
    let pages = match pages {
        1 => "its one page reads".into(),
        _ => format!("all {pages} pages read"),
    };
    print(&format!(
        "{name}: its tables are consistent, and {pages} back\n"
    ))
}

/// Runs `work` with a progress bar. `work` reports its progress in thousandths.
fn with_bar<T>(
    doing: &'static str,
    work: impl FnOnce(&dyn Fn(u32)) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {eta}")?;
    let bar = ProgressBar::new(1000).with_style(style).with_message(doing);
    let outcome = work(&|thousandths| bar.set_position(thousandths.into()));
    bar.finish_and_clear();
    outcome
}

/// Runs `work` with a progress bar, then prints the device's RAM use before and after.
fn run_and_report(
    name: &str,
    doing: &'static str,
    work: impl FnOnce(&dyn Fn(u32)) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    device::ensure_served(name)?;
    let before = device::status(name)?;
    with_bar(doing, work)?;
    let after = device::status(name)?;
    let [data, now, then, flash] = [
        after.data_bytes,
        after.memory_bytes,
        before.memory_bytes,
        after.backing_bytes,
    ]
    .map(size::format);
    let on_flash = after
        .backing
        .map_or(String::new(), |_| format!(", and {flash} of flash"));
    note(&format!(
        "{name}: {data} of data in {now} of RAM (was {then}){on_flash}\n"
    ));
    Ok(())
}
