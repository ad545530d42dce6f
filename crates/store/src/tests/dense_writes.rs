//! Tests of writes that compress densely because memory is short.

use std::cell::RefCell;

use super::*;
use crate::test_points::AT_RACE_POINT;

const PAGES: usize = 4096;

/// A store that holds [`PAGES`] hot pages of `data`, and has a dictionary for them. Maintenance postpones
/// whatever it may.
fn prepared(data: &[u8]) -> TestStore {
    let mut fixture = TestStore::new(Options::new(128 * MIB as u64));
    (fixture.maintainer.trainer, fixture.maintainer.throttled) = (None, true);
    install(&fixture.store, &dictionary(&data[..600 * PAGE]));
    write_with_maintenance(&mut fixture, 0, &data[..PAGES * PAGE]);
    assert_eq!(fixture.pages(PageKind::Hot), PAGES);
    fixture
}

fn write_with_maintenance(fixture: &mut TestStore, first: usize, data: &[u8]) {
    for (number, piece) in data.chunks(256 * PAGE).enumerate() {
        fixture.maintainer.maintain(fixture.now, 64);
        fixture.write((first + 256 * number) * PAGE, piece).unwrap();
    }
}

#[test]
fn a_store_that_fills_while_memory_is_short_is_at_once_denser_than_zstd() {
    let random = &mut Rng::with_seed(1);
    for data in [heap(random, 0, 2 * PAGES), pointers(random, 2 * PAGES)] {
        let (mut fixture, later) = (prepared(&data), &data[PAGES * PAGE..]);
        fixture.set_ram_left(700);
        write_with_maintenance(&mut fixture, PAGES, later);
        let (pages, bytes) = fixture.store.usage_of(PageKind::Warm);
        assert_eq!(pages as usize, PAGES);
        fixture.expect(&data);

        let mut peer = TestStore::new(Options::new(128 * MIB as u64).algorithm(Algorithm::Zstd(3)));
        peer.write(0, later).unwrap();
        assert!(bytes < peer.store.stats().compressed_bytes);
    }
}

#[test]
fn pages_that_only_replace_others_stay_fast_until_memory_is_pressing() {
    let data = heap(&mut Rng::with_seed(2), 0, PAGES);
    let mut fixture = prepared(&data);
    write_with_maintenance(&mut fixture, 0, &data);
    fixture.set_ram_left(700);
    write_with_maintenance(&mut fixture, 0, &data);
    assert_eq!(fixture.pages(PageKind::Hot), PAGES);

    fixture.set_ram_left(300);
    fixture.maintainer.maintain(fixture.now, 1);
    fixture.write(0, &data).unwrap();
    assert_eq!(fixture.pages(PageKind::Warm), PAGES);
    fixture.expect(&data);
}

/// An empty store with a reserve, as swap has, and with a dictionary for `data`.
fn like_swap(data: &[u8]) -> TestStore {
    let with_reserve = OpenOptions {
        reserve: 32 * MIB as u64,
        ..OpenOptions::default()
    };
    let region = SharedRegion::create(&Options::new(64 * MIB as u64), None).unwrap();
    let fixture = TestStore::hosted(region, None, with_reserve);
    while fixture.store.frames().refill(u64::MAX) {}
    install(&fixture.store, &dictionary(&data[..200 * PAGE]));
    fixture
}

/// An empty swap store whose maintenance postpones whatever it may, and the data to fill it with.
fn swap_on_a_busy_cpu() -> (TestStore, Vec<u8>) {
    let data = heap(&mut Rng::with_seed(6), 0, 2 * PAGES);
    let mut fixture = like_swap(&data);
    (fixture.maintainer.trainer, fixture.maintainer.throttled) = (None, true);
    (fixture, data)
}

/// Takes RAM from the machine, so that the store is past the dense watermark but below the reclaim watermark.
fn pass_the_dense_watermark(fixture: &TestStore) {
    while fixture.store.frames().refill(u64::MAX) {}
    let room = || fixture.store.frames().room();
    let machine = Some(MachineRoom {
        left: room().used_bytes() * 2 / 5,
        reclaim_below: 0,
        stop_below: Some(0),
    });
    fixture.store.set_environment(Environment {
        machine,
        ..Environment::default()
    });
    assert!(room().wants_dense_writes() && !room().is_low());
}

#[test]
fn swap_that_fills_past_the_dense_watermark_recompresses_back_to_it_on_a_busy_cpu() {
    let (mut fixture, data) = swap_on_a_busy_cpu();
    write_with_maintenance(&mut fixture, 0, &data);
    pass_the_dense_watermark(&fixture);

    while fixture.maintainer.maintain(fixture.now, 64) == Next::Now {}
    assert!(!fixture.store.frames().room().wants_dense_writes());
    assert!(!fixture.store.has_hot_backlog());
    assert!(fixture.pages(PageKind::Hot) > PAGES / 2);
    fixture.expect(&data);
}

#[test]
fn a_growing_program_that_also_changes_old_pages_gets_the_same_early_recompression() {
    let (mut fixture, data) = swap_on_a_busy_cpu();
    for (number, piece) in data.chunks(256 * PAGE).enumerate() {
        write_with_maintenance(&mut fixture, 256 * number, piece);
        // Two writes in five replace a page that the program has read back.
        let changed = fixture.read(0, 170 * PAGE);
        fixture.write(0, &changed).unwrap();
    }
    pass_the_dense_watermark(&fixture);

    while fixture.maintainer.maintain(fixture.now, 64) == Next::Now {}
    assert!(!fixture.store.frames().room().wants_dense_writes());
    fixture.expect(&data);
}

#[test]
fn swap_that_fills_only_because_a_program_scans_its_heap_leaves_a_busy_cpu_to_that_program() {
    let (mut fixture, data) = swap_on_a_busy_cpu();
    let (swapped, resident) = data.split_at(PAGES * PAGE);
    write_with_maintenance(&mut fixture, 0, swapped);
    // Each page that the program reads back keeps its slot, and pushes another page out.
    for (number, piece) in resident.chunks(256 * PAGE).enumerate() {
        fixture.read(number * piece.len(), piece.len());
        write_with_maintenance(&mut fixture, PAGES + 256 * number, piece);
    }
    pass_the_dense_watermark(&fixture);

    while fixture.maintainer.maintain(fixture.now, 64) == Next::Now {}
    assert_eq!(fixture.pages(PageKind::Hot), 2 * PAGES);
    fixture.expect(&data);
}

#[test]
fn on_an_exhausted_machine_writes_get_what_recompressing_hot_pages_frees() {
    let data = heap(&mut Rng::with_seed(5), 0, PAGES);
    let mut fixture = like_swap(&data);
    fixture.write(0, &data).unwrap();
    fixture.set_ram_left(0);
    fixture.maintainer.maintain(fixture.now, 64);
    let machine = Some(MachineRoom {
        left: 0,
        reclaim_below: 800 << 20,
        stop_below: Some(100 << 20),
    });
    fixture.store.set_environment(Environment {
        machine,
        ..Environment::default()
    });
    let full = fixture.store.frames().room();
    assert!(!full.has_room());
    while !fixture.store.frames().room().has_room() {
        assert_eq!(fixture.maintainer.maintain(fixture.now, 64), Next::Now);
    }
    assert!(fixture.store.frames().room().used < full.used && fixture.pages(PageKind::Hot) > 0);
}

/// A new dictionary arrives, and a scan passes the page, between a write's compression and its publication.
#[test]
fn a_scan_that_overtakes_a_dense_write_does_not_retire_its_dictionary() {
    thread_local!(static MEANWHILE: RefCell<Option<TestStore>> = const { RefCell::new(None) });
    thread_local!(static AFTERWARDS: RefCell<Option<TestStore>> = const { RefCell::new(None) });
    let data = heap(&mut Rng::with_seed(3), 0, PAGES);
    let mut fixture = prepared(&data);
    fixture.set_ram_left(700);
    fixture.maintainer.maintain(fixture.now, 64);
    fixture.wait_for_scan();
    let mut writer = fixture.store.handle().unwrap();
    MEANWHILE.set(Some(fixture));
    AT_RACE_POINT.set(|| {
        if let Some(mut fixture) = MEANWHILE.take() {
            install(
                &fixture.store,
                &dictionary(&heap(&mut Rng::with_seed(4), 1, 100)),
            );
            fixture.now += Duration::from_secs(1);
            fixture.maintainer.maintain(fixture.now, 1);
            AFTERWARDS.set(Some(fixture));
        }
    });
    writer.write(0, &data[..PAGE]).unwrap();
    AT_RACE_POINT.set(|| {});

    let mut fixture = AFTERWARDS.take().unwrap();
    assert_eq!(fixture.pages(PageKind::Warm), 1);
    fixture.wait_for_scan();
    fixture.expect(&data);
}

impl TestStore {
    /// Finishes the scan in progress, without advancing the clock.
    fn wait_for_scan(&mut self) {
        (0..100).for_each(|_| _ = self.maintainer.maintain(self.now, 64));
    }
}
