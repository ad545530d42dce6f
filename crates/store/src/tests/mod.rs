//! The fixtures and data generators for the store's tests. The tests use the store through its public API and
//! its owner's interface.

mod bounded_steps;
mod crashes;
mod damage;
mod dense_writes;
mod differences;
mod flash;
mod flash_simulation;
mod format;
mod memory;
mod model;
mod races;
mod search_room;
mod tiers;
mod verify;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use denseram_codec as codec;
use fastrand::Rng;

use super::*;
use crate::counters::CounterId;
use crate::pressure::{Decision, MachineRoom};
use crate::test_points::{COUNTDOWN, Crash};

pub const MIB: usize = 1 << 20;

/// Generates pages that resemble a heap: records of a pointer, a count and a string. `dialect` selects the
/// vocabulary of strings. No two pages are equal.
pub fn heap(random: &mut Rng, dialect: u64, pages: usize) -> Vec<u8> {
    let mut words = Rng::with_seed(dialect);
    let longest = 12 + 20 * (dialect as usize % 2);
    let vocabulary: Vec<Vec<u8>> = (0..600)
        .map(|_| {
            (0..words.usize(8..longest))
                .map(|_| words.alphanumeric() as u8)
                .collect()
        })
        .collect();
    let mut data = Vec::with_capacity((pages + 1) * PAGE);
    let mut pointer = 0x7f00_0000_0000 + random.u64(..1 << 32) * 8;
    while data.len() < pages * PAGE {
        pointer += 48;
        data.extend(pointer.to_le_bytes());
        data.extend(random.u64(..4).to_le_bytes());
        data.extend(&vocabulary[random.usize(..600)]);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    data.truncate(pages * PAGE);
    data
}

/// Generates pages of objects that hold only pointers and numbers. No two pages are equal.
pub fn pointers(random: &mut Rng, pages: usize) -> Vec<u8> {
    let base = 0x7f00_0000_0000 + random.u64(..1 << 32) * 8;
    let object = |number: u64| {
        [
            0x5555_1234_5678,
            base + 32 * number,
            random.u64(..4),
            base + 8 * random.u64(..5000),
        ]
    };
    Vec::from_iter(
        (0..)
            .flat_map(object)
            .flat_map(u64::to_le_bytes)
            .take(pages * PAGE),
    )
}

/// The same `data` as a like process would hold it: every pointer is moved, and one word of each page differs.
pub fn relocated(random: &mut Rng, data: &[u8]) -> Vec<u8> {
    let (shift, mut data) = (random.u64(1..1 << 24) << 12, data.to_vec());
    for page in data.chunks_mut(PAGE) {
        let words = page.as_chunks_mut::<8>().0;
        for word in words
            .iter_mut()
            .filter(|word| word[5] != 0 && word[6..] == [0, 0])
        {
            *word = (u64::from_le_bytes(*word) + shift).to_le_bytes();
        }
        words[random.usize(..words.len())] = random.u64(..1 << 24).to_le_bytes();
    }
    data
}

/// Generates the heaps of several like `processes`, one after another.
pub fn like_heaps(random: &mut Rng, processes: usize, pages_each: usize) -> Vec<u8> {
    let first = pointers(random, pages_each);
    Vec::from_iter((0..processes).flat_map(|_| relocated(random, &first)))
}

/// A dictionary trained on `data`.
pub fn dictionary(data: &[u8]) -> Vec<u8> {
    codec::dictionary::train(
        &mut data.as_chunks().0.to_vec(),
        dictionaries::DICTIONARY_BYTES,
    )
    .unwrap()
}

pub fn install(store: &Store, dictionary: &[u8]) {
    store
        .0
        .core
        .dictionaries
        .install(dictionary.len(), dictionary)
        .unwrap();
}

pub fn noise(random: &mut Rng, pages: usize) -> Vec<u8> {
    let mut data = vec![0; pages * PAGE];
    random.fill(&mut data);
    data
}

/// Generates a mix of pages: same-filled, random, repeating (and so duplicated), pointers, and heap-like.
pub fn assorted(random: &mut Rng, pages: usize) -> Vec<u8> {
    let mut data = heap(random, 0, pages);
    for page in data.chunks_mut(PAGE) {
        match random.u8(..10) {
            0 => page.fill(random.u8(..2)),
            1 => random.fill(page),
            2 | 3 => page
                .iter_mut()
                .zip((0..=200).step_by(random.usize(1..4)).cycle())
                .for_each(|(byte, value)| *byte = value),
            4..=6 => page.copy_from_slice(&pointers(random, 1)),
            _ => {}
        }
    }
    data
}

/// Stands in for the bitmaps in which an owner marks dead pages.
pub struct TestMarks {
    bits: Vec<AtomicU64>,
    pending: AtomicU64,
    swept: Vec<AtomicU64>,
}

impl TestMarks {
    pub fn new(words: usize) -> Arc<Self> {
        let zeros = || (0..words).map(|_| 0.into()).collect();
        Arc::new(Self {
            bits: zeros(),
            swept: zeros(),
            pending: 0.into(),
        })
    }

    pub fn mark(&self, word: usize, slots: u64) {
        self.bits[word].fetch_or(slots, SeqCst);
        self.pending.store(1, SeqCst);
    }
}

impl Marks for TestMarks {
    fn bits(&self) -> &[AtomicU64] {
        &self.bits
    }

    fn pending(&self) -> &AtomicU64 {
        &self.pending
    }

    fn swept(&self) -> &[AtomicU64] {
        &self.swept
    }
}

/// A store with a simulated clock, and everything needed to open it again.
pub struct TestStore {
    pub shared_region: SharedRegion,
    pub backing: Option<File>,
    pub store: Store,
    pub handle: Handle,
    pub maintainer: Maintainer,
    pub now: SystemTime,
    /// The number of maintenance calls that returned `Next::Now`.
    pub steps: u64,
}

impl TestStore {
    pub fn new(options: Options) -> Self {
        Self::open(SharedRegion::create(&options, None).unwrap(), None)
    }

    pub fn with_flash(options: Options, bytes: usize) -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(bytes as u64).unwrap();
        Self::on_backing(options, file)
    }

    pub fn on_backing(options: Options, file: File) -> Self {
        let bytes = file.metadata().unwrap().len();
        Self::open(
            SharedRegion::create(&options, Some((&file, bytes))).unwrap(),
            Some(file),
        )
    }

    pub fn open(shared_region: SharedRegion, backing: Option<File>) -> Self {
        let file = backing.as_ref().map(|file| file.try_clone().unwrap());
        Self::hosted(
            shared_region,
            backing,
            OpenOptions {
                backing: file,
                ..OpenOptions::default()
            },
        )
    }

    pub fn marked(shared_region: SharedRegion, bitmap: &Arc<TestMarks>) -> Self {
        let options = OpenOptions {
            marks: Some(bitmap.clone()),
            ..OpenOptions::default()
        };
        Self::hosted(shared_region, None, options)
    }

    pub fn hosted(
        shared_region: SharedRegion,
        backing: Option<File>,
        options: OpenOptions,
    ) -> Self {
        let store = Store::open(&shared_region, options).unwrap();
        store.verify().unwrap();
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(20_000 * 86_400);
        Self {
            handle: store.handle().unwrap(),
            maintainer: store.maintainer().unwrap(),
            shared_region,
            backing,
            store,
            now,
            steps: 0,
        }
    }

    /// Opens the region again, as a new worker would after a crash.
    pub fn reopen(self) -> Self {
        Self {
            now: self.now,
            ..Self::open(self.shared_region, self.backing)
        }
    }

    /// Advances the clock by `seconds`, and runs all the maintenance that falls due. Returns the number of
    /// timer wake-ups.
    pub fn wait(&mut self, seconds: u64) -> usize {
        let end = self.now + Duration::from_secs(seconds);
        let mut wakes = 0;
        loop {
            match self.maintainer.maintain(self.now, 256) {
                Next::Now => self.steps += 1,
                Next::Soon => {}
                Next::After(pause) if self.now + pause <= end => {
                    self.now += pause;
                    wakes += 1;
                }
                _ => break,
            }
        }
        self.now = end;
        wakes
    }

    /// Writes as a store's owner does. A write that finds no space is retried until the policy refuses it.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        for (number, page) in data.chunks(PAGE).enumerate() {
            while let Err(error) = self.handle.write((offset + number * PAGE) as u64, page) {
                if error != Error::NoSpace || !self.wait_for_room(|fixture| _ = fixture.wait(0)) {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Tells the store that the machine has `mib` MiB left, and that reclaim starts at 800 MiB.
    pub fn set_ram_left(&self, mib: u64) {
        let machine = Some(MachineRoom {
            left: mib << 20,
            reclaim_below: 800 << 20,
            stop_below: None,
        });
        self.store.set_environment(Environment {
            machine,
            ..Environment::default()
        });
    }

    /// Calls `maintain` for as long as the policy says to wait. Returns true if the write should be retried,
    /// and false if it is refused.
    pub fn wait_for_room(&mut self, mut maintain: impl FnMut(&mut Self)) -> bool {
        loop {
            match self.store.decide(self.now).decision {
                Decision::Retry => return true,
                Decision::Refuse => return false,
                Decision::Wait | Decision::Reclaim => maintain(self),
            }
        }
    }

    /// Overwrites `count` random pages with new noise, both in the store and in `model`.
    pub fn overwrite_at_random(&mut self, random: &mut Rng, count: usize, model: &mut [u8]) {
        for _ in 0..count {
            let offset = random.usize(..model.len() / PAGE) * PAGE;
            random.fill(&mut model[offset..][..PAGE]);
            self.write(offset, &model[offset..][..PAGE]).unwrap();
        }
    }

    /// Keeps one page in every `step`, and discards the others, both in the store and in `model`.
    pub fn keep_one_in(&mut self, step: usize, model: &mut [u8]) {
        for (number, page) in model.chunks_mut(PAGE).enumerate() {
            if number % step != 0 {
                self.handle
                    .discard((number * PAGE) as u64, PAGE as u64)
                    .unwrap();
                page.fill(0);
            }
        }
    }

    pub fn run_job(&mut self, job: Job) -> Result<(), FlashStop> {
        self.maintainer.begin(job);
        self.wait(0);
        match self.maintainer.progress() {
            JobProgress::Ended(outcome) => outcome,
            underway => panic!("{underway:?}"),
        }
    }

    pub fn read(&mut self, offset: usize, length: usize) -> Vec<u8> {
        let mut data = vec![0xee; length];
        self.handle.read(offset as u64, &mut data).unwrap();
        data
    }

    #[track_caller]
    pub fn expect(&mut self, model: &[u8]) {
        let data = self.read(0, model.len());
        let wrong = data
            .chunks(PAGE)
            .zip(model.chunks(PAGE))
            .position(|(got, wanted)| got != wanted);
        assert_eq!(wrong, None, "a page is wrong");
        self.store.verify().unwrap();
    }

    pub fn pages(&self, kind: PageKind) -> usize {
        self.store.usage_of(kind).0 as usize
    }

    /// Discards everything, and asserts that no frame is still used and that all counts are zero.
    #[track_caller]
    pub fn expect_no_leak(&mut self) {
        self.handle.discard(0, self.store.size()).unwrap();
        assert_eq!(self.store.frames().used_bytes(), 0);
        assert_eq!(
            PageKind::ALL.map(|kind| self.store.usage_of(kind)),
            [(0, 0); 7]
        );
        assert_eq!(self.store.stats().data_bytes, 0);
        self.store.verify().unwrap();
    }
}
