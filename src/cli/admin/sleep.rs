//! `denseram sleep`: the steps before and after the machine sleeps.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use denseram_device as device;
use denseram_device::sleep::{offer, pause};

use crate::cli::output::for_each_reporting;

#[derive(clap::Subcommand)]
pub enum SleepStep {
    /// Sync every kept directory, in case the machine never wakes
    Sync,
    /// Move the pages out of denseram's swap, so that the machine can hibernate
    ///
    /// The pages go to RAM and to the swap on a disk. If they do not fit, this fails and swap stays on.
    PauseSwap,
    /// Turn swap on again, after a resume or a failed hibernation
    ResumeSwap,
    /// Let systemd-logind offer hibernation; its unit runs this whenever it starts
    InformLogind,
}

pub fn run(step: &SleepStep) -> anyhow::Result<ExitCode> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can prepare the machine for sleep; use sudo"
    );
    match step {
        SleepStep::Sync => {
            let sync = |name: String| device::sync(&name).context(name);
            return Ok(for_each_reporting(device::kept_names(), sync));
        }
        SleepStep::PauseSwap => pause::pause_swap()?,
        SleepStep::ResumeSwap => pause::resume_swap()?,
        SleepStep::InformLogind => offer::update_logind()?,
    }
    Ok(ExitCode::SUCCESS)
}
