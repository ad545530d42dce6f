//! Tests that pages move between the RAM tiers as time passes.

use super::*;

fn filled(pages: usize) -> (TestStore, Vec<u8>) {
    let mut fixture = TestStore::new(Options::new(128 * MIB as u64));
    let model = heap(&mut Rng::with_seed(1), 0, pages);
    fixture.write(0, &model).unwrap();
    (fixture, model)
}

#[test]
fn idle_pages_turn_warm_then_cold_and_then_nothing_wakes() {
    let (mut fixture, model) = filled(2048);
    let mut bytes = vec![fixture.store.stats().compressed_bytes];
    for (seconds, kind) in [
        (8, PageKind::Hot),
        (30, PageKind::Warm),
        (120, PageKind::Cold),
    ] {
        fixture.wait(seconds);
        assert_eq!(fixture.pages(kind), 2048, "{kind:?}");
        bytes.push(fixture.store.stats().compressed_bytes);
    }
    assert!(bytes[2] < bytes[0] && bytes[3] < bytes[2], "{bytes:?}");
    assert_eq!(fixture.wait(1_000_000), 0);
    fixture.expect(&model);
}

#[test]
fn pages_that_are_read_often_become_hot_but_a_scan_changes_nothing() {
    let (mut fixture, model) = filled(1024);
    fixture.maintainer.compact();
    (0..4).for_each(|_| fixture.expect(&model));
    assert_eq!(fixture.pages(PageKind::Hot), 0);
    (0..3).for_each(|_| drop(fixture.read(5 * PAGE, PAGE)));
    assert_eq!(fixture.pages(PageKind::Hot), 1);
    fixture.wait(40);
    assert_eq!(fixture.pages(PageKind::Warm), 1);
    (0..3).for_each(|_| drop(fixture.read(5 * PAGE, PAGE)));
    assert_eq!(fixture.pages(PageKind::Hot), 1);
    fixture.expect(&model);
}

#[test]
fn throttling_postpones_recompression_until_memory_is_pressing() {
    let (mut fixture, model) = filled(2048);
    fixture.wait(4);
    let set_ram_left = |fixture: &mut TestStore, mib: u64| {
        fixture.set_ram_left(mib);
        assert!(fixture.store.frames().room().is_low());
    };
    fixture.maintainer.throttled = true;
    set_ram_left(&mut fixture, 700);
    (0..200).for_each(|_| _ = fixture.maintainer.maintain(fixture.now, 64));
    assert_eq!(fixture.pages(PageKind::Hot), 2048);
    fixture.maintainer.throttled = false;
    assert_eq!(fixture.maintainer.maintain(fixture.now, 64), Next::Soon);
    assert!(fixture.pages(PageKind::Hot) < 2048);

    fixture.maintainer.throttled = true;
    set_ram_left(&mut fixture, 300);
    (0..200).for_each(|_| _ = fixture.maintainer.maintain(fixture.now, 64));
    assert_eq!(fixture.pages(PageKind::Hot), 0);
    fixture.expect(&model);
}

#[test]
fn clusters_with_dead_pages_are_repacked() {
    let (mut fixture, mut model) = filled(2048);
    fixture.wait(300);
    let full = fixture.store.stats();
    for page in (0..2048).step_by(2) {
        fixture
            .handle
            .discard((page * PAGE) as u64, PAGE as u64)
            .unwrap();
        model[page * PAGE..][..PAGE].fill(0);
    }
    assert_eq!(
        fixture.store.stats().compressed_bytes,
        full.compressed_bytes
    );
    fixture.wait(60);
    assert!(fixture.store.stats().compressed_bytes < full.compressed_bytes * 55 / 100);
    assert!(fixture.store.stats().memory_bytes < full.memory_bytes * 80 / 100);
    fixture.expect(&model);
}

#[test]
fn duplicates_are_stored_once_and_split_when_written() {
    let mut random = Rng::with_seed(2);
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64));
    let original = [heap(&mut random, 0, 900), noise(&mut random, 100)].concat();
    fixture.write(0, &original).unwrap();
    fixture.wait(300);
    let once = fixture.store.stats().compressed_bytes;
    // The last page has more copies than one shared page can have links.
    let mut model = [original.repeat(4), original[999 * PAGE..].repeat(300)].concat();
    fixture
        .write(original.len(), &model[original.len()..])
        .unwrap();
    fixture.wait(300);
    assert!(fixture.store.stats().compressed_bytes < once * 105 / 100);
    assert_eq!(fixture.store.stats().data_bytes as usize, model.len());

    let mut fixture = fixture.reopen();
    for offset in [10, original.len() + 5 * PAGE] {
        fixture.write(offset, b"changed").unwrap();
        model[offset..][..7].copy_from_slice(b"changed");
    }
    fixture.expect(&model);
    fixture.expect_no_leak();
}

#[test]
fn drifting_data_gets_a_new_dictionary_and_the_old_one_retires() {
    let mut random = Rng::with_seed(3);
    let mut fixture = TestStore::new(Options::new(128 * MIB as u64));
    let mut model = Vec::new();
    let mut editions = Vec::new();
    for dialect in [0, 1] {
        for _ in 0..12 {
            let data = heap(&mut random, dialect, 1024);
            fixture.write(model.len(), &data).unwrap();
            model.extend(data);
            fixture.wait(0);
        }
        // No dictionary is trained until some page has become idle.
        assert_eq!(fixture.store.dictionaries() > 0, dialect > 0);
        fixture.wait(16);
        editions.push(fixture.store.0.core.dictionaries.current());
    }
    assert!(editions[0].id != 0 && editions[0] != editions[1]);
    assert!(fixture.store.dictionaries() > 1);
    fixture.wait(300);
    assert_eq!(fixture.store.dictionaries(), 1);
    fixture.expect(&model);
}

#[test]
fn a_fixed_algorithm_is_kept() {
    let (mut fixture, model) = filled(1024);
    fixture.store.set_algorithm(Algorithm::Lz4);
    fixture.wait(1000);
    fixture.maintainer.compact();
    assert_eq!(
        (fixture.pages(PageKind::Hot), fixture.store.dictionaries()),
        (1024, 0)
    );
    fixture.store.set_algorithm(Algorithm::Auto);
    fixture.wait(10);
    assert_eq!(fixture.pages(PageKind::Cold), 1024);
    fixture.expect(&model);
}

#[test]
fn pages_that_lz4_left_raw_are_tried_again() {
    let mut random = Rng::with_seed(4);
    // Entropy coding can shrink these pages, but lz4 has no entropy coding.
    let model = Vec::from_iter((0..MIB).map(|_| random.alphanumeric() as u8));
    let compact_after_a_restart = |fixture: TestStore| {
        let mut fixture = fixture.reopen();
        fixture.maintainer.compact();
        fixture
    };
    let idle = |mut fixture: TestStore| {
        fixture.wait(10);
        fixture
    };
    for remedy in [compact_after_a_restart, idle] {
        let mut fixture = TestStore::new(Options::new(MIB as u64).algorithm(Algorithm::Lz4));
        fixture.write(0, &model).unwrap();
        assert_eq!(fixture.pages(PageKind::Raw), 256);
        fixture.store.set_algorithm(Algorithm::Auto);
        let mut fixture = remedy(fixture);
        assert_eq!(fixture.pages(PageKind::Raw), 0);
        fixture.expect(&model);
    }
}

/// The number of pages of `data` that a store with a reserve accepts under a 4 MiB limit, with `dictionary`
/// installed and training turned off.
fn pages_accepted(data: &[u8], dictionary: Option<&[u8]>) -> usize {
    let options = Options::new(64 * MIB as u64).limit(4 * MIB as u64);
    let with_reserve = OpenOptions {
        reserve: MIB as u64,
        ..OpenOptions::default()
    };
    let mut fixture = TestStore::hosted(
        SharedRegion::create(&options, None).unwrap(),
        None,
        with_reserve,
    );
    fixture.maintainer.trainer = None;
    dictionary.inspect(|dictionary| install(&fixture.store, dictionary));
    let maintain = |fixture: &mut TestStore| {
        while fixture.store.frames().refill(u64::MAX) {}
        fixture.now += Duration::from_millis(1);
        fixture.maintainer.maintain(fixture.now, 64);
    };
    let mut taken = 0;
    loop {
        match fixture.handle.write(taken as u64, &data[taken..][..PAGE]) {
            Ok(()) => taken += PAGE,
            Err(Error::NoSpace) if fixture.wait_for_room(maintain) => {}
            Err(Error::NoSpace) => break,
            Err(error) => panic!("{error}"),
        }
    }
    fixture.expect(&data[..taken]);
    taken / PAGE
}

#[test]
fn a_dictionary_of_other_data_does_not_fill_the_store_early() {
    let mut random = Rng::with_seed(5);
    let word = |number: usize| match number % 5 {
        0 => random.u64(..),
        _ => 77_777_777,
    };
    let records = Vec::from_iter((0..2_500_000).map(word).flat_map(u64::to_le_bytes));
    let heap = pointers(&mut random, 30_000);
    for (data, other) in [(&records, &heap), (&heap, &records)] {
        let stale = dictionary(&other[..600 * PAGE]);
        let [with, without] = [Some(&stale[..]), None].map(|it| pages_accepted(data, it));
        // The dictionary itself takes a few percent of the limit.
        assert!(with * 10 >= without * 9, "{with} pages, against {without}");
    }
}

#[test]
fn assistants_change_nothing_but_the_thread_that_compresses() {
    let compressed = [0, 1, 3].map(|count| {
        let (mut fixture, model) = filled(1000);
        for number in 0..count {
            let assistant = fixture.maintainer.add_assistant().unwrap();
            // One assistant never runs, as if it got no CPU.
            if number != 1 {
                std::thread::spawn(move || assistant.run(|| ()));
            }
        }
        fixture.maintainer.set_idle_cpus(count);
        fixture.wait(300);
        assert_eq!(fixture.pages(PageKind::Cold), 1000);
        fixture.expect(&model);
        fixture.store.stats().compressed_bytes
    });
    assert_eq!(compressed, [compressed[0]; 3]);
}

#[test]
fn with_lz4_or_zstd_no_page_shares_anything_with_another() {
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd(3)] {
        let mut fixture = TestStore::new(Options::new(16 * MIB as u64).algorithm(algorithm));
        fixture
            .write(0, &heap(&mut Rng::with_seed(1), 0, 300).repeat(2))
            .unwrap();
        fixture.wait(300);
        fixture.maintainer.compact();
        assert_eq!(
            (fixture.pages(PageKind::Hot), fixture.store.dictionaries()),
            (600, 0)
        );
    }
}
