//! `denseram bench`: benchmarks one directory, with bonnie++'s flags and output.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use denseram_bench::engine::rendezvous::{self, Rendezvous};
use denseram_bench::engine::{
    BenchPlan, BenchProgress, Benchmark, BonnieVersion, MAX_WORKERS, Numbers, stop,
};
use denseram_bench::import::MAX_RUNS;
use denseram_bench::phase::Phase;
use denseram_bench::report::{self, Format};
use denseram_bench::results::{Results, Run};
use denseram_bench::{bonnie, machine};
use denseram_size::{self as size, MIB};

use super::identity::UserAndGroup;
use super::usage_error::usage_error;
use super::workload::{Choices, Workload, mebibytes};
use crate::cli::output::{note, print};

const DEFAULT_PER_CHARACTER_MIB: u64 = 3;
/// bonnie++'s exit status when it is interrupted in a data phase.
const INTERRUPTED: u8 = 5;

/// The name that the program was invoked as. As `bonnie++` it uses bonnie++'s checks and exit statuses.
#[derive(Clone, Copy, PartialEq)]
pub enum InvokedAs {
    Denseram,
    Bonnie,
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(
    after_help = "Without -s, the large file is twice the size of RAM.\n\n\
                        Example: denseram bench -d /mnt/disk -s 200"
)]
pub struct BenchArgs {
    /// The directory to measure
    #[arg(short = 'd', long, value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    #[command(flatten)]
    workload: Workload,
    /// Assume this much RAM, and require a large file of twice that size. 0 turns the check off
    #[arg(short = 'r', long, value_name = "MIB", value_parser = mebibytes)]
    ram: Option<u64>,
    /// The name to show in the results [default: the host name]
    #[arg(short = 'm', long)]
    name: Option<String>,
    /// Run this many times, and print only the CSV rows
    #[arg(short = 'x', long, value_name = "COUNT")]
    #[arg(value_parser = value_parser!(u64).range(..=MAX_RUNS as u64))]
    repeat: Option<u64>,
    /// Run as this user
    #[arg(short = 'u', long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Run in this group
    #[arg(short = 'g', long)]
    group: Option<String>,
    /// Show no progress, and send the table to standard error
    #[arg(short = 'q', long)]
    quiet: bool,
    /// Skip the per-character phases, or set their size [default: 3]
    #[arg(short = 'f', long, value_name = "MIB", num_args = 0..=1, default_missing_value = "0")]
    fast: Option<String>,
    /// Run this many workers at once, each with its own files
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_WORKERS))]
    concurrency: u64,
    /// Create the semaphores for N processes that use -y, and exit; -1 removes them
    #[arg(short = 'p', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(conflicts_with = "wait", value_parser = value_parser!(i16).range(-1..))]
    processes: Option<i16>,
    /// Before each phase, wait for the other processes (s) or for Enter (p)
    #[arg(short = 'y', long, value_name = "s|p", num_args = 0..=1, default_missing_value = "s")]
    wait: Option<String>,
    /// The seed of the random numbers
    #[arg(short = 'z', long, conflicts_with = "random_file")]
    seed: Option<u64>,
    /// Take the random numbers from a file
    #[arg(short = 'Z', long, value_name = "FILE")]
    random_file: Option<PathBuf>,
    /// Ignored, as in bonnie++
    #[arg(short = 'l', hide = true)]
    _ignored: Option<String>,
    /// Leave the test files in the page cache between phases, as bonnie++ does
    #[arg(long)]
    keep_cache: bool,
    /// Print a report in this format instead of bonnie++'s table and CSV row
    #[arg(long, value_enum)]
    format: Option<Format>,
}

impl BenchArgs {
    pub fn run(mut self, invoked_as: InvokedAs) -> Result<ExitCode> {
        match self.processes {
            Some(..0) => return rendezvous::remove().map(|()| ExitCode::SUCCESS),
            Some(count @ 1..) => {
                return rendezvous::create(count as u16).map(|()| ExitCode::SUCCESS);
            }
            Some(0) | None => {}
        }
        let plan = self.plan()?;
        self.check_size_against_ram(&plan, invoked_as)?;
        let rendezvous = match self.wait.as_deref() {
            None => None,
            Some("s") => Some(Rendezvous::join_processes()?),
            Some("p") => Some(Rendezvous::Prompt),
            Some(_) => {
                return usage_error("-y takes s, to wait for other processes, or p, to prompt");
            }
        };
        self.enter_directory(invoked_as)?;
        let directory = Path::new(".");
        plan.check_room(directory)?;
        stop::catch_signals()?;
        let benchmark = Benchmark {
            plan: &plan,
            directory,
            progress: &BenchProgress::like_bonnie(self.quiet),
            rendezvous: rendezvous.as_ref(),
            device_memory: None,
        };
        let runs = self.run_and_print(&benchmark)?;
        let Some((run, reason)) = runs
            .last()
            .and_then(|it| Some((it, it.incomplete.as_ref()?)))
        else {
            return Ok(ExitCode::SUCCESS);
        };
        note(&format!("denseram: {reason}\n"));
        let in_data_phase = plan.large_file.is_some() && !run.phases.contains_key(&Phase::Seeks);
        Ok(
            match invoked_as == InvokedAs::Bonnie && stop::requested() && in_data_phase {
                true => ExitCode::from(INTERRUPTED),
                false => ExitCode::FAILURE,
            },
        )
    }

    fn plan(&mut self) -> Result<BenchPlan> {
        // -f and -y take an optional value, so clap reads combined flags like -fb as -f with the value "b".
        let (fast, wait) = (self.fast.take(), self.wait.take());
        let fast = fast.map(|value| self.without_switches(&value, "0"));
        self.wait = wait.map(|value| self.without_switches(&value, "s"));
        let per_character_mib = match fast.as_deref().map(mebibytes) {
            None => DEFAULT_PER_CHARACTER_MIB,
            Some(Ok(mib)) => mib,
            Some(Err(_)) => {
                return usage_error(
                    "-f takes a size in MiB or nothing; give other flags as separate arguments",
                );
            }
        };
        let numbers = match &self.random_file {
            Some(path) => Numbers::from_file(path)?,
            None => Numbers::from_seed(self.seed),
        };
        self.workload.plan(Choices {
            default_size_mib: default_size_mib(self.ram_mib().div_ceil(self.concurrency)),
            per_character_bytes: per_character_mib * MIB,
            concurrency: self.concurrency,
            numbers,
            evict_cache: !self.keep_cache,
        })
    }

    /// Applies any of the flags `b`, `q` and `D` at the end of `value`. Returns the rest of `value`, or
    /// `default` if nothing is left.
    fn without_switches(&mut self, value: &str, default: &str) -> String {
        let rest = value.trim_end_matches(['b', 'q', 'D']);
        let switches = &value[rest.len()..];
        self.workload.fsync |= switches.contains('b');
        self.workload.direct |= switches.contains('D');
        self.quiet |= switches.contains('q');
        if rest.is_empty() { default } else { rest }.into()
    }

    fn ram_mib(&self) -> u64 {
        self.ram.unwrap_or_else(|| size::total_ram() / MIB)
    }

    /// Requires the large file to be twice the size of RAM, so that reads cannot come from the page cache.
    ///
    /// Evicting the cache has the same effect. So the check applies only with `-r`, with `--keep-cache`, or
    /// when invoked as bonnie++.
    fn check_size_against_ram(&self, plan: &BenchPlan, invoked_as: InvokedAs) -> Result<()> {
        let applies = self.ram.is_some() || self.keep_cache || invoked_as == InvokedAs::Bonnie;
        let (ram, workers) = (self.ram_mib(), self.concurrency);
        ensure!(
            !applies || (plan.large_file).is_none_or(|file| file.bytes / MIB * workers >= 2 * ram),
            "File size should be double RAM for good results, RAM is {ram}M.\n\
             Raise -s, or turn this check off with -r 0."
        );
        Ok(())
    }

    /// Changes to the test directory, and then to the user of `-u`. The order matters: that user may have no
    /// access to the parent directories.
    fn enter_directory(&self, invoked_as: InvokedAs) -> Result<()> {
        let identity = UserAndGroup::look_up(self.user.as_deref(), self.group.as_deref())?;
        std::env::set_current_dir(&self.directory)
            .with_context(|| format!("cannot use the directory {}", self.directory.display()))?;
        let Some(identity) = identity else {
            ensure!(
                invoked_as == InvokedAs::Denseram || !rustix::process::geteuid().is_root(),
                "root must name a user with -u; -u 0 stays root"
            );
            return Ok(());
        };
        identity.assume()?;
        if !self.quiet {
            note(&format!(
                "Using uid:{}, gid:{}.\n",
                identity.uid, identity.gid
            ));
        }
        Ok(())
    }

    /// Runs the benchmark as often as `-x` asks, and prints the results. Stops after an incomplete run.
    fn run_and_print(&self, benchmark: &Benchmark) -> Result<Vec<Run>> {
        let name = self.name.clone().unwrap_or_else(machine::host_name);
        let count = self.repeat.unwrap_or(1);
        if count > 1 && self.format.is_none() {
            print(&(bonnie::header(self.workload.like == BonnieVersion::V1) + "\n"))?;
        }
        if self.repeat.is_some() && self.format.is_none() && self.workload.like == BonnieVersion::V1
        {
            let data = benchmark.plan.data.kind();
            note(&format!(
                "Note: the data is {data}; a row of 27 fields cannot record that.\n"
            ));
        }
        let mut results = Results::new(Vec::new());
        for _ in 0..count {
            let run = benchmark.run(&name);
            if self.format.is_none() && !run.phases.is_empty() {
                self.print_like_bonnie(&run)?;
            }
            let is_incomplete = run.incomplete.is_some();
            results.runs.push(run);
            if is_incomplete {
                break;
            }
        }
        if let Some(format) = self.format {
            print(&report::render(&results, format)?)?;
        }
        Ok(results.runs)
    }

    /// Prints the table and the CSV row. The row is written last, so that it is the last line even when
    /// standard error and standard output are merged.
    fn print_like_bonnie(&self, run: &Run) -> Result<()> {
        // Do not warn about the stat phases of empty files: those always come from the inode cache.
        let has_content = run.settings.small_files.is_some_and(|it| it.max_bytes > 0);
        let cached: Vec<_> = (run.phases.iter())
            .filter(|(phase, it)| {
                it.cached == Some(true) && (has_content || **phase <= Phase::Seeks)
            })
            .map(|(phase, _)| phase.title().to_lowercase())
            .collect();
        if !cached.is_empty() {
            let phases = cached.join(", ");
            note(&format!(
                "Note: mostly served by the page cache, not a device: {phases}.\n"
            ));
        }
        match (self.repeat, self.quiet) {
            (Some(_), _) => {}
            (None, true) => note(&bonnie::table(run)),
            (None, false) => print(&bonnie::table(run))?,
        }
        print(&(bonnie::row(run) + "\n"))
    }
}

/// Twice the RAM, and at least 300 MiB. Rounded up to a whole GiB if that adds less than 512 MiB.
fn default_size_mib(ram_mib: u64) -> u64 {
    match (2 * ram_mib).max(300) {
        mib if mib % 1024 > 512 => mib.next_multiple_of(1024),
        mib => mib,
    }
}
