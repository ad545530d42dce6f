//! Busy polling, for a client that sends its next request as soon as it gets a reply.

use std::time::{Duration, Instant};

use crate::context::RELEASE_AFTER;

/// How long to poll. This is about the time that a client needs to wake up, plus the time to wake our thread.
const POLL_DURATION: Duration = Duration::from_micros(50);
/// The most waits between two attempts at polling, for a client that is too slow to be caught by polling.
const MAX_BACKOFF: u32 = 1024;

/// Waking a thread takes longer than reading a page. So a thread that has just replied polls briefly for the
/// next request before it sleeps. Each time polling finds nothing, the thread polls half as often.
#[derive(Default)]
pub(super) struct BusyPoll {
    /// How many waits were to skip polling after the last failed poll. Each successful poll lowers the
    /// number.
    backoff: u32,
    /// How many more waits will skip polling.
    skips: u32,
}

impl BusyPoll {
    /// Waits for work by calling `wait` with a timeout, which is zero while polling. `wait` returns true if
    /// it found work. The result is false if no work came within [`RELEASE_AFTER`].
    pub fn wait(&mut self, mut wait: impl FnMut(Duration) -> bool) -> bool {
        if self.skips > 0 {
            self.skips -= 1;
            return wait(RELEASE_AFTER);
        }
        let started = Instant::now();
        // Do not yield the CPU in this loop: on a busy machine, that would give away a whole time slice.
        loop {
            if wait(Duration::ZERO) {
                self.backoff -= self.backoff.div_ceil(8);
                return true;
            }
            if started.elapsed() > POLL_DURATION {
                break;
            }
        }
        self.backoff = MAX_BACKOFF.min(2 * self.backoff + 1);
        self.skips = self.backoff;
        wait(RELEASE_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits `waits` times, and returns how many of the waits polled. Polling catches only a `prompt` client.
    fn polled_waits(busy_poll: &mut BusyPoll, waits: u32, prompt: bool) -> usize {
        let mut polls = || {
            let mut polled = false;
            busy_poll.wait(|limit| {
                polled |= limit.is_zero();
                prompt || !limit.is_zero()
            });
            polled
        };
        (0..waits).filter(|_| polls()).count()
    }

    #[test]
    fn polling_backs_off_for_a_slow_client_and_resumes_for_a_fast_one() {
        let busy_poll = &mut BusyPoll::default();
        assert!(polled_waits(busy_poll, 10 * MAX_BACKOFF, false) <= 20);
        polled_waits(busy_poll, MAX_BACKOFF, true);
        assert_eq!(polled_waits(busy_poll, 100, true), 100);
    }
}
