//! The worker's main thread, which answers the control socket and replaces a dead keeper.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use denseram_block::Server;
use denseram_linux::process::{self, Spawner, has_ended};
use denseram_linux::{Unpoisoned, log};
use denseram_store::{Algorithm, Job};
use denseram_swap::probe::Ring;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, geteuid, getpid, pidfd_open};

use super::report;
use super::state::{KEEPER_RETRY, WorkerState};
use crate::daemon::protocol::{self, ControlReply, ControlRequest, MAX_REQUEST, UNBOUNDED};
use crate::daemon::shared_state::StateField;
use crate::daemon::startup::{self, KeeperRole};

/// How long a client may take to send its request, and again to read the reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after a call has failed for lack of descriptors or memory. The event is still pending, so
/// without a pause the loop would spin.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The standby gets this many pauses (10 s in all) to take over. Counting pauses, and not time, keeps a
/// suspend from using up the wait.
const TAKEOVER_PAUSES: u32 = 1000;
const TAKEOVER_PAUSE: Duration = Duration::from_millis(10);
const NO_BACKING: &str = "the device has no backing store; create it with --backing PATH";

/// Everything that the main thread needs. It is created before the first request.
pub struct ControlServer {
    listener: UnixListener,
    /// A descriptor that is closed when the process has run out of them, so that a client can still
    /// connect.
    spare_fd: Option<OwnedFd>,
    own_pidfd: OwnedFd,
    own_program: File,
    spawner: Spawner,
    marks: Option<Ring>,
    /// A pressure stall (PSI) trigger, which signals when programs start to wait for memory.
    shortage: Option<File>,
}

/// A worker that has started, and is serving requests.
pub struct Worker {
    control_server: ControlServer,
    device: Arc<WorkerState>,
    server: Box<dyn Server>,
}

impl ControlServer {
    pub(super) fn new(device: &WorkerState) -> anyhow::Result<Self> {
        let fds = &device.record.fds;
        // Swap needs no trigger, because its writes reveal a memory shortage. Other devices also rely on
        // their writes if the kernel lacks this file.
        let shortage = File::options()
            .read(true)
            .write(true)
            .open("/proc/pressure/memory")
            .ok()
            .filter(|_| !device.role.serves_reclaim());
        Ok(Self {
            listener: process::inherited(fds.control)?
                .try_clone_to_owned()?
                .into(),
            spare_fd: device.keeper().try_clone().ok(),
            own_pidfd: pidfd_open(getpid(), PidfdFlags::empty())?,
            own_program: File::open("/proc/self/exe")?,
            spawner: Spawner::new()?,
            marks: fds
                .probe
                .map(|[_, ring]| Ring::map(process::inherited(ring)?))
                .transpose()?,
            shortage: shortage.filter(|mut file| file.write_all(b"some 20000 2000000\0").is_ok()),
        })
    }

    pub(super) fn open(self, device: Arc<WorkerState>, server: Box<dyn Server>) -> Worker {
        Worker {
            control_server: self,
            device,
            server,
        }
    }

    fn accept(&mut self) -> Option<UnixStream> {
        let mut accepted = self.listener.accept();
        if accepted
            .as_ref()
            .is_err_and(|error| Errno::from_io_error(error) == Some(Errno::MFILE))
        {
            self.spare_fd = None;
            accepted = self.listener.accept();
        }
        if accepted
            .as_ref()
            .is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
        {
            std::thread::sleep(RETRY_PAUSE);
        }
        accepted.ok().map(|(client, _)| client)
    }

    fn start_keeper(
        &mut self,
        device: &WorkerState,
        program: Option<BorrowedFd>,
        role: fn(i32) -> KeeperRole,
    ) -> anyhow::Result<Pid> {
        let program = program.unwrap_or(self.own_program.as_fd());
        startup::start_keeper(
            &mut self.spawner,
            program,
            &device.record,
            role(self.own_pidfd.as_raw_fd()),
            rustix::stdio::stderr(),
        )
    }
}

impl Worker {
    /// Runs the main thread's loop. It exits the process once an upgrade has handed the device over.
    pub fn run(mut self) -> ! {
        loop {
            if self.control_server.spare_fd.is_none() {
                self.control_server.spare_fd = self.control_server.own_pidfd.try_clone().ok();
            }
            let (control_server, keeper) = (&self.control_server, self.device.keeper());
            let (control, keeper) = (
                (control_server.listener.as_fd(), PollFlags::IN),
                (keeper.as_fd(), PollFlags::IN),
            );
            let marks = control_server
                .marks
                .as_ref()
                .map_or(keeper, |ring| (ring.fd, PollFlags::IN));
            let shortage = control_server
                .shortage
                .as_ref()
                .map_or(keeper, |file| (file.as_fd(), PollFlags::PRI));
            let mut watched = [control, keeper, marks, shortage]
                .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
            if poll(&mut watched, None).is_err_and(|errno| errno != Errno::INTR) {
                std::thread::sleep(RETRY_PAUSE);
            }
            let [asked, orphaned, marked, short] =
                watched.map(|watched| !watched.revents().is_empty());
            if marked || short {
                control_server.marks.iter().for_each(Ring::drain);
                self.device.store.signals().maintenance.wake();
            }
            if orphaned {
                self.replace_keeper();
            }
            if asked
                && let Some(client) = self.control_server.accept()
                && self.answer(&client)
            {
                if let Ok(mailbox) = process::inherited(self.device.record.fds.mailbox[0]) {
                    self.server.hand_over(mailbox);
                }
                // Exit at once. Returning would unmap memory that the queue threads are still using.
                process::exit(0);
            }
        }
    }

    /// Handles the keeper's death. Normally the standby takes over. A new keeper is started only if it does
    /// not.
    fn replace_keeper(&mut self) {
        if let Some(keeper) = self.promoted_standby() {
            *self.device.keeper.lock().unpoisoned() = Arc::new(keeper);
            return;
        }
        let started = self
            .control_server
            .start_keeper(&self.device, None, KeeperRole::Replace);
        let name = &self.device.record.name;
        match started.and_then(|pid| Ok((pid, pidfd_open(pid, PidfdFlags::empty())?))) {
            Ok((pid, keeper)) => {
                *self.device.keeper.lock().unpoisoned() = Arc::new(keeper);
                self.device.monitor.outlived_keeper.store(true, Relaxed);
                log(name, format_args!("keeper {pid} has taken over"));
            }
            Err(error) => {
                log(name, format_args!("cannot start a keeper: {error:#}"));
                std::thread::sleep(KEEPER_RETRY);
            }
        }
    }

    /// Waits for the standby to take over, and returns the new keeper's pidfd. `None` if there is no
    /// standby, or it is too slow. A slow standby is killed, so that it cannot later become a second
    /// keeper.
    fn promoted_standby(&self) -> Option<OwnedFd> {
        let live = |field| process::watch(self.device.state.get(field)).filter(|it| !has_ended(it));
        let standby = live(StateField::StandbyPid);
        for _ in 0..TAKEOVER_PAUSES {
            let keeper = live(StateField::KeeperPid);
            if keeper.is_some() || process::is_readable(standby.as_ref()?, Some(TAKEOVER_PAUSE)) {
                return keeper;
            }
        }
        standby.inspect(process::kill_and_wait);
        None
    }

    /// Answers one client. True if the request was an upgrade that succeeded, so that this worker must
    /// exit.
    fn answer(&mut self, client: &UnixStream) -> bool {
        let mut succeeded = false;
        let reply = socket_peercred(client)
            .map_err(anyhow::Error::from)
            .and_then(|peer| {
                ensure!(
                    peer.uid.is_root() || peer.uid == geteuid(),
                    "only its owner and root may control a device"
                );
                let request = protocol::receive(
                    WithDeadline(client, Instant::now() + CLIENT_TIMEOUT),
                    MAX_REQUEST,
                );
                let request = request.context(
                    "the device does not understand this request; `denseram upgrade` may help",
                )?;
                let reply = self.execute(&request, peer.pid)?;
                succeeded = request == ControlRequest::Upgrade;
                Ok(reply)
            });
        let _ = client.set_write_timeout(Some(CLIENT_TIMEOUT));
        let _ = protocol::send(
            client,
            &reply.unwrap_or_else(|error| ControlReply::Failed(format!("{error:#}"))),
        );
        succeeded
    }

    fn execute(&mut self, request: &ControlRequest, peer: Pid) -> anyhow::Result<ControlReply> {
        let device = &*self.device;
        let submitted = |reply| {
            device.helper.wake();
            device.store.signals().maintenance.wake();
            reply
        };
        Ok(match *request {
            ControlRequest::Status => {
                ControlReply::Status(Box::new(report::status(device, &*self.server)))
            }
            ControlRequest::Set {
                limit,
                ref limit_formula,
                ref algorithm,
                write_budget,
            } => set(
                device,
                limit,
                limit_formula.as_deref(),
                algorithm.as_deref(),
                write_budget,
            )
            .map(|()| ControlReply::Done)?,
            ControlRequest::UpdateFreeSpace => {
                device.monitor.update();
                device.role.update_free_space();
                ControlReply::Done
            }
            ControlRequest::Compact => submitted(device.jobs.submit(Job::Compact)),
            ControlRequest::Check => submitted(device.jobs.submit_check()),
            ControlRequest::WriteBack { .. } if !device.store.has_flash() => bail!(NO_BACKING),
            ControlRequest::WriteBack { idle_seconds } => submitted(
                device
                    .jobs
                    .submit(Job::WriteBack(Duration::from_secs(idle_seconds))),
            ),
            ControlRequest::Progress { ticket } => device.jobs.progress(ticket),
            ControlRequest::Upgrade => {
                let program = File::open(format!("/proc/{peer}/exe"))
                    .context("cannot open the new program")?;
                let successor = self.control_server.start_keeper(
                    device,
                    Some(program.as_fd()),
                    KeeperRole::Succeed,
                );
                let successor = successor
                    .context("the upgrade is refused, and the old release keeps running")?;
                device
                    .state
                    .set(StateField::KeeperPid, successor.as_raw_pid() as u64);
                ControlReply::Done
            }
        })
    }
}

/// Applies all the requested changes, or none of them if one is invalid.
fn set(
    device: &WorkerState,
    limit: Option<u64>,
    formula: Option<&str>,
    algorithm: Option<&str>,
    write_budget: Option<u64>,
) -> anyhow::Result<()> {
    let bound = |bytes| Some(bytes).filter(|&bytes| bytes != UNBOUNDED);
    let (store, limit) = (&device.store, limit.map(bound));
    let algorithm: Option<Algorithm> = algorithm
        .map(str::parse)
        .transpose()
        .map_err(anyhow::Error::msg)?;
    ensure!(write_budget.is_none() || store.has_flash(), NO_BACKING);
    if let Some(Some(limit)) = limit {
        check_limit(device, limit)?;
    }
    if let Some(limit) = limit {
        device.monitor.limit.set(limit, formula);
        device.monitor.update();
        device.role.update_free_space();
    }
    algorithm.inspect(|&algorithm| store.set_algorithm(algorithm));
    write_budget.inspect(|&budget| store.set_write_budget(bound(budget)));
    Ok(())
}

/// Fails if `limit` is too small for the device to work. Without a backing store, it also fails if the present
/// data would not fit.
fn check_limit(device: &WorkerState, limit: u64) -> anyhow::Result<()> {
    device.plan.check_limit(Some(limit))?;
    let frames = device.store.frames();
    let needed = device.monitor.memory_bytes() - frames.resident_bytes() + frames.used_bytes();
    ensure!(
        limit >= needed || device.store.has_flash(),
        "the device holds {} of RAM, which is more than that limit; run `denseram compact`, or delete some data, first",
        denseram_size::format(needed)
    );
    Ok(())
}

/// A stream whose reads all share one deadline.
struct WithDeadline<'a>(&'a UnixStream, Instant);

impl std::io::Read for WithDeadline<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let left = self.1.saturating_duration_since(Instant::now());
        self.0
            .set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        self.0.read(buffer)
    }
}
