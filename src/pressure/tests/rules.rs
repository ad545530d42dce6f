//! Tests of the watermarks, and of each rule for a write that finds no room.

use super::*;

/// Simulates a series of writes that find no room. If `answers` is true, maintenance reports that it has no
/// remedy. Otherwise maintenance never runs.
struct Writes {
    policy: Policy,
    now: Duration,
    answers: bool,
}

impl Writes {
    fn new(kills: bool, has_flash: bool) -> Self {
        Self {
            policy: Policy::new(kills, has_flash),
            now: Duration::ZERO,
            answers: true,
        }
    }

    /// The milliseconds until the policy decides `wanted`. `None` if that takes a minute or more.
    fn until(&mut self, wanted: Decision, room: Room, machine: Machine) -> Option<u32> {
        (0..60_000).find(|_| {
            if self.policy.decide(self.now, room, machine) == wanted {
                return true;
            }
            if self.answers {
                assert_eq!(
                    self.policy
                        .next_remedy(self.now, room, ReclaimInputs::default()),
                    None
                );
            }
            self.now += MS;
            false
        })
    }
}

#[test]
fn watermarks_follow_the_limit() {
    let marks = |allowed| {
        let Watermarks {
            reclaim,
            write,
            discard,
            maintenance,
            ..
        } = room(0, allowed).marks;
        [reclaim, write, discard, maintenance]
    };
    assert_eq!(marks(ALLOWED), [15_360, 16_384, 16_512, ALLOWED]);
    assert_eq!(marks(2304), [1792, 2048, 2176, 2304]);
    assert_eq!(marks(512), [192, 256, 384, 512]);
    assert_eq!(marks(100), [0, 0, 100, 100]);
    let large_frames = Room {
        frame_bytes: 64 << 10,
        ..room(0, 0)
    };
    assert_eq!(large_frames.watermarks(1000, None).write, 872);
    assert_eq!(
        [0, MIB / 4, 4 * MIB].map(|bytes| Room::reserve_for(bytes, FRAME)),
        [0, 128, 1024]
    );
}

#[test]
fn past_a_lowered_limit_maintenance_gets_one_margin_and_no_more() {
    let mut room = with_used(room(0, ALLOWED), 9000);
    for (used, maintenance) in [(9000, 9256), (9200, 9256), (5000, 5256), (4000, 4000)] {
        room.used = used;
        room.marks = room.watermarks(4000, None);
        assert_eq!(room.marks.maintenance, maintenance);
    }
}

#[test]
fn watermarks_follow_the_machine() {
    let marks = |reserve, total_mib: u64, free_swap_mib: u64| {
        let [total, available, anonymous, free_swap] =
            [total_mib, 100, 300, free_swap_mib].map(|mib| mib * MIB);
        let room = Room {
            spare: reserve + 256,
            ..with_used(room(reserve, 0), 2560)
        };
        let marks = room.watermarks(
            1 << 30,
            Some(Machine {
                total,
                available,
                anonymous,
                free_swap,
            }),
        );
        [marks.reclaim, marks.write].map(|frames| frames / 256)
    };
    // The store holds 11 MiB, and programs have 400 MiB left.
    assert_eq!(marks(1024, 1024, 0), [11 + 400 - 256, 11 + 400 - 32]);
    assert_eq!(marks(1024, 200, 0)[1], 11 + 400 - 10);
    assert_eq!(marks(0, 1000, 50), [11 + 150 - 100, (1 << 22) - 1]);
    assert_eq!(marks(0, 8000, 0)[0], 0);
    let exhausted = [49, 50].map(|available| {
        Machine {
            total: 1000,
            available,
            ..EXHAUSTED
        }
        .is_exhausted()
    });
    assert_eq!(exhausted, [true, false]);
    assert_eq!(Machine::refill_floor(1000, 500), 750);
}

#[test]
fn each_state_of_the_room_begins_at_its_mark() {
    let first_used = |holds: fn(&Room) -> bool| {
        (0..20_000).find(|&used| holds(&with_used(room(1024, ALLOWED), used)))
    };
    assert_eq!(first_used(Room::is_low), Some(15_361));
    assert_eq!(
        first_used(|room| !room.allows_promotion_from_flash()),
        Some(15_872)
    );
    assert_eq!(first_used(Room::is_full), Some(16_369));
    assert_eq!(first_used(|room| !room.has_room()), Some(16_369));
    assert_eq!(first_used(Room::is_deep_in_margin), Some(16_513));
    assert_eq!(
        first_used(|room| room.surplus(32) > 0),
        Some(ALLOWED + 32 - 1024 + 1)
    );
    assert_eq!(
        first_used(|room| !Room { spare: 40, ..*room }.can_refill()),
        Some(ALLOWED - 40)
    );

    let first_spare = |holds: fn(&Room) -> bool| {
        (0..2000).find(|&spare| {
            holds(&Room {
                spare,
                ..room(1024, ALLOWED)
            })
        })
    };
    assert_eq!(first_spare(|room| !room.maintenance_lacks_room()), Some(32));
    assert_eq!(first_spare(Room::has_room), Some(80));
    assert_eq!(first_spare(|room| !room.needs_refill()), Some(768));
    assert_eq!(first_spare(|room| !room.can_refill()), Some(1024));
    assert_eq!(first_spare(|room| room.surplus(32) > 0), Some(1089));
    assert_eq!(first_spare(Room::needs_release), Some(1153));

    let refused = Room {
        kernel_refused: true,
        ..room(0, ALLOWED)
    };
    assert!(refused.is_full() && !refused.has_room() && room(0, ALLOWED).has_room());
    let [calm, low] = [0, 16_000].map(|used| with_used(room(0, ALLOWED), used));
    let timers = |room: Room| {
        [
            room.sweep_delay(),
            room.measure_interval(),
            room.refill_retry(),
        ]
        .map(|time| time.as_millis())
    };
    assert_eq!(
        [calm, low, full(0)].map(timers),
        [[20, 100, 1], [20, 100, 1], [0, 10, 20]]
    );
    assert_eq!(
        (low.used_bytes(), low.free_bytes()),
        (16_000 * FRAME, 384 * FRAME)
    );
}

#[test]
fn a_write_is_refused_when_no_remedy_is_left_and_swap_refuses_the_next_at_once() {
    for (reserve, next_refusal) in [(0, 1), (1024, 0)] {
        let mut writes = Writes::new(false, false);
        assert_eq!(
            writes.until(Decision::Refuse, full(reserve), ROOMY),
            Some(1)
        );
        writes.now += 49 * MS;
        assert_eq!(
            writes.until(Decision::Refuse, full(reserve), ROOMY),
            Some(next_refusal)
        );
        writes.now += MS;
        assert_eq!(
            writes.until(Decision::Refuse, full(reserve), ROOMY),
            Some(1)
        );
        assert_eq!(
            writes.until(Decision::Retry, room(reserve, ALLOWED), ROOMY),
            Some(1)
        );
    }
}

#[test]
fn an_empty_reserve_is_waited_for_and_then_counts_as_a_full_store() {
    let empty = Room {
        spare: 0,
        ..room(1024, ALLOWED)
    };
    let mut writes = Writes::new(false, false);
    assert_eq!(writes.until(Decision::Reclaim, empty, ROOMY), Some(200));
    assert_eq!(writes.until(Decision::Refuse, empty, ROOMY), Some(800));
    assert_eq!(writes.until(Decision::Refuse, empty, ROOMY), Some(5));
    assert_eq!(
        writes.until(Decision::Retry, room(1024, ALLOWED), ROOMY),
        Some(1)
    );
    assert_eq!(writes.until(Decision::Refuse, empty, ROOMY), Some(1000));
}

#[test]
fn a_write_times_out_only_when_maintenance_stops_making_progress() {
    let mut writes = Writes {
        answers: false,
        ..Writes::new(false, false)
    };
    let compacting = ReclaimInputs {
        is_compacting: true,
        ..ReclaimInputs::default()
    };
    for _ in 0..30_000 {
        assert_eq!(
            writes.policy.decide(writes.now, full(0), ROOMY),
            Decision::Reclaim
        );
        let remedy = writes
            .policy
            .next_remedy(writes.now, full(0), compacting)
            .unwrap();
        writes.policy.report(remedy, RemedyOutcome::Progress);
        writes.now += MS;
    }
    // A suspend of any length counts as only 20 ms of waiting.
    writes.now += Duration::from_secs(3600);
    assert_eq!(
        writes.until(Decision::Refuse, full(0), ROOMY),
        Some(60_000 - 20)
    );
}

#[test]
fn kills_wait_for_lasting_refusals_and_for_the_last_victim() {
    let kill = Decision::Kill(KillScope::Machine);
    for (has_flash, first) in [(false, 1000), (true, 3000)] {
        let mut writes = Writes::new(true, has_flash);
        assert!((first..first + 60).contains(&writes.until(kill, full(1024), EXHAUSTED).unwrap()));
        assert!((10_000..10_060).contains(&writes.until(kill, full(1024), EXHAUSTED).unwrap()));
    }
    assert_eq!(
        Writes::new(false, false).until(kill, full(1024), EXHAUSTED),
        None
    );

    let mut writes = Writes::new(true, false);
    for _ in 0..5 {
        assert_eq!(
            writes.until(Decision::Refuse, full(1024), EXHAUSTED),
            Some(1)
        );
        writes.now += 2999 * MS;
    }
    assert_eq!(writes.policy.killed_at, None);
}

#[test]
fn with_ram_to_spare_the_victim_is_sought_in_a_cgroup() {
    let mut writes = Writes::new(true, false);
    for _ in 0..2 {
        assert!(
            (1000..1060).contains(
                &writes
                    .until(Decision::Kill(KillScope::Cgroup), full(1024), ROOMY)
                    .unwrap()
            )
        );
    }
    assert_eq!(
        writes.until(Decision::Kill(KillScope::Machine), full(1024), ROOMY),
        None
    );
}

#[test]
fn writes_that_only_trickle_lead_to_a_kill_unless_the_reserve_fills_up() {
    for fills_up in [false, true] {
        let (mut writes, mut refills) = (Writes::new(true, false), 0);
        let killed_at = (0..20_000).find(|tick| {
            refills += u32::from(fills_up && tick % 2000 == 0);
            let spare = if tick % 100 == 99 { 80 } else { 0 };
            let room = Room {
                spare,
                refills,
                ..room(1024, ALLOWED)
            };
            writes.now += MS;
            writes
                .policy
                .next_remedy(writes.now, room, ReclaimInputs::default());
            let decision = writes.policy.decide(writes.now, room, EXHAUSTED);
            assert_ne!(decision, Decision::Refuse);
            decision == Decision::Kill(KillScope::Machine)
        });
        assert_eq!(killed_at.map(|tick| tick / 100), (!fills_up).then_some(40));
    }
}

#[test]
fn walks_that_free_nothing_do_not_keep_a_write_waiting() {
    for (reserve, timeout) in [(1024, 10_000), (0, 60_000)] {
        let mut policy = Policy::default();
        let refused_at = (0..100_000).find(|&tick| {
            policy.report(Remedy::CompactSlabs, RemedyOutcome::Finished);
            policy.decide(tick * MS, full(reserve), ROOMY) == Decision::Refuse
        });
        assert_eq!(refused_at, Some(timeout));
    }
}

#[test]
fn the_clock_never_goes_back() {
    let mut clock = Clock::default();
    let elapsed = [5000, 4990, 5010, 1000, 1020].map(|wall| clock.advance(wall * MS).as_millis());
    assert_eq!(elapsed, [5000, 5000, 5010, 5010, 5030]);
}

#[test]
fn a_reply_that_gets_no_memory_kills_only_on_an_exhausted_machine() {
    let kills = |may_kill: bool, available: u64| {
        let machine = Machine {
            total: 1000,
            available,
            ..Machine::default()
        };
        let mut policy = Policy::new(may_kill, false);
        let times = (0..200).map(|tenths| Duration::from_millis(100 * tenths));
        let kills = times.filter(|&waited| policy.kills_for_reply(waited, waited, machine));
        Vec::from_iter(kills.map(|time| time.as_secs()))
    };
    assert_eq!(kills(true, 10), [3, 13]);
    assert_eq!(kills(true, 100), [0; 0]);
    assert_eq!(kills(false, 10), [0; 0]);
}
