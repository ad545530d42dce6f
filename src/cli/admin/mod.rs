//! The verbs that configure and monitor devices.

mod doctor;
mod generate;
mod import;
mod list;
mod metrics;
mod mount_helper;
mod readings;
mod selection;
mod sleep;
mod start;
mod stop;
mod stop_signals;
mod switch;
mod tables;
mod terse_size;
mod top;
mod umount_helper;

use std::process::ExitCode;

pub use self::mount_helper::run_as_mount_helper;
pub use self::umount_helper::run_as_umount_helper;

#[derive(clap::Subcommand)]
pub enum AdminVerb {
    /// List the devices, with zramctl's columns and flags
    List(list::ListArgs),
    /// Start the devices in the configuration file, or apply changes to them
    ///
    /// This is safe to repeat. A running device keeps its data, and applies a changed limit, algorithm, write
    /// budget, owner, mode or sync interval, and a mount's larger size. Without a configuration file, it starts
    /// one swap device sized for this machine.
    Start(start::StartArgs),
    /// Stop the devices in the configuration file
    ///
    /// Swapped pages are read back into RAM. A kept directory (persist = true) is synced to disk. The files
    /// on all other devices are lost.
    Stop(stop::StopArgs),
    /// Move this machine from zram, log2ram or no swap at all to denseram, or back
    ///
    /// Shows the estimate and its plan, and asks. It then writes the configuration, installs the program and
    /// its units if no package has, starts denseram, moves the swapped pages over and keeps the old tools from
    /// starting. After a failure or a power cut, the machine boots with either the old set-up or the new one.
    /// It needs root and systemd.
    Switch(switch::SwitchArgs),
    /// Convert an existing zram or swap set-up to a denseram configuration
    ///
    /// Prints the configuration, and the commands that turn the old tool off. Settings with no equivalent are
    /// listed on standard error. Nothing is changed, and no command in the old tool's files is run.
    Import(import::ImportArgs),
    /// Prepare the devices for a suspend or a hibernation
    ///
    /// systemd runs these steps by itself. Without systemd, run sync before any sleep, and run pause-swap and
    /// resume-swap around a hibernation.
    #[command(subcommand)]
    Sleep(sleep::SleepStep),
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
    /// Runs the verb. `whole_command` builds the description of all verbs, for manuals and completions.
    pub fn run(self, whole_command: fn() -> clap::Command) -> anyhow::Result<ExitCode> {
        match self {
            Self::List(args) => list::run(&args),
            Self::Start(args) => start::run(&args),
            Self::Stop(args) => stop::run(&args),
            Self::Switch(args) => switch::run(&args),
            Self::Import(args) => import::run(&args),
            Self::Sleep(step) => sleep::run(&step),
            Self::Top(args) => top::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Metrics => metrics::run(),
            Self::Generate(files) => generate::run(&files, whole_command),
        }
    }
}
