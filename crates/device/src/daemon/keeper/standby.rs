//! The standby process: a forked copy of the keeper that takes over when the keeper dies.
//!
//! It has [another name and cgroup](apart), so it survives whatever kills the keeper and the worker
//! together. It holds everything that the keeper holds, and on swap it is locked in RAM. So a takeover
//! starts no program, which would be impossible on a machine whose swap has stopped.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use denseram_linux::process::{self, is_readable};
use denseram_linux::{log, title};
use denseram_swap::supplier::{SupplierOrder, WhenExhausted};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::own_memory::OwnMemory;
use super::state::Keeper;
use crate::daemon::apart;
use crate::daemon::shared_state::StateField;
use crate::daemon::startup::UPGRADE_TIMEOUT;

/// How often a wait for one process is interrupted to check on the others.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The process in which [`Keeper::fork_standby`] has returned.
pub enum Forked {
    /// The keeper, with a pidfd of its standby.
    Keeper(OwnedFd),
    /// The standby, after the keeper has died. This process is the keeper from here on.
    Standby,
}

impl Keeper {
    pub(super) fn fork_standby(&mut self) -> anyhow::Result<Forked> {
        let (ready, say_ready) = std::io::pipe()?;
        // The standby is the only child that keeps the ban on hibernation.
        let ban = self.hibernation_ban.take();
        let child = self.fork();
        self.hibernation_ban = ban;
        let Some(pid) = child? else {
            drop(ready);
            return Ok(self.stand_by(say_ready));
        };
        drop(say_ready);
        let standby = pidfd_open(pid, PidfdFlags::empty())?;
        // The standby's page faults may wait for swap. So stop waiting for the standby if the worker exits.
        let worker = self.watch(StateField::WorkerPid);
        while !is_readable(&ready, Some(RECHECK_INTERVAL))
            && !worker.as_ref().is_none_or(process::has_ended)
        {}
        Ok(Forked::Keeper(standby))
    }

    /// The standby's main function, which returns only to take over. Dropping `say_ready` tells the keeper
    /// that the standby is ready.
    fn stand_by(&mut self, say_ready: impl Sized) -> Forked {
        let own_pid = getpid().as_raw_pid() as u64;
        self.state.set(StateField::StandbyPid, own_pid);
        apart::rename(c"dense-standby", &self.record.name);
        apart::leave_own_cgroup();
        // Open the pidfd now, because there may be no memory for it during a takeover.
        let own_pidfd = process::watch(own_pid);
        let (Some(own_pidfd), Ok(())) = (own_pidfd, self.lock_in_ram()) else {
            process::exit(1)
        };
        self.own_memory = OwnMemory::open();
        self.state
            .set(StateField::StandbyBytes, self.own_memory.bytes());
        drop(say_ready);

        let keeper = std::mem::replace(&mut self.own_pidfd, own_pidfd);
        is_readable(&keeper, None);
        if self.state.get(StateField::KeeperPid) != self.own_pid
            && !self.must_replace_successor(own_pid)
        {
            process::exit(0);
        }
        self.order(SupplierOrder::MakeRoom(WhenExhausted::Kill));
        self.own_pid = own_pid;
        self.state.set(StateField::KeeperPid, own_pid);
        (self.is_successor, self.standby) = (false, None);
        self.has_taken_over = true;
        Forked::Standby
    }

    /// Waits while an upgrade's new keeper starts. True if that keeper dies before it has a standby of its
    /// own, so that this standby must take over.
    fn must_replace_successor(&self, own_pid: u64) -> bool {
        let began = Instant::now();
        let successor = self.watch(StateField::KeeperPid);
        let is_needed = || self.state.get(StateField::StandbyPid) == own_pid;
        // The wait is bounded, because a keeper of an older release never creates a standby, and this
        // standby must not take over from such a keeper later.
        while is_needed() && began.elapsed() < UPGRADE_TIMEOUT {
            if successor
                .as_ref()
                .is_none_or(|it| is_readable(it, Some(RECHECK_INTERVAL)))
            {
                return is_needed();
            }
        }
        false
    }

    /// Does the part of a takeover that needs memory. Call it only once a worker serves.
    pub(super) fn finish_takeover(&mut self) {
        if std::mem::take(&mut self.has_taken_over) {
            let _ = title::set(c"denseram", &self.command_line);
            let (name, pid) = (&self.record.name, self.own_pid);
            log(name, format_args!("keeper {pid} has taken over"));
            self.commands.want_recovery();
        }
    }
}
