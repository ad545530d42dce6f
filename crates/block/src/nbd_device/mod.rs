//! A block device through the kernel's NBD driver, for kernels without ublk.
//!
//! The driver gets one end of a socket pair. The keeper holds our end, so the driver never notices that a
//! worker has died. A [journal](denseram_linux::journal) in shared memory lets each new worker continue at the
//! exact byte where the last one stopped. The driver sends a request twice only after it has abandoned the
//! [`socket`].
//!
//! Unlike ublk, a socket makes the kernel allocate a buffer for each message. Swap must reply when there is
//! no free memory, and a reply that waited for reclaim would deadlock, because reclaim is waiting for the
//! reply. So swap on this route has these defences:
//!
//! - The serving threads must run in real time, since only such a thread gets pages below the min watermark.
//! - `vm.min_free_kbytes` is raised until those pages suffice (see [`MARGIN`]), and swap-outs in the socket
//!   may take only a small share of them.
//! - Replies are sent in small pieces ([`keep_replies_in_slabs`]), and the worker holds spare pages that it frees
//!   for a stuck reply.
//! - If a reply still gets no memory, the worker has a program killed. Otherwise nothing could ever be freed.

mod compressors;
mod driver;
pub(crate) mod geometry;
mod server;
mod socket;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, ensure};
use denseram_linux::block::SysfsQueue;
use denseram_linux::memory::SharedMemory;
use denseram_linux::process::is_hung_up;
use denseram_linux::zones::RealTimeMargin;
use denseram_linux::{journal, machine, mounts, programs, retry_briefly};
use denseram_size::{KIB, MIB};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::param::page_size;

use self::driver::Driver;
use self::geometry::NbdGeometry;
use crate::footprint::RouteFootprint;
use crate::frontend::{CreatedRoute, Frontend, Reconnection, Server, Startup, Teardown};
use crate::parameters::RouteParameters;
use crate::route::{NbdDevice, Route};

/// The version of the journal's layout.
const JOURNAL_FORMAT: u32 = 1;
/// For swap: the bytes below the min watermark that real-time threads must be able to allocate, in addition
/// to [`MARGIN_PER_PROCESSOR`]. `vm.min_free_kbytes` is raised to provide them. With less, no pages would be
/// left for replies.
///
/// Refilling the store's reserve uses at most half of the total. The other half is for a refill's last batch,
/// for messages in the socket, and for the pages on the per-CPU free lists.
const MARGIN: u64 = MIB;
/// The least bytes to add to [`MARGIN`] for each CPU, which moves free pages to its own list in batches.
const MARGIN_PER_PROCESSOR: u64 = 512 * KIB;
/// How often, in milliseconds, the driver checks a request in flight. It resends a request that went to an
/// earlier socket. Any other late request is only logged.
const TIMEOUT_MS: u32 = 5000;
/// On swap, the most pieces of replies in the socket at once. One kernel slab holds this many page-sized objects.
const PIECES_IN_FLIGHT: usize = 8;

/// Checks that the NBD driver is loaded. An error names the cause and the fix.
pub fn check() -> anyhow::Result<()> {
    // Check sysfs first, because asking for the netlink family would load the module.
    ensure!(fs::exists(driver::IN_SYSFS)?, driver::MISSING);
    Driver::open().map(drop)
}

/// Limits the replies that can wait in `socket`, and returns the most bytes of a reply to send at once.
///
/// A message of a page or more needs a new page each time. A shorter message comes from a slab cache, which keeps
/// some freed objects, so a few short messages at a time need no new page. Swap needs that in two cases, in which
/// even a real-time thread gets no page:
///
/// - The kernel cannot use CMA (memory set aside for contiguous allocations) for socket buffers, but counts free
///   CMA when programs allocate. So programs can use up the other memory.
/// - A `swapoff` that runs out of memory takes the kernel's last pages, and then waits for its next read. The OOM
///   killer chooses no other victim until that `swapoff` has ended.
fn keep_replies_in_slabs(socket: BorrowedFd) -> io::Result<usize> {
    // The kernel doubles the size that we set.
    set_socket_send_buffer_size(socket, PIECES_IN_FLIGHT * page_size() / 2)?;
    // Leave a quarter of the page for the kernel's own data in the buffer.
    Ok(page_size() / 4 * 3)
}

/// Adds a device. Its requests wait until the first server starts. For swap, `secure_margin` must make the
/// kernel keep the given amount of free memory for real-time threads.
pub fn create(
    wanted: RouteParameters,
    secure_margin: impl Fn(RealTimeMargin) -> anyhow::Result<()>,
) -> anyhow::Result<CreatedRoute> {
    programs::load_module("nbd", driver::IN_SYSFS);
    check()?;
    ensure!(
        mounts::has_devtmpfs()?,
        "/dev will not show a new NBD device; in a container, share the host's /dev"
    );
    check_real_time(wanted)?;
    if wanted.is_swap {
        secure_margin(margin()).context("swap on an NBD device could deadlock")?;
    }
    let geometry = NbdGeometry::on_this_machine(wanted);
    let journal = make_journal(geometry, wanted)?;
    let (fd, index) = socket::connect(|theirs| Driver::open()?.connect(theirs, wanted))?;
    let device = NbdDevice {
        index,
        connection: driver::connection(index)?.context("the new NBD device is gone")?,
        geometry,
        journal: journal.id(),
        journal_format: JOURNAL_FORMAT,
    };
    Ok(device.served_through(fd, journal))
}

/// Refuses swap without real-time scheduling. Only a real-time thread gets pages below the min watermark. An
/// ordinary thread's reply would wait for reclaim, which is waiting for that reply.
fn check_real_time(wanted: RouteParameters) -> anyhow::Result<()> {
    ensure!(
        !wanted.is_swap || wanted.has_real_time,
        "swap on an NBD device would deadlock without real-time scheduling, which is refused; grant \
         CAP_SYS_NICE, or on a kernel with CONFIG_RT_GROUP_SCHED boot with cgroup_disable=cpu"
    );
    Ok(())
}

fn margin() -> RealTimeMargin {
    RealTimeMargin {
        fixed: MARGIN,
        for_processors: MARGIN_PER_PROCESSOR * machine::processors() as u64,
    }
}

fn make_journal(geometry: NbdGeometry, wanted: RouteParameters) -> anyhow::Result<SharedMemory> {
    let journal = journal::create(geometry.entries()).context("cannot make the journal")?;
    if let (Err(error), true) = (journal.pin(), wanted.is_swap) {
        return Err(error).context("cannot lock the journal in RAM; swap needs CAP_IPC_LOCK");
    }
    Ok(journal)
}

impl NbdDevice {
    fn served_through(self, socket: OwnedFd, journal: SharedMemory) -> CreatedRoute {
        CreatedRoute {
            fd: socket,
            address: format!("/dev/nbd{}", self.index),
            route: Route::NbdDevice(self),
            publishing: None,
            journal: Some(journal),
            warning: None,
        }
    }

    /// True if the driver is known to have ended this device. False if that cannot be checked.
    fn is_gone(&self) -> bool {
        driver::connection(self.index).is_ok_and(|now| now != Some(self.connection))
    }

    fn entries(
        &self,
        journal: Option<&Arc<SharedMemory>>,
    ) -> anyhow::Result<Vec<journal::NbdJournalEntry>> {
        ensure!(
            self.journal_format == JOURNAL_FORMAT,
            "the journal has format {}, and this denseram reads only format {JOURNAL_FORMAT}",
            self.journal_format
        );
        let journal = journal.context("the keeper holds no journal")?;
        #[allow(unsafe_code)]
        // SAFETY: nothing else touches the journal. A worker starts only one server, and only after the
        // previous worker has ended. The keeper calls this only between two workers, and keeps no entry.
        Ok(unsafe { journal::NbdJournalEntry::all_of(journal) })
    }
}

impl Frontend for NbdDevice {
    fn name(&self) -> &'static str {
        "nbd-device"
    }

    fn footprint(&self, _: RouteParameters) -> RouteFootprint {
        let bytes = journal::resident_bytes(self.geometry.entries(), self.geometry.request_bytes);
        RouteFootprint {
            threads: self.geometry.threads as u64,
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

    fn swap_margin(&self) -> Option<RealTimeMargin> {
        Some(margin())
    }

    /// The old socket and journal ended with the processes. So the new keeper gets a new journal and a socket
    /// that has already hung up, which makes it [reconnect](Self::reconnect).
    fn reopen(&self, wanted: RouteParameters) -> anyhow::Result<Option<CreatedRoute>> {
        if self.is_gone() {
            return Ok(None);
        }
        check_real_time(wanted)?;
        let geometry = NbdGeometry::on_this_machine(wanted);
        let (journal, (hung_up, _)) = (make_journal(geometry, wanted)?, UnixStream::pair()?);
        let device = Self {
            geometry,
            journal: journal.id(),
            journal_format: JOURNAL_FORMAT,
            ..*self
        };
        Ok(Some(device.served_through(hung_up.into(), journal)))
    }

    /// If the driver has abandoned the socket, empties the journal and gives the driver a new socket.
    fn reconnect(&self, reconnection: Reconnection) -> anyhow::Result<Option<OwnedFd>> {
        if !is_hung_up(reconnection.fd) {
            return Ok(None);
        }
        socket::let_receiver_end();
        if self.is_gone() {
            return Ok(None);
        }
        // The driver will resend these requests on the new socket. The old copies must never be executed: an
        // old write could land after a newer one.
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
        let socket = startup.fd;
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
            self.geometry,
            piece,
            startup.before_serving,
            when_lost,
        )?;
        Ok(Box::new(server::NbdDeviceServer(self.geometry)))
    }

    fn publish(&self, _: RouteParameters, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
        let queue = SysfsQueue::of(format!("nbd{}", self.index));
        queue
            .set_scheduler("none", self.geometry.depth)
            .and_then(|()| queue.set("max_sectors_kb", self.geometry.request_bytes >> 10))
            .and_then(|()| queue.set("io_timeout", TIMEOUT_MS))
            .context("cannot tune the NBD device's queue")?;
        Ok(None)
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        let connection =
            driver::connection(self.index).with_context(|| teardown.usage_unknown())?;
        if connection == Some(self.connection) {
            let driver = Driver::open().with_context(|| teardown.usage_unknown())?;
            let disconnect = || {
                driver
                    .disconnect(self.index)
                    .context("cannot disconnect the NBD device")
            };
            if teardown.has_data {
                let _udev_lock = teardown.release_unless_open()?;
                disconnect()?;
            } else {
                // Disconnect first: without a server, unmounting would wait for ever.
                disconnect()?;
                (teardown.release)()?;
            }
            // The driver deletes the device in the background, once udev has closed it.
            let _ = retry_briefly(|| {
                (!driver::sysfs_directory(self.index).exists())
                    .then_some(())
                    .ok_or(())
            });
        }
        (teardown.end_processes)()
    }
}
