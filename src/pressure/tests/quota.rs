//! A file system's quota.

use super::*;

const MARGIN: u32 = 256;
const ALL_FRAMES: u32 = 1 << 30;

fn write_mark(quota: &mut Quota, used: u32, machine: Machine) -> u32 {
    let room = with_used(room(0, ALLOWED), used);
    quota
        .watermarks(room, ALLOWED, ALL_FRAMES, Some(machine))
        .write
}

#[test]
fn each_refused_write_relaxes_the_write_watermark() {
    let (mut quota, at_limit) = (Quota::new(false), ALLOWED - MARGIN);
    let early = write_mark(&mut quota, 0, ROOMY);
    assert_eq!(early, at_limit - ALLOWED / HEADROOM_DIVISOR);
    // What is dirty by then fits what is left.
    let allowance = quota.allowance(with_used(full(0), early), 0);
    assert!(allowance.free_bytes >= 3 * allowance.dirty_bytes);

    quota.relax_bound();
    assert_eq!(write_mark(&mut quota, early, ROOMY), at_limit);
    quota.relax_bound();
    for machine in [ROOMY, EXHAUSTED] {
        assert_eq!(
            write_mark(&mut quota, at_limit, machine),
            ALL_FRAMES - MARGIN
        );
        assert_eq!(quota.allowance(full(0), 0).free_bytes, 0);
    }

    assert_eq!(write_mark(&mut quota, early, ROOMY), at_limit);
    assert_eq!(write_mark(&mut quota, ALLOWED / 2, ROOMY), early);
}

#[test]
fn without_a_limit_the_room_is_what_the_machine_can_spare() {
    let free_mib = |machine| {
        let (mut quota, mut room) = (Quota::new(false), with_used(room(0, u32::MAX), 1000));
        room.marks = quota.watermarks(room, u32::MAX, ALL_FRAMES, Some(machine));
        let allowance = quota.allowance(room, 0);
        (allowance.free_bytes / MIB, allowance.follows_machine)
    };
    assert_eq!(free_mib(ROOMY), (512 - 64 - 1 - 4, false));
    assert_eq!(free_mib(EXHAUSTED), (0, true));
}
