//! `mount.denseram`, which mount(8) runs for a file system of that type.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::Parser;
use denseram_config::{self as config, DeviceConfig};
use denseram_device::{self as device, Force, file_system, stable_name};
use denseram_linux::fstab::FstabLine;
use denseram_size::MIB;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::selection::this_host;
use super::{start, tables};
use crate::cli::output::print_message;

const PROGRAM: &str = "mount.denseram";
/// What mount(8) exits with when a mount fails.
pub(super) const MOUNT_FAILURE: u8 = 32;

/// Mounts a new denseram disk, which ends when it is unmounted
#[derive(Parser)]
#[command(name = PROGRAM, version)]
struct Arguments {
    /// The device's name. If that is taken, a number is added
    source: PathBuf,
    directory: PathBuf,
    /// The keys of denseram.toml(5), such as size=1G,limit=25%,persist, and ext4's options
    #[arg(short, value_name = "OPTIONS")]
    options: Vec<String>,
    /// Only check the options
    #[arg(short)]
    fake: bool,
    /// Say what was made
    #[arg(short)]
    verbose: bool,
    #[arg(short = 'n', hide = true)]
    _no_mtab: bool,
    /// Leave out the options that ext4 does not know
    #[arg(short)]
    sloppy: bool,
    /// Mount in this namespace: its file, or the id of a process
    #[arg(short = 'N', value_name = "NAMESPACE")]
    namespace: Option<PathBuf>,
    #[arg(short = 't', hide = true)]
    _kind: Option<String>,
}

/// Acts as the helper, if this process is named after it.
pub fn run_as_mount_helper() -> Option<anyhow::Result<ExitCode>> {
    let called = PathBuf::from(std::env::args_os().next()?);
    (called.file_name()? == PROGRAM).then(|| {
        let outcome = mount(&Arguments::parse()).map_err(print_message);
        Ok(outcome.map_or(MOUNT_FAILURE.into(), |()| ExitCode::SUCCESS))
    })
}

fn mount(arguments: &Arguments) -> anyhow::Result<()> {
    arguments.namespace.as_deref().map(enter).transpose()?;
    let directory = arguments.directory.canonicalize();
    let directory = directory.with_context(|| format!("cannot use {:?}", arguments.directory))?;
    let mut options = Vec::from_iter(arguments.options.iter().flat_map(|list| list.split(',')));
    let is_remount = options.contains(&"remount");
    let is_read_only = options.iter().rfind(|&&it| it == "ro" || it == "rw") == Some(&"ro");
    options.retain(|&option| !["remount", "ro", "rw"].contains(&option));
    let existing = device::mounted_on(&directory);
    let status = existing.as_ref().and_then(|name| device::status(name).ok());
    let mounted =
        status.filter(|status| tables::use_of(&status.device).is_some_and(|it| it == directory));
    // systemd mounts lines side by side.
    let choosing = (!arguments.fake && mounted.is_none())
        .then(device::lock_names)
        .transpose()?;
    let name = existing
        .clone()
        .map_or_else(|| free_name(&arguments.source), Ok)?;
    let present = mounted
        .as_ref()
        .map(|status| status.size_bytes)
        .filter(|_| is_remount);
    let mut disk = config::from_fstab(&name, &directory, &options.join(","), present, this_host())?;
    let own = &mut disk.file_system.mount_options;
    *own = file_system::known_options(own, arguments.sloppy)?;
    let owner = disk.owner()?;
    let done = match mounted {
        _ if arguments.fake => return Ok(()),
        Some(status) if is_remount => {
            if disk.size < status.size_bytes
                && repeats_old_size(&options, &directory, &disk, &status)
            {
                disk.size = status.size_bytes;
            }
            device::check_resize(&name, disk.size)?;
            remount(&directory, &disk, false)?;
            start::update(&disk, owner)?
        }
        // `mount -a` does not know its own line in the table of mounts, and asks again.
        Some(_) => return Ok(()),
        None if is_remount => bail!(
            "no disk of denseram's is mounted on {}",
            directory.display()
        ),
        None => {
            // It was unmounted a moment ago, and is about to end by itself.
            if let Some(Err(error)) = existing.map(|name| device::remove(&name, Force::No)) {
                ensure!(device::usage(&name).is_err(), error);
            }
            start::start(&disk, owner, &device::create)?
        }
    };
    drop(choosing);
    if is_read_only {
        remount(&directory, &disk, true)?;
    }
    if arguments.verbose {
        print_message(format!("{name}: {done}"));
    }
    Ok(())
}

/// True if the size in a remount's `options` is only that of the disk's fstab line, which mount(8) adds to every
/// remount. A disk that has grown since must then keep its size.
fn repeats_old_size(
    options: &[&str],
    directory: &Path,
    disk: &DeviceConfig,
    status: &device::Status,
) -> bool {
    let size = options.iter().rfind(|option| option.starts_with("size="));
    let has_it = |line: &FstabLine| {
        line.directory == directory && size.is_some_and(|size| line.has_option(size))
    };
    // The line may be in another file, given to `mount -T`. A disk's largest size shows its first size.
    let first_size = status.largest_size_bytes.unwrap_or(0) / device::GROWTH_FACTOR;
    disk.size.abs_diff(first_size) < MIB || tables::fstab().iter().any(has_it)
}

fn enter(namespace: &Path) -> anyhow::Result<()> {
    let is_process = namespace
        .to_str()
        .is_some_and(|text| text.parse::<u32>().is_ok());
    let path = if is_process {
        Path::new("/proc").join(namespace).join("ns/mnt")
    } else {
        namespace.into()
    };
    let entered = File::open(&path).and_then(|file| {
        Ok(move_into_link_name_space(
            file.as_fd(),
            Some(LinkNameSpaceType::Mount),
        )?)
    });
    entered.with_context(|| format!("cannot enter the namespace {path:?}"))
}

/// The line's first field. Lines may share that, so the second gets `-2`, and so on.
fn free_name(source: &Path) -> anyhow::Result<String> {
    // mount(8) makes a path of a name that is also a file's.
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_prefix(stable_name::PREFIX).unwrap_or(&name);
    let taken = device::recorded_names()?;
    let mut names =
        std::iter::once(name.into()).chain((2..).map(|count| format!("{name}-{count}")));
    let free = names.find(|name| !taken.contains(name)).unwrap_or_default();
    device::parse_name(&free).map_err(anyhow::Error::msg)
}

/// Gives a mount the flags and ext4's options of its line.
fn remount(directory: &Path, disk: &DeviceConfig, is_read_only: bool) -> anyhow::Result<()> {
    device::remount(
        &disk.name,
        directory,
        &disk.file_system.mount_options,
        is_read_only,
    )
}
