//! A block device through the kernel's ublk driver: one queue, and one thread, for each processor.
//!
//! The device outlives its server. Requests wait while there is none, and those that a dead one
//! had taken are sent again, which is harmless.

mod queue;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Export, Lane};
use crate::sys::process;
use crate::sys::ublk::{Command, Control, Description, Queue, claim_queue};

const DRIVER: &str = "/dev/ublk-control";
/// There once the driver is loaded.
pub const DRIVER_IN_SYSFS: &str = "/sys/class/misc/ublk-control";
const DEPTH: u16 = 32;
const MOST_QUEUES: u64 = 64;
const PAUSE: Duration = Duration::from_millis(2);
/// Before Linux 6.15, a kernel thread allows a recovery to begin and only then cancels the dead
/// server's commands. With no other processor online, a real-time server would run in between, have
/// its own commands cancelled, and be restarted again.
const AFTER_QUIESCE: Duration = Duration::from_millis(10);

/// Fails, with the cause and the remedy, unless io_uring works.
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

/// How a device's queues are sized.
#[derive(Clone, Copy)]
pub struct Geometry {
    queues: u16,
    request_bytes: u32,
}

impl Geometry {
    /// Swap's buffers are locked for good, so they are smaller; and all stay small beside a limit.
    pub fn new(swap: bool, limit: Option<u64>) -> Self {
        let processors = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
        let limit = limit.unwrap_or(u64::MAX);
        let queues = processors.min(MOST_QUEUES).min((limit >> 24).max(2));
        let affordable = (limit / 16 / queues / u64::from(DEPTH)).max(1);
        let request_bytes = (1 << affordable.ilog2()).min(if swap { 32 << 10 } else { 128 << 10 });
        Self {
            queues: queues as u16,
            request_bytes: request_bytes.max(rustix::param::page_size() as u64) as u32,
        }
    }

    /// The most RAM that the queues' buffers and ports take.
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.queues) * (u64::from(DEPTH) * u64::from(self.request_bytes) + (640 << 10))
    }
}

/// A device that the driver has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Device {
    id: u32,
    token: u64,
}

impl Device {
    /// Adds a device. Its block device appears when the first server starts.
    pub fn add(driver: &OwnedFd, size: u64, geometry: Geometry) -> anyhow::Result<Self> {
        let token = fastrand::u64(..);
        let added = Control::new(driver.try_clone()?)?.add(
            size,
            geometry.queues,
            DEPTH,
            geometry.request_bytes,
            token,
        );
        let id = added.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::PERM) => anyhow!(
                "adding a ublk device needs root (CAP_SYS_ADMIN); use sudo, or --nbd SOCKET"
            ),
            Some(Errno::OPNOTSUPP | Errno::NODEV) => {
                anyhow!("this kernel's ublk driver is too old; it needs Linux 6.4 or later")
            }
            _ => anyhow!(error).context("cannot add a ublk device"),
        })?;
        Ok(Self { id, token })
    }

    pub fn path(self) -> PathBuf {
        format!("/dev/ublkb{}", self.id).into()
    }

    /// Tunes the started device's request queue.
    pub fn tune(self) -> io::Result<()> {
        let set = |name, value: &str| {
            fs::write(format!("/sys/block/ublkb{}/queue/{name}", self.id), value)
        };
        set("scheduler", "none")?;
        // Before Linux 6.15 the driver notices a dead server through a tag that is not in use,
        // or else only when a request times out. A live server's requests never do.
        set("nr_requests", &(DEPTH - 1).to_string())?;
        set("io_timeout", "1000")
    }

    /// Whether its block device has appeared, and not been stopped.
    pub fn is_started(self) -> anyhow::Result<bool> {
        let described = self.control()?.map(|mut control| control.describe(self.id));
        Ok(described
            .transpose()?
            .is_some_and(|device| device.state != 0))
    }

    /// Makes all its requests fail from now on, those that wait for a server too.
    pub fn stop(self) -> anyhow::Result<()> {
        let stop = |mut control: Control| control.send(Command::Stop, self.id);
        self.control()?
            .map_or(Ok(()), stop)
            .context("cannot stop the ublk device")
    }

    /// Deletes it. Its number is free once nothing has it open, which is at once unless its
    /// processes died under someone's mount.
    pub fn delete(self) -> anyhow::Result<()> {
        let delete = |control: Control| control.delete(self.id, Duration::from_secs(5));
        self.control()?
            .map_or(Ok(()), delete)
            .context("cannot delete the ublk device")
    }

    /// `None` if it is gone, even if the driver has a later device with its number.
    fn control(self) -> anyhow::Result<Option<Control>> {
        // The module cannot be unloaded while it has a device.
        if fs::exists("/sys/class/misc")? && !fs::exists(DRIVER_IN_SYSFS)? {
            return Ok(None);
        }
        let mut control = Control::new(open_driver()?)?;
        match control.describe(self.id) {
            Ok(found) => Ok((found.token == self.token).then_some(control)),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(None),
            Err(error) => Err(error).context("the ublk driver does not answer"),
        }
    }

    fn open_queues(self) -> io::Result<Arc<OwnedFd>> {
        let open = || {
            File::options()
                .read(true)
                .write(true)
                .open(format!("/dev/ublkc{}", self.id))
        };
        // The kernel closes a dead server's descriptor a moment after its end.
        retry_while_busy(open).map(|file| Arc::new(file.into()))
    }
}

fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..5000 {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => sleep(PAUSE),
            result => return result,
        }
    }
    attempt()
}

/// A running server. It serves until its process ends.
pub struct Server {
    queues: usize,
    /// Dropping it would change the address space, which a swap server must not.
    _control: Box<Control>,
}

impl Server {
    /// Serves `device`. `interrupted` says that the last server may have died while starting.
    /// `settle` runs when every thread has its memory, just before requests flow.
    pub fn start(
        export: &Export,
        driver: OwnedFd,
        device: Device,
        interrupted: bool,
        settle: impl FnOnce(),
    ) -> anyhow::Result<Self> {
        let mut control = Control::new(driver)?;
        let description = control.describe(device.id)?;
        let resuming = description.state != 0;
        if resuming {
            if interrupted {
                complete_recovery(device, description)
                    .context("cannot complete the last recovery")?;
            }
            retry_while_busy(|| control.send(Command::BeginRecovery, device.id))
                .context("cannot take over the ublk device")?;
            sleep(AFTER_QUIESCE);
        }
        let queues = device.open_queues()?;
        let capacity = usize::from(description.queues) * usize::from(description.depth);
        let lane = Arc::new(Lane::start(export, capacity, queue::Job::run)?);
        let (report, reports) = mpsc::sync_channel(description.queues.into());
        for number in 0..description.queues {
            let (queues, lane, report, port) = (
                queues.clone(),
                lane.clone(),
                report.clone(),
                export.port(super::Pace::Fast)?,
            );
            let rests = !export.store.frames().has_reserve();
            let activity = export.activity.clone();
            export.spawn("ublk-queue", move || {
                let queue = Queue::open(queues, number, &description);
                match queue.and_then(|queue| queue::Worker::new(queue, &activity)) {
                    Ok(worker) => {
                        let _ = report.send(Ok(()));
                        worker.serve(port, &lane, &activity, rests)
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
        }
        reports
            .iter()
            .take(description.queues.into())
            .collect::<io::Result<()>>()
            .context("cannot open a ublk queue")?;
        settle();
        control
            .send(
                if resuming {
                    Command::EndRecovery
                } else {
                    Command::Start
                },
                device.id,
            )
            .context("cannot start the ublk device")?;
        Ok(Self {
            queues: description.queues.into(),
            _control: Box::new(control),
        })
    }

    pub fn threads(&self) -> usize {
        self.queues
    }
}

/// Before Linux 6.15, beginning a recovery crashes the kernel if the last one left some queues
/// without a thread. So threads that end at once claim them first; a claimed queue refuses.
fn complete_recovery(device: Device, description: Description) -> anyhow::Result<()> {
    let queues = device.open_queues()?;
    for number in 0..description.queues {
        let queues = queues.clone();
        let claim = process::start_thread("ublk-claim", move || {
            claim_queue(&queues, number, &description)
        })?;
        claim.join().map_err(|_| anyhow!("a thread panicked"))??;
    }
    Ok(())
}
