//! `mount.denseram`, which mount(8) runs for a file system of that type.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::Parser;

use super::selection::this_host;
use super::{start, tables, tell};
use crate::config;
use crate::device::{self, Force, Usage, stable_name};

const PROGRAM: &str = "mount.denseram";
/// What mount(8) exits with when a mount fails.
const MOUNT_FAILURE: u8 = 32;

/// Mounts a new denseram disk, which ends when it is unmounted
#[derive(Parser)]
#[command(name = PROGRAM, version)]
struct Arguments {
    /// The device's name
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
    #[arg(short = 's', hide = true)]
    _sloppy: bool,
}

/// Acts as the helper, if this process is named after it.
pub fn run_as_mount_helper() -> Option<anyhow::Result<ExitCode>> {
    let called = PathBuf::from(std::env::args_os().next()?);
    (called.file_name()? == PROGRAM).then(|| {
        let outcome = mount(&Arguments::parse()).map_err(tell);
        Ok(outcome.map_or(MOUNT_FAILURE.into(), |()| ExitCode::SUCCESS))
    })
}

fn mount(arguments: &Arguments) -> anyhow::Result<()> {
    // mount(8) makes a path of a name that is also a file's.
    let name = arguments
        .source
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let name = name.strip_prefix(stable_name::PREFIX).unwrap_or(&name);
    let name = device::parse_name(name).map_err(anyhow::Error::msg)?;
    let directory = arguments.directory.canonicalize();
    let directory = directory.with_context(|| format!("cannot use {:?}", arguments.directory))?;
    let options = arguments.options.join(",");
    ensure!(
        !options.split(',').any(|option| option == "remount"),
        "`denseram set {name}` changes the limit, and `mount -i -o remount` ext4's options"
    );
    let disk = config::from_fstab(&name, &directory, &options, this_host())?;
    let owner = disk.owner()?;
    if arguments.fake || is_mounted(&name, &directory)? {
        return Ok(());
    }
    let done = start::start(&disk, owner, &device::create)?;
    if arguments.verbose {
        tell(format!("{name}: {done}"));
    }
    Ok(())
}

/// `mount -a` does not know its own line in the table of mounts, and asks again.
fn is_mounted(name: &str, directory: &Path) -> anyhow::Result<bool> {
    let Ok(status) = device::status(name) else {
        return Ok(false);
    };
    if device::usage(name).is_ok_and(|usage| usage != Usage::Mount(directory.into())) {
        bail!("the name {name} is taken; give this line of fstab another first field");
    }
    if tables::use_of(&status.device).is_some_and(|mounted| mounted == directory) {
        return Ok(true);
    }
    // It was unmounted a moment ago, and is about to end by itself.
    match device::remove(name, Force::No) {
        Err(error) if device::names()?.iter().any(|other| other == name) => Err(error),
        _ => Ok(false),
    }
}
