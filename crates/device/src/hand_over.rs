//! Asks a live device to hand itself over to this program's executable.

use std::thread::sleep;

use anyhow::ensure;

use crate::client::{POLL, ask, ask_status, load};
use crate::daemon::protocol::ControlRequest;
use crate::daemon::record::Usage;
use crate::daemon::registry::RegistryEntry;
use crate::route;
use crate::sleep::offer;
use crate::sysctls::LockedSysctls;

/// Upgrades the device, unless this executable already serves it. The caller holds the command lock.
pub(super) fn hand_over_unless_ours(entry: &RegistryEntry) -> anyhow::Result<()> {
    let program = |process: &str| std::fs::metadata(format!("/proc/{process}/exe"));
    let keeper = ask_status(entry)?.keeper_pid.to_string();
    match denseram_linux::files::is_same_file(&program(&keeper)?, &program("self")?) {
        true => Ok(()),
        false => hand_over(entry),
    }
}

/// Upgrades the device. The caller holds the command lock.
pub fn hand_over(entry: &RegistryEntry) -> anyhow::Result<()> {
    let (name, before) = (&entry.name, ask_status(entry)?);
    let is_swap = matches!(load(entry)?.usage, Usage::Swap { .. });
    // An older release may not have forbidden hibernation, or set the kernel's settings for swap.
    let prepare = || offer::update(name).and(LockedSysctls::lock(&entry.directory)?.prepare());
    if let Some(Err(why)) = is_swap.then(prepare) {
        denseram_linux::warn(route::unprepared(&why));
    }
    ask(entry, &ControlRequest::Upgrade)?;
    // The old worker takes no further request, so this status comes from the next worker.
    let after = ask_status(entry)?;
    ensure!(
        after.keeper_pid != before.keeper_pid,
        "this denseram could not serve {name}, so the old one goes on; the device's log has the reason"
    );
    // The new keeper soon converts the region to the current format. Until then, keep the command lock, so
    // that an older release cannot take the device over.
    for _ in 0..100 {
        if ask_status(entry)?.format == denseram_store::FORMAT_VERSION {
            break;
        }
        sleep(POLL);
    }
    Ok(())
}
