//! `recover`: putting right whatever has happened to a device from outside. It is harmless to repeat.
//!
//! A keeper runs it after a takeover, and whenever swap is turned on or off. systemd runs it when all
//! of a device's processes have died.

use super::{cgroup, client, file_system, revive, swap_by_hand, swap_share};
use crate::daemon::leave_own_cgroup;
use crate::daemon::registry::Entry;
use crate::sys::process;

/// With a `region`, it does nothing unless the device of that name still has that region.
pub fn recover(name: &str, region: Option<i32>) -> anyhow::Result<()> {
    let is_meant = |entry: &Entry| {
        let now = entry.load().ok().flatten().map(|record| record.region);
        region.is_none() || now == region
    };
    if !is_meant(&Entry::new(name)?) {
        return Ok(());
    }
    // A keeper hands these on. `remove` also waits for the device's cgroup to be empty.
    process::set_real_time(0);
    let _ = process::set_io_flusher(false);
    leave_own_cgroup();

    let (entry, _command) = client::lock(name)?;
    if !is_meant(&entry) {
        return Ok(());
    }
    revive::ensure_served(&entry)?;
    let record = client::load(&entry)?;
    file_system::thaw(&record);
    let followed = swap_by_hand::follow(&record).and_then(|()| swap_share::fit_area(&record));
    cgroup::restore(&client::load(&entry)?).and(followed)
}
