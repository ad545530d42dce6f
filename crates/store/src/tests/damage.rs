//! Tests that flipped bits cause errors for the affected pages only, and never wrong data.

use super::*;
use crate::slot::{Place, SlabAddress, Slot};

fn flip(fixture: &TestStore, offset: usize, bit: u8) {
    let mut mask = [0; 8];
    mask[offset % 8] = 1 << bit;
    fixture.shared_region.0.all_words()[offset / 8].fetch_xor(u64::from_ne_bytes(mask), SeqCst);
}

/// Flips one bit of the byte at `position` in an object.
pub fn flip_in_object(fixture: &TestStore, address: SlabAddress, position: usize, bit: u8) {
    let slabs = &fixture.store.0.core.slabs;
    slabs.for_each_piece(address, slabs.size_at(address), |offset, piece| {
        if piece.contains(&position) {
            flip(fixture, offset + position - piece.start, bit);
        }
    });
}

/// Returns the pages that fail to read, and asserts that all other pages match `model`.
pub fn damaged_pages(fixture: &mut TestStore, model: &[u8]) -> Vec<usize> {
    let mut handle = fixture.store.handle().unwrap();
    let mut page = [0; PAGE];
    let mut is_damaged = |number: &usize| match handle.read((number * PAGE) as u64, &mut page) {
        Ok(()) => {
            assert!(
                page == model[number * PAGE..][..PAGE],
                "page {number} is wrong"
            );
            false
        }
        Err(error) => {
            assert!(matches!(error, Error::Damaged | Error::Backing));
            true
        }
    };
    (0..model.len() / PAGE)
        .filter(|number| is_damaged(number))
        .collect()
}

#[test]
fn in_objects_of_every_kind() {
    let mut noticed = 0;
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let algorithm = [Algorithm::Auto, Algorithm::Auto, Algorithm::Lz4][seed as usize % 3];
        let mut fixture =
            TestStore::with_flash(Options::new(MIB as u64).algorithm(algorithm), 8 * MIB);
        let model = [heap(&mut random, 0, 16), noise(&mut random, 4)].concat();
        fixture.write(0, &model).unwrap();
        if seed % 3 == 1 {
            fixture.maintainer.compact();
        }
        let (core, victim) = (fixture.store.0.core.clone(), random.u32(..20));
        let slot = |page| core.table.lock(page).get(page);
        let address = slot(victim).member().unwrap().address;
        let neighbours: Vec<_> = (0..20)
            .filter(|&page| slot(page as u32).is_in(address))
            .collect();
        let length = core.slabs.size_at(address);
        let position = random.usize(..if seed % 2 == 0 { 8 } else { length });
        flip_in_object(&fixture, address, position, random.u8(..8));

        let damaged = damaged_pages(&mut fixture, &model);
        assert!(
            damaged.iter().all(|page| neighbours.contains(page)),
            "seed {seed}"
        );
        noticed += usize::from(!damaged.is_empty());
        let report = fixture.store.trainer().unwrap().read_all(|_| {});
        let first = damaged.first().map(|page| (page * PAGE) as u64);
        assert_eq!(
            (report.pages, report.unreadable, report.first_unreadable),
            (20, damaged.len() as u64, first)
        );
        let mut fixture = fixture.reopen();
        fixture.maintainer.compact();
        fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
        assert_eq!(damaged_pages(&mut fixture, &model), damaged, "seed {seed}");
        fixture.write(0, &model).unwrap();
        fixture.expect(&model);
        fixture.expect_no_leak();
    }
    assert!(noticed > 320, "{noticed}");
}

#[test]
fn in_a_dictionary() {
    let mut random = Rng::with_seed(1);
    let mut fixture = TestStore::new(Options::new(4 * MIB as u64));
    let model = heap(&mut random, 0, 1024);
    fixture.write(0, &model).unwrap();
    fixture.maintainer.compact();
    let current = fixture.store.0.core.dictionaries.current();
    let start = fixture.shared_region.0.dictionary_area(current.id).start;
    (0..200).for_each(|_| flip(&fixture, start + random.usize(..current.length()), 0));
    let mut fixture = fixture.reopen();
    assert!(!damaged_pages(&mut fixture, &model).is_empty());
    fixture.write(0, &model).unwrap();
    fixture.expect(&model);
}

#[test]
fn a_region_whose_leaves_are_in_impossible_frames_is_refused() {
    for is_used_twice in [false, true] {
        let mut fixture = TestStore::new(Options::new(8 * MIB as u64));
        fixture.write(0, &[1; PAGE]).unwrap();
        let (shared_region, region) = (fixture.shared_region.clone(), &fixture.shared_region.0);
        match is_used_twice {
            true => region.leaves()[1].store(region.leaves()[0].load(SeqCst), SeqCst),
            false => region.set(region::Word::TopFrame, 0),
        }
        drop(fixture);
        let error = Store::open(&shared_region, OpenOptions::default())
            .err()
            .unwrap();
        assert!(error.to_string().contains("damaged"), "{error}");
    }
}

#[test]
fn recovery_gives_up_only_the_pages_whose_slots_point_at_nothing() {
    let mut fixture = TestStore::with_flash(Options::new(8 * MIB as u64), 8 * MIB);
    let model = heap(&mut Rng::with_seed(1), 0, 4);
    fixture.write(0, &model).unwrap();
    let core = fixture.store.0.core.clone();
    let empty_shared_page = core.region.geometry.shared_pages().start;
    let past_the_end = slot::FlashRecord {
        position: 1 << 30,
        units: 4,
        dictionary: 0,
    };
    core.table
        .lock(1)
        .set(1, Slot::new(Place::Link(empty_shared_page)));
    core.table
        .lock(2)
        .set(2, Slot::new(Place::Flash(past_the_end)));
    drop(core);
    let mut fixture = fixture.reopen();
    assert_eq!(damaged_pages(&mut fixture, &model), [1, 2]);
    fixture.store.verify().unwrap();
}
