//! The `recover` command, which repairs whatever has happened to a device from outside. It is harmless to
//! repeat.
//!
//! A keeper runs it after taking over from a dead keeper, and whenever swap is turned on or off, and retries
//! until it succeeds. systemd runs it when all of a device's processes have died.

use denseram_linux::process;
use denseram_store::SharedRegion;

use super::{Usage, cgroup, client, file_system, recovery_unit, revive, swap_by_hand, swap_share};
use crate::command_lock;
use crate::daemon::leave_own_cgroup;
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::sleep::offer;

/// Recovers the device `name`. If `region` is given, the device must still have that region id. This keeps a
/// late call from acting on a newer device with the same name.
pub fn recover(name: &str, region: Option<i32>) -> anyhow::Result<()> {
    let is_same_device = |entry: &RegistryEntry| {
        let now = entry.load().ok().flatten().map(|record| record.region);
        region.is_none() || now == region
    };
    // An export that was ended by SIGTERM could not remove its recovery unit, so remove the unit here.
    let leave = || {
        region.inspect(|&region| recovery_unit::remove(name, region));
        Ok(())
    };
    if !is_same_device(&RegistryEntry::new(name)?) {
        return leave();
    }
    // Drop the scheduling, I/O flusher flag and cgroup that are inherited from a keeper. Staying in the
    // device's cgroup would also hold up `remove`, which waits for that cgroup to be empty.
    process::set_real_time(0);
    let _ = process::set_io_flusher(false);
    leave_own_cgroup();

    let (entry, _command) = command_lock::lock(name)?;
    if !is_same_device(&entry) {
        return leave();
    }
    revive::ensure_served(&entry)?;
    let record = client::load(&entry)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    let asked = state.get(StateField::RecoveriesAsked);
    file_system::thaw(&record);
    let followed = swap_by_hand::follow(&record).and_then(|()| swap_share::fit_area(&record));
    // Swap on a disk may have come or gone.
    let followed = match record.usage {
        Usage::Swap { .. } => offer::update_for(&record).and(followed),
        _ => followed,
    };
    cgroup::restore(&client::load(&entry)?).and(followed)?;
    state.set(StateField::RecoveriesDone, asked);
    Ok(())
}
