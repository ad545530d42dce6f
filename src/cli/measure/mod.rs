//! The verbs that benchmark file systems and estimate compression.

mod alias;
mod bench;
mod compare;
mod estimate;
mod identity;
mod report;
mod usage_error;
mod workload;

use std::process::ExitCode;

pub use alias::run_as_alias;
use anyhow::Result;

use self::usage_error::UsageError;
use super::output::print_message;

#[derive(clap::Subcommand)]
pub enum MeasureVerb {
    /// Estimate how much RAM denseram and zram would need for this machine's memory, or for files
    ///
    /// It compresses a sample with the real codecs. It swaps nothing in, stops no process and saves none of
    /// the data. Reading other users' processes needs root.
    Estimate(estimate::EstimateArgs),
    /// Benchmark a directory, with bonnie++'s phases, flags and output
    Bench(Box<bench::BenchArgs>),
    /// Benchmark a disk, a denseram device and tmpfs side by side
    Compare(Box<compare::CompareArgs>),
    /// Convert benchmark results from denseram or bonnie++ to a table, CSV, JSON or charts
    Report(report::ReportArgs),
}

impl MeasureVerb {
    pub fn run(self) -> Result<ExitCode> {
        let outcome = match self {
            Self::Estimate(arguments) => arguments.run(),
            Self::Bench(arguments) => arguments.run(bench::InvokedAs::Denseram),
            Self::Compare(arguments) => arguments.run(),
            Self::Report(arguments) => arguments.run(),
        };
        match outcome {
            Err(error) if error.is::<UsageError>() => {
                print_message(error);
                Ok(ExitCode::from(2))
            }
            outcome => outcome,
        }
    }
}
