//! Polling for a client that follows each reply with its next request at once.

use std::time::{Duration, Instant};

use super::RELEASE_AFTER;

/// About what it costs such a client to wake up, and then to wake us.
const SPAN: Duration = Duration::from_micros(50);
/// With any other client, one wait in this many is spent on finding out.
const MAX_BACKOFF: u32 = 1024;

/// Waking a thread costs more than reading a page, so one that has just replied polls for
/// the next request for a moment. Where that finds nothing, it backs off.
#[derive(Default)]
pub(super) struct BusyPoll {
    /// How many waits to sleep through after the next miss.
    backoff: u32,
    skips: u32,
}

impl BusyPoll {
    /// Calls `wait` with time limits until it finds work. False if none came for a while.
    pub fn wait(&mut self, mut wait: impl FnMut(Duration) -> bool) -> bool {
        if self.skips > 0 {
            self.skips -= 1;
            return wait(RELEASE_AFTER);
        }
        let started = Instant::now();
        // No yielding: on a busy machine that would give away a whole time slice.
        loop {
            if wait(Duration::ZERO) {
                self.backoff -= self.backoff.div_ceil(8);
                return true;
            }
            if started.elapsed() > SPAN {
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

    /// In how many of `waits` it stays awake for a client that is, or is not, prompt.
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
    fn it_gives_up_on_a_slow_client_and_returns_for_a_prompt_one() {
        let busy_poll = &mut BusyPoll::default();
        assert!(polled_waits(busy_poll, 10 * MAX_BACKOFF, false) <= 20);
        polled_waits(busy_poll, MAX_BACKOFF, true);
        assert_eq!(polled_waits(busy_poll, 100, true), 100);
    }
}
