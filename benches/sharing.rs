//! Measures the costs of sharing between pages: what a read's time reveals, how long it takes, and how much RAM
//! stays with references whose own pages are gone.
//!
//! Make its image first, with `tools/bench/corpus.py ~/.cache/denseram/corpus pythons`.

use std::time::{Instant, SystemTime};

use denseram::{Algorithm, Maintainer, Next, Options, Store};

mod corpus;

const PAGE: usize = 4096;
const GUESSES: usize = 6000;

type Page = [u8; PAGE];

/// A store whose pages have been idle for long enough that maintenance has nothing left to do.
struct Settled {
    store: Store,
    maintainer: Maintainer,
    now: SystemTime,
}

impl Settled {
    fn new(pages: &[Page], algorithm: Algorithm) -> Self {
        let store =
            Store::new(Options::new(size_of_val(pages) as u64).algorithm(algorithm)).unwrap();
        store
            .handle()
            .unwrap()
            .write(0, pages.as_flattened())
            .unwrap();
        let (maintainer, now) = (store.maintainer().unwrap(), SystemTime::now());
        let mut this = Self {
            store,
            maintainer,
            now,
        };
        this.settle();
        this
    }

    fn settle(&mut self) {
        loop {
            match self.maintainer.maintain(self.now, 4096) {
                Next::Now | Next::Soon => {}
                Next::After(pause) => self.now += pause,
                _ => return,
            }
        }
    }

    /// The µs that one read of each of `pages` takes, with the page's number. The order is random.
    fn read_times(&self, pages: impl Iterator<Item = usize>) -> Vec<(f64, usize)> {
        let (mut handle, mut numbers) = (self.store.handle().unwrap(), Vec::from_iter(pages));
        fastrand::shuffle(&mut numbers);
        let time = |number: usize| {
            let began = Instant::now();
            handle.read((number * PAGE) as u64, &mut [0; PAGE]).unwrap();
            (began.elapsed().as_secs_f64() * 1e6, number)
        };
        let mut times = Vec::from_iter(numbers.into_iter().map(time));
        times.sort_by(|one, other| one.0.total_cmp(&other.0));
        times
    }
}

/// One program holds secrets of `secret_bytes` random bytes a page. Another has a guess at each, and half of its
/// guesses are right but for `wrong_bytes`. Returns how often the best threshold on one read's time tells which.
fn chance_to_tell(algorithm: Algorithm, secret_bytes: usize, wrong_bytes: usize) -> f64 {
    let secret = |_| {
        let mut page = [0; PAGE];
        fastrand::fill(&mut page[..secret_bytes]);
        page
    };
    let mut pages = Vec::from_iter((0..2 * GUESSES).map(secret));
    let is_right = Vec::from_iter((0..GUESSES).map(|_| fastrand::bool()));
    for number in (0..GUESSES).filter(|&number| is_right[number]) {
        pages[GUESSES + number] = pages[number];
        fastrand::fill(&mut pages[GUESSES + number][..wrong_bytes]);
    }
    let times = Settled::new(&pages, algorithm).read_times(GUESSES..2 * GUESSES);
    let (mut told, mut best) = (is_right.iter().filter(|&&right| !right).count(), 0);
    for (_, number) in times {
        told = if is_right[number - GUESSES] {
            told + 1
        } else {
            told - 1
        };
        best = best.max(told).max(GUESSES - told);
    }
    best as f64 / GUESSES as f64
}

fn main() {
    println!("| Told by one read | `auto` | `lz4` |\n|---|--:|--:|");
    for (name, secret_bytes, wrong_bytes) in [
        ("A right guess at 1 KiB", 1024, 0),
        ("A guess at 1 KiB, with 16 wrong bytes", 1024, 16),
        ("A right guess at a whole random page", PAGE, 0),
    ] {
        let [auto, lz4] = [Algorithm::Auto, Algorithm::Lz4]
            .map(|it| 100.0 * chance_to_tell(it, secret_bytes, wrong_bytes));
        println!("| {name} | {auto:.0}% | {lz4:.0}% |");
    }

    let image = corpus::read("pythons.pages").expect("see the top of benches/sharing.rs");
    let pages = image.as_chunks().0;
    let mut all = Settled::new(pages, Algorithm::Auto);
    let times = all.read_times((0..pages.len()).step_by(7));
    let [median, slow] = [50, 99].map(|percent| times[times.len() * percent / 100].0);
    println!("\nA random read takes {median:.1} µs at p50, and {slow:.1} at p99.");

    let half = pages.len() / 2;
    all.store
        .handle()
        .unwrap()
        .discard(0, (half * PAGE) as u64)
        .unwrap();
    all.settle();
    let fresh = Settled::new(&pages[half..], Algorithm::Auto);
    let [left, afresh] = [all, fresh].map(|it| it.store.stats().memory_bytes as f64);
    println!(
        "Without the first half, the rest takes {:.2} times its RAM in a new store.",
        left / afresh
    );
}
