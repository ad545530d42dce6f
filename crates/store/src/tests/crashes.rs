//! Simulates a crash at every step of every kind of change, and then recovers and checks the store.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

/// Runs `mutate` once for each of its crash points, each time on a fresh store from `prepare`, and crashes at
/// that point. After recovery, each page must have its old contents or those that `after` gives, and no
/// memory may have leaked.
fn crash_everywhere(
    prepare: impl Fn() -> (TestStore, Vec<u8>),
    after: impl Fn(&[u8]) -> Vec<u8>,
    mutate: impl Fn(&mut TestStore, &[u8]),
) {
    for countdown in 1.. {
        let (mut fixture, before) = prepare();
        let after = after(&before);
        COUNTDOWN.set(countdown);
        let outcome = catch_unwind(AssertUnwindSafe(|| mutate(&mut fixture, &after)));
        COUNTDOWN.set(0);
        let finished = match outcome {
            Err(panic) if !panic.is::<Crash>() => std::panic::resume_unwind(panic),
            outcome => outcome.is_ok(),
        };

        // Recovery changes the region too, so crash during recovery as well.
        COUNTDOWN.set(1 + countdown % 5);
        let backing = fixture
            .backing
            .as_ref()
            .map(|file| file.try_clone().unwrap());
        let _ = catch_unwind(AssertUnwindSafe(|| {
            TestStore::open(fixture.shared_region.clone(), backing)
        }));
        COUNTDOWN.set(0);

        let mut fixture = fixture.reopen();
        let found = fixture.read(0, before.len());
        for (number, page) in found.chunks(PAGE).enumerate() {
            let is = |model: &[u8]| page == &model[number * PAGE..][..PAGE];
            assert!(
                is(&after) || (is(&before) && !finished),
                "page {number} after step {countdown}"
            );
        }
        mutate(&mut fixture, &after);
        fixture.expect(&after);
        fixture.expect_no_leak();
        if finished {
            assert!(countdown > 3, "the mutation did nothing");
            return;
        }
    }
}

/// A small store with pages in every state: same-filled, hot, clustered, raw, linked, differences and on flash.
pub fn varied() -> (TestStore, Vec<u8>) {
    let mut random = Rng::with_seed(1);
    let mut fixture = TestStore::with_flash(Options::new(4 * MIB as u64), 8 * MIB);
    let mut model = assorted(&mut random, 36);
    model[22 * PAGE..28 * PAGE].copy_from_slice(&like_heaps(&mut random, 3, 2));
    fixture.write(0, &model[..10 * PAGE]).unwrap();
    fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
    fixture
        .write(10 * PAGE, &model[10 * PAGE..28 * PAGE])
        .unwrap();
    fixture.maintainer.compact();
    assert!(fixture.pages(PageKind::Difference) >= 6);
    model.copy_within(11 * PAGE..14 * PAGE, 30 * PAGE);
    let like = relocated(&mut random, &model[22 * PAGE..23 * PAGE]);
    model[35 * PAGE..].copy_from_slice(&like);
    fixture.write(28 * PAGE, &model[28 * PAGE..]).unwrap();
    (fixture, model)
}

#[test]
fn in_writes() {
    let other =
        |before: &[u8]| [&before[..100], &assorted(&mut Rng::with_seed(2), 36)[100..]].concat();
    crash_everywhere(varied, other, |fixture, after| {
        fixture.handle.write(100, &after[100..]).unwrap()
    });
}

#[test]
fn in_the_first_write() {
    let empty = || (TestStore::new(Options::new(MIB as u64)), vec![0; 3 * PAGE]);
    crash_everywhere(
        empty,
        |_| heap(&mut Rng::with_seed(3), 0, 3),
        |fixture, after| fixture.handle.write(0, after).unwrap(),
    );
}

#[test]
fn in_discards() {
    let zeros = |before: &[u8]| vec![0; before.len()];
    crash_everywhere(varied, zeros, |fixture, after| {
        fixture.handle.discard(0, after.len() as u64).unwrap()
    });
}

#[test]
fn in_merging_and_clustering() {
    crash_everywhere(varied, <[u8]>::to_vec, |fixture, _| {
        fixture.maintainer.compact()
    });
}

#[test]
fn in_making_and_unmaking_references() {
    let like = || {
        let mut fixture = TestStore::new(Options::new(MIB as u64));
        let model = like_heaps(&mut Rng::with_seed(11), 2, 1);
        fixture.write(0, &model).unwrap();
        (fixture, model)
    };
    crash_everywhere(like, <[u8]>::to_vec, |fixture, _| {
        fixture.maintainer.compact();
        assert_eq!(fixture.pages(PageKind::Difference), 2);
    });
    let orphans = || {
        let (mut fixture, mut model) = like();
        fixture.maintainer.compact();
        fixture.handle.discard(0, PAGE as u64).unwrap();
        model[..PAGE].fill(0);
        (fixture, model)
    };
    crash_everywhere(orphans, <[u8]>::to_vec, |fixture, _| {
        fixture.maintainer.compact();
        assert_eq!(fixture.store.usage_of(PageKind::Difference), (0, 0));
    });
}

#[test]
fn in_ageing_and_promotion() {
    crash_everywhere(varied, <[u8]>::to_vec, |fixture, _| {
        (0..3 * 14).for_each(|number| drop(fixture.read(number % 14 * PAGE, PAGE)));
        fixture.wait(32);
    });
}

#[test]
fn in_write_back() {
    crash_everywhere(varied, <[u8]>::to_vec, |fixture, _| {
        fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap()
    });
}

#[test]
fn in_recompressing_under_memory_pressure() {
    let hot = || {
        let mut fixture = TestStore::new(Options::new(MIB as u64));
        let model = heap(&mut Rng::with_seed(10), 0, 24);
        fixture.write(0, &model).unwrap();
        (fixture, model)
    };
    crash_everywhere(hot, <[u8]>::to_vec, |fixture, _| {
        fixture.wait(5);
        fixture.set_ram_left(0);
        fixture.wait(0);
        assert_eq!(fixture.pages(PageKind::Hot), 0);
    });
}

/// A store whose slabs are three quarters empty.
fn with_sparse_slabs() -> (TestStore, Vec<u8>) {
    let mut fixture = TestStore::new(Options::new(MIB as u64));
    let mut model = noise(&mut Rng::with_seed(4), 96);
    // Make the pages slightly compressible. Raw pages never share a frame, so they would leave no holes.
    model.chunks_mut(PAGE).for_each(|page| page[..1000].fill(0));
    fixture.write(0, &model).unwrap();
    fixture.keep_one_in(4, &mut model);
    (fixture, model)
}

#[test]
fn in_slab_compaction_without_a_free_frame() {
    let full = with_sparse_slabs().0.store.frames().used_bytes();
    crash_everywhere(with_sparse_slabs, <[u8]>::to_vec, |fixture, _| {
        let unfilled_reserve = OpenOptions {
            reserve: 2 * MIB as u64,
            ..OpenOptions::default()
        };
        *fixture = TestStore::hosted(fixture.shared_region.clone(), None, unfilled_reserve);
        fixture.maintainer.compact();
        assert!(fixture.store.frames().used_bytes() < full);
    });
}

#[test]
fn in_slab_compaction() {
    crash_everywhere(with_sparse_slabs, <[u8]>::to_vec, |fixture, _| {
        fixture.maintainer.compact();
        assert!(
            fixture.store.frames().used_bytes()
                <= 28 * fixture.shared_region.0.geometry.frame_bytes as u64
        );
    });
}

#[test]
fn in_collection() {
    // Twelve of the fourteen segments are in use, and each holds only a few records.
    let sparse = || {
        let mut fixture = TestStore::with_flash(Options::new(MIB as u64), 8 * MIB);
        let model = heap(&mut Rng::with_seed(5), 0, 26);
        for (number, pair) in model.chunks(2 * PAGE).enumerate() {
            fixture.write(number * 2 * PAGE, pair).unwrap();
            if number < 12 {
                fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
                fixture = fixture.reopen();
            }
        }
        (fixture, model)
    };
    let write_back = |fixture: &mut TestStore, _: &[u8]| {
        fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap()
    };
    let (mut fixture, _) = sparse();
    let before = fixture.store.flash_figures(0).collected;
    write_back(&mut fixture, &[]);
    assert!(fixture.store.flash_figures(0).collected > before);
    crash_everywhere(sparse, <[u8]>::to_vec, write_back);
}

#[test]
fn in_sweeping_dead_slots() {
    const FREED: u64 = 0x0000_00f7_7e5d_b6ee;
    let swept = |before: &[u8]| {
        let mut after = before.to_vec();
        for (_, page) in (0..)
            .zip(after.chunks_mut(PAGE))
            .filter(|(number, _)| FREED >> number & 1 != 0)
        {
            page.fill(0);
        }
        after
    };
    let prepare = || {
        let mut fixture = TestStore::new(Options::new(MIB as u64));
        let model = assorted(&mut Rng::with_seed(8), 40);
        fixture.write(0, &model[..24 * PAGE]).unwrap();
        fixture.maintainer.compact();
        fixture.write(24 * PAGE, &model[24 * PAGE..]).unwrap();
        (fixture, model)
    };
    crash_everywhere(prepare, swept, |fixture, _| {
        let bitmap = TestMarks::new(1);
        *fixture = TestStore::marked(fixture.shared_region.clone(), &bitmap);
        bitmap.mark(0, FREED);
        fixture.wait(0);
        // Reopen without the bitmap, so that swept pages read as zeros, as the model expects.
        *fixture = TestStore::open(fixture.shared_region.clone(), None);
    });
}

#[test]
fn in_repacking_half_dead_clusters() {
    // `repack` writes and discards 1 MiB of same-filled pages. That triggers a repack, and adds no clusters
    // of its own to repack.
    let half_dead = || {
        let mut fixture = TestStore::new(Options::new(2 * MIB as u64));
        let mut model = noise(&mut Rng::with_seed(9), 32);
        model.chunks_mut(PAGE).for_each(|page| page[1000..].fill(0));
        fixture.write(0, &model).unwrap();
        fixture.maintainer.compact();
        fixture.keep_one_in(3, &mut model);
        (fixture, model)
    };
    let repack = |fixture: &mut TestStore, _: &[u8]| {
        fixture.write(MIB, &[1; MIB]).unwrap();
        fixture.wait(0);
        fixture.handle.discard(MIB as u64, MIB as u64).unwrap();
        fixture.wait(0);
    };
    let (mut fixture, _) = half_dead();
    let before = fixture.store.usage_of(PageKind::Cold).1;
    repack(&mut fixture, &[]);
    assert!(fixture.store.usage_of(PageKind::Cold).1 < before / 2);
    crash_everywhere(half_dead, <[u8]>::to_vec, repack);
}

#[test]
fn in_changing_dictionaries() {
    let mut random = Rng::with_seed(6);
    let dictionaries = [0, 1].map(|dialect| dictionary(&heap(&mut random, dialect, 100)));
    let prepare = || {
        let mut fixture = TestStore::new(Options::new(MIB as u64));
        install(&fixture.store, &dictionaries[0]);
        let model = heap(&mut Rng::with_seed(7), 1, 9);
        fixture.write(0, &model).unwrap();
        (fixture, model)
    };
    crash_everywhere(prepare, <[u8]>::to_vec, |fixture, _| {
        install(&fixture.store, &dictionaries[1]);
        fixture.maintainer.compact();
        assert_eq!(fixture.store.dictionaries(), 1);
    });
}

#[test]
fn a_region_of_another_format_is_refused() {
    let fixture = TestStore::new(Options::new(MIB as u64));
    assert!(SharedRegion::attach(fixture.shared_region.segment().id()).is_ok());
    fixture
        .shared_region
        .0
        .set(region::Word::Version, region::FORMAT_VERSION + 1);
    let refusal = SharedRegion::attach(fixture.shared_region.segment().id())
        .err()
        .unwrap()
        .to_string();
    assert!(refusal.contains("format 4"), "{refusal}");
}
