//! Makes systemd run `denseram recover` when all of a device's processes have died.
//!
//! The processes share one open file in the runtime directory. A transient path unit fires when the last of
//! them closes that file, so we need no extra process to watch them.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::Context;
use denseram_linux::{programs, systemd};

use crate::daemon::record::Record;

const SERVICE_PROPERTIES: [&str; 7] = [
    "Type=oneshot",
    "DefaultDependencies=no",
    "KillMode=process",
    // Whatever killed the device's processes may kill `recover` too.
    "Restart=on-abnormal",
    "StartLimitIntervalSec=0",
    "OOMScoreAdjust=-1000",
    "MemorySwapMax=0",
];

fn unit(name: &str, region: i32) -> Option<String> {
    let may_have_one = systemd::is_running() && rustix::process::geteuid().is_root();
    may_have_one.then(|| format!("denseram-{name}-recover-{region}"))
}

pub fn add(record: &Record) -> anyhow::Result<()> {
    let Some(unit) = unit(&record.name, record.region).filter(|_| !record.supervised) else {
        return Ok(());
    };
    let with_path =
        |flag: &str, path: &std::path::Path| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
    let name = &record.name;
    let mut command =
        Command::new(programs::find("systemd-run").context("there is no systemd-run")?);
    command
        .args(["--quiet", "--collect", "--no-block", "--no-ask-password"])
        .arg(format!("--unit={unit}"))
        .arg(format!(
            "--description=Recovery of the compressed RAM device {name} (denseram)"
        ))
        .args(SERVICE_PROPERTIES.map(|property| format!("--property={property}")))
        .args([
            "--path-property=DefaultDependencies=no",
            "--path-property=IgnoreOnIsolate=yes",
        ])
        .arg(with_path(
            "--path-property=PathChanged=",
            &record.entry().path("alive"),
        ))
        .arg(with_path(
            "--setenv=DENSERAM_RUNTIME_DIR=",
            &record.directory,
        ))
        .arg(std::env::current_exe()?)
        .args(["recover", name, "--region", &record.region.to_string()]);
    Ok(programs::run("systemd-run", &mut command)?)
}

/// Stops the recovery unit. A failure is ignored: a leftover unit does nothing, since no device has its
/// region.
pub fn remove(name: &str, region: i32) {
    if let (Some(unit), Some(systemctl)) = (unit(name, region), programs::find("systemctl")) {
        let arguments = [
            "stop",
            "--no-block",
            "--no-ask-password",
            &format!("{unit}.path"),
        ];
        let _ = Command::new(systemctl)
            .args(arguments)
            .stdin(Stdio::null())
            .output();
    }
}
