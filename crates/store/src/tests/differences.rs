//! Tests that like pages become differences, and that a reference lives exactly as long as it is of use.

use super::damage::{damaged_pages, flip_in_object};
use super::*;
use crate::references::SpareLink;
use crate::slot::{Slot, Tier};

pub const PROCESSES: usize = 4;
pub const EACH: usize = 300;
pub const ALL: usize = PROCESSES * EACH;

fn filled(mut fixture: TestStore) -> (TestStore, Vec<u8>) {
    let model = like_heaps(&mut Rng::with_seed(1), PROCESSES, EACH);
    fixture.write(0, &model).unwrap();
    (fixture, model)
}

pub fn plain() -> (TestStore, Vec<u8>) {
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
pub fn expect_nearly_all_differences(fixture: &TestStore, pages: usize) {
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
pub fn swap() -> (TestStore, Vec<u8>) {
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
