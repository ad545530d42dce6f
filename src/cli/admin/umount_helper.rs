//! `umount.denseram`, the helper that umount(8) runs for a kept (persistent) directory.
//!
//! It returns only after the files have been synced to the directory underneath the mount.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use denseram_device::file_system::umount_helper::PROGRAM;
use denseram_device::{self as device, Force, Incomplete};
use denseram_linux::programs;

use super::mount_helper::MOUNT_FAILURE;
use crate::cli::output::print_message;

/// Runs the helper if this program was invoked as `umount.denseram`. `None` under any other name.
pub fn run_as_umount_helper() -> Option<anyhow::Result<ExitCode>> {
    let mut arguments = std::env::args_os();
    (PathBuf::from(arguments.next()?).file_name()? == PROGRAM).then(|| {
        let outcome = unmount(&Vec::from_iter(arguments)).map_err(print_message);
        Ok(outcome.map_or(MOUNT_FAILURE.into(), |()| ExitCode::SUCCESS))
    })
}

/// Syncs, unmounts and removes the device. `arguments` are the directory, followed by flags for umount(8).
fn unmount(arguments: &[OsString]) -> anyhow::Result<()> {
    let plain = || {
        let umount = programs::find("umount").context("umount is missing")?;
        let status = Command::new(umount).arg("-i").args(arguments).status()?;
        ensure!(status.success(), "it stays mounted");
        Ok(())
    };
    let directory = PathBuf::from(arguments.first().context("name the directory to unmount")?);
    let name = directory
        .canonicalize()
        .ok()
        .and_then(|it| device::mounted_on(&it));
    let Some(name) = name.filter(|name| device::status(name).is_ok_and(|it| it.persist.is_some()))
    else {
        return plain();
    };
    // Sync before unmounting, so that the files are still accessible if the sync fails.
    match device::sync(&name) {
        Err(error) if error.is::<Incomplete>() => {}
        Err(error) if arguments.iter().any(|flag| flag == "-f" || flag == "-l") => {
            print_message(error)
        }
        synced => synced.context("it stays mounted; `umount -f` unmounts it all the same")?,
    }
    device::unmount_passed(&name, plain)?;
    let is_gone = || device::usage(&name).is_err();
    match device::remove(&name, Force::No) {
        // The device is also mounted elsewhere, or its final sync failed. The keeper process keeps trying to
        // remove it.
        Err(_) if !is_gone() => {
            device::sync(&name).or_else(|error| is_gone().then_some(()).ok_or(error))
        }
        _ => Ok(()),
    }
}
