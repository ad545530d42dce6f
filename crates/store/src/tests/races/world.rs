//! Runs the race simulation for one seed: a small store, and a random series of actions and crashes.

use std::collections::BTreeMap;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::LazyLock;

use rustix::fs::{MemfdFlags, memfd_create};

use super::disk::FaultyDisk;
use super::model::RaceModel;
use super::threads::{SimulationState, Threads};
use super::{THREADS, race_point};
use crate::flash::layout::{FIRST_SEGMENT, SEGMENT_BYTES};
use crate::test_points::AT_RACE_POINT;
use crate::tests::*;

/// For each event that the simulation should exercise, the number of seeds that reached it.
pub type Coverage = BTreeMap<&'static str, u64>;
pub const EVENTS: usize = 13;

const ACTIONS: u32 = 30;
/// The store's size in bytes: three leaves, on a system with 4 KiB pages.
const SIZE: u64 = 6 << 20;
/// The backing store's size in bytes. It has so few segments that one failed write or crash makes garbage
/// collection necessary.
const BACKING_BYTES: u64 = FIRST_SEGMENT + 3 * SEGMENT_BYTES as u64;

static DICTIONARY: LazyLock<Vec<u8>> =
    LazyLock::new(|| dictionary(&heap(&mut Rng::with_seed(0), 0, 100)));

#[derive(Clone, Copy)]
enum RaceAction {
    Requests,
    WriteBack,
    Compact,
    PassTime,
    SetBudget,
    SetDiskFaults,
    SetLimit,
    SetAlgorithm,
    InstallDictionary,
}

impl RaceAction {
    /// Picks the weighted list of actions for one seed. Each seed leaves some actions out, so that the
    /// remaining ones interact more often.
    fn mix(random: &mut Rng) -> Vec<Self> {
        let mut mix = vec![Self::Requests; 3];
        for (action, share_of_seeds, weight) in [
            (Self::WriteBack, 0.8, 3),
            (Self::Compact, 0.6, 2),
            (Self::PassTime, 0.8, 2),
            (Self::SetBudget, 0.5, 2),
            (Self::SetDiskFaults, 0.5, 2),
            (Self::SetLimit, 0.4, 1),
            (Self::SetAlgorithm, 0.3, 1),
            (Self::InstallDictionary, 0.1, 1),
        ] {
            mix.extend(vec![
                action;
                weight * usize::from(random.f64() < share_of_seeds)
            ]);
        }
        mix
    }
}

pub struct RaceWorld<'a> {
    actions: Vec<RaceAction>,
    /// One action in this many gets a crash countdown. The action may finish before the countdown does.
    crash_rarity: u32,
    outside: Rc<SimulationState>,
    region: SharedRegion,
    backing: Option<File>,
    disk: Arc<FaultyDisk>,
    seen: &'a mut Coverage,
}

impl RaceWorld<'_> {
    pub fn run(seed: u64, coverage: &mut Coverage) {
        let mut seen = Coverage::new();
        let mut world = RaceWorld::new(seed, &mut seen);
        let mut threads = world.start_worker();
        for _ in 0..ACTIONS {
            threads = world.act_or_crash(threads);
            world.note_tiers(&threads.store);
            world.outside.model.borrow_mut().forget_history();
        }
        threads.check();
        world.note_counts(&threads.store);
        threads.end_maintenance();
        threads.store.handle().unwrap().discard(0, SIZE).unwrap();
        assert_eq!(threads.store.frames().used_bytes(), 0, "a frame has leaked");
        for event in seen.into_keys() {
            *coverage.entry(event).or_default() += 1;
        }
    }

    fn new(seed: u64, seen: &mut Coverage) -> RaceWorld<'_> {
        let mut random = Rng::with_seed(seed);
        let backing = (random.u8(..4) > 0).then(|| {
            let file = File::from(memfd_create("backing", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(BACKING_BYTES).unwrap();
            file
        });
        let flash = backing.as_ref().map(|file| (file, BACKING_BYTES));
        let region = SharedRegion::create(&Options::new(SIZE), flash).unwrap();
        // Place the pages inside one window, across a window boundary, or across a leaf boundary.
        let first = [0, 58, 506][random.usize(..3)];
        let pages = first..first + random.u32(8..20);
        // Mark dead pages only on systems with 4 KiB pages, where a mark covers exactly one store page.
        let has_marks = random.u8(..3) == 0 && rustix::param::page_size() == PAGE;
        RaceWorld {
            actions: RaceAction::mix(&mut random),
            crash_rarity: [8, 40, 1000][random.usize(..3)],
            disk: Arc::new(FaultyDisk::new(random.fork())),
            outside: Rc::new(SimulationState {
                model: RaceModel::new(pages.clone()).into(),
                now: (SystemTime::UNIX_EPOCH + Duration::from_secs(20_000 * DAY)).into(),
                pages,
                marks: has_marks.then(|| TestMarks::new(SIZE as usize / PAGE / 64)),
                rarity: [2, 6, 20][random.usize(..3)],
                interruptions: 0.into(),
                refusals: 0.into(),
                random: random.into(),
            }),
            region,
            backing,
            seen,
        }
    }

    fn start_worker(&self) -> Rc<Threads> {
        // A process cannot exit while its I/O is in flight, so a hung transfer ends before the next worker
        // starts.
        self.disk.end_hang();
        let marks = self.outside.marks.clone();
        let options = OpenOptions {
            reserve: u64::from(marks.is_some()) * PAGE as u64,
            backing: self.backing.as_ref().map(|file| file.try_clone().unwrap()),
            executor: Some(self.disk.clone()),
            marks: marks.map(|marks| marks as _),
            shares_compressor: true,
        };
        let store = Store::open(&self.region, options).unwrap();
        Rc::new(Threads::new(store, self.outside.clone()))
    }

    /// Runs one action, which may crash. Returns the worker's threads, which are new ones after a crash.
    fn act_or_crash(&mut self, threads: Rc<Threads>) -> Rc<Threads> {
        let crashes = self.outside.below(self.crash_rarity) == 0;
        COUNTDOWN.set(u64::from(crashes) * u64::from(1 + self.outside.below(30)));
        AT_RACE_POINT.set(race_point);
        THREADS.set(Some(threads.clone()));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.act(&threads)));
        THREADS.set(None);
        COUNTDOWN.set(0);
        match outcome {
            Ok(()) if self.outside.below(12) == 0 => threads.check(),
            Ok(()) => threads.store.verify().unwrap(),
            Err(panic) if panic.is::<Crash>() => {
                drop(threads);
                self.note("crash", true);
                let threads = self.start_worker();
                threads.settle();
                threads.check();
                return threads;
            }
            Err(panic) => resume_unwind(panic),
        }
        threads
    }

    fn act(&self, threads: &Threads) {
        let (outside, store) = (&self.outside, &threads.store);
        match outside.pick(&self.actions) {
            RaceAction::Requests => (0..=outside.below(12)).for_each(|_| threads.request()),
            RaceAction::WriteBack => threads.begin(Job::WriteBack(Duration::ZERO)),
            RaceAction::Compact => threads.begin(Job::Compact),
            RaceAction::PassTime => {
                outside.pass(Duration::from_secs(outside.pick(&[3, 3, 200, DAY])))
            }
            RaceAction::SetBudget => {
                store.set_write_budget(outside.pick(&[None, None, Some(0), Some(64 << 10)]))
            }
            RaceAction::SetDiskFaults => {
                let failure_odds = outside.pick(&[0.0, 0.3]);
                self.disk
                    .set_odds(failure_odds, outside.pick(&[0.0, 0.0, 0.2]));
            }
            RaceAction::SetLimit => {
                let room = store.frames().room();
                let allowed = room.margin() + outside.pick(&[6, 12, 24, 1000]);
                store.frames().change_marks(room.watermarks(allowed, None));
            }
            RaceAction::InstallDictionary if store.dictionaries() < 3 => {
                install(store, &DICTIONARY)
            }
            RaceAction::InstallDictionary => {}
            RaceAction::SetAlgorithm => {
                store.set_algorithm(outside.pick(&[Algorithm::Auto, Algorithm::Lz4]))
            }
        }
        threads.maintain(outside.pick(&[0, 1, 4, 12, 20]));
    }

    fn note_tiers(&mut self, store: &Store) {
        let pages = |kind| store.usage_of(kind).0;
        let stored: u64 = PageKind::ALL.map(pages).iter().sum();
        self.note("warm page", pages(PageKind::Warm) > 0);
        self.note("cluster", pages(PageKind::Cold) > 0);
        self.note(
            "duplicate",
            stored * (PAGE as u64) < store.stats().data_bytes,
        );
        self.note("difference", pages(PageKind::Difference) > 0);
        self.note("page on flash", pages(PageKind::Flash) > 0);
        self.note("dictionary", store.dictionaries() > 0);
    }

    fn note_counts(&mut self, store: &Store) {
        let (flash, outside) = (store.flash_figures(0), self.outside.clone());
        let mut swept = outside.marks.iter().flat_map(|marks| marks.swept());
        self.note("collection", flash.collected > 0);
        self.note("flash error", flash.errors > 0);
        self.note("slab compaction", store.moved_objects() > 0);
        self.note("swept page", swept.any(|word| word.load(SeqCst) != 0));
        self.note("refused write", outside.refusals.get() > 0);
        self.note("interruption", outside.interruptions.get() > 0);
    }

    fn note(&mut self, event: &'static str, has_happened: bool) {
        if has_happened {
            self.seen.insert(event, 1);
        }
    }
}
