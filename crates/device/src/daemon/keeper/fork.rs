//! Forks a worker, and waits until it serves.
//!
//! The keeper does not exec, because on swap a restart must work while almost no memory is free.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use denseram_block::Reconnection;
use denseram_linux::{log, memory, process, title};
use denseram_swap::supplier::{Supplier, SupplierOrder, WhenExhausted};
use denseram_swap::throttle;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::state::Keeper;
use crate::daemon::record::{Record, SHUTDOWN_SIGNAL, STATE_CHANGED_SIGNAL};
use crate::daemon::shared_state::StateField;
use crate::daemon::startup::{READY, wait_until_ready};
use crate::daemon::worker::{self, WorkerInputs};

impl Keeper {
    /// Forks. Returns the child's process id in the keeper, and `None` in the child.
    pub(super) fn fork(&mut self) -> io::Result<Option<Pid>> {
        #[allow(unsafe_code)]
        // SAFETY: a keeper never starts a thread, so the child inherits no lock that another thread holds.
        let child = unsafe { process::fork() }?;
        if child.is_none() {
            self.hibernation_ban = None;
            // The keeper's parent reads our standard output until it closes, so the child must not hold it
            // open.
            let _ = rustix::stdio::dup2_stdout(rustix::stdio::stdin());
        }
        Ok(child)
    }

    /// Gives the kernel's driver a new socket, if it has dropped the old one. No worker may be running.
    fn reconnect(&self) -> anyhow::Result<()> {
        let Record {
            name, route, fds, ..
        } = &self.record;
        let reconnection = Reconnection {
            name,
            fd: process::inherited(fds.front)?,
            journal: self.journal.as_ref(),
        };
        if let Some(fd) = route.frontend().reconnect(reconnection)? {
            process::replace_inherited(fds.front, fd.as_fd())?;
            log(name, format_args!("the driver has a new socket"));
        }
        Ok(())
    }

    /// Forks a worker, and returns its pidfd once it serves. After an error, no worker is running. The
    /// supplier goes on freeing ballast until it gets its next order.
    ///
    /// Two workers must never have the store open at once. So the child starts only when it receives a
    /// byte, which is sent after its process id is published. Any keeper can then wait for the child to
    /// exit.
    pub(super) fn fork_worker(&mut self, timeout: Option<Duration>) -> anyhow::Result<OwnedFd> {
        // In an upgrade the old release's supplier decides on a kill, and before the first worker the device holds no data.
        let last_resort = match timeout.is_none() && self.state.is_set(StateField::WorkersServed) {
            true => WhenExhausted::Kill,
            false => WhenExhausted::GiveUp,
        };
        self.restart_supplier();
        self.order_and_wait(SupplierOrder::MakeRoom(last_resort), || false);
        if let (Some(boost), Some(device)) = (&self.boost, &self.swap_device)
            && device.is_swapped_on()
        {
            boost.turn_off();
        }
        // Reconnect only after the supplier has freed ballast. The NBD driver abandons its socket when memory
        // has run out, and a new socket needs memory too.
        self.reconnect()?;
        self.order_and_wait(SupplierOrder::Feed(last_resort), || false);
        let (mut channel, child_channel) = UnixStream::pair()?;
        let number = self.state.count(StateField::WorkersStarted);
        let Some(pid) = self.fork()? else {
            drop(channel);
            process::exit_after(|| work(child_channel, || self.start_worker(number)))
        };
        drop(child_channel);
        let worker = pidfd_open(pid, PidfdFlags::empty())?;
        self.state
            .set(StateField::WorkerPid, pid.as_raw_pid() as u64);
        let _ = channel.write_all(&[1]);
        wait_until_ready(channel, timeout, || {
            let _ = pidfd_send_signal(&worker, Signal::KILL);
        })
        .inspect_err(|_| _ = process::is_readable(&worker, None))?;
        Ok(worker)
    }

    /// Sets up the worker. This runs in the forked child.
    fn start_worker(&mut self, number: u64) -> anyhow::Result<worker::Worker> {
        throttle::begin(self.supplier.take().as_ref().map_or(0, Supplier::floor));
        process::ignore_signals(&[libc::SIGTERM, SHUTDOWN_SIGNAL, STATE_CHANGED_SIGNAL]);
        if self.has_taken_over {
            let _ = title::set(c"denseram", &self.command_line);
        }
        if let Some(segment) = self.scratch.clone() {
            #[allow(unsafe_code)]
            // SAFETY: only workers of this keeper and of its standbys use the segment, and each of those
            // workers starts only after the previous one has exited.
            unsafe {
                memory::take_scratch_from(segment)
            };
        }
        worker::start(WorkerInputs {
            record: &self.record,
            state: &self.state,
            swap_device: self.swap_device.clone(),
            journal: self.journal.as_ref(),
            plan: self.plan,
            keeper: self.own_pidfd.try_clone()?,
            number,
        })
    }
}

/// The worker process's main function. `channel` is connected to the keeper.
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
