//! Pages move between the tiers in RAM as time passes.

use super::*;

fn filled(pages: usize) -> (Rig, Vec<u8>) {
    let mut rig = Rig::new(Options::new(128 * MIB as u64));
    let model = heap(&mut Rng::with_seed(1), 0, pages);
    rig.write(0, &model).unwrap();
    (rig, model)
}

#[test]
fn idle_pages_turn_warm_then_cold_and_then_nothing_wakes() {
    let (mut rig, model) = filled(2048);
    let mut bytes = vec![rig.store.stats().compressed_bytes];
    for (seconds, kind) in [(8, Kind::Hot), (30, Kind::Warm), (120, Kind::Cold)] {
        rig.wait(seconds);
        assert_eq!(rig.pages(kind), 2048, "{kind:?}");
        bytes.push(rig.store.stats().compressed_bytes);
    }
    assert!(bytes[2] < bytes[0] && bytes[3] < bytes[2], "{bytes:?}");
    assert_eq!(rig.wait(1_000_000), 0);
    rig.expect(&model);
}

#[test]
fn pages_that_are_read_often_become_hot_but_a_scan_changes_nothing() {
    let (mut rig, model) = filled(1024);
    rig.maintainer.compact();
    (0..4).for_each(|_| rig.expect(&model));
    assert_eq!(rig.pages(Kind::Hot), 0);
    (0..3).for_each(|_| drop(rig.read(5 * PAGE, PAGE)));
    assert_eq!(rig.pages(Kind::Hot), 1);
    rig.expect(&model);
}

#[test]
fn clusters_with_dead_pages_are_repacked() {
    let (mut rig, mut model) = filled(2048);
    rig.wait(300);
    let full = rig.store.stats();
    for page in (0..2048).step_by(2) {
        rig.handle
            .discard((page * PAGE) as u64, PAGE as u64)
            .unwrap();
        model[page * PAGE..][..PAGE].fill(0);
    }
    assert_eq!(rig.store.stats().compressed_bytes, full.compressed_bytes);
    rig.wait(60);
    assert!(rig.store.stats().compressed_bytes < full.compressed_bytes * 55 / 100);
    assert!(rig.store.stats().memory_bytes < full.memory_bytes * 80 / 100);
    rig.expect(&model);
}

#[test]
fn duplicates_are_stored_once_and_part_again() {
    let mut random = Rng::with_seed(2);
    let mut rig = Rig::new(Options::new(64 * MIB as u64));
    let original = [heap(&mut random, 0, 900), noise(&mut random, 100)].concat();
    rig.write(0, &original).unwrap();
    rig.wait(300);
    let once = rig.store.stats().compressed_bytes;
    // The last page comes more often than one shared page can be linked to.
    let mut model = [original.repeat(4), original[999 * PAGE..].repeat(300)].concat();
    rig.write(original.len(), &model[original.len()..]).unwrap();
    rig.wait(300);
    assert!(rig.store.stats().compressed_bytes < once * 105 / 100);
    assert_eq!(rig.store.stats().data_bytes as usize, model.len());

    let mut rig = rig.reopen();
    for offset in [10, original.len() + 5 * PAGE] {
        rig.write(offset, b"changed").unwrap();
        model[offset..][..7].copy_from_slice(b"changed");
    }
    rig.expect(&model);
    rig.expect_no_leak();
}

#[test]
fn drifting_data_gets_a_new_dictionary_and_the_old_one_retires() {
    let mut random = Rng::with_seed(3);
    let mut rig = Rig::new(Options::new(128 * MIB as u64));
    let mut model = Vec::new();
    let mut editions = Vec::new();
    for dialect in [0, 1] {
        for _ in 0..12 {
            let data = heap(&mut random, dialect, 1024);
            rig.write(model.len(), &data).unwrap();
            model.extend(data);
            rig.wait(0);
        }
        editions.push(rig.store.0.core.dictionaries.current());
    }
    assert!(editions[0].id != 0 && editions[0] != editions[1]);
    assert!(rig.store.dictionaries() > 1);
    rig.wait(300);
    assert_eq!(rig.store.dictionaries(), 1);
    rig.expect(&model);
}

#[test]
fn a_fixed_algorithm_is_kept() {
    let (mut rig, model) = filled(1024);
    rig.store.set_algorithm(Algorithm::Lz4);
    rig.wait(1000);
    rig.maintainer.compact();
    assert_eq!((rig.pages(Kind::Hot), rig.store.dictionaries()), (1024, 0));
    rig.store.set_algorithm(Algorithm::Auto);
    rig.wait(10);
    assert_eq!(rig.pages(Kind::Cold), 1024);
    rig.expect(&model);
}

#[test]
fn pages_that_lz4_left_raw_are_tried_again() {
    let mut random = Rng::with_seed(4);
    // Entropy coding shrinks these, and lz4 has none.
    let model = Vec::from_iter((0..MIB).map(|_| random.alphanumeric() as u8));
    let compact_after_a_restart = |rig: Rig| {
        let mut rig = rig.reopen();
        rig.maintainer.compact();
        rig
    };
    let idle = |mut rig: Rig| {
        rig.wait(10);
        rig
    };
    for remedy in [compact_after_a_restart, idle] {
        let mut rig = Rig::new(Options::new(MIB as u64).algorithm(Algorithm::Lz4));
        rig.write(0, &model).unwrap();
        assert_eq!(rig.pages(Kind::Raw), 256);
        rig.store.set_algorithm(Algorithm::Auto);
        let mut rig = remedy(rig);
        assert_eq!(rig.pages(Kind::Raw), 0);
        rig.expect(&model);
    }
}
