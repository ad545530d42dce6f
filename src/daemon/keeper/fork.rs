//! Starting a worker.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::supply::Supply;
use super::{Keeper, wait_for_end};
use crate::daemon::ballast::GROWTH_SIGNAL;
use crate::daemon::boost::Boost;
use crate::daemon::record::{Record, SHUTDOWN_SIGNAL};
use crate::daemon::shared_state::Field;
use crate::daemon::startup::{READY, wait_until_ready};
use crate::daemon::{log, worker};
use crate::serve::Reconnection;
use crate::sys::process::{self, is_readable};
use crate::sys::{memory, throttle};

impl Keeper {
    /// Replaces the route's descriptor, if the kernel has given it up. There must be no worker.
    fn reconnect(&mut self, may_kill: bool) -> anyhow::Result<()> {
        let mut supply = Supply::new(&self.record, &self.state, &mut self.ballast, may_kill);
        let Record {
            name, route, fds, ..
        } = &self.record;
        let reconnection = Reconnection {
            name,
            fd: process::inherited(fds.front)?,
            journal: self.journal.as_ref(),
            make_room: &mut || supply.make_room(),
        };
        if let Some(fd) = route.frontend().reconnect(reconnection)? {
            process::replace_inherited(fds.front, fd.as_fd())?;
            log(
                name,
                format_args!("the driver gave up its socket, and has a new one"),
            );
        }
        Ok(())
    }

    /// Returns once the worker serves, or has ended.
    ///
    /// Two workers must never have the region open at once. So the child waits for a byte that
    /// is sent only when this keeper, and any other, can wait for its end.
    pub(super) fn fork_worker(&mut self, timeout: Option<Duration>) -> anyhow::Result<OwnedFd> {
        // An upgrade can fall back, and before the first worker there is nothing to save.
        let may_kill = timeout.is_none() && self.state.get(Field::WorkersServed) > 0;
        self.supply(may_kill).make_room();
        self.boost.iter().for_each(Boost::turn_off);
        self.reconnect(may_kill)?;
        let (channel, child_channel) = UnixStream::pair()?;
        let number = self.state.count(Field::WorkersStarted);
        self.supply(may_kill).make_room();
        let floor = self.ballast.floor();
        let (record, state, keeper) = (&self.record, &self.state, self.own_pidfd.try_clone()?);
        let (scratch, journal, plan) = (self.scratch.clone(), self.journal.as_ref(), self.plan);
        let child = move || {
            throttle::begin(floor);
            process::ignore_signals(&[libc::SIGTERM, SHUTDOWN_SIGNAL, GROWTH_SIGNAL]);
            if let Some(segment) = scratch {
                #[allow(unsafe_code)]
                // SAFETY: only this keeper's workers use it, each once the last has ended.
                unsafe {
                    memory::take_scratch_from(segment)
                };
            }
            let _ = rustix::stdio::dup2_stdout(rustix::stdio::stdin());
            work(child_channel, || {
                worker::start(record, state, journal, plan, keeper, number)
            })
        };
        #[allow(unsafe_code)]
        // SAFETY: a keeper starts no thread, and the child does not borrow the ballast.
        let (pid, mut channel) = unsafe { process::fork(channel, child) }?;
        let worker = pidfd_open(pid, PidfdFlags::empty())?;
        self.state.set(Field::WorkerPid, pid.as_raw_pid() as u64);
        let _ = channel.write_all(&[1]);
        self.supply(may_kill)
            .until(|pause| is_readable(&channel, Some(pause)));
        wait_until_ready(channel, timeout, || {
            let _ = pidfd_send_signal(&worker, Signal::KILL);
        })
        .inspect_err(|_| wait_for_end(&worker))?;
        Ok(worker)
    }
}

/// A worker's whole life. `channel` leads to the keeper.
fn work(mut channel: UnixStream, start: impl FnOnce() -> anyhow::Result<worker::Worker>) {
    if channel.read_exact(&mut [0]).is_err() {
        return;
    }
    match start() {
        Ok(worker) => {
            let _ = channel.write_all(READY.as_bytes());
            drop(channel);
            worker.run()
        }
        Err(error) => drop(write!(channel, "{error:#}")),
    }
}
