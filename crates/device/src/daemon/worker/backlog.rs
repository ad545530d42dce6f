//! Estimates how much recompression is still to come, and how long that will take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use denseram_store::{PAGE, Store};

/// The nanoseconds that clustering one page is assumed to take, until it has been measured.
const USUAL_NANOSECONDS: u64 = 60_000;
/// Making a page warm, searching for a similar page and clustering take about this many times as long as clustering
/// alone. Only clustering is measured, because only its steps show how many pages they have finished.
const WORK_PER_CLUSTERING: u64 = 3;
/// The measured pace follows about this many of the latest pages.
const SMOOTHED_PAGES: u64 = 4096;

/// The nanoseconds that maintenance takes to cluster one page.
pub struct Backlog(AtomicU64);

impl Backlog {
    pub fn new() -> Self {
        Self(USUAL_NANOSECONDS.into())
    }

    /// Records that one step of maintenance `took` this long, and added `pages` to the cold tier.
    pub fn note_step(&self, pages: u64, took: Duration) {
        if (1..SMOOTHED_PAGES).contains(&pages) {
            let earlier = self.0.load(Relaxed) * (SMOOTHED_PAGES - pages);
            self.0
                .store((earlier + took.as_nanos() as u64) / SMOOTHED_PAGES, Relaxed);
        }
    }

    /// The bytes of data that will be recompressed once they are idle, and the seconds of work that this takes.
    pub fn of(&self, store: &Store) -> (u64, u64) {
        let pages = store.backlog_pages();
        (
            pages * PAGE as u64,
            (pages * WORK_PER_CLUSTERING * self.0.load(Relaxed)).div_ceil(1_000_000_000),
        )
    }
}

#[cfg(test)]
mod tests {
    use denseram_store::{Algorithm, Options};

    use super::*;

    #[test]
    fn the_estimate_follows_the_measured_pace_and_is_zero_without_recompression() {
        let (store, backlog) = (Store::new(Options::new(8 << 20)).unwrap(), Backlog::new());
        let data = Vec::from_iter((0..1000 * PAGE).map(|at| (at % 251) as u8));
        store.handle().unwrap().write(0, &data).unwrap();
        assert_eq!(backlog.of(&store), (1000 * PAGE as u64, 1));
        (0..1000).for_each(|_| backlog.note_step(64, 64 * Duration::from_micros(6500)));
        assert_eq!(backlog.of(&store).1, 20);
        store.set_algorithm(Algorithm::Lz4);
        assert_eq!(backlog.of(&store), (0, 0));
    }
}
