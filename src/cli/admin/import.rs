//! `denseram import`: prints another tool's set-up as a denseram configuration.

use std::path::PathBuf;
use std::process::ExitCode;

use denseram_config::import::{OldValues, Tool};
use denseram_config::{self as config, DeviceConfig, DeviceRole, Host};
use denseram_size::{self as size, MIB};
use serde_json::json;

use super::selection::this_host;
use crate::cli::output::{Destination, note, print, print_message};

#[derive(clap::Args)]
pub struct ImportArgs {
    /// The old tool's file, or another system's root directory [default: this machine's set-up]
    file: Option<PathBuf>,
    /// The tool that the file belongs to, if that is not detected
    #[arg(long, value_name = "TOOL", requires = "file")]
    from: Option<Tool>,
    /// Compute sizes for a machine with this much RAM [default: this machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_ram)]
    ram: Option<u64>,
    /// Print the resulting devices as JSON, with sizes in bytes, instead of the configuration
    #[arg(long)]
    json: bool,
}

pub fn run(args: &ImportArgs) -> anyhow::Result<ExitCode> {
    let host = Host {
        ram: args.ram.unwrap_or_else(size::total_ram),
        // Only root can examine the kernel, and a file may be another machine's. Most kernels have the probe.
        has_probe: match args.file.is_none() && rustix::process::geteuid().is_root() {
            true => this_host().has_probe,
            false => || true,
        },
    };
    let imported = config::import::import(args.file.as_deref(), args.from, host)?;
    // The output includes the notes and the instructions, so standard error repeats them only for a user who
    // might not read the output.
    let destination = Destination::of_stdout();
    if destination != Destination::WithStderr {
        imported.notes.iter().for_each(print_message);
    }
    if args.json {
        let started = imported
            .devices
            .iter()
            .filter(|device| device.skipped.is_none());
        let devices = Vec::from_iter(started.map(|it| to_json(it, &imported.old_values[&it.name])));
        let all = json!({
            "devices": devices,
            "notes": imported.notes,
            "tools": Vec::from_iter(imported.tools.iter().map(Tool::to_string)),
            "commands": imported.switch_off.commands(),
        });
        print(&format!("{all:#}\n"))?;
    } else {
        print(&imported.toml)?;
        if destination == Destination::File {
            (imported.switch_off.instructions().iter()).for_each(|line| note(&format!("{line}\n")));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Describes a device with the same field names as `status --json`, and the values that it replaces.
fn to_json(device: &DeviceConfig, old: &OldValues) -> serde_json::Value {
    let (usage, priority) = match device.role {
        DeviceRole::Swap { priority, .. } => ("swap", Some(priority)),
        DeviceRole::Mount(_) => ("mount", None),
        DeviceRole::Nbd(_) => ("nbd", None),
    };
    json!({
        "name": device.name,
        "size_bytes": device.size,
        "imported_size_bytes": old.size_bytes,
        "limit_bytes": device.limit,
        "algorithm": device.algorithm.to_string(),
        "imported_algorithm": old.algorithm,
        "usage": usage,
        "priority": priority,
        "mount_point": device.mount(),
        "persist": device.file_system.persist.is_some(),
        "backing": device.backing.as_ref().map(|backing| &backing.path),
    })
}

fn parse_ram(text: &str) -> Result<u64, String> {
    match size::parse(text)? {
        ram @ MIB.. => Ok(ram),
        _ => Err("that is less than 1 MiB; give a unit, as in 4G".into()),
    }
}
