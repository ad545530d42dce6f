//! `denseram compare`: runs the same benchmark on disks, denseram, tmpfs and optionally zram.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use denseram_bench::compare::{CompareTarget, compare};
use denseram_bench::engine::{Numbers, stop};
use denseram_bench::report::{self, Format};
use denseram_size::{self as size, KIB, MIB};

use super::workload::{Choices, Workload};
use crate::cli::output::{note, print};

/// The default size of the large file. bonnie++ uses twice the RAM, but that would not fit on the RAM
/// devices, and is not needed when the page cache is evicted.
const DEFAULT_SIZE_MIB: u64 = 256;
/// The bytes for each per-character phase. These phases only test the CPU, so this is just enough to time.
const PER_CHARACTER_BYTES: u64 = 256 * KIB;

#[derive(clap::Args)]
#[command(
    after_help = "Without -s, the large file has 256 MiB, or a quarter of RAM if that is less."
)]
pub struct CompareArgs {
    /// Directories on the disks to measure. Ratios are relative to the first
    #[arg(value_name = "DIR", default_value = ".")]
    directories: Vec<PathBuf>,
    /// Also measure the kernel's zram, on a temporary device
    #[arg(long)]
    zram: bool,
    /// How many times to measure each target
    #[arg(short = 'x', long, value_name = "COUNT", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeat: u32,
    /// Skip the per-character phases
    #[arg(short = 'f', long)]
    fast: bool,
    #[command(flatten)]
    workload: Workload,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl CompareArgs {
    pub fn run(self) -> Result<ExitCode> {
        let plan = self.workload.plan(Choices {
            default_size_mib: DEFAULT_SIZE_MIB.min(size::total_ram() / 4 / MIB),
            per_character_bytes: if self.fast { 0 } else { PER_CHARACTER_BYTES },
            concurrency: 1,
            numbers: Numbers::from_seed(None),
            evict_cache: true,
        })?;
        let mut targets = Vec::new();
        for path in &self.directories {
            // Check each directory now, so that a typing mistake fails before the long measurement.
            std::fs::metadata(path.join("."))
                .with_context(|| format!("cannot use the directory {}", path.display()))?;
            let name = match self.directories.len() {
                1 => "disk".into(),
                _ => path.display().to_string(),
            };
            let path = path.clone();
            targets.push(CompareTarget::Directory { name, path });
        }
        targets.push(CompareTarget::Denseram);
        targets.extend(self.zram.then_some(CompareTarget::Zram(
            denseram_bench::compare::Ext4Recipe {
                make: |device, bytes| denseram_device::file_system::make(device, bytes, bytes, ""),
                mount_options: denseram_device::file_system::options::OWN_MOUNT_OPTIONS,
            },
        )));
        targets.push(CompareTarget::Tmpfs);

        stop::catch_signals()?;
        let results = compare(&targets, &plan, self.repeat);
        for row in &results.skipped {
            note(&format!("denseram: skipped {}: {}\n", row.name, row.reason));
        }
        let mut succeeded = !results.runs.is_empty() && !stop::requested();
        for run in &results.runs {
            if let Some(reason) = &run.incomplete {
                note(&format!("denseram: {}: {reason}\n", run.name));
                succeeded = false;
            }
        }
        print(&report::render(&results, self.format)?)?;
        // The CSV format has no place for the conclusion, so print it on standard error.
        if matches!(self.format, Format::Csv) {
            (results.conclusion.iter()).for_each(|it| note(&(report::printable(it) + "\n")));
        }
        Ok(if succeeded {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
