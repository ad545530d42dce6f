//! The standby: a forked copy of the keeper that takes its place when it dies.
//!
//! It is [set apart](apart), so it outlives what kills keeper and worker together. It holds all that
//! the keeper held, and on swap it is locked in RAM. So it needs no program to be started, which a
//! machine whose swap has stopped could not do.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::supplier::Order;
use super::{Keeper, OwnMemory};
use crate::daemon::shared_state::Field;
use crate::daemon::startup::UPGRADE_TIMEOUT;
use crate::daemon::{apart, log};
use crate::sys::process::{self, is_readable};
use crate::sys::title;

const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Which of the two processes a fork of the standby has returned in.
pub enum Forked {
    /// The keeper, with a pidfd of its standby.
    Keeper(OwnedFd),
    /// The standby, once the keeper has died. It is the keeper now.
    Standby,
}

impl Keeper {
    pub(super) fn fork_standby(&mut self) -> anyhow::Result<Forked> {
        let (ready, say_ready) = std::io::pipe()?;
        let Some(pid) = self.fork()? else {
            drop(ready);
            return Ok(self.stand_by(say_ready));
        };
        drop(say_ready);
        let standby = pidfd_open(pid, PidfdFlags::empty())?;
        // Its page faults may wait for swap, and the worker's end must not go unseen meanwhile.
        let worker = self.watch(Field::WorkerPid);
        while !is_readable(&ready, Some(LOOK_AGAIN))
            && !worker.as_ref().is_none_or(process::has_ended)
        {}
        Ok(Forked::Keeper(standby))
    }

    /// Returns only to take over. Dropping `say_ready` tells the keeper that it could.
    fn stand_by(&mut self, say_ready: impl Sized) -> Forked {
        let own_pid = getpid().as_raw_pid() as u64;
        self.state.set(Field::StandbyPid, own_pid);
        apart::rename(c"dense-standby", &self.record.name);
        apart::leave_own_cgroup();
        // Opened now, since there may be no memory for that later.
        let own_pidfd = process::watch(own_pid);
        let (Some(own_pidfd), Ok(())) = (own_pidfd, self.lock_in_ram()) else {
            process::exit(1)
        };
        self.own_memory = OwnMemory::open();
        self.state.set(Field::StandbyBytes, self.own_memory.bytes());
        drop(say_ready);

        let keeper = std::mem::replace(&mut self.own_pidfd, own_pidfd);
        is_readable(&keeper, None);
        if self.state.get(Field::KeeperPid) != self.own_pid && !self.outlives_successor(own_pid) {
            process::exit(0);
        }
        self.order(Order::MakeRoom { may_kill: true });
        self.own_pid = own_pid;
        self.state.set(Field::KeeperPid, own_pid);
        (self.is_successor, self.standby) = (false, None);
        self.has_taken_over = true;
        Forked::Standby
    }

    /// An upgrade has made another keeper. True if that dies before it has a standby of its own.
    fn outlives_successor(&self, own_pid: u64) -> bool {
        let began = Instant::now();
        let successor = self.watch(Field::KeeperPid);
        let is_needed = || self.state.get(Field::StandbyPid) == own_pid;
        // A successor of an earlier release makes no standby, and must not be stood in for.
        while is_needed() && began.elapsed() < UPGRADE_TIMEOUT {
            if successor
                .as_ref()
                .is_none_or(|it| is_readable(it, Some(LOOK_AGAIN)))
            {
                return is_needed();
            }
        }
        false
    }

    /// The part of a takeover that needs memory, and so waits until a worker serves.
    pub(super) fn finish_takeover(&mut self) {
        if std::mem::take(&mut self.has_taken_over) {
            let _ = title::set(c"denseram", &self.command_line);
            let (name, pid) = (&self.record.name, self.own_pid);
            log(name, format_args!("keeper {pid} has taken over"));
            self.commands.want_recovery();
        }
    }
}
