//! Benchmarks the codecs on each corpus, through a store on one thread. It prints the compression ratio and
//! the microseconds per page.
//!
//! `tools/bench/corpus.py DIR perl markup` adds the two held-out corpora, which were not used to tune any setting.

use std::time::{Duration, Instant, SystemTime};

use denseram::{Algorithm, Next, Options, Store};

mod corpus;

const PAGE: usize = 4096;
const CORPORA: [&str; 9] = [
    "python", "node", "redis", "java", "cc1plus", "sqlite", "files", "perl", "markup",
];

struct Loaded<'a> {
    pages: &'a [[u8; PAGE]],
    store: Store,
}

impl Loaded<'_> {
    /// Times `work`, and then times random reads. Returns a table cell with the compression ratio, and the
    /// microseconds per page for `work` and for a read.
    fn measure(&self, work: impl FnOnce()) -> String {
        let each =
            |began: Instant, pages: usize| began.elapsed().as_secs_f64() * 1e6 / pages as f64;
        let began = Instant::now();
        work();
        let (packing, stats) = (each(began, self.pages.len()), self.store.stats());

        // Read each chosen page only once, so that no page is promoted to the hot tier.
        let numbers = fastrand::choose_multiple(0..self.pages.len(), self.pages.len() / 16);
        let (mut handle, mut page, began) =
            (self.store.handle().unwrap(), [0; PAGE], Instant::now());
        for &number in &numbers {
            handle.read((number * PAGE) as u64, &mut page).unwrap();
            assert!(page == self.pages[number]);
        }
        let density = stats.data_bytes as f64 / stats.compressed_bytes as f64;
        format!(
            "{density:.2}, {packing:.0}, {:.1}",
            each(began, numbers.len())
        )
    }
}

fn row(pages: &[[u8; PAGE]]) -> Vec<String> {
    let mut cells = Vec::new();
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd(3), Algorithm::Auto] {
        let store =
            Store::new(Options::new(size_of_val(pages) as u64).algorithm(algorithm)).unwrap();
        let (mut handle, mut maintainer) = (store.handle().unwrap(), store.maintainer().unwrap());
        let loaded = Loaded { pages, store };
        cells.push(loaded.measure(|| handle.write(0, pages.as_flattened()).unwrap()));
        if algorithm != Algorithm::Auto {
            continue;
        }
        let mut now = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30);
        for seconds in [40, 300] {
            cells.push(loaded.measure(|| {
                for _ in 0..seconds {
                    while matches!(maintainer.maintain(now, 4096), Next::Now | Next::Soon) {}
                    now += Duration::from_secs(1);
                }
            }));
        }
        cells.push(loaded.measure(|| maintainer.compact()));
    }
    cells
}

fn main() {
    println!(
        "Density, µs to compress, µs to read\n\n| | lz4 | zstd 3 | Hot | Warm | Cold | After compact |"
    );
    println!("|---{}|", "|--:".repeat(6));
    for name in CORPORA {
        if let Some(bytes) = corpus::read(&format!("{name}.pages")) {
            println!("| {name} | {} |", row(bytes.as_chunks().0).join(" | "));
        }
    }
}
