//! `denseram create`: creates one device from command-line flags.

use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use denseram_device::{
    self as device, Attach, Backing, DEFAULT_PRIORITY, DEFAULT_SECTOR_BYTES, DEFAULT_SYNC_INTERVAL,
    FileSystemSpec, Spec, Usage, amount, parse_name,
};
use denseram_size as size;
use denseram_store::Algorithm;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::arguments::{BudgetFlag, LimitFlag, parse_algorithm, parse_budget, parse_limit};
use crate::cli::output::print_message;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("usage"))]
pub struct CreateArgs {
    /// The device's name [default: the first free one of dense0, dense1, ...]
    #[arg(value_parser = parse_name)]
    name: Option<String>,
    /// The capacity, such as 512M, 1.5G or 200% (of RAM). Units are binary [default: 400% for --swap, at most
    /// 64G; 50% for --mount]
    #[arg(long, value_parser = device::parse_size, allow_hyphen_values = true, required_unless_present_any = ["swap", "mount"])]
    size: Option<u64>,
    /// The most RAM that the device may use, including all overhead
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    limit: Option<LimitFlag>,
    /// The compression algorithm: auto, lz4, zstd or zstd:LEVEL
    #[arg(long, default_value = "auto", value_parser = parse_algorithm)]
    algorithm: Algorithm,
    /// Use the device as swap, and turn it on
    #[arg(long, group = "usage")]
    swap: bool,
    /// The swap priority; -1 lets the kernel choose [default: 100]
    #[arg(long, value_name = "N", requires = "swap", conflicts_with_all = ["mount", "nbd"], allow_negative_numbers = true, value_parser = clap::value_parser!(i16).range(-1..))]
    priority: Option<i16>,
    /// Never start the OOM killer, even if the machine stalls with swap full
    #[arg(long, requires = "swap", conflicts_with_all = ["mount", "nbd"])]
    no_oom_kill: bool,
    /// Format the device as ext4, and mount it on DIR
    #[arg(long, value_name = "DIR", group = "usage")]
    mount: Option<PathBuf>,
    /// Make DIR a kept directory: start with its existing files, and sync changes back to disk
    #[arg(long, requires = "mount", conflicts_with_all = ["swap", "nbd"])]
    persist: bool,
    /// How often to sync changes, such as 30m, or never [default: 1h]
    #[arg(long, value_name = "DURATION", requires = "persist", value_parser = device::parse_interval)]
    sync_interval: Option<Duration>,
    /// Subdirectories of DIR that stay on disk instead of in RAM, separated by colons
    #[arg(long, value_name = "PATHS", requires = "persist", value_parser = device::parse_pass_through)]
    pass_through: Option<std::vec::Vec<PathBuf>>,
    /// Options as for mount(8), such as dev,suid. They are applied after noatime,nodev,nosuid
    #[arg(long, value_name = "OPTIONS", requires = "mount", conflicts_with_all = ["swap", "nbd"], value_parser = device::check_mount_options)]
    mount_options: Option<String>,
    /// Extra arguments for mkfs.ext4, such as "-N 500000 -L build"
    #[arg(long, value_name = "ARGUMENTS", requires = "mount", conflicts_with_all = ["swap", "nbd"], allow_hyphen_values = true, value_parser = device::check_mkfs_options)]
    mkfs_options: Option<String>,
    /// The sector size. Use 512 for disk images and programs that need it [default: 4096]
    #[arg(long, value_name = "BYTES", conflicts_with_all = ["swap", "nbd"], value_parser = device::parse_sector_size)]
    sector_size: Option<u32>,
    /// Export the device over NBD. This needs no privileges
    #[arg(long, value_name = "SOCKET|HOST:PORT", group = "usage", value_parser = device::check_address)]
    nbd: Option<String>,
    /// The kernel driver that provides the block device
    #[arg(long, default_value = "auto", conflicts_with = "nbd")]
    attach: Attach,
    /// Stay in the foreground, keep the device in this cgroup, and remove it on Ctrl-C or SIGTERM
    #[arg(long)]
    foreground: bool,
    /// A file or block device for data that does not fit in RAM. The data is encrypted, and is lost when the
    /// device is removed
    #[arg(long, value_name = "PATH")]
    backing: Option<PathBuf>,
    /// How much of the backing store to use [default: all of it, or --size for a new file]
    #[arg(long, value_name = "SIZE", requires = "backing", value_parser = size::parse)]
    backing_size: Option<u64>,
    /// The most to write to the backing store in a day. It is exceeded only when RAM is full
    #[arg(long, value_name = "SIZE_PER_DAY", requires = "backing", value_parser = parse_budget)]
    write_budget: Option<BudgetFlag>,
    /// Overwrite a backing store that holds other data
    #[arg(long, requires = "backing")]
    force: bool,
}

pub fn run(arguments: CreateArgs) -> anyhow::Result<()> {
    let usage = match (arguments.swap, arguments.mount, arguments.nbd) {
        (true, ..) => Usage::Swap {
            priority: arguments.priority.unwrap_or(DEFAULT_PRIORITY),
            oom_kill: !arguments.no_oom_kill,
        },
        (_, Some(directory), _) => Usage::Mount(directory),
        (.., Some(address)) => Usage::Nbd(address),
        _ => Usage::Bare,
    };
    let backing = arguments.backing.map(|path| Backing {
        path,
        size: arguments.backing_size,
        write_budget: arguments.write_budget.and_then(|budget| budget.0),
        force: arguments.force,
    });
    let choosing = arguments
        .name
        .is_none()
        .then(device::lock_names)
        .transpose()?;
    let limit = arguments.limit.unwrap_or_default();
    let sync_interval = arguments.sync_interval.unwrap_or(DEFAULT_SYNC_INTERVAL);
    let spec = Spec {
        name: arguments.name.map_or_else(free_name, Ok)?,
        size: arguments.size.map_or_else(|| default_size(&usage), Ok)?,
        has_default_size: arguments.size.is_none(),
        limit: limit.bytes,
        limit_formula: limit.formula,
        supervised: arguments.foreground,
        algorithm: arguments.algorithm,
        attach: arguments.attach,
        sector_bytes: arguments.sector_size.unwrap_or(DEFAULT_SECTOR_BYTES),
        file_system: FileSystemSpec {
            mount_options: arguments.mount_options.unwrap_or_default(),
            mkfs_options: arguments.mkfs_options.unwrap_or_default(),
            persist: arguments.persist.then_some(sync_interval),
            pass_through: arguments.pass_through.unwrap_or_default(),
            ends_when_unmounted: false,
        },
        usage,
        backing,
    };
    // Catch signals before creating the device, so that a signal during creation still removes it.
    let signals = arguments
        .foreground
        .then(|| Signals::new([SIGINT, SIGTERM, SIGHUP]))
        .transpose()?;
    let device = device::create(&spec)?;
    drop(choosing);
    writeln!(std::io::stdout(), "{device}")
        .with_context(|| format!("{} was created, but its path cannot be printed", spec.name))?;
    signals.map_or(Ok(()), |signals| wait_in_foreground(&spec.name, signals))
}

fn default_size(usage: &Usage) -> anyhow::Result<u64> {
    let rule = match usage {
        Usage::Swap { .. } => device::default_swap_size(device::check_probe().is_ok()),
        _ => device::DEFAULT_MOUNT_SIZE,
    };
    amount::parse(rule, size::total_ram()).map_err(anyhow::Error::msg)
}

fn free_name() -> anyhow::Result<String> {
    let taken = device::recorded_names()?;
    (0..)
        .map(|number| format!("dense{number}"))
        .find(|name| !taken.contains(name))
        .context("no name is free")
}

/// Blocks until the device has been removed. A signal removes the device.
fn wait_in_foreground(name: &str, mut signals: Signals) -> anyhow::Result<()> {
    let (sender, gone) = mpsc::channel();
    let (watched, handle) = (name.to_string(), signals.handle());
    std::thread::spawn(move || {
        let _ = sender.send(device::wait_until_gone(&watched));
        handle.close();
    });
    for _ in &mut signals {
        match device::end(name) {
            Ok(()) => break,
            Err(error) => print_message(error),
        }
    }
    gone.recv()?
}
