//! Tests that like pages become differences, and that a reference lives exactly as long as it is of use.

use super::damage::{damaged_pages, flip_in_object};
use super::*;
use crate::frames::Purpose;
use crate::references::SpareLink;
use crate::slot::{Slot, Tier};

const PROCESSES: usize = 4;
const EACH: usize = 300;
const ALL: usize = PROCESSES * EACH;

fn filled(mut fixture: TestStore) -> (TestStore, Vec<u8>) {
    let model = like_heaps(&mut Rng::with_seed(1), PROCESSES, EACH);
    fixture.write(0, &model).unwrap();
    (fixture, model)
}

fn plain() -> (TestStore, Vec<u8>) {
    filled(TestStore::new(Options::new(16 * MIB as u64)))
}

fn references(fixture: &TestStore) -> Vec<Slot> {
    let mut found = Vec::new();
    fixture.store.0.core.table.for_each_window(|leaf, first| {
        found.extend(
            leaf.window(first)
                .map(|(_, slot)| slot)
                .filter(|slot| slot.has_tier(Tier::Reference)),
        );
    });
    found
}

#[track_caller]
fn expect_nearly_all_differences(fixture: &TestStore, pages: usize) {
    let found = fixture.pages(PageKind::Difference);
    assert!(found >= pages * 9 / 10, "{found} of {pages}");
}

#[test]
fn like_pages_become_differences_when_idle_and_then_nothing_wakes() {
    let (mut fixture, model) = plain();
    fixture.wait(40);
    let warm = fixture.store.stats().compressed_bytes;
    fixture.wait(300);
    expect_nearly_all_differences(&fixture, ALL);
    assert!(fixture.store.stats().compressed_bytes < warm * 6 / 10);
    assert_eq!(fixture.store.0.core.sketches.borrowed_frames().count(), 0);
    assert_eq!(fixture.wait(1_000_000), 0);
    fixture.expect(&model);
    let mut fixture = fixture.reopen();
    fixture.expect(&model);
    fixture.expect_no_leak();
}

#[test]
fn a_later_process_finds_the_clusters_and_references_of_earlier_ones() {
    let mut fixture = TestStore::new(Options::new(16 * MIB as u64));
    let model = like_heaps(&mut Rng::with_seed(1), PROCESSES, EACH);
    // The later pages come first in the table.
    for (count, (number, heap)) in (1..).zip(model.chunks(EACH * PAGE).enumerate().rev()) {
        fixture.write(number * EACH * PAGE, heap).unwrap();
        fixture.wait(300);
        if count > 1 {
            expect_nearly_all_differences(&fixture, count * EACH);
        }
    }
    assert!(references(&fixture).len() <= EACH * 11 / 10);
    fixture.expect(&model);
}

/// A filled store with a full reserve of 8 MiB.
fn swap() -> (TestStore, Vec<u8>) {
    let with_reserve = OpenOptions {
        reserve: 8 * MIB as u64,
        ..OpenOptions::default()
    };
    let region = SharedRegion::create(&Options::new(16 * MIB as u64), None).unwrap();
    let fixture = TestStore::hosted(region, None, with_reserve);
    while fixture.store.frames().refill(u64::MAX) {}
    let (fixture, model) = filled(fixture);
    while fixture.store.frames().refill(u64::MAX) {}
    (fixture, model)
}

/// Lets writes use only this many more frames.
fn leave_free(fixture: &TestStore, frames: u32) {
    let room = fixture.store.frames().room();
    fixture.store.set_environment(Environment {
        frame_cap: Some(room.used + room.margin() + frames),
        ..Environment::default()
    });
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
    fixture.wait(4);
    fixture.set_ram_left(0);
    fixture.wait(10);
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
        fixture.wait(4);
        fixture.set_ram_left(0);
        fixture.wait(10);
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
fn swap_reaches_its_full_density_within_16_idle_seconds() {
    let (mut fixture, model) = swap();
    fixture.wait(16);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
}

#[test]
fn a_reference_outlives_its_page_and_is_given_up_for_a_last_difference() {
    let (mut fixture, mut model) = plain();
    fixture.maintainer.compact();
    let before = references(&fixture).len();
    for (process, references_left) in [
        (0, before * 9 / 10..before + 1),
        (1, before * 8 / 10..before + 1),
        (2, 0..before / 10),
    ] {
        let heap = &mut model[process * EACH * PAGE..][..EACH * PAGE];
        fixture
            .handle
            .discard((process * heap.len()) as u64, heap.len() as u64)
            .unwrap();
        heap.fill(0);
        fixture.wait(1);
        assert!(
            references_left.contains(&references(&fixture).len()),
            "{process}"
        );
        fixture.expect(&model);
    }
    assert!(references(&fixture).iter().all(|slot| slot.links() > 1));
    fixture.expect_no_leak();
}

/// The race simulation seldom gets this far between a search's read of a reference and its link.
#[test]
fn a_reference_whose_slot_was_reused_since_it_was_read_takes_no_link() {
    let mut fixture = TestStore::new(Options::new(MIB as u64));
    let core = fixture.store.0.core.clone();
    let reference = core.region.geometry.shared_pages().start;
    let versions = [1, 2].map(|seed| {
        fixture
            .write(0, &like_heaps(&mut Rng::with_seed(seed), 2, 1))
            .unwrap();
        fixture.maintainer.compact();
        core.table.lock(reference).version(reference)
    });
    let takes = versions.map(|version| SpareLink::take(&core, reference, version).is_some());
    assert_eq!(takes, [false, true]);
}

#[test]
fn more_like_pages_than_a_reference_can_count_get_further_references() {
    let mut fixture = TestStore::new(Options::new(16 * MIB as u64));
    let model = like_heaps(&mut Rng::with_seed(1), 600, 1);
    fixture.write(0, &model).unwrap();
    fixture.maintainer.compact();
    expect_nearly_all_differences(&fixture, 600);
    assert!(
        references(&fixture)
            .iter()
            .any(|slot| slot.links() == Slot::MAX_LINKS)
    );
    let mut fixture = fixture.reopen();
    fixture.expect(&model);
    fixture.expect_no_leak();
}

#[test]
fn a_difference_that_is_read_often_becomes_hot_and_later_a_difference_again() {
    let (mut fixture, model) = plain();
    fixture.maintainer.compact();
    for page in 0..3 * EACH {
        fixture.read(page % EACH * PAGE, PAGE);
    }
    assert_eq!(fixture.pages(PageKind::Hot), EACH);
    fixture.wait(300);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
}

#[test]
fn differences_go_to_flash_whole_and_leave_no_reference_in_ram() {
    let (mut fixture, model) = filled(TestStore::with_flash(
        Options::new(16 * MIB as u64),
        8 * MIB,
    ));
    fixture.maintainer.compact();
    expect_nearly_all_differences(&fixture, ALL);
    fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
    assert_eq!(
        (
            fixture.pages(PageKind::Flash),
            fixture.store.stats().compressed_bytes
        ),
        (ALL, 0)
    );
    fixture.expect(&model);
}

#[test]
fn differences_leave_most_of_flash_to_other_pages_but_are_spilled_as_a_last_resort() {
    let mut random = Rng::with_seed(3);
    let mut page = noise(&mut random, 1);
    page[3000..].fill(0);
    let alike = Vec::from_iter((0..2500).flat_map(|_| relocated(&mut random, &page)));
    let options = Options::new(64 * MIB as u64).limit(16 * MIB as u64);
    let new = noise(&mut random, 8000);
    let pages_accepted = |first: &[u8]| {
        let mut fixture = TestStore::with_flash(options.clone(), 8 * MIB);
        fixture.write(0, first).unwrap();
        fixture.wait(300);
        let pages = (alike.len()..).step_by(PAGE).zip(new.chunks(PAGE));
        pages
            .take_while(|&(offset, page)| fixture.write(offset, page).is_ok())
            .count()
    };
    let (alone, beside) = (pages_accepted(&[]), pages_accepted(&alike));
    assert!(beside + 500 > alone && alone < 8000, "{beside} of {alone}");

    let (mut fixture, model) = filled(TestStore::with_flash(options, 8 * MIB));
    fixture.write(model.len(), &new[..2 * MIB]).unwrap();
    fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
    fixture.write(0, &model).unwrap();
    fixture.maintainer.compact();
    let (frames, before) = (fixture.store.frames(), fixture.pages(PageKind::Difference));
    let room = frames.room();
    frames.change_marks(room.watermarks(room.used / 2 + room.margin(), None));
    fixture
        .write(model.len(), &new[2 * MIB..][..16 * PAGE])
        .unwrap();
    assert!(fixture.pages(PageKind::Difference) < before);
    fixture.expect(&model);
}

#[test]
fn references_move_to_a_new_dictionary() {
    let (mut fixture, model) = plain();
    fixture.maintainer.compact();
    install(&fixture.store, &dictionary(&model[..200 * PAGE]));
    fixture.read(0, PAGE);
    fixture.wait(300);
    assert_eq!(fixture.store.dictionaries(), 1);
    expect_nearly_all_differences(&fixture, ALL);
    fixture.expect(&model);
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
    // Memory pressure clusters the pages long before they are old enough for a search.
    fixture.wait(4);
    fixture.set_ram_left(0);
    fixture.wait(10);
    assert_eq!(fixture.pages(PageKind::Cold), PROCESSES * EACH);
    assert_eq!(fixture.store.backlog_pages() as usize, PROCESSES * EACH);

    // The index should have 94 frames, and gets a quarter of these 40.
    leave_free(&fixture, 40);
    fixture.wait(300);
    expect_nearly_all_differences(&fixture, PROCESSES * EACH);
    assert_eq!(fixture.store.backlog_pages(), 0);
    fixture.expect(&model);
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
    fixture.wait(4);
    fixture.set_ram_left(0);
    fixture.wait(10);
    assert_eq!(fixture.pages(PageKind::Cold), 4 * ALL);
    (fixture, model)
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
fn a_search_ends_if_writes_took_the_last_room_as_it_started() {
    let (mut fixture, model) = plain();
    let core = fixture.store.0.core.clone();
    fixture.maintainer.begin(Job::Compact);
    let mut steps = 0..10_000;
    while core.sketches.bytes() == 0 {
        steps.next().expect("no search starts");
        fixture.maintainer.maintain(fixture.now, 64);
    }
    // The search then has an index of no frames.
    leave_free(&fixture, 0);
    core.sketches.reset(0);
    while fixture.maintainer.maintain(fixture.now, 64) == Next::Now {
        steps.next().expect("the search does not end");
        leave_free(&fixture, 0);
    }
    fixture.expect(&model);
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

#[test]
fn assistants_search_beside_requests() {
    let (mut fixture, mut model) = plain();
    for _ in 0..3 {
        let assistant = fixture.maintainer.add_assistant().unwrap();
        std::thread::spawn(move || assistant.run(|| ()));
    }
    fixture.maintainer.set_idle_cpus(3);
    let (source, mut handle) = (model.clone(), fixture.store.handle().unwrap());
    std::thread::scope(|scope| {
        let user = scope.spawn(|| {
            let mut random = Rng::with_seed(2);
            for _ in 0..3000 {
                let page = random.usize(..ALL);
                let like = relocated(&mut random, &source[page * PAGE..][..PAGE]);
                model[page * PAGE..][..PAGE].copy_from_slice(&like);
                handle.write((page * PAGE) as u64, &like).unwrap();
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        while !user.is_finished() {
            fixture.maintainer.compact();
        }
    });
    fixture.maintainer.compact();
    // These pages have poor sketches, so a page that is tried without its neighbours may not find its like.
    assert!(fixture.pages(PageKind::Difference) > ALL / 3);
    fixture.expect(&model);
    fixture.expect_no_leak();
}

#[test]
fn damage_costs_one_difference_or_the_pages_of_one_reference() {
    let mut noticed = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut fixture = TestStore::new(Options::new(MIB as u64));
        let model = like_heaps(&mut random, 3, 6);
        fixture.write(0, &model).unwrap();
        fixture.maintainer.compact();
        let (core, victim) = (fixture.store.0.core.clone(), random.u32(..18));
        let member = |page| core.table.lock(page).get(page).member().unwrap();
        if member(victim).tier != Tier::Difference {
            continue;
        }
        let reference = core.reference_of(member(victim)).unwrap();
        let mut at_risk = vec![victim as usize];
        let address = if seed % 3 == 0 {
            let uses_it = |page: &usize| {
                let member = member(*page as u32);
                member.tier == Tier::Difference && core.reference_of(member) == Some(reference)
            };
            at_risk = Vec::from_iter((0..18).filter(uses_it));
            member(reference).address
        } else {
            member(victim).address
        };
        // The first 12 bytes of a difference are its header and its reference's number.
        let position = random.usize(
            ..if seed % 3 == 1 {
                12
            } else {
                core.slabs.size_at(address)
            },
        );
        flip_in_object(&fixture, address, position, random.u8(..8));

        let damaged = damaged_pages(&mut fixture, &model);
        assert!(
            damaged.iter().all(|page| at_risk.contains(page)),
            "seed {seed}"
        );
        noticed += usize::from(!damaged.is_empty());
        if random.bool() {
            // Freeing a damaged difference must not take a link from another reference.
            fixture
                .write(
                    victim as usize * PAGE,
                    &model[victim as usize * PAGE..][..PAGE],
                )
                .unwrap();
        }
        fixture.maintainer.compact();
        assert!(
            damaged_pages(&mut fixture, &model)
                .iter()
                .all(|page| damaged.contains(page)),
            "seed {seed}"
        );
        let mut fixture = fixture.reopen();
        assert!(
            damaged_pages(&mut fixture, &model)
                .iter()
                .all(|page| damaged.contains(page)),
            "seed {seed}"
        );
        fixture.expect_no_leak();
    }
    assert!(noticed > 150, "{noticed}");
}
