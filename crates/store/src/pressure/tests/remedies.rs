//! Tests of which remedy the policy chooses.

use super::*;

/// The remedies in the order that the policy picks them, if each runs out of work after one step.
fn remedies(
    policy: &mut Policy,
    now: Duration,
    room: Room,
    mut contents: ReclaimInputs,
) -> Vec<Remedy> {
    let mut picked = Vec::new();
    while let Some(remedy) = policy.next_remedy(now, room, contents) {
        match remedy {
            Remedy::CompactSlabs => (contents.slab_waste, contents.is_compacting) = (0, false),
            Remedy::RetryRaw => contents.has_untried_raw_pages = false,
            Remedy::MergeDuplicates => contents.can_merge = false,
            Remedy::Spill { .. } | Remedy::RecompressHot | Remedy::Recompress { .. } => {}
        }
        policy.report(remedy, RemedyOutcome::Exhausted);
        picked.push(remedy);
        assert!(picked.len() < 10);
    }
    picked
}

const EVERYTHING: ReclaimInputs = ReclaimInputs {
    write_failed: true,
    changes: 1000,
    compressed_pages: 12_800,
    hot_pages: 0,
    hot_pages_are_due: false,
    slab_waste: 0,
    is_compacting: false,
    can_recompress: true,
    has_untried_raw_pages: true,
    can_merge: true,
    flash: FlashAvailability::Ready,
    step_pages: 64,
};

#[test]
fn remedies_go_from_the_cheapest_and_the_last_are_kept_for_a_waiting_write() {
    use Remedy::*;
    let order = |room, contents| remedies(&mut Policy::default(), Duration::ZERO, room, contents);
    let (low, spent) = (
        with_used(full(0), 16_000),
        ReclaimInputs {
            flash: FlashAvailability::BudgetSpent,
            slab_waste: 100 << 10,
            ..EVERYTHING
        },
    );
    assert_eq!(order(room(0, ALLOWED), EVERYTHING), []);
    assert_eq!(
        order(low, EVERYTHING),
        [
            Spill { over_budget: false },
            Recompress { youngest: 2 },
            RetryRaw
        ]
    );
    assert_eq!(order(low, spent), [Recompress { youngest: 2 }, RetryRaw]);
    assert_eq!(
        order(full(0), spent),
        [
            Recompress { youngest: 0 },
            RetryRaw,
            CompactSlabs,
            MergeDuplicates,
            Spill { over_budget: true }
        ]
    );
}

#[test]
fn hot_pages_are_recompressed_before_any_are_clustered() {
    let order = |hot_pages| {
        let contents = ReclaimInputs {
            hot_pages,
            flash: FlashAvailability::Unavailable,
            ..EVERYTHING
        };
        remedies(
            &mut Policy::default(),
            MS,
            with_used(full(0), 16_000),
            contents,
        )
    };
    assert_eq!(
        order(101)[..2],
        [Remedy::RecompressHot, Remedy::Recompress { youngest: 2 }]
    );
    assert!(!order(100).contains(&Remedy::RecompressHot));
}

#[test]
fn below_the_reclaim_watermark_only_hot_pages_that_are_due_are_reclaimed() {
    let remedy = |hot_pages_are_due, hot_pages| {
        let contents = ReclaimInputs {
            hot_pages,
            hot_pages_are_due,
            slab_waste: 0,
            flash: FlashAvailability::Ready,
            ..EVERYTHING
        };
        Policy::default().next_remedy(MS, with_used(full(1024), 12_000), contents)
    };
    assert_eq!(remedy(true, 5000), Some(Remedy::RecompressHot));
    assert_eq!(remedy(true, 0), None);
    assert_eq!(remedy(false, 5000), None);
}

#[test]
fn only_swap_without_flash_on_an_exhausted_machine_limits_the_wait_for_clustering() {
    // The steps that one write waits for at time `now`, up to 100.
    let steps = |policy: &mut Policy, now, room, flash| {
        let contents = ReclaimInputs {
            flash,
            ..EVERYTHING
        };
        let is_waiting = |_: &usize| {
            let decision = policy.decide(now, room).decision;
            assert!(matches!(
                policy.next_remedy(now, room, contents),
                Some(Remedy::Recompress { .. })
            ));
            decision == Decision::Reclaim
        };
        (0..100).take_while(is_waiting).count()
    };
    let (none, spent) = (
        FlashAvailability::Unavailable,
        FlashAvailability::BudgetSpent,
    );
    let exhausted = |reserve| {
        let mut room = full(reserve);
        room.marks.maintenance *= 2;
        room
    };
    for (room, flash) in [
        (exhausted(0), none),
        (exhausted(1024), spent),
        (full(1024), none),
    ] {
        assert_eq!(steps(&mut Policy::default(), MS, room, flash), 100);
    }
    let policy = &mut Policy::default();
    let waits = [1, 501, 2001].map(|at| steps(policy, at * MS, exhausted(1024), none));
    assert_eq!(waits, [17, 8, 17]);
}

#[test]
fn on_an_exhausted_machine_no_remedy_holds_a_write_for_half_a_second() {
    let mut room = full(1024);
    room.marks.maintenance *= 2;
    let refusals = |flash| {
        let (mut policy, contents) = (
            Policy::default(),
            ReclaimInputs {
                is_compacting: true,
                flash,
                ..EVERYTHING
            },
        );
        let is_refused = |&tick: &u32| {
            let remedy = policy.next_remedy(tick * MS, room, contents).unwrap();
            policy.report(remedy, RemedyOutcome::Progress);
            policy.decide(tick * MS, room).decision == Decision::Refuse
        };
        Vec::from_iter((0..600).filter(is_refused))
    };
    let without_flash = refusals(FlashAvailability::Unavailable);
    assert!(
        without_flash[0] == 400 && without_flash.len() > 150,
        "{without_flash:?}"
    );
    assert_eq!(refusals(FlashAvailability::Ready), []);
}

#[test]
fn the_waste_that_is_worth_compacting_falls_as_room_does() {
    let least = |room, contents| {
        let compacts = |kib: &u64| {
            let contents = ReclaimInputs {
                slab_waste: kib << 10,
                ..contents
            };
            Policy::default().next_remedy(Duration::ZERO, room, contents)
                == Some(Remedy::CompactSlabs)
        };
        (0..9000).find(compacts)
    };
    let nothing_else = ReclaimInputs {
        write_failed: true,
        ..ReclaimInputs::default()
    };
    assert_eq!(least(with_used(full(0), 16_000), EVERYTHING), Some(2001));
    assert_eq!(least(full(0), EVERYTHING), Some(513));
    assert_eq!(least(with_used(full(0), 16_600), EVERYTHING), Some(33));
    assert_eq!(least(full(0), nothing_else), Some(33));
    assert_eq!(
        least(with_used(full(1024), 16_400), nothing_else),
        Some(513)
    );
}

#[test]
fn a_remedy_that_found_nothing_waits_for_changes() {
    let only_recompression = ReclaimInputs {
        flash: FlashAvailability::Unavailable,
        has_untried_raw_pages: false,
        can_merge: false,
        ..EVERYTHING
    };
    let changes_until_retry = |first: Room, then: Room| {
        let mut policy = Policy::default();
        assert_eq!(
            remedies(&mut policy, Duration::ZERO, first, only_recompression).len(),
            1
        );
        (0..999).find(|more| {
            let contents = ReclaimInputs {
                changes: 1000 + more,
                ..only_recompression
            };
            policy.next_remedy(Duration::ZERO, then, contents).is_some()
        })
    };
    let low = with_used(full(0), 16_000);
    assert_eq!(changes_until_retry(low, low), Some(256));
    assert_eq!(changes_until_retry(low, full(0)), Some(0));
    assert_eq!(changes_until_retry(full(0), full(0)), Some(1));
    assert_eq!(changes_until_retry(full(1024), full(1024)), Some(101));
}

#[test]
fn endless_recompression_lifts_the_write_budget_until_the_shortage_ends() {
    let (mut policy, spent) = (
        Policy::default(),
        ReclaimInputs {
            flash: FlashAvailability::BudgetSpent,
            ..EVERYTHING
        },
    );
    let exceed = Some(Remedy::Spill { over_budget: true });
    let steps = (0..9000).find(|_| policy.next_remedy(Duration::ZERO, full(0), spent) == exceed);
    assert_eq!(steps, Some((2 * 12_800 + 4096) / 64));

    // Spills beyond the budget continue only until 1/32 of the store is free.
    let at = |milliseconds: u32, used, policy: &mut Policy| {
        policy.next_remedy(milliseconds * MS, with_used(full(0), used), spent)
    };
    assert_eq!(at(5000, 15_888, &mut policy), exceed);
    assert_eq!(at(10_000, 15_887, &mut policy), None);
    assert!(matches!(
        at(10_001, 16_000, &mut policy),
        Some(Remedy::Recompress { .. })
    ));
}

#[test]
fn a_full_store_that_nobody_writes_to_gets_no_last_resort() {
    let contents = ReclaimInputs {
        write_failed: false,
        flash: FlashAvailability::BudgetSpent,
        ..EVERYTHING
    };
    let picked = remedies(&mut Policy::default(), Duration::ZERO, full(0), contents);
    assert_eq!(
        picked,
        [Remedy::Recompress { youngest: 2 }, Remedy::RetryRaw]
    );
}

#[test]
fn a_spill_that_found_nothing_is_tried_again_once_the_room_is_gone() {
    let (mut policy, spill) = (Policy::default(), Remedy::Spill { over_budget: false });
    let contents = ReclaimInputs {
        write_failed: false,
        ..EVERYTHING
    };
    for room in [with_used(full(0), 16_000), full(0)] {
        assert_eq!(remedies(&mut policy, MS, room, contents)[0], spill);
    }
}

#[test]
fn once_the_budget_is_exceeded_spilling_comes_first() {
    let contents = ReclaimInputs {
        flash: FlashAvailability::BudgetSpent,
        ..EVERYTHING
    };
    let (mut policy, spill) = (Policy::default(), Remedy::Spill { over_budget: true });
    assert_eq!(
        remedies(&mut policy, MS, full(0), contents).last(),
        Some(&spill)
    );
    let changed = ReclaimInputs {
        changes: 2000,
        ..contents
    };
    assert_eq!(policy.next_remedy(2 * MS, full(0), changed), Some(spill));
}

#[test]
fn writes_that_trickle_are_not_stuck_while_a_remedy_makes_progress() {
    let (mut policy, empty_reserve) = (
        Policy::default(),
        Room {
            spare: 1,
            ..room(1024, ALLOWED)
        },
    );
    for tick in 0..20_000 {
        let Verdict { decision, is_stuck } = policy.decide(tick * MS, empty_reserve);
        assert!(
            !is_stuck && matches!(decision, Decision::Wait | Decision::Reclaim),
            "{decision:?} at {tick}"
        );
        if let Some(remedy) = policy.next_remedy(tick * MS, empty_reserve, EVERYTHING) {
            policy.report(remedy, RemedyOutcome::Progress);
        }
    }
}

/// Refusing the write lets the kernel's reclaim continue, and free the pages that it has already written.
#[test]
fn with_no_frame_to_work_in_a_write_is_refused_soon() {
    let mut policy = Policy::default();
    let starved = Room {
        spare: 0,
        ..room(1024, ALLOWED)
    };
    let contents = ReclaimInputs {
        flash: FlashAvailability::Unavailable,
        can_merge: false,
        ..EVERYTHING
    };
    let stuck_at = (0..20_000).find_map(|tick| {
        let verdict = policy.decide(tick * MS, starved);
        if let Some(remedy) = policy.next_remedy(tick * MS, starved, contents) {
            policy.report(remedy, RemedyOutcome::Progress);
        }
        verdict.is_stuck.then_some((tick * MS, verdict.decision))
    });
    assert_eq!(stuck_at, Some((RESERVE_TIMEOUT, Decision::Refuse)));
}
