//! Simulates years of use of a backing store, with random write budgets and fill levels, crashes, and failed or
//! torn writes. Once the faults stop, the backing store must be able to fill up again.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::races::disk::FaultyDisk;
use super::*;
use crate::flash::layout::{
    FIRST_SEGMENT, MAX_VICTIM_LIVE_BYTES, RESERVED_SEGMENTS, SEGMENT_BYTES,
};

const BACKING_BYTES: usize = 8 * MIB;
const SEGMENTS: usize = (BACKING_BYTES - FIRST_SEGMENT as usize) / SEGMENT_BYTES;
const ALL: Job = Job::WriteBack(Duration::ZERO);

struct Simulation {
    fixture: TestStore,
    disk: Arc<FaultyDisk>,
    random: Rng,
    model: Vec<u8>,
    crashes: u32,
}

impl Simulation {
    fn new(seed: u64, fill_percent: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let model = noise(
            &mut random,
            SEGMENTS * SEGMENT_BYTES / PAGE * fill_percent / 100,
        );
        let options = Options::new(model.len() as u64).algorithm(Algorithm::Lz4);
        let mut simulation = Self {
            fixture: TestStore::with_flash(options, BACKING_BYTES),
            disk: Arc::new(FaultyDisk::new(random.fork())),
            random,
            model,
            crashes: 0,
        };
        simulation.restart();
        simulation.fixture.write(0, &simulation.model).unwrap();
        simulation
    }

    fn restart(&mut self) {
        let backing = self.fixture.backing.take();
        let options = OpenOptions {
            backing: backing.as_ref().map(|file| file.try_clone().unwrap()),
            executor: Some(self.disk.clone()),
            ..OpenOptions::default()
        };
        let now = self.fixture.now;
        self.fixture = TestStore::hosted(self.fixture.shared_region.clone(), backing, options);
        self.fixture.now = now;
    }

    /// Simulates `days` days with one random write budget and random rates of faults and crashes.
    fn run_faulty_days(&mut self, days: u32) {
        let budget = self.random.u64(16 << 10..1200 << 10);
        self.fixture.shared_region.set_write_budget(Some(budget));
        let failure_odds = [0.0, 0.0, 0.1, 0.5][self.random.usize(..4)];
        self.disk.set_odds(failure_odds, 0.0);
        let crash_odds = [0.0, 0.2, 1.0][self.random.usize(..3)];
        for _ in 0..days {
            self.fixture.now += Duration::from_secs(DAY);
            let overwrites = self.random.usize(..200);
            self.fixture
                .overwrite_at_random(&mut self.random, overwrites, &mut self.model);
            for _ in 0..3 {
                let crash = self.random.f64() < crash_odds;
                self.write_back(crash);
            }
            let day = self
                .fixture
                .now
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap()
                .as_secs()
                / DAY;
            assert!(self.fixture.store.flash_figures(day).written_today <= budget);
        }
    }

    fn write_back(&mut self, crash: bool) {
        self.fixture.now += Duration::from_secs(10);
        let countdown = self.random.u64(1..400);
        COUNTDOWN.set(if crash { countdown } else { 0 });
        let outcome = catch_unwind(AssertUnwindSafe(|| self.fixture.run_job(ALL)));
        COUNTDOWN.set(0);
        match outcome {
            Ok(_) => {}
            Err(panic) if panic.is::<Crash>() => {
                self.crashes += 1;
                self.restart();
            }
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }

    /// Removes the budget and the faults. Then every page must move to flash, unless flash is really full.
    fn expect_recovery(&mut self) {
        self.fixture.shared_region.set_write_budget(None);
        self.disk.set_odds(0.0, 0.0);
        self.fixture.now += Duration::from_secs(DAY);
        // Run twice, because garbage collection may move pages to RAM that the first walk has already passed.
        let outcome = self
            .fixture
            .run_job(ALL)
            .and_then(|()| self.fixture.run_job(ALL));
        let (pages, bytes) = self.fixture.store.usage_of(PageKind::Flash);
        match outcome {
            Ok(()) => assert_eq!(pages as usize * PAGE, self.model.len()),
            Err(stop) => {
                let full = (SEGMENTS - RESERVED_SEGMENTS - 1) as u64 * MAX_VICTIM_LIVE_BYTES;
                assert!(
                    stop == FlashStop::Full && bytes >= full,
                    "{stop:?} with {bytes} bytes"
                );
            }
        }
        self.fixture.expect(&self.model);
    }
}

#[test]
fn collection_can_always_finish() {
    let (mut crashes, mut errors) = (0, 0);
    for (seed, fill_percent) in (0..).zip([40, 60, 75, 90]) {
        let mut simulation = Simulation::new(seed, fill_percent);
        // Two years each.
        for _ in 0..6 {
            (0..4).for_each(|_| simulation.run_faulty_days(31));
            simulation.expect_recovery();
        }
        crashes += simulation.crashes;
        errors += simulation.fixture.store.flash_figures(0).errors;
    }
    assert!(
        crashes > 500 && errors > 500,
        "{crashes} crashes, {errors} errors"
    );
}
