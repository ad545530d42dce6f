//! A block device through the kernel's NBD driver, for kernels without ublk.
//!
//! The keeper holds our end of the socket, so the driver never sees a worker die. A
//! [journal](crate::sys::journal) in shared memory lets each worker go on at the byte where the last
//! one stopped. Only when the driver gives the [`socket`] up is a request sent twice.
//!
//! Its weakness: the kernel allocates a buffer for each reply. That works without free memory only
//! because a real-time thread may go below the min watermark.

mod driver;
mod server;
mod socket;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, ensure};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::param::page_size;
use serde::{Deserialize, Serialize};

use self::driver::Driver;
use super::frontend::Frontend;
use super::{Created, Footprint, Reconnection, Route, Server, Startup, Teardown, Wanted};
use crate::size::{KIB, MIB};
use crate::sys::block::Queue;
use crate::sys::memory::SharedMemory;
use crate::sys::process::is_hung_up;
use crate::sys::watermarks::{self, Margin};
use crate::sys::{journal, machine, programs, retry_briefly};

/// The version of the journal's layout.
const JOURNAL_FORMAT: u32 = 1;
/// The kernel takes no queue that is shallower than the first.
const DEPTHS: (u64, u64) = (4, 32);
/// A disk's buffers take at most this fraction of RAM, and any device's this fraction of its limit.
const BUFFERS_OF_RAM: u64 = 512;
const BUFFERS_OF_LIMIT: u64 = 16;
/// What real-time threads must be able to take on swap. Refills use half. The rest is for a refill's
/// last batch, for messages, and for the pages that each processor takes ahead for its own list.
const MARGIN: u64 = MIB;
const MARGIN_PER_PROCESSOR: u64 = 512 * KIB;
/// Swap-outs in the socket take the kernel's last free pages. They get this fraction of those that
/// a real-time thread may have, so that some are left for the replies.
const IN_FLIGHT_OF_MARGIN: u64 = 16;
/// How often the driver looks at a request in flight. It sends one of an earlier socket again, and
/// only logs any other.
const TIMEOUT_MS: u32 = 5000;
/// What one slab holds of objects as large as a page.
const PIECES_IN_FLIGHT: usize = 8;

/// Fails, with the cause and the remedy, unless the driver is there.
pub fn check() -> anyhow::Result<()> {
    // Asking for the family would load it.
    ensure!(fs::exists(driver::IN_SYSFS)?, driver::MISSING);
    Driver::open().map(drop)
}

/// Bounds the replies that wait in `socket`, and returns the most of one to send at once.
///
/// With CMA, programs can take the kernel's own pages down to where a real-time thread gets none. A
/// message of a page or more needs a new page each time. A shorter one comes from a slab cache, which
/// keeps some of what is freed, so a few at a time need none.
fn keep_replies_in_slabs(socket: BorrowedFd) -> io::Result<usize> {
    // The kernel doubles this.
    set_socket_send_buffer_size(socket, PIECES_IN_FLIGHT * page_size() / 2)?;
    // The rest of the page is for the kernel's part of the buffer.
    Ok(page_size() / 4 * 3)
}

/// How a device's queue is sized.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Geometry {
    depth: usize,
    request_bytes: usize,
}

impl Geometry {
    fn new(wanted: Wanted) -> Self {
        let (longest, bytes) = match wanted.is_swap {
            true => (
                32 << 10,
                watermarks::real_time_margin() / IN_FLIGHT_OF_MARGIN,
            ),
            false => (128 << 10, crate::size::total_ram() / BUFFERS_OF_RAM),
        };
        let affordable = wanted.limit.unwrap_or(u64::MAX) / BUFFERS_OF_LIMIT;
        let request_bytes = (1 << (affordable / DEPTHS.0).max(1).ilog2())
            .min(longest)
            .max(page_size() as u64);
        Self {
            depth: (bytes.min(affordable) / request_bytes).clamp(DEPTHS.0, DEPTHS.1) as usize,
            request_bytes: request_bytes as usize,
        }
    }

    /// One more than the depth, for the thread that waits for the next request.
    fn entries(self) -> usize {
        self.depth + 1
    }
}

/// A device that the driver has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    index: u32,
    /// Tells this device from a later one with the same index.
    connection: u64,
    geometry: Geometry,
    /// The System V id of the journal.
    journal: i32,
    journal_format: u32,
}

/// Adds a device. Its requests wait until the first server starts. For swap, `secure_margin` must
/// see to it that so many free bytes go to real-time threads only.
pub fn create(
    wanted: Wanted,
    secure_margin: impl Fn(Margin) -> anyhow::Result<()>,
) -> anyhow::Result<Created> {
    programs::load_module("nbd", driver::IN_SYSFS);
    check()?;
    ensure!(
        machine::has_devtmpfs()?,
        "/dev will not show a new NBD device; in a container, share the host's /dev"
    );
    check_real_time(wanted)?;
    if wanted.is_swap {
        secure_margin(margin()).context("swap on an NBD device could deadlock")?;
    }
    let geometry = Geometry::new(wanted);
    let journal = make_journal(geometry, wanted)?;
    let (fd, index) = socket::connect(|theirs| Driver::open()?.connect(theirs, wanted))?;
    let device = Device {
        index,
        connection: driver::connection(index)?.context("the new NBD device is gone")?,
        geometry,
        journal: journal.id(),
        journal_format: JOURNAL_FORMAT,
    };
    Ok(device.served_through(fd, journal))
}

fn check_real_time(wanted: Wanted) -> anyhow::Result<()> {
    ensure!(
        !wanted.is_swap || wanted.has_real_time,
        "swap on an NBD device would deadlock without real-time scheduling, which is refused; grant \
         CAP_SYS_NICE, or on a kernel with CONFIG_RT_GROUP_SCHED boot with cgroup_disable=cpu"
    );
    Ok(())
}

fn margin() -> Margin {
    Margin {
        fixed: MARGIN,
        for_processors: MARGIN_PER_PROCESSOR * machine::processors() as u64,
    }
}

fn make_journal(geometry: Geometry, wanted: Wanted) -> anyhow::Result<SharedMemory> {
    let journal = journal::create(geometry.entries()).context("cannot make the journal")?;
    if let (Err(error), true) = (journal.pin(), wanted.is_swap) {
        return Err(error).context("cannot lock the journal in RAM; swap needs CAP_IPC_LOCK");
    }
    Ok(journal)
}

impl Device {
    fn served_through(self, socket: OwnedFd, journal: SharedMemory) -> Created {
        Created {
            fd: socket,
            address: format!("/dev/nbd{}", self.index),
            route: Route::NbdDevice(self),
            publishing: None,
            journal: Some(journal),
            warning: None,
        }
    }

    /// Whether the driver is known to have ended it.
    fn is_gone(&self) -> bool {
        driver::connection(self.index).is_ok_and(|now| now != Some(self.connection))
    }

    fn entries(&self, journal: Option<&Arc<SharedMemory>>) -> anyhow::Result<Vec<journal::Entry>> {
        ensure!(
            self.journal_format == JOURNAL_FORMAT,
            "the journal has format {}, and this denseram reads only format {JOURNAL_FORMAT}",
            self.journal_format
        );
        let journal = journal.context("the keeper holds no journal")?;
        #[allow(unsafe_code)]
        // SAFETY: a worker starts one server, and only once the last worker has ended. A keeper
        // reconnects between the two, and keeps no entry.
        Ok(unsafe { journal::Entry::all_of(journal) })
    }
}

impl Frontend for Device {
    fn name(&self) -> &'static str {
        "nbd-device"
    }

    fn footprint(&self, _: Wanted) -> Footprint {
        let bytes = journal::resident_bytes(self.geometry.entries(), self.geometry.request_bytes);
        Footprint {
            threads: 1,
            buffer_bytes: bytes as u64,
        }
    }

    fn journal(&self) -> Option<i32> {
        Some(self.journal)
    }

    fn replies_allocate(&self) -> bool {
        true
    }

    fn may_lose_fd(&self) -> bool {
        true
    }

    fn swap_margin(&self) -> Option<Margin> {
        Some(margin())
    }

    /// The socket and the journal have ended with the processes. The keeper gets a socket that has
    /// hung up, and so [reconnects](Self::reconnect).
    fn reopen(&self, wanted: Wanted) -> anyhow::Result<Option<Created>> {
        if self.is_gone() {
            return Ok(None);
        }
        check_real_time(wanted)?;
        let geometry = Geometry::new(wanted);
        let (journal, (hung_up, _)) = (make_journal(geometry, wanted)?, UnixStream::pair()?);
        let device = Self {
            geometry,
            journal: journal.id(),
            journal_format: JOURNAL_FORMAT,
            ..*self
        };
        Ok(Some(device.served_through(hung_up.into(), journal)))
    }

    fn reconnect(&self, reconnection: Reconnection) -> anyhow::Result<Option<OwnedFd>> {
        if !is_hung_up(reconnection.fd) {
            return Ok(None);
        }
        socket::let_receiver_end();
        if self.is_gone() {
            return Ok(None);
        }
        // The driver sends all of these again, and none may be executed after that.
        for mut entry in self.entries(reconnection.journal)? {
            entry.free();
        }
        let give = |theirs: BorrowedFd<'_>| {
            Driver::open()?.reconnect(self.index, reconnection.name, theirs)
        };
        socket::connect(give).map(|(ours, ())| Some(ours))
    }

    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>> {
        let entries = self.entries(startup.journal)?;
        let (socket, usual) = (startup.fd, self.geometry.request_bytes);
        let piece = match startup.lacks_reply_pages {
            true => keep_replies_in_slabs(socket.as_fd())?,
            false => usize::MAX,
        };
        let is_gone = is_hung_up(socket.as_fd()) && self.is_gone();
        let when_lost = move || {
            if !is_gone {
                (startup.restart)();
            }
        };
        server::start(
            &startup.export,
            socket,
            entries,
            usual,
            piece,
            startup.before_serving,
            when_lost,
        )?;
        Ok(Box::new(server::Server))
    }

    fn publish(&self, _: Wanted, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
        let queue = Queue::of(format!("nbd{}", self.index));
        queue
            .set_scheduler("none", self.geometry.depth)
            .and_then(|()| queue.set("max_sectors_kb", self.geometry.request_bytes >> 10))
            .and_then(|()| queue.set("io_timeout", TIMEOUT_MS))
            .context("cannot tune the NBD device's queue")?;
        Ok(None)
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        let connection = driver::connection(self.index).with_context(|| teardown.doubt())?;
        if connection == Some(self.connection) {
            let driver = Driver::open().with_context(|| teardown.doubt())?;
            let disconnect = || {
                driver
                    .disconnect(self.index)
                    .context("cannot disconnect the NBD device")
            };
            if teardown.has_data {
                let _udev_lock = teardown.release_unless_open()?;
                disconnect()?;
            } else {
                // Without a server, unmounting would wait for ever.
                disconnect()?;
                (teardown.release)()?;
            }
            // The driver deletes it in the background, once udev has let go.
            let _ = retry_briefly(|| {
                (!driver::facts(self.index).exists())
                    .then_some(())
                    .ok_or(())
            });
        }
        (teardown.end_processes)()
    }
}
