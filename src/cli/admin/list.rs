//! `denseram list`: prints a table of devices in zramctl's format.

use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::ValueEnum;
use denseram_config::printable;
use denseram_device::{self as device, Status};
use unicode_width::UnicodeWidthStr;

use super::readings::read_all_once;
use super::tables;
use super::terse_size::terse_size;
use crate::cli::output::{for_each_reporting, print};

#[derive(clap::Args)]
#[command(after_help = column_help())]
pub struct ListArgs {
    /// List only this device, given by name or path
    device: Option<String>,
    /// Print sizes in bytes
    #[arg(short, long)]
    bytes: bool,
    /// Print no headings
    #[arg(short, long)]
    noheadings: bool,
    /// The columns to print, separated by commas; a leading + adds them to the default ones
    #[arg(short, long, value_name = "LIST", value_parser = parse_columns)]
    output: Option<Columns>,
    /// Print every column
    #[arg(long, conflicts_with = "output")]
    output_all: bool,
    /// Separate columns by one space, and write unsafe characters as \xNN
    #[arg(long)]
    raw: bool,
    /// Print JSON: {"devices": [...]}, with each device as in `status --json`
    #[arg(short = 'J', long, conflicts_with_all = ["output", "raw"])]
    json: bool,
}

/// The columns, in the order of zramctl's `--output-all`, followed by those that only denseram has.
#[derive(Clone, Copy, ValueEnum)]
enum ListColumn {
    /// The name that other commands take
    Name,
    /// Capacity
    Disksize,
    /// Live data, uncompressed
    Data,
    /// Compressed data in RAM
    Compr,
    /// Compression algorithm
    Algorithm,
    /// Threads that serve requests
    Streams,
    /// Pages of one repeated value, which need no storage
    ZeroPages,
    /// All RAM used, including tables and processes
    Total,
    /// The limit on TOTAL, or 0 for none
    MemLimit,
    /// The highest TOTAL so far
    MemUsed,
    /// Objects moved by compaction
    Migrated,
    /// DATA divided by TOTAL
    CompRatio,
    /// The mount point, or [SWAP]
    Mountpoint,
    /// The block device's path, or the NBD URI
    Device,
    /// Live data in the backing store, compressed
    Backing,
}

#[derive(Clone)]
struct Columns(Vec<ListColumn>);

const DEFAULT_COLUMNS: [ListColumn; 8] = [
    ListColumn::Name,
    ListColumn::Algorithm,
    ListColumn::Disksize,
    ListColumn::Data,
    ListColumn::Compr,
    ListColumn::Total,
    ListColumn::Streams,
    ListColumn::Mountpoint,
];

pub fn run(args: &ListArgs) -> anyhow::Result<ExitCode> {
    let mut readings = read_all_once()?;
    if let Some(wanted) = &args.device {
        readings.retain(|(name, status)| {
            name == wanted || status.as_ref().is_ok_and(|status| status.device == *wanted)
        });
        if readings.is_empty() {
            bail!("there is no device {wanted:?}; `denseram list` shows those that exist");
        }
    }
    let mut devices = Vec::new();
    let outcome = for_each_reporting(readings, |(name, status)| {
        let status = status.inspect_err(|_| devices.extend(device::status_while_dead(&name)));
        status.map(|status| devices.push(status)).context(name)
    });
    if args.json {
        print(&format!(
            "{:#}\n",
            serde_json::json!({ "devices": devices })
        ))?;
    } else if !devices.is_empty() {
        print(&table(args, &devices))?;
    }
    Ok(outcome)
}

fn table(args: &ListArgs, devices: &[Status]) -> String {
    let columns = match &args.output {
        Some(Columns(chosen)) => chosen,
        None if args.output_all => ListColumn::value_variants(),
        None => &DEFAULT_COLUMNS,
    };
    let headings = (!args.noheadings).then(|| columns.iter().map(|c| c.heading()).collect());
    let escape = if args.raw { escape_raw } else { printable };
    let cells = |status| {
        columns
            .iter()
            .map(|c| escape(&c.cell(status, args.bytes)))
            .collect()
    };
    let mut rows: Vec<Vec<String>> = headings
        .into_iter()
        .chain(devices.iter().map(cells))
        .collect();
    if !args.raw {
        for (index, column) in columns.iter().enumerate() {
            let width = rows.iter().map(|row| row[index].width()).max().unwrap_or(0);
            for row in &mut rows {
                let cell = &mut row[index];
                let padding = " ".repeat(width - cell.width());
                cell.insert_str(if column.is_text() { cell.len() } else { 0 }, &padding);
            }
        }
    }
    let line = |row: &Vec<String>| match row.join(" ") {
        fields if args.raw => fields + "\n",
        padded => format!("{}\n", padded.trim_end()),
    };
    rows.iter().map(line).collect()
}

impl ListColumn {
    fn heading(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_uppercase())
            .unwrap_or_default()
    }

    fn is_text(self) -> bool {
        matches!(
            self,
            Self::Name | Self::Algorithm | Self::Mountpoint | Self::Device
        )
    }

    fn cell(self, status: &Status, in_bytes: bool) -> String {
        let size = |bytes: u64| {
            if in_bytes {
                bytes.to_string()
            } else {
                terse_size(bytes)
            }
        };
        match self {
            Self::Name => status.name.clone(),
            Self::Disksize => size(status.size_bytes),
            Self::Data => size(status.data_bytes),
            Self::Compr => size(status.compressed_bytes),
            Self::Algorithm => status.algorithm.clone(),
            Self::Streams => status.threads.to_string(),
            Self::ZeroPages => status
                .tiers
                .get("same")
                .map_or(0, |tier| tier.pages)
                .to_string(),
            Self::Total => size(status.memory_bytes),
            Self::MemLimit => size(status.limit_bytes.unwrap_or(0)),
            Self::MemUsed => size(status.peak_memory_bytes),
            Self::Migrated => status.moved_objects.to_string(),
            Self::CompRatio => {
                format!(
                    "{:.4}",
                    status.data_bytes as f64 / status.memory_bytes.max(1) as f64
                )
            }
            Self::Mountpoint => tables::use_of(&status.device)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            Self::Device => status.device.clone(),
            Self::Backing => size(status.backing_bytes),
        }
    }
}

fn parse_columns(text: &str) -> Result<Columns, String> {
    let (usual, list) = text
        .strip_prefix('+')
        .map_or((&[][..], text), |list| (&DEFAULT_COLUMNS[..], list));
    let chosen = list.split(',').map(|name| {
        ListColumn::from_str(name.trim(), true).map_err(|_| {
            let known = Vec::from_iter(ListColumn::value_variants().iter().map(|c| c.heading()));
            format!(
                "there is no column {name:?}; choose from {}",
                known.join(",")
            )
        })
    });
    usual
        .iter()
        .copied()
        .map(Ok)
        .chain(chosen)
        .collect::<Result<_, _>>()
        .map(Columns)
}

fn column_help() -> String {
    let values = ListColumn::value_variants()
        .iter()
        .filter_map(ListColumn::to_possible_value);
    let lines = values.map(|value| {
        let help = value.get_help().cloned().unwrap_or_default();
        format!("\n  {:<10}  {help}", value.get_name().to_uppercase())
    });
    format!("Columns:{}", String::from_iter(lines))
}

/// Escapes spaces and special bytes as util-linux does, so that a field is always one word.
fn escape_raw(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'!'..=b'~' if byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    text.bytes().map(escape).collect()
}
