//! A swap keeper's last resort, when its ballast is gone and even real-time threads get no memory.
//!
//! Nothing is freed without a worker, and the kernel kills nobody while it sees free swap.

use std::time::Duration;

use super::ballast::Ballast;
use super::log;
use super::record::Record;
use super::shared_state::{Field, SharedState};
use super::worker::{SERVING, SUPPORTING};
use crate::pressure::tuning::{BETWEEN_KILLS, KILL_AFTER_WITHOUT_WORKER};
use crate::sys::process;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Starvation<'a> {
    pub record: &'a Record,
    pub state: &'a SharedState,
    pub ballast: &'a Ballast,
}

impl Starvation<'_> {
    /// Has programs killed until there is memory, or until `is_done`, which waits for the time that it
    /// is given. It does nothing on a device that may not kill.
    pub fn end(&self, is_done: impl Fn(Duration) -> bool) {
        let Some(Ok(trigger)) = self.record.fds.sysrq.map(process::inherited) else {
            return;
        };
        // A worker that is short of memory spins, and must not keep us from the processor.
        process::set_real_time(SERVING + 1);
        // Counted in rounds, so that a suspend does not look like a wait.
        let (mut left, mut has_killed) = (KILL_AFTER_WITHOUT_WORKER, false);
        while self.ballast.is_spent_in_vain() && !is_done(POLL_INTERVAL) {
            left = left.saturating_sub(POLL_INTERVAL);
            if left.is_zero() {
                let _ = rustix::io::write(trigger, b"f");
                self.state.count(Field::OomKills);
                (left, has_killed) = (BETWEEN_KILLS, true);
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

    /// The same, but it returns only once it `is_done`.
    pub fn watch(&self, is_done: impl Fn(Duration) -> bool) {
        while !is_done(POLL_INTERVAL) {
            self.end(&is_done);
        }
    }
}
