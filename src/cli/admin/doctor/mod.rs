//! `denseram doctor`: checks the machine, the configuration and the devices, and suggests fixes.
//!
//! It changes nothing.

mod containers;
mod finding;
mod hibernation;
mod oomd;
mod routes;
mod tuning;

use std::path::Path;
use std::process::ExitCode;

use denseram_device as device;
use denseram_size as size;

use self::finding::{Finding, Grade};
use super::readings::{Reading, read_all};
use super::selection::ConfigFile;
use crate::cli::output::print;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if any check fails. Warnings do not count.")]
pub struct DoctorArgs {
    #[command(flatten)]
    file: ConfigFile,
}

pub fn run(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let configured = args.file.load();
    let started = Vec::from_iter(configured.iter().flatten().filter(|d| d.skipped.is_none()));
    let mut findings = vec![match &configured {
        Ok(_) => {
            let names = Vec::from_iter(started.iter().map(|device| device.name.as_str()));
            let names = if names.is_empty() {
                "no device".into()
            } else {
                names.join(", ")
            };
            Finding::new("configuration", Grade::Good, format!("starts {names}"))
        }
        Err(error) => Finding::new("configuration", Grade::Failure, format!("{error:#}")),
    }];
    if rustix::process::geteuid().is_root() {
        let wants_swap = started.iter().any(|device| device.is_swap());
        let wants_mounts = started.iter().any(|device| device.mount().is_some());
        findings
            .extend(routes::KernelSupport::of_this_machine().findings(wants_swap, wants_mounts));
    } else {
        let text = "only root can check the drivers, the probe and the system's devices";
        findings
            .push(Finding::new("permissions", Grade::Warning, text).remedy("sudo denseram doctor"));
    }
    let readings = read_all().unwrap_or_else(|error| vec![("devices".into(), Err(error))]);
    let statuses = readings
        .iter()
        .filter_map(|(_, status)| status.as_ref().ok());
    let swaps = Vec::from_iter(statuses.filter(|status| status.usage == "swap"));
    findings.extend(tuning::examine(Path::new("/"), &swaps));
    let obstacles = swaps.iter().filter_map(|swap| {
        let obstacle = device::sleep::offer::obstacle(&swap.name).ok()?;
        Some((swap.name.as_str(), obstacle))
    });
    findings.push(hibernation::examine(
        Path::new("/"),
        &Vec::from_iter(obstacles),
    ));
    let paths = Vec::from_iter(swaps.iter().map(|swap| swap.device.as_str()));
    findings.extend(oomd::examine(&paths));
    let cgroups = denseram_linux::cgroup::root()
        .ok()
        .filter(|_| !swaps.is_empty());
    findings.extend(cgroups.and_then(|top| containers::examine(&top)));
    findings.extend(readings.iter().flat_map(device_health));
    findings.extend(device::orphaned_regions().into_iter().map(orphan));
    print(&String::from_iter(findings.iter().map(Finding::render)))?;
    let failed = findings
        .iter()
        .any(|finding| finding.grade == Grade::Failure);
    Ok(if failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Fails if the kernel has no route for the swap or the disks that are wanted.
pub fn check_routes(wants_swap: bool, wants_disks: bool) -> anyhow::Result<()> {
    let findings = routes::KernelSupport::of_this_machine().findings(wants_swap, wants_disks);
    match findings.iter().find(|it| it.grade == Grade::Failure) {
        Some(Finding { topic, text, .. }) => {
            anyhow::bail!("{topic}: {text}; `denseram doctor` says how to get one")
        }
        None => Ok(()),
    }
}

/// A warning about a shared memory region that no device record refers to.
fn orphan((id, bytes): (i32, u64)) -> Finding {
    let text = format!(
        "{} of RAM holds the data of a dead device that has no record here",
        size::format(bytes)
    );
    Finding::new("leftovers", Grade::Warning, text)
        .remedy(
            "If it was made with DENSERAM_RUNTIME_DIR, set that and run `denseram list`. If not:",
        )
        .remedy(format!("ipcrm -m {id}"))
}

fn device_health((name, status): &Reading) -> Vec<Finding> {
    let status = match status {
        Ok(status) => status,
        Err(error) => return vec![Finding::new(name, Grade::Failure, format!("{error:#}"))],
    };
    let warn = |text: &String| Finding::new(name, Grade::Warning, text);
    let mut findings = Vec::from_iter(status.warnings.iter().map(warn));
    if status.version != env!("CARGO_PKG_VERSION") {
        let text = format!("still served by release {}", status.version);
        findings.push(warn(&text).remedy(format!("denseram upgrade {name}")));
    }
    if findings.is_empty() {
        findings.push(Finding::new(
            name,
            Grade::Good,
            format!("running on {}", status.device),
        ));
    }
    findings
}
