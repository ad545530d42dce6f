//! The keeper: holds the region and the descriptors, and forks a new worker whenever one ends.
//!
//! On a swap device that has to work when the machine has no memory and no swap. So the keeper is
//! locked in RAM, forks rather than execs, touches no file, holds the worker's scratch memory, and
//! lets go of ballast for the rest that a new worker needs. It never opens the ublk queues, since
//! they must close with the worker.

mod fork;
mod supply;

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use self::supply::Supply;
use super::ballast::{Ballast, GROWTH_SIGNAL};
use super::boost::Boost;
use super::commands::Commands;
use super::memory_plan::MemoryPlan;
use super::record::{Record, SHUTDOWN_SIGNAL};
use super::shared_state::{Field, SharedState};
use super::startup::{READY, UPGRADE_TIMEOUT};
use super::{log, worker};
use crate::store::SharedRegion;
use crate::sys::machine::ProcFile;
use crate::sys::memory::SharedMemory;
use crate::sys::process::{self, is_hung_up, is_readable};
use crate::sys::{cgroup, memory};

/// The first tries come at once, before others can take the memory that a dead worker leaves.
const PROMPT_TRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A new release's keeper has this much longer to give up by itself, and again to end once killed.
const GRACE: Duration = Duration::from_secs(2);

/// A keeper's whole life.
pub fn run(record: &str, role: &[&str]) -> anyhow::Result<()> {
    let record = Record::parse(record)?;
    let state = SharedState(SharedRegion::attach(record.region)?);
    let journal = record.route.frontend().journal().map(SharedMemory::attach);
    let journal = journal
        .transpose()
        .context("cannot attach the journal")?
        .map(Arc::new);
    let starter = role
        .get(1)
        .map(|fd| fd.parse())
        .transpose()?
        .filter(|&fd| fd >= 0);
    process::adopt_inherited(record.fds.all.iter().copied().chain(starter).collect())?;
    let starter = || process::inherited(starter.unwrap_or(-1))?.try_clone_to_owned();
    std::env::set_current_dir("/")?;
    process::ignore_signals(&[
        libc::SIGINT,
        libc::SIGTERM,
        libc::SIGHUP,
        libc::SIGCHLD,
        SHUTDOWN_SIGNAL,
    ]);
    memory::fix_heap_size(0);
    // Killing a device's processes frees nothing. Only swap cannot do without this protection.
    let protected = process::set_oom_score(-1000).and(process::set_io_flusher(true));
    if record.is_swap() {
        protected
            .context("swap needs CAP_SYS_RESOURCE, to be safe from reclaim and the OOM killer")?;
        process::set_real_time(worker::SUPPORTING);
    }
    let mut keeper = Keeper::new(record, state, journal)?;
    if keeper.record.is_swap() {
        let sparse = keeper.journal.as_deref().into_iter();
        memory::lock_process(sparse.chain([keeper.state.0.segment()]))
            .context("cannot lock the keeper in RAM; swap needs CAP_IPC_LOCK")?;
    }
    let own_pid = getpid().as_raw_pid() as u64;
    let (worker, predecessor) = match role {
        ["first", ..] => {
            keeper.state.set(Field::KeeperPid, own_pid);
            (keeper.fork_worker(None)?, None)
        }
        ["replace", ..] => {
            keeper.state.set(Field::KeeperPid, own_pid);
            (starter()?, None)
        }
        ["succeed", ..] => {
            keeper.is_successor = true;
            (starter()?, keeper.watch(Field::KeeperPid))
        }
        _ => bail!("this denseram does not know the role {role:?}"),
    };
    keeper.grow_ballast(&worker);
    // If nobody hears this, the worker that started us has died, and it is for us to replace.
    let _ = rustix::io::write(rustix::stdio::stdout(), READY.as_bytes());
    rustix::stdio::dup2_stdout(rustix::stdio::stdin())?;
    keeper.keep(worker, predecessor, own_pid);
    Ok(())
}

struct Keeper {
    record: Record,
    state: SharedState,
    own_pidfd: OwnedFd,
    own_memory: [Option<ProcFile>; 2],
    ballast: Ballast,
    /// Swap only.
    boost: Option<Boost>,
    commands: Commands,
    /// Swap: the segment for a worker's buffers and codec contexts. The keeper never touches it.
    scratch: Option<Arc<SharedMemory>>,
    /// The route's, if it has one. The keeper never touches that either.
    journal: Option<Arc<SharedMemory>>,
    /// Workers follow the plan that the segment was sized by, even if settings have changed since.
    plan: MemoryPlan,
    /// Whether an upgrade has started it, and is not complete.
    is_successor: bool,
    /// Readable after SIGTERM, which ends an NBD export. A block device needs `remove`.
    terminated: Option<UnixStream>,
    /// Readable after [`SHUTDOWN_SIGNAL`].
    shutting_down: Option<UnixStream>,
    /// Readable after [`GROWTH_SIGNAL`].
    store_grew: Option<UnixStream>,
}

impl Keeper {
    fn new(
        record: Record,
        state: SharedState,
        journal: Option<Arc<SharedMemory>>,
    ) -> anyhow::Result<Self> {
        let catch = |wanted: bool, signal| -> std::io::Result<_> {
            if !wanted {
                return Ok(None);
            }
            let (reader, writer) = UnixStream::pair()?;
            signal_hook::low_level::pipe::register(signal, writer)?;
            Ok(Some(reader))
        };
        let (plan, ballast) = (record.plan(&state.0), Ballast::new());
        let scratch = || -> std::io::Result<_> {
            let segment = SharedMemory::create(plan.scratch as usize)?;
            segment.pin()?;
            ballast.populate(&segment).map(|()| Arc::new(segment))
        };
        Ok(Self {
            scratch: record
                .is_swap()
                .then(scratch)
                .transpose()
                .context("cannot make the scratch memory")?,
            store_grew: catch(record.is_swap(), GROWTH_SIGNAL)?,
            own_pidfd: pidfd_open(getpid(), PidfdFlags::empty())
                .context("denseram needs Linux 5.10 or later")?,
            own_memory: ["/proc/self/smaps_rollup", "/proc/self/status"]
                .map(|path| ProcFile::open(path).ok()),
            ballast,
            boost: record.is_swap().then(Boost::open).and_then(Result::ok),
            commands: Commands::new(&record)?,
            is_successor: false,
            journal,
            plan,
            terminated: catch(!record.route.frontend().is_block_device(), libc::SIGTERM)?,
            shutting_down: catch(record.ends_at_shutdown, SHUTDOWN_SIGNAL)?,
            record,
            state,
        })
    }

    fn keep(&mut self, mut worker: OwnedFd, mut predecessor: Option<OwnedFd>, own_pid: u64) {
        loop {
            if !self.wait_for_worker(&worker) {
                return self.end(&worker);
            }
            if self.state.get(Field::KeeperPid) != own_pid
                && (predecessor.is_some() || !self.stand_by())
            {
                return;
            }
            self.state.set(Field::KeeperPid, own_pid);
            let (began, mut tries) = (Instant::now(), 0);
            worker = loop {
                match self.fork_worker(predecessor.as_ref().map(|_| UPGRADE_TIMEOUT)) {
                    Ok(worker) => break worker,
                    Err(error) => log(
                        &self.record.name,
                        format_args!("cannot start a worker: {error:#}"),
                    ),
                }
                // An upgrade has failed, and the keeper before this one is standing by.
                if predecessor
                    .as_ref()
                    .is_some_and(|keeper| !is_readable(keeper, Some(Duration::ZERO)))
                {
                    return;
                }
                tries += 1;
                if tries >= PROMPT_TRIES {
                    std::thread::sleep(RETRY_PAUSE);
                }
            };
            if let Some(keeper) = predecessor.take() {
                let _ = pidfd_send_signal(&keeper, Signal::KILL);
                wait_for_end(&keeper);
            }
            // Until now the old release could have resumed, and must have found its own format.
            if std::mem::take(&mut self.is_successor) {
                self.state.0.raise_format();
            }
            log(
                &self.record.name,
                format_args!(
                    "worker {} has taken over after {} ms",
                    self.state.get(Field::WorkerPid),
                    began.elapsed().as_millis()
                ),
            );
            self.grow_ballast(&worker);
        }
    }

    /// Waits for the worker's end. False if this keeper is told to end first.
    fn wait_for_worker(&mut self, worker: &OwnedFd) -> bool {
        let mut front = self.losable_fd();
        loop {
            let timeout = self.commands.start_due(&self.record, &self.state);
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let signals = [&self.terminated, &self.shutting_down, &self.store_grew];
            let [terminated, shutting_down, store_grew] =
                signals.map(|pipe| pipe.as_ref().map_or(worker.as_fd(), AsFd::as_fd));
            let mounts = self.commands.mounts().unwrap_or(worker.as_fd());
            let mut watched = [
                (worker.as_fd(), PollFlags::IN),
                (terminated, PollFlags::IN),
                (shutting_down, PollFlags::IN),
                (store_grew, PollFlags::IN),
                (mounts, PollFlags::PRI),
                (front.unwrap_or(worker.as_fd()), PollFlags::HUP),
            ]
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
            if let Err(errno) = poll(&mut watched, timeout.as_ref()) {
                if errno != rustix::io::Errno::INTR {
                    std::thread::sleep(RETRY_PAUSE);
                }
                continue;
            }
            let [
                ended,
                terminated,
                shutting_down,
                store_grew,
                mounts_changed,
                hung_up,
            ] = watched.map(|fd| !fd.revents().is_empty());
            if mounts_changed {
                self.commands.note_mounts_changed();
            }
            if ended || terminated {
                return !(terminated && self.terminated.is_some());
            }
            // There may be no free page at all, and the worker needs some even to end.
            if hung_up && front.take().is_some() {
                self.supply(true)
                    .until(|pause| is_readable(worker, Some(pause)));
            }
            if shutting_down && self.shutting_down.take().is_some() {
                self.commands.start_removal(&self.record);
            }
            if let (true, Some(signals)) = (store_grew, &mut self.store_grew) {
                let _ = signals.read(&mut [0; 64]);
                self.grow_ballast(worker);
            }
        }
    }

    fn supply(&mut self, may_kill: bool) -> Supply<'_> {
        Supply::new(&self.record, &self.state, &mut self.ballast, may_kill)
    }

    fn losable_fd(&self) -> Option<BorrowedFd<'static>> {
        let may_lose = self.record.route.frontend().may_lose_fd();
        process::inherited(self.record.fds.front)
            .ok()
            .filter(|_| may_lose)
    }

    /// Waits while an upgrade's keeper tries its worker; if that starts, this process is killed.
    /// True if the device is left with neither.
    fn stand_by(&mut self) -> bool {
        let (began, patience) = (Instant::now(), UPGRADE_TIMEOUT + GRACE);
        // Opened now, since a dead worker's id may go to another process during the wait.
        let first = (
            self.state.get(Field::WorkerPid),
            self.watch(Field::WorkerPid),
        );
        if let Some(successor) = self.watch(Field::KeeperPid)
            && !is_readable(&successor, Some(patience))
        {
            // One that is stuck in the kernel may not end yet, but it will never run again.
            let _ = pidfd_send_signal(&successor, Signal::KILL);
            is_readable(&successor, Some(GRACE));
        }
        let worker = match first {
            (pid, worker) if pid == self.state.get(Field::WorkerPid) => worker,
            _ => self.watch(Field::WorkerPid),
        };
        let Some(worker) = worker else { return true };
        // Only a worker that serves can start a keeper, so until then it has just this one.
        let state = &self.state;
        let is_settled = |pause| {
            is_readable(&worker, Some(pause))
                || state.get(Field::LastServed) == state.get(Field::WorkersStarted)
        };
        self.ballast.release_until(is_settled);
        while !is_settled(RETRY_PAUSE) {
            if began.elapsed() >= patience {
                let _ = pidfd_send_signal(&worker, Signal::KILL);
            }
        }
        is_readable(&worker, Some(Duration::ZERO))
    }

    fn watch(&self, process: Field) -> Option<OwnedFd> {
        pidfd_open(
            Pid::from_raw(self.state.get(process) as i32)?,
            PidfdFlags::empty(),
        )
        .ok()
    }

    fn end(&self, worker: &OwnedFd) {
        let _ = pidfd_send_signal(worker, Signal::KILL);
        wait_for_end(worker);
        self.record.route.frontend().unlink();
        self.record.entry().erase();
        if let Some(directory) = &self.record.cgroup {
            let _ = cgroup::leave_and_remove(directory);
        }
    }

    /// Takes as much memory as the next worker will need to start, unless this one has to end first.
    fn grow_ballast(&mut self, worker: &OwnedFd) {
        if self.record.is_swap() {
            let bytes = MemoryPlan::ballast_for(
                self.state.get(Field::WorkerBytes),
                self.state.0.mapped_bytes(),
            );
            let front = self.losable_fd();
            self.ballast.resize(bytes, || {
                is_readable(worker, Some(Duration::ZERO)) || front.is_some_and(is_hung_up)
            });
        }
        if let [Some(mappings), Some(status)] = &self.own_memory {
            let ([unshared], [anonymous, tables]) = (
                mappings.read(["Private_Dirty"]),
                status.read(["RssAnon", "VmPTE"]),
            );
            let scratch = self
                .scratch
                .as_ref()
                .map_or(0, |segment| segment.length() as u64);
            self.state.set(
                Field::KeeperBytes,
                unshared.min(anonymous) + tables + scratch,
            );
        }
    }
}

fn wait_for_end(process: &OwnedFd) {
    is_readable(process, None);
}
