//! Tests that the work in one maintenance step does not grow with the store's size.

use super::*;
use crate::table::LOCKS;

/// The most leaf locks that any one step takes, in a run that covers ageing, merging, repacking, spilling,
/// garbage collection and reclaim. The data is sparse, so that the table is large but the test is fast.
fn most_locks_in_a_step(gibibytes: usize) -> u64 {
    let mut random = Rng::with_seed(1);
    let mut fixture = TestStore::with_flash(Options::new((gibibytes as u64) << 30), 8 * MIB);
    let places = Vec::from_iter((0..gibibytes << 30).step_by(2 * MIB));
    let source = heap(&mut random, 0, 400);
    let mut most = 0;
    let mut run = |fixture: &mut TestStore, seconds: u64| {
        for _ in 0..=seconds {
            fixture.now += Duration::from_secs(4);
            loop {
                let before = LOCKS.get();
                let next = fixture.maintainer.maintain(fixture.now, 16);
                most = most.max(LOCKS.get() - before);
                if !matches!(next, Next::Now | Next::Soon) {
                    break;
                }
            }
        }
    };
    for &place in &places {
        fixture.handle.write(place as u64, &[1; PAGE]).unwrap();
    }
    for round in 0..16 {
        for page in source.chunks(PAGE) {
            let mut page = page.to_vec();
            random.fill(&mut page[..round % 2 * 2000]);
            fixture
                .handle
                .write((places[random.usize(..places.len())] + PAGE) as u64, &page)
                .unwrap();
        }
        fixture
            .maintainer
            .begin([Job::Compact, Job::WriteBack(Duration::ZERO)][round % 2]);
        run(&mut fixture, 0);
    }
    fixture.set_ram_left(0);
    fixture.handle.discard(0, fixture.store.size() / 2).unwrap();
    run(&mut fixture, 10);
    fixture.store.verify().unwrap();
    most
}

#[test]
fn no_step_walks_the_whole_table() {
    // A walk over the whole table takes 262,144 locks. The largest steps are sampling for a dictionary, and
    // then writing a batch to flash.
    let most = most_locks_in_a_step(64);
    assert!(most < 70_000, "{most} locks");
}
