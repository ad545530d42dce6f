//! Asks all devices that this user can see for their status.

use std::path::Path;

use denseram_device::{self as device, Status};

use crate::cli::output::print_message;

/// A device's name, and its status or the error from asking for the status.
pub type Reading = (String, anyhow::Result<Status>);

/// Asks every device for its status. An error from one device does not affect the others.
pub fn read_all() -> anyhow::Result<Vec<Reading>> {
    let read = |name: String| {
        let status = device::status(&name);
        (name, status)
    };
    Ok(device::recorded_names()?.into_iter().map(read).collect())
}

/// Like [`read_all`], but also suggests sudo on standard error if no device is visible.
pub fn read_all_once() -> anyhow::Result<Vec<Reading>> {
    let readings = read_all()?;
    if let (true, Some(hint)) = (readings.is_empty(), sudo_hint()) {
        print_message(hint);
    }
    Ok(readings)
}

/// Advice for a user who sees no device. `None` if the user is root, or if root has no runtime directory.
pub fn sudo_hint() -> Option<&'static str> {
    let hidden = !rustix::process::geteuid().is_root() && Path::new("/run/denseram").exists();
    hidden.then_some("the system's devices are root's; use sudo to see them")
}
