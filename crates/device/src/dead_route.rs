//! Ends the route of a device whose processes have died.

use std::path::PathBuf;
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use anyhow::bail;
use denseram_block::Teardown;
use denseram_linux::swap;

use crate::daemon::record::Record;
use crate::file_system;

/// How long to give a `swapoff` thread to open the device, before the device is stopped.
const SWAPOFF_OPEN_WAIT: Duration = Duration::from_secs(1);

/// Removes what is left of a dead route. `release` runs first, unless the block device is gone.
pub fn end_route(dead: &Record, release: &dyn Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
    dead.route.frontend().tear_down(&Teardown {
        name: &dead.name,
        address: dead.device.as_ref(),
        has_data: false,
        release,
        end_processes: &|| Ok(()),
    })
}

/// Fails the requests of a device that cannot be restarted. Otherwise they would wait for ever.
pub(super) fn fail_requests(record: &Record) {
    let go_no_further = || bail!("the rest is for `remove`");
    // Start `swapoff` first, because it cannot open the device once the device has stopped.
    let device = PathBuf::from(&record.device);
    let turning_off = record.is_swap().then(|| {
        let turning_off = std::thread::spawn(move || swap::turn_off(&device));
        sleep(SWAPOFF_OPEN_WAIT);
        turning_off
    });
    let _ = record.route.frontend().tear_down(&Teardown {
        name: &record.name,
        address: record.device.as_ref(),
        has_data: false,
        release: &|| {
            file_system::shut_down(record);
            go_no_further()
        },
        end_processes: &go_no_further,
    });
    let _ = turning_off.map(JoinHandle::join);
}
