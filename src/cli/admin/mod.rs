//! The verbs for configuring and watching devices.

mod doctor;
mod generate;
mod import;
mod list;
mod metrics;
mod mount_helper;
mod selection;
mod start;
mod stop;
mod tables;
mod top;
mod umount_helper;

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::mount_helper::run_as_mount_helper;
pub use self::umount_helper::run_as_umount_helper;
use super::output::{print, tell};
use crate::device::{self, Status};
use crate::size;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the devices, with zramctl's columns and flags
    List(list::Args),
    /// Start the devices of the configuration file, or apply changes to them
    ///
    /// It is safe to repeat: a running device keeps its data and takes on a changed limit,
    /// algorithm, write budget, owner or mode. With no file, it starts swap that suits this machine.
    Start(start::Args),
    /// Stop the devices of the configuration file
    ///
    /// Swap is read back into RAM. A kept directory is synced; the files on any other are gone.
    Stop(stop::Args),
    /// Convert this machine's zram or swap set-up, or a tool's file, and print the result
    ///
    /// It prints the configuration, and the commands that turn the old tool off. It changes nothing
    /// and runs no command from a file. Whatever has no equivalent is listed on standard error.
    Import(import::Args),
    /// Watch the devices live
    Top(top::Args),
    /// Check that this machine is set up well, and say how to mend what is not
    Doctor(doctor::Args),
    /// Print every device's figures in Prometheus's text format
    Metrics,
    /// Write the files that a package or systemd needs
    #[command(hide = true, subcommand)]
    Generate(generate::Files),
}

impl Verb {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::List(args) => list::run(&args),
            Self::Start(args) => start::run(&args),
            Self::Stop(args) => stop::run(&args),
            Self::Import(args) => import::run(&args),
            Self::Top(args) => top::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Metrics => metrics::run(),
            Self::Generate(files) => generate::run(&files),
        }
    }
}

/// A device's name, and its answer or why there is none.
type Reading = (String, anyhow::Result<Status>);

/// Asks every device, so that one that does not answer hides no other.
fn read_all() -> anyhow::Result<Vec<Reading>> {
    let read = |name: String| {
        let status = device::status(&name);
        (name, status)
    };
    Ok(device::recorded_names()?.into_iter().map(read).collect())
}

/// [`read_all`], for a verb that prints once.
fn read_all_once() -> anyhow::Result<Vec<Reading>> {
    let readings = read_all()?;
    if let (true, Some(hint)) = (readings.is_empty(), hint_at_sudo()) {
        tell(hint);
    }
    Ok(readings)
}

/// For one who sees no device, if the reason may be that each user sees only their own.
fn hint_at_sudo() -> Option<&'static str> {
    let hidden = !rustix::process::geteuid().is_root() && Path::new("/run/denseram").exists();
    hidden.then_some("the system's devices are root's; use sudo to see them")
}

/// From now on, a request to end sets this flag instead.
fn flag_signals() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

/// A size for a narrow column, as util-linux writes it: `0B`, `448M`, `1.5G`.
fn terse_size(bytes: u64) -> String {
    size::format(bytes).replace(' ', "").replace("iB", "")
}

/// Reports each failure as it comes and carries on, since one device must not hold up the next.
fn each<T>(
    items: impl IntoIterator<Item = T>,
    mut act: impl FnMut(T) -> anyhow::Result<()>,
) -> ExitCode {
    let failures = items.into_iter().filter_map(|item| act(item).err());
    if failures.map(tell).count() == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
