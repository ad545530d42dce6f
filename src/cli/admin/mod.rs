//! The verbs that configure and monitor devices, and the helpers that those verbs share.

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

use denseram_device::{self as device, Status};
use denseram_size as size;

pub use self::mount_helper::run_as_mount_helper;
pub use self::umount_helper::run_as_umount_helper;
use super::output::{print, print_message};

#[derive(clap::Subcommand)]
pub enum AdminVerb {
    /// List the devices, with zramctl's columns and flags
    List(list::ListArgs),
    /// Start the devices in the configuration file, or apply changes to them
    ///
    /// This is safe to repeat. A running device keeps its data, and applies a changed limit, algorithm, write
    /// budget, owner or mode. Without a configuration file, it starts one swap device sized for this machine.
    Start(start::StartArgs),
    /// Stop the devices in the configuration file
    ///
    /// Swapped pages are read back into RAM. A kept directory (persist = true) is synced to disk. The files
    /// on all other devices are lost.
    Stop(stop::StopArgs),
    /// Convert an existing zram or swap set-up to a denseram configuration
    ///
    /// Prints the configuration, and the commands that turn the old tool off. Settings with no equivalent are
    /// listed on standard error. Nothing is changed, and no command in the old tool's files is run.
    Import(import::ImportArgs),
    /// Watch the devices live
    Top(top::TopArgs),
    /// Check this machine's set-up, and suggest fixes
    Doctor(doctor::DoctorArgs),
    /// Print metrics for all devices in Prometheus's text format
    Metrics,
    /// Write the files that a package or systemd needs
    #[command(hide = true, subcommand)]
    Generate(generate::Files),
}

impl AdminVerb {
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

/// A device's name, and its status or the error from asking for the status.
type Reading = (String, anyhow::Result<Status>);

/// Asks every device for its status. An error from one device does not affect the others.
fn read_all() -> anyhow::Result<Vec<Reading>> {
    let read = |name: String| {
        let status = device::status(&name);
        (name, status)
    };
    Ok(device::recorded_names()?.into_iter().map(read).collect())
}

/// Like [`read_all`], but also suggests sudo on standard error if no device is visible.
fn read_all_once() -> anyhow::Result<Vec<Reading>> {
    let readings = read_all()?;
    if let (true, Some(hint)) = (readings.is_empty(), sudo_hint()) {
        print_message(hint);
    }
    Ok(readings)
}

/// Advice for a user who sees no device. `None` if the user is root, or if root has no runtime directory.
fn sudo_hint() -> Option<&'static str> {
    let hidden = !rustix::process::geteuid().is_root() && Path::new("/run/denseram").exists();
    hidden.then_some("the system's devices are root's; use sudo to see them")
}

/// Installs handlers so that SIGINT and SIGTERM set the returned flag instead of ending the process.
fn catch_stop_signals() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

/// Formats a size for a narrow column, as util-linux does: `0B`, `448M`, `1.5G`.
fn terse_size(bytes: u64) -> String {
    size::format(bytes).replace(' ', "").replace("iB", "")
}

/// Runs `act` on every item, printing each error and continuing, so that one broken device does not block the
/// others. Returns a failure code if any item failed.
fn for_each_reporting<T>(
    items: impl IntoIterator<Item = T>,
    mut act: impl FnMut(T) -> anyhow::Result<()>,
) -> ExitCode {
    let failures = items.into_iter().filter_map(|item| act(item).err());
    if failures.map(print_message).count() == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
