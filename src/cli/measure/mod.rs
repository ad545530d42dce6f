//! The verbs that measure file systems and data.

mod alias;
mod bench;
mod compare;
mod estimate;
mod identity;
mod report;
mod workload;

use std::process::ExitCode;

use anyhow::Result;

use super::output::{note, print, tell};

pub use alias::run_as_alias;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show what denseram and zram would need for this machine's memory, or for some files
    ///
    /// It compresses a sample with the real codecs, and changes nothing. It swaps nothing in, stops
    /// no process and writes no page anywhere. Other users' processes need root.
    Estimate(estimate::Arguments),
    /// Measure a directory, with bonnie++'s phases, flags and output
    Bench(Box<bench::Arguments>),
    /// Measure a disk, a denseram device and tmpfs, side by side
    Compare(Box<compare::Arguments>),
    /// Turn saved or pasted results, bonnie++'s too, into a table, CSV, JSON or charts
    Report(report::Arguments),
}

impl Verb {
    pub fn run(self) -> Result<ExitCode> {
        let outcome = match self {
            Self::Estimate(arguments) => arguments.run(),
            Self::Bench(arguments) => arguments.run(bench::InvokedAs::Denseram),
            Self::Compare(arguments) => arguments.run(),
            Self::Report(arguments) => arguments.run(),
        };
        match outcome {
            Err(error) if error.is::<Usage>() => {
                tell(error);
                Ok(ExitCode::from(2))
            }
            outcome => outcome,
        }
    }
}

/// Flags that are each valid, but not together.
#[derive(Debug)]
struct Usage(String);

impl std::fmt::Display for Usage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn usage<T>(message: impl Into<String>) -> Result<T> {
    Err(Usage(message.into()).into())
}
