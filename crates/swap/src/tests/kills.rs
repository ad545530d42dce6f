//! Tests of when a program is killed.

use super::*;

const EXHAUSTED: MachineMemory = MachineMemory {
    total: 1000,
    available: 49,
    anonymous: 0,
    free_swap: 0,
};
const ROOMY: MachineMemory = MachineMemory {
    available: 50,
    ..EXHAUSTED
};

/// The kills in 15 s, each with its second, if `note` is called every `interval_ms`.
fn kills(
    has_flash: bool,
    interval_ms: usize,
    note: impl Fn(&mut KillPolicy, Duration) -> Option<KillScope>,
) -> Vec<(u64, KillScope)> {
    let mut policy = KillPolicy::new(has_flash);
    let times = (0..15_000).step_by(interval_ms).map(Duration::from_millis);
    Vec::from_iter(times.filter_map(|now| Some((now.as_secs(), note(&mut policy, now)?))))
}

#[test]
fn kills_wait_for_lasting_refusals_and_for_the_last_victim() {
    let stuck = |policy: &mut KillPolicy, now| policy.note_stuck(now, EXHAUSTED, false);
    let at = |seconds: [u64; 2]| seconds.map(|second| (second, KillScope::Machine));
    assert_eq!(kills(false, 50, stuck), at([1, 11]));
    assert_eq!(kills(true, 50, stuck), at([3, 13]));
    assert_eq!(kills(false, 3000, stuck), []);
    let full = |policy: &mut KillPolicy, now| policy.note_stuck(now, EXHAUSTED, true);
    assert_eq!(kills(false, 50, full), at([0, 10]));
    assert_eq!(kills(false, 500, full), at([1, 11]));
    assert_eq!(kills(true, 50, full), at([3, 13]));
}

#[test]
fn with_ram_to_spare_the_victim_is_sought_in_a_cgroup_every_second() {
    let every_second = Vec::from_iter((1..15).map(|second| (second, KillScope::Cgroup)));
    assert_eq!(
        kills(false, 50, |policy, now| policy.note_stuck(now, ROOMY, true)),
        every_second
    );
}

#[test]
fn a_reply_that_gets_no_memory_kills_only_on_an_exhausted_machine() {
    let on = |memory| {
        kills(false, 100, |policy, now| {
            policy.note_slow_reply(now, now, memory)
        })
    };
    assert_eq!(
        on(EXHAUSTED),
        [(3, KillScope::Machine), (13, KillScope::Machine)]
    );
    assert_eq!(on(ROOMY), []);
}
