//! Simulates a machine, a store and a program that fills both, one millisecond at a time.

use fastrand::Rng;

use super::*;

/// The frames that the kernel keeps free, and the frames that it cannot swap out.
const MIN_FREE: u32 = 512;
const PINNED: u32 = 8192;
/// The pages that the program touches in one millisecond, and the most frames refilled in that time.
const PAGES_PER_TICK: u32 = 32;

/// The simulation's whole state. Sizes are in frames, and one page fills one frame.
struct SimulatedMachine {
    policy: Policy,
    kills: KillPolicy,
    /// The wall clock, which may jump, and a clock that cannot.
    now: Duration,
    uptime: Duration,
    is_waiting: bool,
    ram: u32,
    allowed: u32,
    room: Room,
    /// The number of the program's pages that are in RAM, and the number that it has yet to touch.
    resident: u32,
    wanted: u32,
    /// A page's stored size when first written and after recompression, in 256ths of a page.
    sizes: (u64, u64),
    hot: u32,
    packed: u32,
    /// Frames that only compaction frees.
    waste: u32,
    changes: u64,
    has_flash: bool,
    flash_room: u32,
    write_budget: u32,
    maintenance_is_stuck: bool,
    /// When the program last got a page, or a remedy last freed memory.
    stalled_since: Duration,
    refusals: u32,
    kill: Option<KillScope>,
}

impl SimulatedMachine {
    fn new(random: &mut Rng) -> Self {
        let ram = random.u32(32..128) << 10;
        let allowed = if random.bool() {
            random.u32(ram / 16..ram / 4)
        } else {
            1 << 30
        };
        let written = [256, random.u64(40..200), random.u64(40..200)][random.usize(..3)];
        let has_flash = random.bool();
        Self {
            policy: Policy::default(),
            kills: KillPolicy::new(has_flash),
            uptime: Duration::ZERO,
            is_waiting: false,
            now: Duration::from_secs(random.u64(..1 << 31)),
            ram,
            allowed,
            room: room(1024, allowed),
            resident: 0,
            wanted: u32::MAX,
            sizes: (
                written,
                if written == 256 {
                    256
                } else {
                    written * random.u64(60..95) / 100
                },
            ),
            hot: 0,
            packed: 0,
            waste: 0,
            changes: 0,
            has_flash,
            flash_room: if has_flash { random.u32(..ram) } else { 0 },
            write_budget: [0, random.u32(..ram / 4), u32::MAX][random.usize(..3)],
            maintenance_is_stuck: false,
            stalled_since: Duration::ZERO,
            refusals: 0,
            kill: None,
        }
    }

    fn free(&self) -> u32 {
        self.ram
            .saturating_sub(PINNED + self.resident + self.room.used + self.room.spare)
    }

    fn machine(&self) -> MachineMemory {
        let bytes = |frames: u32| u64::from(frames) * FRAME;
        MachineMemory {
            total: bytes(self.ram),
            available: bytes(self.free()),
            anonymous: bytes(self.resident),
            free_swap: 0,
        }
    }

    /// Recomputes the used frames, and takes the difference from the spare frames or adds it to them.
    fn settle(&mut self) {
        let data =
            (u64::from(self.hot) * self.sizes.0 + u64::from(self.packed) * self.sizes.1) / 256;
        let used = data as u32 + self.waste;
        self.room.spare = (self.room.spare + self.room.used).saturating_sub(used);
        self.room.used = used;
    }

    /// The frames that some remedy could still free.
    fn reclaimable(&self) -> u32 {
        let by_packing = u64::from(self.hot) * (self.sizes.0 - self.sizes.1) / 256;
        by_packing as u32 + self.waste + self.flash_room.min(self.hot + self.packed)
    }

    fn tick(&mut self) {
        self.now += MS;
        self.uptime += MS;
        self.room.marks = self.room.watermarks(
            self.allowed,
            Some(crate::sizing::machine_room(self.machine())),
        );
        self.room.spare -= self.room.surplus(32);
        if !self.room.can_refill() {
            self.room.refills += 1;
        } else if self.free() >= MIN_FREE / 4 * 3 {
            self.room.spare += self.free().min(PAGES_PER_TICK);
        }
        if !self.maintenance_is_stuck {
            self.maintain();
        }
        if self.wanted > 0 {
            self.run_program();
        }
    }

    /// Runs one step of maintenance. False if the policy has no remedy to run.
    fn maintain(&mut self) -> bool {
        let flash = match (self.has_flash, self.write_budget) {
            (false, _) => FlashAvailability::Unavailable,
            (true, 0) => FlashAvailability::BudgetSpent,
            (true, _) => FlashAvailability::Ready,
        };
        let contents = ReclaimInputs {
            changes: self.changes,
            compressed_pages: (self.hot + self.packed).into(),
            slab_waste: u64::from(self.waste) * FRAME,
            can_recompress: true,
            flash,
            step_pages: 64,
            ..ReclaimInputs::default()
        };
        let Some(remedy) = self.policy.next_remedy(self.now, self.room, contents) else {
            return false;
        };
        let outcome = match remedy {
            Remedy::CompactSlabs => {
                self.waste = 0;
                RemedyOutcome::Finished
            }
            Remedy::Recompress { .. } => {
                let pages = self.hot.min(64);
                (self.hot, self.packed) = (self.hot - pages, self.packed + pages);
                self.waste += u32::from(pages > 0 && self.sizes.0 > self.sizes.1);
                if self.hot > 0 {
                    RemedyOutcome::Progress
                } else {
                    RemedyOutcome::Finished
                }
            }
            Remedy::Spill { over_budget } => {
                assert!(
                    over_budget || self.write_budget > 0,
                    "a spill would exceed the budget unasked"
                );
                let pool = if self.packed > 0 {
                    &mut self.packed
                } else {
                    &mut self.hot
                };
                let pages = self.flash_room.min(*pool).min(128);
                (*pool, self.flash_room) = (*pool - pages, self.flash_room - pages);
                self.write_budget = self.write_budget.saturating_sub(pages);
                if pages > 0 {
                    RemedyOutcome::Progress
                } else {
                    RemedyOutcome::Exhausted
                }
            }
            Remedy::RecompressHot | Remedy::RetryRaw | Remedy::MergeDuplicates => {
                panic!("{remedy:?} was not offered")
            }
        };
        self.policy.report(remedy, outcome);
        let used = self.room.used;
        self.settle();
        if self.room.used < used {
            self.stalled_since = self.now;
        }
        true
    }

    fn run_program(&mut self) {
        for _ in 0..PAGES_PER_TICK {
            let is_waiting = self.is_waiting;
            if self.free() > MIN_FREE && !is_waiting {
                (self.resident, self.wanted) = (self.resident + 1, self.wanted.saturating_sub(1));
                self.stalled_since = self.now;
            } else if self.room.has_room() && !is_waiting && self.resident > 0 {
                (self.resident, self.hot, self.changes) =
                    (self.resident - 1, self.hot + 1, self.changes + 1);
                self.settle();
            } else {
                return self.wait_for_room();
            }
        }
    }

    fn wait_for_room(&mut self) {
        let verdict = self.policy.decide(self.now, self.room);
        self.is_waiting = matches!(verdict.decision, Decision::Wait | Decision::Reclaim);
        self.refusals += u32::from(verdict.decision == Decision::Refuse);
        if verdict.is_stuck {
            self.kill = self
                .kills
                .note_stuck(self.uptime, self.machine(), self.room.is_full());
        }
    }

    /// Runs until the program is killed, or has all the memory that it wants.
    fn run(&mut self, seed: u64, longest_stall: Duration) {
        self.stalled_since = self.now;
        while self.kill.is_none() && self.wanted > 0 {
            self.tick();
            assert!(
                self.now - self.stalled_since <= longest_stall,
                "seed {seed}: it hangs at {:?}",
                self.room
            );
            assert!(
                self.room.used <= self.allowed,
                "seed {seed}: the limit is passed"
            );
        }
    }
}

#[test]
fn a_hog_always_ends_and_only_once_no_room_can_be_made() {
    for seed in 0..200 {
        let mut world = SimulatedMachine::new(&mut Rng::with_seed(seed));
        world.run(seed, Duration::from_secs(8));
        assert_eq!(world.kill, Some(KillScope::Machine), "seed {seed}");
        // Swap skips remedies that would gain little, so both recompression and compaction may leave that
        // much.
        let too_little = 2 * world.room.used / MIN_GAIN_DIVISOR as u32 + 16;
        assert!(
            world.reclaimable() <= too_little,
            "seed {seed}: {} frames were left",
            world.reclaimable()
        );
    }
}

#[test]
fn a_program_that_fits_is_never_refused_and_maintenance_goes_idle() {
    for seed in 0..200 {
        let mut hog = SimulatedMachine::new(&mut Rng::with_seed(seed));
        hog.run(seed, Duration::MAX);
        let mut world = SimulatedMachine::new(&mut Rng::with_seed(seed));
        world.wanted = (u32::MAX - hog.wanted) / 100 * 95;
        world.run(seed, Duration::from_secs(8));
        assert_eq!((world.kill, world.refusals), (None, 0), "seed {seed}");
        let goes_idle = (0..10_000).any(|_| {
            world.now += MS;
            !world.maintain()
        });
        assert!(goes_idle, "seed {seed}");
    }
}

#[test]
fn no_wait_lasts_for_ever_even_if_maintenance_is_stuck_or_the_clock_jumps() {
    for seed in 0..50 {
        let mut random = Rng::with_seed(seed);
        let mut world = SimulatedMachine::new(&mut random);
        world.maintenance_is_stuck = true;
        let mut ticks_since_progress = 0;
        while world.kill.is_none() {
            let progress = world.wanted;
            if random.u32(..8000) == 0 {
                world.now = Duration::from_secs(random.u64(..1 << 31));
            }
            world.tick();
            ticks_since_progress = if world.wanted == progress {
                ticks_since_progress + 1
            } else {
                0
            };
            assert!(ticks_since_progress < 30_000, "seed {seed}");
        }
    }
}
