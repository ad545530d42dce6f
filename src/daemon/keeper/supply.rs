//! Memory for a restart on swap: from the ballast, and once that is gone from a killed program.
//!
//! Nothing is freed without a worker, and the kernel kills nobody while it sees free swap.

use std::thread::sleep;
use std::time::Duration;

use crate::daemon::ballast::Ballast;
use crate::daemon::record::Record;
use crate::daemon::shared_state::SharedState;
use crate::daemon::worker::{SERVING, SUPPORTING};
use crate::daemon::{log, start_oom_killer};
use crate::pressure::tuning::{BETWEEN_KILLS, KILL_AFTER_WITHOUT_WORKER};
use crate::sys::process;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Supply<'a> {
    record: &'a Record,
    state: &'a SharedState,
    ballast: &'a mut Ballast,
    may_kill: bool,
}

impl<'a> Supply<'a> {
    pub fn new(
        record: &'a Record,
        state: &'a SharedState,
        ballast: &'a mut Ballast,
        may_kill: bool,
    ) -> Self {
        Self {
            record,
            state,
            ballast,
            may_kill: may_kill && record.fds.sysrq.is_some(),
        }
    }

    /// Must come before the keeper makes a socket or forks. A system call that finds no page
    /// never returns, and nobody else would free ballast or ask for a kill.
    pub fn make_room(&mut self) {
        self.ballast.drop_as_needed();
        self.kill_while_starved(|pause| {
            sleep(pause);
            false
        });
    }

    /// Keeps a worker supplied until `is_done`, which waits for the time that it is given. It may
    /// return sooner if it has nothing more to give.
    pub fn until(&mut self, is_done: impl Fn(Duration) -> bool) {
        self.ballast.release_until(&is_done);
        while self.may_kill && !is_done(POLL_INTERVAL) {
            self.kill_while_starved(&is_done);
        }
    }

    fn kill_while_starved(&self, is_done: impl Fn(Duration) -> bool) {
        if !self.may_kill {
            return;
        }
        // A worker that is short of memory spins, and must not keep us from the processor.
        process::set_real_time(SERVING + 1);
        // Counted in rounds, so that a suspend does not look like a wait.
        let (mut left, mut has_killed) = (KILL_AFTER_WITHOUT_WORKER, false);
        while self.ballast.is_spent_in_vain() && !is_done(POLL_INTERVAL) {
            left = left.saturating_sub(POLL_INTERVAL);
            if left.is_zero() {
                has_killed |= start_oom_killer(self.record, self.state);
                left = BETWEEN_KILLS;
            }
        }
        process::set_real_time(SUPPORTING);
        // Only now, since the log takes memory.
        if has_killed {
            let why = "there was no memory to restart the worker in";
            log(
                &self.record.name,
                format_args!("{why}; started the OOM killer"),
            );
        }
    }
}
