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
    fn new() -> Self {
        Self {
            policy: Policy::default(),
            now: Duration::ZERO,
            answers: true,
        }
    }

    /// The milliseconds until the policy decides `wanted`. `None` if that takes a minute or more.
    fn until(&mut self, wanted: Decision, room: Room) -> Option<u32> {
        (0..60_000).find(|_| {
            if self.policy.decide(self.now, room).decision == wanted {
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
    let marks = |reclaim_below_mib: u64, stop_below_mib: Option<u64>| {
        let room = Room {
            spare: 1024 + 256,
            ..with_used(room(1024, 0), 2560)
        };
        let machine = MachineRoom {
            left: 400 * MIB,
            reclaim_below: reclaim_below_mib * MIB,
            stop_below: stop_below_mib.map(|mib| mib * MIB),
        };
        let marks = room.watermarks(1 << 30, Some(machine));
        [marks.reclaim, marks.pressing, marks.write].map(|frames| frames / 256)
    };
    // The store holds 11 MiB, and the machine has 400 MiB left.
    assert_eq!(marks(300, Some(32)), [411 - 300, 411 - 200, 411 - 32]);
    assert_eq!(marks(900, None), [0, 0, (1 << 22) - 1]);
}

#[test]
fn each_state_of_the_room_begins_at_its_mark() {
    let first_used = |holds: fn(&Room) -> bool| {
        (0..20_000).find(|&used| holds(&with_used(room(1024, ALLOWED), used)))
    };
    assert_eq!(first_used(Room::expects_dense_writes), Some(5463));
    assert_eq!(first_used(Room::wants_dense_writes), Some(10_924));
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
    let timers =
        |room: Room| [room.sweep_delay(), room.measure_interval()].map(|time| time.as_millis());
    assert_eq!(
        [calm, low, full(0)].map(timers),
        [[20, 100], [20, 100], [0, 10]]
    );
    assert_eq!(
        (low.used_bytes(), low.free_bytes()),
        (16_000 * FRAME, 384 * FRAME)
    );
}

#[test]
fn a_write_is_refused_when_no_remedy_is_left_and_with_a_reserve_the_next_is_refused_at_once() {
    for (reserve, next_refusal) in [(0, 1), (1024, 0)] {
        let mut writes = Writes::new();
        assert_eq!(writes.until(Decision::Refuse, full(reserve)), Some(1));
        writes.now += 49 * MS;
        assert_eq!(
            writes.until(Decision::Refuse, full(reserve)),
            Some(next_refusal)
        );
        writes.now += MS;
        assert_eq!(writes.until(Decision::Refuse, full(reserve)), Some(1));
        assert_eq!(
            writes.until(Decision::Retry, room(reserve, ALLOWED)),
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
    let mut writes = Writes::new();
    assert_eq!(writes.until(Decision::Reclaim, empty), Some(200));
    assert_eq!(writes.until(Decision::Refuse, empty), Some(800));
    assert_eq!(writes.until(Decision::Refuse, empty), Some(5));
    assert_eq!(writes.until(Decision::Retry, room(1024, ALLOWED)), Some(1));
    assert_eq!(writes.until(Decision::Refuse, empty), Some(1000));
}

#[test]
fn a_write_times_out_only_when_maintenance_stops_making_progress() {
    let mut writes = Writes {
        answers: false,
        ..Writes::new()
    };
    let compacting = ReclaimInputs {
        is_compacting: true,
        ..ReclaimInputs::default()
    };
    for _ in 0..30_000 {
        assert_eq!(
            writes.policy.decide(writes.now, full(0)).decision,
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
    assert_eq!(writes.until(Decision::Refuse, full(0)), Some(60_000 - 20));
}

#[test]
fn writes_that_only_trickle_count_as_stuck_unless_the_reserve_fills_up() {
    for fills_up in [false, true] {
        let (mut policy, mut refills) = (Policy::default(), 0);
        let stuck_at = (0..20_000).find(|&tick| {
            refills += u32::from(fills_up && tick % 2000 == 0);
            let spare = if tick % 100 == 99 { 80 } else { 0 };
            let room = Room {
                spare,
                refills,
                ..room(1024, ALLOWED)
            };
            policy.next_remedy(tick * MS, room, ReclaimInputs::default());
            let verdict = policy.decide(tick * MS, room);
            assert_ne!(verdict.decision, Decision::Refuse);
            verdict.is_stuck
        });
        assert_eq!(stuck_at.map(|tick| tick / 100), (!fills_up).then_some(30));
    }
}

#[test]
fn walks_that_free_nothing_do_not_keep_a_write_waiting() {
    for (reserve, timeout) in [(1024, 10_000), (0, 60_000)] {
        let mut policy = Policy::default();
        let refused_at = (0..100_000).find(|&tick| {
            policy.report(Remedy::CompactSlabs, RemedyOutcome::Finished);
            policy.decide(tick * MS, full(reserve)).decision == Decision::Refuse
        });
        assert_eq!(refused_at, Some(timeout));
    }
}
