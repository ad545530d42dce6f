//! A block device through the kernel's ublk driver, with up to one queue and one thread for each CPU.
//!
//! The device outlives its server. Requests wait while there is no server. The driver resends the requests
//! that a dead server had taken, and executing them twice is harmless.

pub(crate) mod geometry;
mod queue;
mod server;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use denseram_linux::block::{self, SysfsQueue};
use denseram_linux::programs;
use denseram_linux::ublk::{Control, UBLK_S_DEV_DEAD, ublksrv_ctrl_dev_info};
use denseram_linux::zones::RealTimeMargin;
use rustix::io::Errno;

use self::geometry::DEPTHS;
pub use self::geometry::UblkGeometry;
use crate::footprint::RouteFootprint;
use crate::frontend::{CreatedRoute, Frontend, Server, Startup, Teardown};
use crate::parameters::RouteParameters;
use crate::route::{Route, UblkDevice};

const DRIVER: &str = "/dev/ublk-control";
/// This path exists once the driver is loaded.
const DRIVER_IN_SYSFS: &str = "/sys/class/misc/ublk-control";
/// How long to wait for a deleted device's number to become free. That happens once nothing has the device
/// open: at once, unless the device's processes died while someone had it mounted.
const DELETE_TIMEOUT: Duration = Duration::from_secs(5);

/// Checks that io_uring works. An error names the cause and the fix.
pub fn check_io_uring() -> anyhow::Result<()> {
    match io_uring::IoUring::new(2).map_err(|error| (Errno::from_io_error(&error), error)) {
        Ok(_) => Ok(()),
        Err((Some(Errno::PERM), _)) => bail!(
            "io_uring is disabled, and ublk needs it; run `sysctl kernel.io_uring_disabled=1` \
             (root only) or `=0`, or allow io_uring in this container's seccomp profile"
        ),
        Err((Some(Errno::NOSYS), _)) => {
            bail!("this kernel has no io_uring, and ublk needs it; use one with CONFIG_IO_URING")
        }
        Err((_, error)) => Err(error).context("cannot start io_uring"),
    }
}

/// Opens the driver, or says why it cannot be used.
pub fn open_driver() -> anyhow::Result<OwnedFd> {
    let opened = File::options().read(true).write(true).open(DRIVER);
    let driver = opened.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::ACCESS | Errno::PERM) => {
            anyhow!("cannot open {DRIVER}: a block device needs root; use sudo, or --nbd SOCKET")
        }
        Some(Errno::NOENT | Errno::NODEV | Errno::NXIO) => anyhow!(
            "the ublk driver is missing (no {DRIVER}); it needs Linux 6.4 or later with \
             CONFIG_BLK_DEV_UBLK, and then `modprobe ublk_drv`"
        ),
        _ => anyhow!(error).context(format!("cannot open {DRIVER}")),
    })?;
    check_io_uring()?;
    Ok(driver.into())
}

/// Adds a device. Its block device appears when the first server starts.
pub fn create(wanted: RouteParameters) -> anyhow::Result<CreatedRoute> {
    programs::load_module("ublk_drv", DRIVER_IN_SYSFS);
    let (driver, geometry, token) = (
        open_driver()?,
        UblkGeometry::on_this_machine(wanted),
        fastrand::u64(..),
    );
    let info = ublksrv_ctrl_dev_info {
        nr_hw_queues: geometry.queues,
        queue_depth: geometry.depth,
        max_io_buf_bytes: geometry.request_bytes,
        ublksrv_flags: token,
        ..Default::default()
    };
    let added = Control::new(driver.try_clone()?)?.add(wanted.size, wanted.sector_bytes, info);
    let id = added.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::PERM) => {
            anyhow!("adding a ublk device needs root (CAP_SYS_ADMIN); use sudo, or --nbd SOCKET")
        }
        Some(Errno::OPNOTSUPP | Errno::NODEV) => {
            anyhow!("this kernel's ublk driver is too old; it needs Linux 6.4 or later")
        }
        _ => anyhow!(error).context("cannot add a ublk device"),
    })?;
    let geometry = Some(geometry);
    Ok(UblkDevice {
        id,
        token,
        geometry,
    }
    .served_through(driver))
}

impl Frontend for UblkDevice {
    fn name(&self) -> &'static str {
        "ublk"
    }

    fn footprint(&self, wanted: RouteParameters) -> RouteFootprint {
        self.geometry
            .unwrap_or_else(|| UblkGeometry::unrecorded(wanted))
            .footprint()
    }

    fn swap_margin(&self) -> Option<RealTimeMargin> {
        Some(RealTimeMargin::default())
    }

    fn reopen(&self, _: RouteParameters) -> anyhow::Result<Option<CreatedRoute>> {
        let found = self.find()?;
        let is_waiting = found.is_some_and(|(_, info)| info.state != UBLK_S_DEV_DEAD);
        is_waiting
            .then(|| Ok(self.served_through(open_driver()?)))
            .transpose()
    }

    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>> {
        Ok(Box::new(server::UblkServer::start(self.id, startup)?))
    }

    fn publish(&self, _: RouteParameters, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
        // Keep one tag of each queue unused, and the timeout short. Before Linux 6.15, the driver notices a
        // dead server only through an unused tag, or else when a request times out. Without both, it would
        // notice late or never. The timeout does not fail the requests of a live server.
        let requests = self.geometry.map_or(DEPTHS.1, |geometry| geometry.depth) - 1;
        let queue = SysfsQueue::of(format!("ublkb{}", self.id));
        queue
            .set_scheduler("none", requests.into())
            .and_then(|()| queue.set("io_timeout", 1000))
            .context("cannot tune the ublk device's queue")?;
        Ok(None)
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        let Some((mut control, info)) = self.find().with_context(|| teardown.usage_unknown())?
        else {
            return (teardown.end_processes)();
        };
        // Stopping the device fails all of its requests, including those that wait for a server.
        let mut stop = || {
            control
                .stop_dev(self.id)
                .context("cannot stop the ublk device")
        };
        if !teardown.has_data {
            // Stop first: without a server, unmounting would wait for ever.
            stop()?;
        }
        let mut udev_lock = None;
        if info.state != UBLK_S_DEV_DEAD || !teardown.has_data {
            udev_lock = teardown.release_unless_open()?;
        }
        (teardown.end_processes)()?;
        if let Some(_udev_lock) = udev_lock {
            stop()?;
        }
        control
            .del_dev(self.id, DELETE_TIMEOUT)
            .context("cannot delete the ublk device")
    }
}

impl UblkDevice {
    fn served_through(self, driver: OwnedFd) -> CreatedRoute {
        CreatedRoute {
            route: Route::Ublk(self),
            fd: driver,
            address: format!("/dev/ublkb{}", self.id),
            publishing: None,
            journal: None,
            warning: None,
        }
    }

    /// Looks this device up in the driver. `None` if it is gone, even if a later device has the same id.
    fn find(self) -> anyhow::Result<Option<(Control, ublksrv_ctrl_dev_info)>> {
        // The module cannot be unloaded while it has a device. So if the module is gone, the device is too.
        if block::checked_sysfs_directory("/sys/class/misc").is_ok()
            && !fs::exists(DRIVER_IN_SYSFS)?
        {
            return Ok(None);
        }
        let mut control = Control::new(open_driver()?)?;
        match control.get_dev_info(self.id) {
            Ok(info) => Ok((info.ublksrv_flags == self.token).then_some((control, info))),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(None),
            Err(error) => Err(error).context("the ublk driver does not answer"),
        }
    }
}
