//! `denseram report`: reads saved benchmark results, and prints them in another format.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use denseram_bench::import::{self, ImportedResults, MAX_INPUT_BYTES, MAX_RUNS};
use denseram_bench::report::{self, Format};
use denseram_bench::results::Results;
use denseram_config::shortened;
use denseram_linux::files::open_input;
use denseram_size as size;

use super::usage_error::usage_error;
use crate::cli::output::{note, print};

const MAX_PROBLEMS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct ReportArgs {
    /// denseram's JSON or CSV, or any text that contains bonnie++ tables or CSV rows; - is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl ReportArgs {
    /// Prints all results that could be read. The exit status is 1 if any input had a problem.
    pub fn run(mut self) -> Result<ExitCode> {
        if self.files.is_empty() {
            if io::stdin().is_terminal() {
                return usage_error("name the files to report on, or - to paste results");
            }
            self.files.push("-".into());
        }
        let mut all = Results::new(Vec::new());
        let mut status = ExitCode::SUCCESS;
        for path in &self.files {
            match import_file(path) {
                Ok(imported) => {
                    all.append(imported.results);
                    if !imported.problems.is_empty() {
                        status = ExitCode::FAILURE;
                    }
                }
                Err(error) => {
                    note(&format!("denseram: {error:#}\n"));
                    status = ExitCode::FAILURE;
                }
            }
            ensure!(
                all.runs.len() <= MAX_RUNS,
                "a report takes at most {MAX_RUNS} runs; split the input"
            );
        }
        if !all.runs.is_empty() {
            print(&report::render(&all, self.format)?)?;
        }
        Ok(status)
    }
}

/// Reads one input, and shows its problems on standard error.
pub fn import_file(path: &Path) -> Result<ImportedResults> {
    let (name, source): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
        Some("-") => ("standard input".into(), Ok(Box::new(io::stdin()))),
        _ => (
            path.to_string_lossy(),
            open_input(path).map(|file| Box::new(file) as _),
        ),
    };
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_INPUT_BYTES,
        "{name} is larger than the limit of {}; cut out the results",
        size::format(MAX_INPUT_BYTES)
    );
    let imported = import::read(&bytes).map_err(|why| anyhow!("{name} {why}"))?;
    for problem in imported.problems.iter().take(MAX_PROBLEMS_SHOWN) {
        let (line, message) = (
            problem.line,
            report::printable(&shortened(&problem.message)),
        );
        note(&format!("denseram: {name}, line {line}: {message}\n"));
    }
    if let more @ 1.. = imported.problems.len().saturating_sub(MAX_PROBLEMS_SHOWN) {
        let more = size::counted(more as u64, "more problem", "more problems");
        note(&format!("denseram: {name}: and {more}\n"));
    }
    Ok(imported)
}
