//! Everything that `switch` asks of the running machine, apart from its files.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs};

use anyhow::{Context, ensure};
use denseram_config::{self as config, Host};
use denseram_device::{self as device, Usage};
use denseram_linux::{programs, systemd};

use super::packaged::PROGRAM;

/// A denseram device that exists now.
#[derive(Clone)]
pub struct RunningDevice {
    pub name: String,
    pub is_swap: bool,
    /// True if the services start and stop it.
    pub is_configured: bool,
    /// `None` if the device does not answer.
    pub path: Option<PathBuf>,
}

pub trait System {
    /// Is called before each step. An error stops the work there.
    fn may_go_on(&self) -> anyhow::Result<()>;
    /// The running program's file.
    fn own_program(&self) -> &Path;
    fn devices(&self) -> anyhow::Result<Vec<RunningDevice>>;
    /// Runs a system program quietly. An error includes what the program said.
    fn run(&self, program: &str, arguments: &[&str]) -> anyhow::Result<()>;
    /// Runs the installed denseram, and lets the user see its output.
    fn denseram(&self, arguments: &[&str]) -> anyhow::Result<()>;
}

/// The real machine.
pub struct Systemd {
    pub host: Host,
    /// Is set by Ctrl-C.
    pub interrupted: Arc<AtomicBool>,
}

impl System for Systemd {
    fn may_go_on(&self) -> anyhow::Result<()> {
        // Clear the flag, so that the steps which take the work back can run.
        ensure!(!self.interrupted.swap(false, Relaxed), "interrupted");
        Ok(())
    }

    fn own_program(&self) -> &Path {
        Path::new("/proc/self/exe")
    }

    fn devices(&self) -> anyhow::Result<Vec<RunningDevice>> {
        // With a mistake in the configuration, any device may be the services'.
        let configured = config::load(config::DEFAULT_PATH.as_ref(), self.host).ok();
        let examine = |name: String| RunningDevice {
            is_swap: matches!(device::usage(&name), Ok(Usage::Swap { .. })),
            is_configured: (configured.as_ref())
                .is_none_or(|devices| devices.iter().any(|it| it.name == name)),
            path: device::status(&name).ok().map(|it| it.device.into()),
            name,
        };
        Ok(device::recorded_names()?.into_iter().map(examine).collect())
    }

    fn run(&self, program: &str, arguments: &[&str]) -> anyhow::Result<()> {
        let file =
            programs::find(program).with_context(|| format!("{program} is not installed"))?;
        let name = format!("`{program} {}`", arguments.join(" "));
        Ok(programs::run(&name, Command::new(file).args(arguments))?)
    }

    fn denseram(&self, arguments: &[&str]) -> anyhow::Result<()> {
        let mut command = Command::new(PROGRAM);
        let status = command.args(arguments).stdin(Stdio::null()).status();
        let status = status.with_context(|| format!("cannot run {PROGRAM}"))?;
        ensure!(
            status.success(),
            "`denseram {}` failed",
            arguments.join(" ")
        );
        Ok(())
    }
}

/// Fails unless this process can set up services that will start on this machine.
pub fn check_machine() -> anyhow::Result<()> {
    ensure!(
        systemd::is_running(),
        "switch needs systemd; without it, `denseram import` prints the configuration and the steps"
    );
    ensure!(
        rustix::process::geteuid().is_root(),
        "switch needs root, even for a dry run; use sudo"
    );
    let container = fs::read_to_string("/run/systemd/container").unwrap_or_default();
    ensure!(
        matches!(container.trim(), "" | "wsl"),
        "this is a container, which shares its host's swap; run switch on the host"
    );
    for variable in ["DENSERAM_CONFIG", "DENSERAM_RUNTIME_DIR"] {
        ensure!(
            env::var_os(variable).is_none(),
            "the services would not see {variable}; unset it"
        );
    }
    Ok(())
}
