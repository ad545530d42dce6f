//! Emulates `bonnie++`, `bon_csv2txt` and `bon_csv2html` when invoked through a link with one of those names.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, FromArgMatches};
use denseram_bench::bonnie;
use denseram_bench::report::{Format, render};

use super::bench::{self, InvokedAs};
use super::report;
use crate::cli::output::{note, print};

/// Runs the bonnie++ program that this one was invoked as. `None` under any other name.
pub fn run_as_alias() -> Option<Result<ExitCode>> {
    let called = PathBuf::from(std::env::args_os().next()?);
    Some(match called.file_name()?.to_str()? {
        "bonnie++" | "bonnie" => with_arguments("bonnie++", |arguments: bench::BenchArgs| {
            arguments.run(InvokedAs::Bonnie)
        }),
        "bon_csv2txt" => with_arguments("bon_csv2txt", |input: ConverterArgs| input.convert(false)),
        "bon_csv2html" => {
            with_arguments("bon_csv2html", |input: ConverterArgs| input.convert(true))
        }
        _ => return None,
    })
}

/// Parses the arguments and calls `run`. Like the original programs, it prints the version after a usage
/// error and exits with status 1.
fn with_arguments<A: Args + FromArgMatches>(
    name: &'static str,
    run: impl FnOnce(A) -> Result<ExitCode>,
) -> Result<ExitCode> {
    let matches = A::augment_args(clap::Command::new(name)).try_get_matches();
    match matches.and_then(|matches| A::from_arg_matches(&matches)) {
        Ok(arguments) => run(arguments),
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) => {
            let version = env!("CARGO_PKG_VERSION");
            note(&format!("{error}\nVersion: 2.00a (denseram {version})\n"));
            Ok(ExitCode::FAILURE)
        }
    }
}

/// Convert bonnie++'s CSV rows
#[derive(Args)]
struct ConverterArgs {
    /// The file with the CSV rows, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

impl ConverterArgs {
    /// Prints the rows as a table or as HTML. As in the original programs, an unreadable row is reported but
    /// does not change the exit status.
    fn convert(self, to_html: bool) -> Result<ExitCode> {
        let path: &Path = &self.file;
        let results = report::import_file(path)?.results;
        print(&match to_html {
            true => render(&results, Format::Html)?,
            false => bonnie::converted_table(&results.runs),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
