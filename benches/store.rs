//! Benchmarks the store without a device, on the mixed memory image.
//!
//! `cargo bench --bench store -- PART` runs one part: `threads` (one thread against two), `scale` (ten times
//! the data), `tiers` (read latency by tier) or `steps` (the longest maintenance step).

use std::time::{Duration, Instant, SystemTime};

use denseram::{Maintainer, Next, Options, Store};
use rustix::time::{ClockId, clock_gettime};

mod corpus;

const PAGE: usize = 4096;
const TURN: Duration = Duration::from_millis(300);
const ROUNDS: usize = 21;

type Page = [u8; PAGE];

/// A store filled with several copies of `source`. Each copy differs in one byte per page, so that the copies
/// are not merged as duplicates.
struct Filled<'a> {
    source: &'a [Page],
    pages: usize,
    store: Store,
    maintainer: Maintainer,
    now: SystemTime,
}

impl<'a> Filled<'a> {
    fn new(source: &'a [Page], copies: usize) -> Self {
        let pages = source.len() * copies;
        let store = Store::new(Options::new((pages * PAGE) as u64)).unwrap();
        let (mut handle, maintainer) = (store.handle().unwrap(), store.maintainer().unwrap());
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30);
        let mut this = Self {
            source,
            pages,
            store,
            maintainer,
            now,
        };
        for number in 0..pages {
            handle
                .write((number * PAGE) as u64, &this.page(number))
                .unwrap();
            if number % 4096 == 0 {
                this.wait(0);
            }
        }
        this
    }

    fn page(&self, number: usize) -> Page {
        let mut page = self.source[number % self.source.len()];
        page[0] ^= (number / self.source.len()) as u8;
        page
    }

    /// Advances the simulated clock by `seconds`, and runs the maintenance that falls due.
    fn wait(&mut self, seconds: u64) {
        for second in 0..=seconds {
            self.now += Duration::from_secs(second.min(1));
            while matches!(
                self.maintainer.maintain(self.now, 4096),
                Next::Now | Next::Soon
            ) {}
        }
    }

    /// Writes or reads random pages until `deadline`. Returns the number of requests made.
    fn work_until(&self, deadline: Instant, writes: bool) -> usize {
        let (mut handle, mut page) = (self.store.handle().unwrap(), [0; PAGE]);
        let mut done = 0;
        while done % 16 != 0 || Instant::now() < deadline {
            let number = fastrand::usize(..self.pages);
            match (number * PAGE) as u64 {
                offset if writes => handle.write(offset, &self.page(number)).unwrap(),
                offset => handle.read(offset, &mut page).unwrap(),
            }
            done += 1;
        }
        done
    }

    /// The bytes of RAM per page that the store uses beyond the compressed objects.
    fn overhead(&self) -> f64 {
        let stats = self.store.stats();
        (stats.memory_bytes - stats.compressed_bytes) as f64 / self.pages as f64
    }

    /// Prints the latency of reading an eighth of the pages, once each.
    fn print_latency(&self, tier: &str, shuffled: bool) {
        let mut numbers: Vec<_> = (0..self.pages).collect();
        if shuffled {
            fastrand::shuffle(&mut numbers);
        }
        let (mut handle, mut page) = (self.store.handle().unwrap(), [0; PAGE]);
        let time = |&number: &usize| {
            let began = Instant::now();
            handle.read((number * PAGE) as u64, &mut page).unwrap();
            let elapsed = began.elapsed();
            assert_eq!(page, self.page(number));
            elapsed.as_secs_f64() * 1e6
        };
        let mut times: Vec<_> = numbers[..self.pages / 8].iter().map(time).collect();
        times.sort_by(f64::total_cmp);
        let [median, slow] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        println!("| {tier} | {median:.1} | {slow:.1} |");
    }
}

/// Measures random requests per second in total, with one thread for each of `stores`.
fn rate(stores: &[&Filled], writes: bool) -> f64 {
    let deadline = Instant::now() + TURN;
    let done: usize = std::thread::scope(|scope| {
        let threads: Vec<_> = stores
            .iter()
            .map(|store| scope.spawn(move || store.work_until(deadline, writes)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    done as f64 / TURN.as_secs_f64()
}

/// The median [`rate`] of each set of stores. The sets take many short turns, so that changes in the
/// machine's speed affect them all alike.
fn in_turns<const N: usize>(teams: [&[&Filled]; N], writes: bool) -> [f64; N] {
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| teams.map(|stores| rate(stores, writes)))
        .collect();
    std::array::from_fn(|team| {
        let mut rates: Vec<_> = rounds.iter().map(|round| round[team]).collect();
        rates.sort_by(f64::total_cmp);
        rates[ROUNDS / 2]
    })
}

/// Compares one thread with two. Two threads on separate stores share nothing, so that column shows the best
/// speedup that the machine allows.
fn threads(image: &[Page]) {
    let (one, other) = (Filled::new(image, 1), Filled::new(image, 1));
    println!("\n| | One thread | Two threads | Ratio | With a store each |\n|---|--:|--:|--:|--:|");
    for (name, writes) in [("Writes", true), ("Reads", false)] {
        let [single, pair, apart] = in_turns([&[&one], &[&one, &one], &[&one, &other]], writes);
        println!(
            "| {name} a second | {single:.0} | {pair:.0} | {:.2} | {:.2} |",
            pair / single,
            apart / single
        );
    }
}

fn scale(image: &[Page]) {
    let (one, ten) = (Filled::new(image, 1), Filled::new(image, 10));
    println!("\n| | The image | Ten times | Ratio |\n|---|--:|--:|--:|");
    let costs = [("Write, µs", true), ("Read, µs", false)].map(|(name, writes)| {
        let rates = in_turns([&[&one], &[&ten]], writes);
        (name, rates.map(|rate| 1e6 / rate))
    });
    let [fresh, fresh_ten] = [1, 10].map(|copies| Filled::new(image, copies).overhead());
    for (name, [small, large]) in costs
        .into_iter()
        .chain([("Overhead a page, bytes", [fresh, fresh_ten])])
    {
        println!(
            "| {name} | {small:.1} | {large:.1} | {:.2} |",
            large / small
        );
    }
}

fn tiers(image: &[Page]) {
    println!("\n| Tier | p50, µs | p99, µs |\n|---|--:|--:|");
    let mut noise = vec![[0; PAGE]; image.len() / 4];
    fastrand::fill(noise.as_flattened_mut());
    Filled::new(&vec![[7; PAGE]; noise.len()], 1).print_latency("same", true);
    Filled::new(&noise, 1).print_latency("raw", true);
    let mut one = Filled::new(image, 1);
    one.print_latency("hot", true);
    one.wait(40);
    one.print_latency("warm", true);
    one.maintainer.compact();
    one.print_latency("cold, at random", true);
    one.print_latency("cold, in order", false);
}

/// A store with data in every page. One page in 256 comes from `image`, and the others repeat one byte.
fn mapped(image: &[Page], gibibytes: usize) -> Store {
    let store = Store::new(Options::new((gibibytes as u64) << 30)).unwrap();
    let (mut handle, mut mebibyte) = (store.handle().unwrap(), vec![7; 1 << 20]);
    for number in 0..gibibytes << 10 {
        mebibyte[..PAGE].copy_from_slice(&image[number * 61 % image.len()]);
        handle.write((number as u64) << 20, &mebibyte).unwrap();
    }
    store
}

/// Times maintenance steps of the size that the daemon uses. The store ages for ten simulated minutes, and
/// then half of its pages are discarded.
fn steps(image: &[Page]) {
    println!("\n| Mapped, GiB | Steps | Training, ms | Longest other step, ms | Verify, ms |");
    println!("|--:|--:|--:|--:|--:|");
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    for gibibytes in [1, 10, 100] {
        let store = mapped(image, gibibytes);
        let (mut maintainer, mut times) = (store.maintainer().unwrap(), Vec::new());
        for second in 0..620 {
            if second == 600 {
                store
                    .handle()
                    .unwrap()
                    .discard(0, store.size() / 2)
                    .unwrap();
            }
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs((1 << 30) + second);
            let mut next = Next::Now;
            while matches!(next, Next::Now | Next::Soon) {
                let began = cpu_time();
                next = maintainer.maintain(now, 64);
                times.push((cpu_time() - began).as_secs_f64() * 1e3);
            }
        }
        times.sort_by(|one, other| other.total_cmp(one));
        let store = mapped(image, gibibytes);
        let began = Instant::now();
        store.verify().unwrap();
        let verify = began.elapsed().as_millis();
        println!(
            "| {gibibytes} | {} | {:.0} | {:.1} | {verify} |",
            times.len(),
            times[0],
            times[1]
        );
    }
}

fn main() {
    let image = corpus::read("mixed.img").expect("run tools/tests/set-up");
    let image = image.as_chunks().0;
    let named: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    for (name, part) in [
        ("threads", threads as fn(_)),
        ("scale", scale),
        ("tiers", tiers),
        ("steps", steps),
    ] {
        if named.is_empty() || named.iter().any(|word| word == name) {
            part(image);
        }
    }
}
