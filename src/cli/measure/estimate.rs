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
use crate::estimate::{
    Estimate, EstimateStage, EstimatedUse, Limits, Processes, Subject, Target, estimate,
};

#[derive(clap::Args)]
pub struct EstimateArgs {
    /// A file, directory or block device to estimate as a disk [default: this machine's memory, as swap]
    path: Option<PathBuf>,
    /// Estimate only the memory of these processes and their descendants
    #[arg(long, value_name = "PID", conflicts_with = "path", num_args = 1..)]
    #[arg(value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// Estimate only the memory of the processes in this cgroup or below it, such as system.slice/redis.service
    #[arg(long, value_name = "PATH", conflicts_with = "path")]
    cgroup: Vec<PathBuf>,
    /// Estimate for a machine with this much RAM, and as many CPUs as this one [default: this machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_ram)]
    ram: Option<u64>,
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
        let processes = Processes {
            ancestors: self.pid,
            cgroups: self.cgroup,
        };
        let target = Target {
            size: self.size,
            ram: self.ram,
        };
        let subject = match &self.path {
            Some(path) => Subject::Files(path),
            None => Subject::Memory(&processes),
        };
        let progress = EstimateDisplay::new();
        let outcome = estimate(subject, target, &Limits::default(), &|stage, share| {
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

fn parse_ram(text: &str) -> Result<u64, String> {
    let ram = device::parse_size(text)
        .ok()
        .filter(|&ram| ram >= 64 * size::MIB);
    ram.ok_or("give the machine's RAM with a unit, from 64M to 4T".into())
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
    let sources = size::counted(estimate.sources, sources[0], sources[1]);
    let mut text = format!("{data} of {what} in {sources}; {read} was read.\n\n");

    let costs = [
        (format!("denseram, {settled}"), estimate.denseram),
        (
            "denseram, under pressure".into(),
            estimate.denseram_under_pressure,
        ),
        (
            "denseram, just written".into(),
            estimate.denseram_just_written,
        ),
        ("zram, zstd".into(), estimate.zram_zstd),
        ("zram, lz4".into(), estimate.zram_lz4),
    ];
    let cells = costs.map(|(name, cost)| {
        let density = estimate.data_bytes as f64 / cost.memory_bytes as f64;
        let [memory, fixed] = [cost.memory_bytes, cost.fixed_bytes].map(size::format);
        let mut row = vec![name, memory, format!("{density:.2}"), fixed];
        row.extend(cost.half_of_ram_holds_bytes.map(size::format));
        row
    });
    let titles = ["", "RAM", "Density", "Fixed part", "Half of RAM holds"];
    let mut rows = vec![titles[..cells[0].len()].to_vec()];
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
    let terms = format!(
        "Each device has a capacity of {}. On an idle machine, denseram reaches its best figure after about {} s.",
        size::format(estimate.denseram.size_bytes),
        estimate.settle_seconds
    );
    for note in [&terms].into_iter().chain(&program).chain(&estimate.notes) {
        text += &format!("{note}\n");
    }
    text += &format!("\n{}\n", estimate.advice.text);
    text.extend((estimate.advice.command.iter()).map(|command| format!("  {command}\n")));
    text
}
