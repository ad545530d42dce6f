//! `denseram estimate`: runs an estimate, shows its progress and prints the result.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use denseram_bench::report::aligned;
use denseram_device as device;
use denseram_size as size;
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::cli::output::{note, print};
use crate::estimate::{Estimate, EstimateStage, EstimatedUse, Limits, Subject, counted, estimate};

#[derive(clap::Args)]
pub struct EstimateArgs {
    /// A file, directory or block device to estimate as a disk [default: this machine's memory, as swap]
    path: Option<PathBuf>,
    /// Estimate only the memory of these processes
    #[arg(long, value_name = "PID", conflicts_with = "path", num_args = 1..)]
    #[arg(value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// The capacity of both devices, which affects the size of their tables [default: chosen automatically]
    #[arg(long, value_parser = device::parse_size)]
    size: Option<u64>,
    /// Print the figures as JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl EstimateArgs {
    pub fn run(self) -> Result<ExitCode> {
        // The sample is other programs' memory, which must not end up in a core file.
        set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot forbid core dumps")?;
        let subject = match &self.path {
            Some(path) => Subject::Files(path),
            None => Subject::Memory(&self.pid),
        };
        let progress = EstimateDisplay::new();
        let outcome = estimate(subject, self.size, &Limits::default(), &|stage, share| {
            progress.show(stage, share);
        });
        progress.bar.finish_and_clear();
        print(&match self.json {
            true => serde_json::to_string_pretty(&outcome?)? + "\n",
            false => to_text(&outcome?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Shows progress as a bar on a terminal, and otherwise as one line for each stage.
struct EstimateDisplay {
    bar: ProgressBar,
    stage: Cell<Option<EstimateStage>>,
}

impl EstimateDisplay {
    const STEPS: u64 = 100;

    fn new() -> Self {
        let style = ProgressStyle::with_template("{msg:26} [{wide_bar}] {percent:>3}%")
            .expect("the template is a constant");
        Self {
            bar: ProgressBar::new(Self::STEPS).with_style(style.progress_chars("=> ")),
            stage: Cell::new(None),
        }
    }

    fn show(&self, stage: EstimateStage, share: f64) {
        self.bar.set_position((share * Self::STEPS as f64) as u64);
        if self.stage.replace(Some(stage)) == Some(stage) {
            return;
        }
        let title = match stage {
            EstimateStage::Listing => "Listing the pages",
            EstimateStage::Reading => "Reading a sample",
            EstimateStage::Recompressing => "Training and recompressing",
        };
        match self.bar.is_hidden() {
            true => note(&format!("{title}\n")),
            false => self.bar.set_message(title),
        }
    }
}

fn to_text(estimate: &Estimate) -> String {
    let [data, read] = [estimate.data_bytes, estimate.read_bytes].map(size::format);
    let (what, sources, settled) = match estimate.usage {
        EstimatedUse::Swap => ("anonymous memory", ["process", "processes"], "once idle"),
        EstimatedUse::Mount => ("data", ["file", "files"], "compacted"),
    };
    let sources = counted(estimate.sources, sources[0], sources[1]);
    let mut text = format!("{data} of {what} in {sources}; {read} was read.\n\n");

    let costs = [
        (format!("denseram, {settled}"), estimate.denseram),
        (
            "denseram, just written".into(),
            estimate.denseram_just_written,
        ),
        ("zram, zstd".into(), estimate.zram_zstd),
        ("zram, lz4".into(), estimate.zram_lz4),
    ];
    let cells = costs.map(|(name, cost)| {
        let density = estimate.data_bytes as f64 / cost.memory_bytes as f64;
        let [memory, fixed, size] =
            [cost.memory_bytes, cost.fixed_bytes, cost.size_bytes].map(size::format);
        [name, memory, format!("{density:.2}"), fixed, size]
    });
    let mut rows = vec![vec!["", "RAM", "Density", "Fixed part", "Capacity"]];
    rows.extend(
        cells
            .iter()
            .map(|row| row.iter().map(String::as_str).collect()),
    );
    text += &aligned(&rows);
    text.push('\n');

    let program = (estimate.program_bytes > 0).then(|| {
        let bytes = size::format(estimate.program_bytes);
        format!("denseram's swap also locks {bytes} of program text in RAM.")
    });
    let notes = Vec::from_iter(program.iter().chain(&estimate.notes).map(String::as_str));
    if !notes.is_empty() {
        text += &(notes.join("\n") + "\n\n");
    }
    text += &format!("{}\n", estimate.advice.text);
    text.extend((estimate.advice.command.iter()).map(|command| format!("  {command}\n")));
    text
}
