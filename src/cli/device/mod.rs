//! The verbs that make, change and end one device.

mod create;
mod job;
mod set;
mod status;

use std::process::ExitCode;

use super::output::{note, tell};
use crate::device::{self, parse_name};
use crate::store::Algorithm;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Create a device, and print its path or NBD URI
    Create(Box<create::Arguments>),
    /// End a device and its data, unless someone else is using it
    ///
    /// A kept directory is synced first, and stays if that fails.
    Remove {
        #[command(flatten)]
        device: Named,
        /// End a kept directory even if its changes cannot be synced
        #[arg(long)]
        force: bool,
        /// At shutdown: wait for others to unmount it, or to turn its swap off. The keeper runs this.
        #[arg(long, hide = true, group = "later")]
        once_unused: bool,
        /// Keep trying for as long as it is not mounted. The keeper runs this too.
        #[arg(long, hide = true, group = "later")]
        once_unmounted: bool,
        /// Only if it still is the device with this region
        #[arg(long, hide = true, requires = "later")]
        region: Option<i32>,
    },
    /// Write a kept directory's changes back to the directory underneath
    Sync(Named),
    /// Show what a device holds, and what that costs
    Status(status::Arguments),
    /// Change a live device's size, limit, algorithm, write budget or sync interval
    Set(set::Arguments),
    /// Make a device as dense as it gets, now
    Compact(Named),
    /// Check a device's tables, and read every page
    ///
    /// It changes nothing, and the device stays in use. The exit status is 1 if anything is wrong.
    Check(job::Check),
    /// Move data from RAM to the backing store
    Writeback(job::WriteBack),
    /// Hand a live device to this program
    Upgrade(Named),
    /// Serve a device again after all its processes were killed
    ///
    /// Every verb that changes a device does this first, and so does systemd where it runs. A device
    /// that is being served keeps running.
    Recover {
        #[command(flatten)]
        device: Named,
        /// Only if it still is the device with this region. The keeper and systemd give this.
        #[arg(long, hide = true)]
        region: Option<i32>,
        /// The step that runs in a process of its own
        #[arg(long, hide = true, conflicts_with = "region")]
        start_processes: bool,
    },
}

#[derive(clap::Args)]
pub struct Named {
    /// The device
    #[arg(value_parser = parse_name)]
    name: String,
}

impl Verb {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Create(arguments) => create::run(*arguments),
            Self::Remove {
                device,
                once_unused: true,
                region,
                ..
            } => device::remove_once_unused(&device.name, region),
            Self::Remove {
                device,
                once_unmounted: true,
                region,
                ..
            } => device::remove_once_unmounted(&device.name, region),
            Self::Remove { device, force, .. } => device::remove(&device.name, force.into()),
            Self::Sync(Named { name }) => device::sync(&name),
            Self::Status(arguments) => status::run(&arguments),
            Self::Set(arguments) => set::run(&arguments),
            Self::Compact(Named { name }) => job::compact(&name),
            Self::Check(arguments) => job::check(&arguments),
            Self::Writeback(arguments) => job::write_back(&arguments),
            Self::Upgrade(Named { name }) => device::upgrade(&name),
            Self::Recover {
                device,
                start_processes: true,
                ..
            } => device::revive(&device.name),
            Self::Recover { device, region, .. } => device::recover(&device.name, region),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

/// An amount, or `none`.
#[derive(Clone, Copy)]
struct Bound(Option<u64>);

/// A limit, and how it was written if that depends on RAM.
#[derive(Clone, Default)]
struct Limit {
    bytes: Option<u64>,
    formula: Option<String>,
}

fn parse_limit(text: &str) -> Result<Limit, String> {
    if text == "none" {
        return Ok(Limit::default());
    }
    Ok(Limit {
        // As for zram, a limit of 0 is no limit.
        bytes: Some(crate::size::parse(text)?).filter(|&bytes| bytes > 0),
        formula: crate::amount::formula(text),
    })
}

fn parse_budget(text: &str) -> Result<Bound, String> {
    match text.strip_suffix("/day").unwrap_or(text) {
        "none" => Ok(Bound(None)),
        amount => crate::size::parse(amount).map(|bytes| Bound(Some(bytes))),
    }
}

fn parse_algorithm(text: &str) -> Result<Algorithm, String> {
    if matches!(text, "lzo" | "lzo-rle") {
        tell(format!("there is no {text}; using lz4, which is closest"));
        return Ok(Algorithm::Lz4);
    }
    text.parse()
}
