//! `denseram doctor`: checks the machine, the configuration and the devices, and suggests fixes.
//!
//! It changes nothing.

mod routes;
mod tuning;

use std::path::Path;
use std::process::ExitCode;

use denseram_config::printable;
use denseram_device as device;
use denseram_size as size;

use super::selection::ConfigFile;
use super::{Reading, print, read_all};

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if any check fails. Warnings do not count.")]
pub struct DoctorArgs {
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Grade {
    Good,
    /// It works, but could work better.
    Warning,
    /// A configured device cannot work, or data is at risk.
    Failure,
}

/// The result of one check.
#[derive(Debug)]
struct Finding {
    topic: String,
    grade: Grade,
    text: String,
    /// The fix: commands to run as root, or instructions. Each is printed on its own line.
    remedy: Vec<String>,
}

impl Finding {
    fn new(topic: &str, grade: Grade, text: impl Into<String>) -> Self {
        Self {
            topic: topic.into(),
            grade,
            text: text.into(),
            remedy: Vec::new(),
        }
    }

    fn remedy(mut self, step: impl Into<String>) -> Self {
        self.remedy.push(step.into());
        self
    }

    /// Reports whether a kernel feature is available. If `check` failed, the finding has the grade
    /// `otherwise`, and the error's text is shown as the fix.
    fn of(topic: &str, check: anyhow::Result<()>, purpose: &str, otherwise: Grade) -> Self {
        match check {
            Ok(()) => Self::new(topic, Grade::Good, format!("available, for {purpose}")),
            Err(error) => Self::new(
                topic,
                otherwise,
                format!("unavailable; needed for {purpose}"),
            )
            .remedy(format!("{error:#}")),
        }
    }

    fn render(&self) -> String {
        let grade = match self.grade {
            Grade::Good => "ok",
            Grade::Warning => "warn",
            Grade::Failure => "FAIL",
        };
        let first = format!("{grade:<5} {:<15} {}", self.topic, self.text);
        let steps = self.remedy.iter().map(|step| format!("{:8}{step}", ""));
        [first]
            .into_iter()
            .chain(steps)
            .map(|line| printable(&line) + "\n")
            .collect()
    }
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
