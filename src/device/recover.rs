//! `recover`: putting right whatever has happened to a device from outside. It is harmless to repeat.
//!
//! A keeper runs it after a takeover, and whenever swap is turned on or off, until it succeeds. systemd
//! runs it when all of a device's processes have died.

use super::{cgroup, client, file_system, recovery_unit, revive, swap_by_hand, swap_share};
use crate::daemon::leave_own_cgroup;
use crate::daemon::registry::Entry;
use crate::daemon::shared_state::{Field, SharedState};
use crate::store::SharedRegion;
use crate::sys::process;

/// With a `region`, it does nothing unless the device of that name still has that region.
pub fn recover(name: &str, region: Option<i32>) -> anyhow::Result<()> {
    let is_meant = |entry: &Entry| {
        let now = entry.load().ok().flatten().map(|record| record.region);
        region.is_none() || now == region
    };
    // An export that ends at SIGTERM cannot remove its unit.
    let leave = || {
        region.inspect(|&region| recovery_unit::remove(name, region));
        Ok(())
    };
    if !is_meant(&Entry::new(name)?) {
        return leave();
    }
    // A keeper hands these on. `remove` also waits for the device's cgroup to be empty.
    process::set_real_time(0);
    let _ = process::set_io_flusher(false);
    leave_own_cgroup();

    let (entry, _command) = client::lock(name)?;
    if !is_meant(&entry) {
        return leave();
    }
    revive::ensure_served(&entry)?;
    let record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    let asked = state.get(Field::RecoveriesAsked);
    file_system::thaw(&record);
    let followed = swap_by_hand::follow(&record).and_then(|()| swap_share::fit_area(&record));
    cgroup::restore(&client::load(&entry)?).and(followed)?;
    state.set(Field::RecoveriesDone, asked);
    Ok(())
}
