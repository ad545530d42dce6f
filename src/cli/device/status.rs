//! `denseram status`: prints the state of one device or of all, as text or JSON.

use std::fmt::Write as _;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use denseram_device::{self as device, PersistStatus, Status, TIERS};
use denseram_size::{counted, format as bytes};
use denseram_store::PAGE;

use crate::cli::output::{print, print_message};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// The device's name [default: all devices]
    #[arg(value_parser = device::parse_name)]
    name: Option<String>,
    /// Print JSON with exact figures. Several devices are printed as an array
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &StatusArgs) -> anyhow::Result<()> {
    let names = match &arguments.name {
        Some(name) => vec![name.clone()],
        None => device::recorded_names()?,
    };
    ensure!(
        !names.is_empty(),
        "you have no device; `denseram create` makes one{}",
        if rustix::process::geteuid().is_root() {
            ""
        } else {
            ", and root's need sudo"
        }
    );
    // Collect the errors, so that the devices that do answer are still printed.
    let (mut statuses, mut failures) = (Vec::new(), Vec::new());
    for name in &names {
        match device::status(name) {
            Ok(status) => statuses.push(with_unsynced(status)),
            Err(error) => failures.push(error),
        }
    }
    print(&match (arguments.json, &statuses[..]) {
        (_, []) => String::new(),
        (true, [only]) if names.len() == 1 => serde_json::to_string_pretty(only)? + "\n",
        (true, all) => serde_json::to_string_pretty(all)? + "\n",
        (false, all) => (all.iter().map(describe).collect::<Result<Vec<_>, _>>()?).join("\n"),
    })?;
    let last = failures.pop();
    failures.into_iter().for_each(print_message);
    last.map_or(Ok(()), Err)
}

/// Adds a kept directory's counts of unsynced files and bytes. Counting walks the directory, which is too
/// slow for `top` and `metrics`, so the ordinary status leaves the counts out.
fn with_unsynced(mut status: Status) -> Status {
    if let Some(persist) = &mut status.persist {
        let counts = device::count_unsynced(&status.name).ok();
        (persist.unsynced_files, persist.unsynced_bytes) = counts.unzip();
    }
    status
}

fn describe_syncs(persist: &PersistStatus) -> [String; 2] {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(persist.last_sync);
    let seconds = |count| humantime::format_duration(Duration::from_secs(count));
    let synced = format!(
        "{}, {} ago; {}",
        humantime::format_rfc3339_seconds(last),
        seconds(last.elapsed().unwrap_or_default().as_secs()),
        match persist.interval_seconds {
            0 => "only on request".into(),
            interval => format!("every {}", seconds(interval)),
        }
    );
    let unsynced = match persist.unsynced_files.zip(persist.unsynced_bytes) {
        Some((0, _)) => "nothing".into(),
        Some((files, data)) => format!("{}; changed files and directories: {files}", bytes(data)),
        None => "not known just now".into(),
    };
    [synced, unsynced]
}

fn describe(status: &Status) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    let mut row = |label: &str, value: String| {
        writeln!(text, "{label:<11}{}", value.replace(char::is_control, "?"))
    };
    let of = |bound: Option<u64>, what| {
        bound.map_or(String::new(), |bound| {
            format!(" of {} {what}", bytes(bound))
        })
    };
    let route = if status.attach == "fuse" {
        "fuse and loop"
    } else {
        &status.attach
    };
    row("name", status.name.clone())?;
    row("device", format!("{} ({route})", status.device))?;
    if let Some(directory) = &status.mount_point {
        row("mounted", directory.clone())?;
    }
    if let Some([synced, unsynced]) = status.persist.as_ref().map(describe_syncs) {
        row("synced", synced)?;
        row("unsynced", unsynced)?;
    }
    if let Some(free_slots) = &status.free_slots {
        row(
            "swap",
            format!(
                "freed slots are found by {free_slots}; {}",
                counted(status.oom_kills, "OOM kill", "OOM kills")
            ),
        )?;
    }
    row(
        "algorithm",
        format!(
            "{}; dictionaries: {}",
            status.algorithm, status.dictionaries
        ),
    )?;
    row(
        "data",
        format!(
            "{} of {}",
            bytes(status.data_bytes),
            bytes(status.size_bytes)
        ),
    )?;
    row(
        "memory",
        format!(
            "{}{}",
            bytes(status.memory_bytes),
            of(status.limit_bytes, "allowed")
        ),
    )?;
    let on_flash = status.tiers.get("flash").map_or(0, |tier| tier.pages);
    let in_ram = status.data_bytes.saturating_sub(on_flash * PAGE as u64);
    row(
        "density",
        format!(
            "{:.2} bytes of data for each byte of RAM",
            in_ram as f64 / status.memory_bytes.max(1) as f64
        ),
    )?;
    if status.backlog_bytes > 0 {
        let (data, seconds) = (bytes(status.backlog_bytes), status.backlog_seconds);
        row(
            "backlog",
            format!(
                "{data} to recompress once it and a CPU are idle and there is room; about {seconds} s of work"
            ),
        )?;
    }
    if let Some(path) = &status.backing {
        row(
            "backing",
            format!(
                "{path}: {} of {}",
                bytes(status.backing_bytes),
                bytes(status.backing_size_bytes)
            ),
        )?;
        let (all, today) = (
            bytes(status.backing_written_bytes),
            bytes(status.backing_written_today_bytes),
        );
        row(
            "written",
            format!(
                "{all}; today {today}{}; {}",
                of(status.write_budget_bytes, "budgeted"),
                counted(status.backing_errors, "error", "errors")
            ),
        )?;
    }
    row(
        "worker",
        format!(
            "{} (denseram {}); keeper {}; {}",
            status.worker_pid,
            status.version,
            status.keeper_pid,
            counted(status.restarts, "restart", "restarts")
        ),
    )?;
    if let Some(cgroup) = status.cgroup.as_ref().filter(|&path| path != "/") {
        row("cgroup", cgroup.clone())?;
    }
    status
        .warnings
        .iter()
        .try_for_each(|warning| row("warning", warning.clone()))?;

    writeln!(
        text,
        "\n{:<11}{:>10}{:>12}{:>12}",
        "tier", "pages", "data", "stored"
    )?;
    for (name, tier) in TIERS
        .iter()
        .filter_map(|&name| Some((name, status.tiers.get(name)?)))
    {
        writeln!(
            text,
            "{name:<11}{:>10}{:>12}{:>12}",
            tier.pages,
            bytes(tier.pages * PAGE as u64),
            bytes(tier.bytes)
        )?;
    }
    Ok(text)
}
