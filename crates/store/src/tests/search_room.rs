//! Tests that the search for differences finishes when room is short, and that the backlog shows the work left.

use super::differences::{ALL, EACH, PROCESSES, expect_nearly_all_differences, plain, swap};
use super::*;
use crate::frames::Purpose;

/// Memory pressure clusters the pages long before they are old enough for a search.
fn cluster_under_pressure(fixture: &mut TestStore) {
    fixture.wait(4);
    fixture.set_ram_left(0);
    fixture.wait(10);
}

/// Lets writes use only this many more frames.
fn leave_free(fixture: &TestStore, frames: u32) {
    let room = fixture.store.frames().room();
    fixture.store.set_environment(Environment {
        frame_cap: Some(room.used + room.margin() + frames),
        ..Environment::default()
    });
}

/// A store whose pages were clustered under pressure, before any search. One page of each cluster has its like, so
/// a search leaves no cluster half dead, and frees nothing until the clusters are rebuilt.
fn clustered_with_few_like_pages() -> (TestStore, Vec<u8>) {
    let random = &mut Rng::with_seed(1);
    let (like, unique) = (
        like_heaps(random, PROCESSES, EACH),
        heap(random, 0, 3 * ALL),
    );
    let groups = like.chunks(PAGE).zip(unique.chunks(3 * PAGE));
    let model = Vec::from_iter(groups.flat_map(|(one, three)| [one, three].concat()));
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64));
    fixture.write(0, &model).unwrap();
    cluster_under_pressure(&mut fixture);
    assert_eq!(fixture.pages(PageKind::Cold), 4 * ALL);
    (fixture, model)
}

#[test]
fn swap_whose_limit_keeps_its_reserve_low_still_finds_differences() {
    let (mut fixture, model) = swap();
    leave_free(&fixture, 200);
    while fixture.store.frames().release_surplus() {}
    assert!(fixture.store.frames().room().needs_refill());
    fixture.wait(16);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
}

#[test]
fn a_search_that_had_no_room_starts_once_there_is_room_although_no_scan_is_due() {
    let (mut fixture, model) = plain();
    cluster_under_pressure(&mut fixture);
    leave_free(&fixture, 0);
    fixture.wait(1_000_000);
    assert_eq!(fixture.pages(PageKind::Difference), 0);
    fixture.store.set_environment(Environment::default());
    fixture.wait(1);
    expect_nearly_all_differences(&fixture, ALL);
    assert_eq!(fixture.wait(1_000_000), 0);
    fixture.expect(&model);
}

#[test]
fn maintenance_comes_to_rest_however_little_room_a_search_has() {
    for frames in 0..24 {
        let mut fixture = TestStore::new(Options::new(16 * MIB as u64));
        let model = like_heaps(&mut Rng::with_seed(1), 2, EACH);
        let (old, new) = model.split_at(EACH * PAGE);
        fixture.write(0, old).unwrap();
        fixture.wait(300);
        fixture.write(old.len(), new).unwrap();
        cluster_under_pressure(&mut fixture);
        leave_free(&fixture, frames);
        let rests = (0..2000).any(|_| {
            fixture.now += Duration::from_secs(1);
            fixture.maintainer.maintain(fixture.now, 256) == Next::Idle
        });
        assert!(rests, "with {frames} free frames");
        fixture.expect(&model);
    }
}

#[test]
fn a_search_gives_its_memory_back_when_writes_need_it_and_is_taken_up_later() {
    let (mut fixture, model) = plain();
    let core = fixture.store.0.core.clone();
    fixture.maintainer.begin(Job::Compact);
    for steps in 0.. {
        if fixture.pages(PageKind::Difference) > 0 {
            break;
        }
        assert!(steps < 100_000, "the search has made no difference");
        fixture.maintainer.maintain(fixture.now, 64);
    }
    assert!(core.sketches.borrowed_frames().count() > 0);
    fixture.store.verify().unwrap();
    let room = core.frames.room();
    core.frames
        .change_marks(room.watermarks(room.used + room.margin(), None));
    fixture.maintainer.maintain(fixture.now, 64);
    assert_eq!(core.sketches.borrowed_frames().count(), 0);
    fixture.store.set_limit(None);
    fixture.wait(300);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
}

#[test]
fn a_nearly_full_store_of_clusters_makes_its_own_room_for_the_search() {
    const EACH: usize = 4000;
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64));
    let model = like_heaps(&mut Rng::with_seed(1), PROCESSES, EACH);
    fixture.write(0, &model).unwrap();
    cluster_under_pressure(&mut fixture);
    assert_eq!(fixture.pages(PageKind::Cold), PROCESSES * EACH);
    assert_eq!(fixture.store.backlog_pages() as usize, PROCESSES * EACH);

    // The index should have 94 frames, and gets a quarter of these 40.
    leave_free(&fixture, 40);
    fixture.wait(300);
    expect_nearly_all_differences(&fixture, PROCESSES * EACH);
    assert_eq!(fixture.store.backlog_pages(), 0);
    fixture.expect(&model);
}

#[test]
fn compact_finishes_a_search_that_runs_out_of_room() {
    let (mut fixture, model) = clustered_with_few_like_pages();
    leave_free(&fixture, 24);
    fixture.maintainer.compact();
    assert!(fixture.pages(PageKind::Difference) > ALL / 2);
    assert_eq!(fixture.store.backlog_pages(), 0);
    fixture.expect(&model);
}

#[test]
fn the_progress_of_compact_never_falls_when_a_search_is_repeated() {
    let (mut fixture, _) = clustered_with_few_like_pages();
    leave_free(&fixture, 24);
    fixture.maintainer.begin(Job::Compact);
    let mut shown = Vec::new();
    while let JobProgress::Thousandths(thousandths) = fixture.maintainer.progress() {
        assert!(shown.len() < 100_000, "the job does not end");
        shown.push(thousandths);
        fixture.maintainer.maintain(fixture.now, 64);
    }
    assert!(fixture.pages(PageKind::Difference) > ALL / 2);
    assert!(shown.is_sorted() && shown.last() > Some(&500), "{shown:?}");
}

#[test]
fn pages_keep_their_try_while_the_index_waits_for_a_refill() {
    let (mut fixture, model) = swap();
    let frames = fixture.store.0.core.frames.clone();
    let mut taken = Vec::new();
    while frames.room().spare > frames.room().reserve / 4 {
        taken.push(frames.take(Purpose::Write).unwrap());
    }
    fixture.wait(1_000_000);
    assert_eq!(fixture.pages(PageKind::Difference), 0);
    taken.into_iter().for_each(|frame| frames.put(frame));
    fixture.read(0, PAGE);
    fixture.wait(16);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
}

#[test]
fn the_backlog_counts_clusters_with_dead_pages_before_they_are_idle() {
    let mut fixture = TestStore::new(Options::new(16 * MIB as u64));
    let data = heap(&mut Rng::with_seed(1), 0, ALL);
    fixture.write(0, &data).unwrap();
    fixture.wait(400);
    assert_eq!(fixture.store.backlog_pages(), 0);
    fixture.handle.discard(0, PAGE as u64).unwrap();
    fixture.read(0, data.len());
    fixture.wait(2);
    // The window's undersized clusters are rebuilt too.
    assert!((3..64).contains(&fixture.store.backlog_pages()));
    fixture.wait(400);
    assert_eq!(fixture.store.backlog_pages(), 0);
}

#[test]
fn the_backlog_counts_the_clusters_that_a_search_has_left_with_dead_pages() {
    let (mut fixture, model) = clustered_with_few_like_pages();
    fixture.store.set_environment(Environment::default());
    for steps in 0.. {
        if fixture.store.backlog_pages() == 0 {
            break;
        }
        assert!(steps < 100_000, "the backlog does not end");
        if let Next::After(pause) = fixture.maintainer.maintain(fixture.now, 64) {
            fixture.now += pause;
        }
    }
    let settled = fixture.store.stats().compressed_bytes;
    fixture.wait(1_000_000);
    assert!(fixture.pages(PageKind::Difference) > ALL / 2);
    assert_eq!(fixture.store.stats().compressed_bytes, settled);
    fixture.expect(&model);
}
