//! Tests of refilling the reserve on a machine with several memory zones.

use denseram_size::{KIB, MIB};

use super::*;

/// The zones' real-time margins on an x86-64 machine with 256 MiB of RAM, highest zone first.
const MARGINS: [u64; 2] = [960 * KIB, 72 * KIB];

fn empty_reserve() -> Room {
    let spare = MAINTENANCE_FRAMES;
    Room {
        spare,
        ..room(512, ALLOWED)
    }
}

fn allowance<const N: usize>(
    gate: &mut RefillGate,
    margins: [u64; N],
    usable: [u64; N],
) -> Option<u64> {
    let zone = |(usable, margin)| ZoneMargin {
        usable,
        margin,
        lists: 0,
    };
    gate.allowance(FRAME, || usable.into_iter().zip(margins).map(zone))
}

fn stall(gate: &mut RefillGate, room: Room, time: Duration) {
    (0..time.as_millis()).for_each(|_| gate.note_wait(room, MS));
}

/// Lets writes wait for `time`, and then records a successful refill.
fn wait(gate: &mut RefillGate, room: Room, time: Duration) {
    stall(gate, room, time);
    gate.note_progress();
}

fn after_a_wait() -> RefillGate {
    let mut gate = RefillGate::default();
    wait(&mut gate, empty_reserve(), CHECK_ZONES_AFTER);
    gate
}

#[test]
fn zones_are_checked_only_after_writes_have_waited_for_the_reserve() {
    let (mut gate, drained) = (RefillGate::default(), [0, 72 * KIB]);
    wait(&mut gate, room(512, ALLOWED), CHECK_ZONES_AFTER);
    wait(
        &mut gate,
        Room {
            used: ALLOWED,
            ..room(512, ALLOWED)
        },
        CHECK_ZONES_AFTER,
    );
    wait(&mut gate, empty_reserve(), CHECK_ZONES_AFTER - MS);
    assert_eq!(allowance(&mut gate, MARGINS, drained), None);
    let refilled_since = Room {
        refills: 1,
        ..empty_reserve()
    };
    wait(&mut gate, refilled_since, CHECK_ZONES_AFTER - MS);
    assert_eq!(allowance(&mut gate, MARGINS, drained), None);
    wait(&mut gate, refilled_since, MS);
    assert_eq!(allowance(&mut gate, MARGINS, drained), Some(36 * KIB));
}

#[test]
fn total_free_memory_decides_again_when_no_zone_is_drained() {
    let mut gate = after_a_wait();
    let steps = [[100, 72], [479, 72], [480, 72], [100, 72]]
        .map(|usable| allowance(&mut gate, MARGINS, usable.map(|kib| kib * KIB)));
    assert_eq!(steps, [Some(136 * KIB), Some(515 * KIB), None, None]);
}

#[test]
fn requests_keep_their_half_of_a_single_zone_and_of_zones_that_are_all_drained() {
    assert_eq!(allowance(&mut after_a_wait(), [MIB], [MIB / 4]), None);
    assert_eq!(allowance(&mut after_a_wait(), MARGINS, [KIB, KIB]), None);
}

#[test]
fn each_stall_halves_what_requests_keep_until_the_zone_recovers() {
    let mut gate = RefillGate::default();
    let mut after = |time, kib| {
        stall(&mut gate, empty_reserve(), time);
        allowance(&mut gate, [MIB], [kib * KIB]).map(|bytes| bytes / KIB)
    };
    assert_eq!(after(REFILL_STALLED_AFTER - MS, 160), None);
    assert_eq!(after(MS, 160), Some(80));
    assert_eq!(after(REFILL_STALLED_AFTER - MS, 80), Some(0));
    assert_eq!(after(MS, 80), Some(40));
    assert_eq!(after(MS, 400), Some(200));
    assert_eq!(after(MS, 200), Some(0));
    assert_eq!(after(MS, 512), None);
    assert_eq!(after(MS, 160), None);
}

#[test]
fn short_waits_never_add_up_to_a_stall() {
    let mut gate = RefillGate::default();
    wait(&mut gate, empty_reserve(), REFILL_STALLED_AFTER - MS);
    for _ in 0..2 {
        stall(&mut gate, empty_reserve(), REFILL_STALLED_AFTER - MS);
        assert_eq!(allowance(&mut gate, [MIB], [MIB / 4]), None);
        stall(&mut gate, room(512, ALLOWED), MS);
    }
}

#[test]
fn a_second_drained_zone_is_ignored_after_another_wait_until_it_recovers() {
    let (mut gate, margins) = (after_a_wait(), [MIB, MIB, 64 * KIB]);
    let middle = |gate: &mut RefillGate, kib| allowance(gate, margins, [0, kib * KIB, 64 * KIB]);
    assert_eq!(middle(&mut gate, 1024), Some(544 * KIB));
    assert_eq!(middle(&mut gate, 400), Some(0));
    wait(&mut gate, empty_reserve(), CHECK_ZONES_AFTER);
    assert_eq!(middle(&mut gate, 400), Some(432 * KIB));
    assert_eq!(middle(&mut gate, 512), Some(32 * KIB));
}

#[test]
fn a_refill_leaves_the_pages_that_may_move_to_a_per_cpu_list() {
    let steps = [[400, 72], [200, 72], [200, 16], [20, 16]].map(|usable| {
        let mut gate = after_a_wait();
        allowance(&mut gate, MARGINS, [0, 72 * KIB]);
        let zone = |index: usize| ZoneMargin {
            usable: usable[index] * KIB,
            margin: MARGINS[index],
            lists: [240, 16][index] * KIB,
        };
        gate.allowance(FRAME, || (0..2).map(zone)).unwrap() / KIB
    });
    assert_eq!(steps, [216, 56, 4, 0]);
}

/// In this model, programs take all that is freed above the min watermark, and each page that a refill
/// takes lets reclaim free two pages.
#[test]
fn the_reserve_fills_whichever_zone_reclaim_frees_pages_in() {
    for margins in [MARGINS, [6 * MIB, 2 * MIB], [64 * KIB, 2 * MIB]] {
        for freeing in 0..2 {
            let (mut gate, mut usable) = (RefillGate::default(), margins);
            let (mut taken, mut waited) = (0, Duration::ZERO);
            while taken < 64 * MIB {
                let by_sum = 2 * usable.iter().sum::<u64>() >= margins.iter().sum();
                let bytes = allowance(&mut gate, margins, usable)
                    .unwrap_or(u64::from(by_sum) * 128 * KIB)
                    .min(128 * KIB);
                let from_highest = bytes.min(usable[0]);
                usable = [usable[0] - from_highest, usable[1] + from_highest - bytes];
                assert!(usable != [0, 0], "requests were left nothing");
                usable[freeing] = margins[freeing].min(usable[freeing] + 2 * bytes);
                taken += bytes;
                if bytes > 0 {
                    gate.note_progress();
                } else {
                    gate.note_wait(empty_reserve(), MS);
                    waited += MS;
                    assert!(waited < RESERVE_TIMEOUT, "{margins:?}, zone {freeing}");
                }
            }
        }
    }
}
