//! Tests how much memory the store takes from the kernel, and when it returns that memory.

use denseram_linux::counting::allocations;

use super::*;
use crate::frames::Purpose;
use crate::region::Word;
use crate::slot::Tier;

/// The resident bytes of the region, as the kernel counts them.
fn resident(fixture: &TestStore) -> usize {
    let (segment, page) = (fixture.shared_region.segment(), rustix::param::page_size());
    let mut pages = vec![0; segment.length() / page];
    segment.residency(0, &mut pages).unwrap();
    pages.iter().filter(|&&page| page & 1 != 0).count() * page
}

#[test]
fn tables_cost_only_where_data_is_and_freed_memory_goes_back() {
    let mut fixture = TestStore::new(Options::new(64 << 30));
    let data = noise(&mut Rng::with_seed(1), 4096);
    fixture.write(50 << 30, &data).unwrap();
    assert!((16 * MIB..18 * MIB).contains(&resident(&fixture)));
    assert!(resident(&fixture).abs_diff(fixture.store.stats().memory_bytes as usize) < MIB / 4);
    fixture.expect_no_leak();
    fixture.wait(5);
    assert!(resident(&fixture) < MIB, "{}", resident(&fixture));
}

#[test]
fn the_limit_holds_and_writing_resumes_after_scattered_discards() {
    let mut random = Rng::with_seed(2);
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64).limit(8 * MIB as u64));
    let mut model = heap(&mut random, 0, 16_384);
    let mut pages = 0;
    while fixture
        .write(pages * PAGE, &model[pages * PAGE..][..PAGE])
        .is_ok()
    {
        pages += 1;
        assert!(fixture.store.stats().memory_bytes <= 8 * MIB as u64);
    }
    assert_eq!(
        fixture.pages(PageKind::Hot),
        0,
        "refused before everything was recompressed"
    );
    assert!(resident(&fixture) <= 8 * MIB);
    assert_eq!(
        fixture.write(0, &noise(&mut random, 64)),
        Err(Error::NoSpace)
    );
    fixture.handle.discard(0, 64 * PAGE as u64).unwrap();
    model[..64 * PAGE].fill(0);
    fixture.expect(&model[..pages * PAGE]);

    for page in (0..pages).step_by(3) {
        fixture
            .handle
            .discard((page * PAGE) as u64, PAGE as u64)
            .unwrap();
        model[page * PAGE..][..PAGE].fill(0);
    }
    fixture.write(60 * MIB, &noise(&mut random, 256)).unwrap();
    fixture.expect(&model[..pages * PAGE]);
}

#[test]
fn scattered_writes_are_all_recompressed_before_one_is_refused() {
    let mut random = Rng::with_seed(6);
    let mut fixture = TestStore::new(Options::new(256 * MIB as u64).limit(16 * MIB as u64));
    let data = heap(&mut random, 0, 65_536);
    let mut order: Vec<_> = data.chunks(PAGE).enumerate().collect();
    random.shuffle(&mut order);
    // The writer outruns maintenance, and takes each frame as soon as maintenance frees it.
    let fit = order.iter().take_while(|(number, page)| {
        while fixture.handle.write((number * PAGE) as u64, page).is_err() {
            if !fixture.wait_for_room(|fixture| _ = fixture.maintainer.maintain(fixture.now, 64)) {
                return false;
            }
        }
        true
    });
    let fit = fit.count();
    assert!(fit < order.len(), "the test did not reach the limit");
    assert!(
        fixture.pages(PageKind::Hot) < fit / 100,
        "{} of {fit} pages are hot",
        fixture.pages(PageKind::Hot)
    );
    for (number, page) in &order[..fit] {
        assert_eq!(&fixture.read(number * PAGE, PAGE), page);
    }
}

#[test]
fn freed_pages_of_young_clusters_go_back_at_once() {
    let mut fixture = TestStore::new(Options::new(16 * MIB as u64));
    let mut model = heap(&mut Rng::with_seed(7), 0, 4096);
    fixture.write(0, &model).unwrap();
    // The first scan ages the pages by one. No time passes after that, so the pages never become idle.
    fixture.wait(0);
    fixture.maintainer.compact();
    fixture.wait(0);
    let sizes = |fixture: &TestStore| {
        [
            fixture.store.usage_of(PageKind::Cold).1,
            fixture.store.frames().used_bytes(),
        ]
    };
    let full = sizes(&fixture);
    // Every cluster keeps a page, so the discards alone free nothing.
    fixture.keep_one_in(8, &mut model);
    assert_eq!(sizes(&fixture), full);
    fixture.wait(0);
    let left = sizes(&fixture);
    assert!(
        left[0] < full[0] / 4 && left[1] < full[1] / 4,
        "{left:?} of {full:?} bytes"
    );
    fixture.expect(&model);
}

#[test]
fn pages_that_are_freed_during_a_compaction_are_left_to_the_next() {
    let used_after = |interrupts: bool| {
        let mut fixture = TestStore::new(Options::new(32 * MIB as u64));
        let mut model = heap(&mut Rng::with_seed(7), 0, 8192);
        fixture.write(0, &model).unwrap();
        fixture.wait(0);
        fixture.keep_one_in(2, &mut model);
        while interrupts && fixture.shared_region.0.get(Word::Moved) == 0 {
            let next = fixture.maintainer.maintain(fixture.now, 1);
            assert!(matches!(next, Next::Now | Next::Soon));
        }
        fixture.keep_one_in(16, &mut model);
        fixture.wait(0);
        fixture.expect(&model);
        fixture.store.frames().used_bytes()
    };
    let (interrupted, undisturbed) = (used_after(true), used_after(false));
    assert!(
        interrupted < undisturbed * 5 / 4,
        "{interrupted} bytes against {undisturbed}"
    );
}

#[test]
fn requests_and_maintenance_allocate_nothing() {
    let mut random = Rng::with_seed(3);
    let TestStore {
        shared_region,
        backing,
        now,
        ..
    } = TestStore::with_flash(
        Options::new(32 * MIB as u64).limit(4 * MIB as u64),
        16 * MIB,
    );
    let store = Store::open(
        &shared_region,
        OpenOptions {
            backing,
            ..OpenOptions::default()
        },
    )
    .unwrap();
    let (mut handle, mut maintainer) = (
        store.handle().unwrap(),
        store.maintainer_with(None).unwrap(),
    );
    let (data, mut buffer) = (assorted(&mut random, 600), vec![0; 9 * PAGE]);
    install(&store, &dictionary(&data));

    let before = allocations();
    for round in 0..3000 {
        store.set_algorithm(
            [
                Algorithm::Auto,
                Algorithm::Auto,
                Algorithm::Lz4,
                Algorithm::Zstd(9),
            ][round / 50 % 4],
        );
        let _ = handle.write(
            random.u64(..24 << 20),
            &data[random.usize(..580) * PAGE..][..9 * PAGE],
        );
        handle.read(random.u64(..24 << 20), &mut buffer).unwrap();
        let _ = handle.discard(random.u64(..24 << 20), 10_000);
        handle.extent(0, 1 << 20).unwrap();
        while maintainer.maintain(now + Duration::from_secs(round as u64 / 8), 64) == Next::Now {}
    }
    maintainer.compact();
    store.verify().unwrap();
    assert_eq!(allocations(), before);
    assert!(
        store.flash_figures(0).collected > 0,
        "the test did not reach collection"
    );
}

#[test]
fn with_a_reserve_writes_never_fault_and_never_wait() {
    let shared_region = SharedRegion::create(&Options::new(64 * MIB as u64), None).unwrap();
    let mut fixture = TestStore::hosted(
        shared_region,
        None,
        OpenOptions {
            reserve: 2 * MIB as u64,
            ..OpenOptions::default()
        },
    );
    let data = noise(&mut Rng::with_seed(4), 1024);
    assert_eq!(fixture.handle.write(0, &data), Err(Error::NoSpace));
    while fixture.store.frames().refill(u64::MAX) {}
    let refilled = resident(&fixture);
    assert_eq!(fixture.handle.write(0, &data), Err(Error::NoSpace));
    assert_eq!(resident(&fixture), refilled);
    assert!(fixture.pages(PageKind::Raw) > 256 && !fixture.store.frames().room().is_full());
    while fixture.handle.write(0, &data).is_err() {
        while fixture.store.frames().refill(u64::MAX) {}
    }
    fixture.expect(&data);
}

#[test]
fn a_sweep_drops_marked_slots_unless_they_were_written_since() {
    let frame_bytes = 4 * PAGE;
    let mut options = Options::new(MIB as u64);
    options.frame_bytes = frame_bytes;
    let bitmap = TestMarks::new(1);
    let mut fixture = TestStore::marked(SharedRegion::create(&options, None).unwrap(), &bitmap);
    let mut model = heap(&mut Rng::with_seed(5), 0, 256);
    fixture.write(0, &model).unwrap();
    bitmap.mark(0, 0b1110);
    fixture
        .write(2 * frame_bytes, &model[2 * frame_bytes..3 * frame_bytes])
        .unwrap();
    fixture.wait(1);
    for start in [frame_bytes, 3 * frame_bytes] {
        assert_eq!(
            fixture.handle.read(start as u64, &mut [0]),
            Err(Error::Swept)
        );
        fixture
            .handle
            .discard(start as u64, frame_bytes as u64)
            .unwrap();
        model[start..start + frame_bytes].fill(0);
    }
    fixture.expect(&model);
    assert_eq!(
        fixture.store.stats().data_bytes as usize,
        MIB - 2 * frame_bytes
    );
}

#[test]
fn zeroing_parts_of_duplicates_stays_within_the_limit() {
    const LIMIT: u64 = 6 * MIB as u64;
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64).limit(LIMIT));
    let original = noise(&mut Rng::with_seed(8), 256);
    for copy in 0..16 {
        fixture.write(copy * MIB, &original).unwrap();
        fixture.maintainer.compact();
    }
    let mut model = original.repeat(16);
    let mut refused = 0;
    for offset in (100..model.len()).step_by(PAGE) {
        match fixture.handle.discard(offset as u64, 8) {
            Ok(()) => model[offset..][..8].fill(0),
            Err(error) => refused += u32::from(error == Error::NoSpace),
        }
        // The owner's memory use varies, and each new measurement of it recomputes the watermarks.
        fixture.store.set_environment(Environment {
            overhead: (offset / PAGE % 2 * PAGE) as u64,
            ..Environment::default()
        });
        assert!(fixture.store.stats().memory_bytes <= LIMIT, "at {offset}");
    }
    assert!(refused > 0, "the test did not reach the limit");
    fixture.expect(&model);
    fixture.expect_no_leak();
}

#[test]
fn dictionaries_stay_within_the_limit() {
    const LIMIT: u64 = 3 * MIB as u64;
    let mut random = Rng::with_seed(9);
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64).limit(LIMIT));
    // The test runs no scan, so no dictionary is retired.
    let mut trainer = fixture.store.trainer().unwrap();
    for dialect in 0..7 {
        fixture
            .handle
            .write(0, &heap(&mut random, 2 * dialect, 600))
            .unwrap();
        if trainer.is_worth_a_try() {
            trainer.train_here();
        }
    }
    assert!(fixture.store.dictionaries() > 1);
    assert!(fixture.store.0.core.dictionaries.resident_bytes() <= LIMIT / 8);
}

#[test]
fn a_limit_that_the_tables_would_use_up_is_refused() {
    let refusal = Store::new(Options::new(MAX_SIZE).limit(8 * MIB as u64)).err();
    assert!(refusal.unwrap().to_string().contains("at least 15 MiB"));
    let store = Store::new(Options::new(MAX_SIZE).limit(15 * MIB as u64)).unwrap();
    let data = noise(&mut Rng::with_seed(10), 16);
    store.handle().unwrap().write(1 << 41, &data).unwrap();
}

#[test]
fn a_sweep_of_many_steps_misses_no_mark_and_then_ends() {
    const WORDS: usize = 200_000;
    for frame_bytes in [PAGE, 4 * PAGE] {
        let bitmap = TestMarks::new(WORDS);
        let options = Options {
            frame_bytes,
            ..Options::new((WORDS * 64 * frame_bytes) as u64)
        };
        let mut fixture = TestStore::marked(SharedRegion::create(&options, None).unwrap(), &bitmap);
        // In each of these bitmap words, system page 62 stays in use and page 63 is marked dead.
        let words = Vec::from_iter((0..3000).chain([70_000, WORDS - 1]));
        let freed_at = |word: usize| (word * 64 + 63) * frame_bytes;
        for &word in &words {
            let data = vec![1; 2 * frame_bytes];
            fixture
                .handle
                .write((freed_at(word) - frame_bytes) as u64, &data)
                .unwrap();
            bitmap.mark(word, 1 << 63);
        }
        fixture.wait(1);
        assert_eq!(
            fixture.store.stats().data_bytes as usize,
            words.len() * frame_bytes
        );
        for &word in &words {
            assert_eq!(fixture.read(freed_at(word) - 1, 1), [1]);
            let last_byte = (freed_at(word) + frame_bytes - 1) as u64;
            assert_eq!(fixture.handle.read(last_byte, &mut [0]), Err(Error::Swept));
        }
        // A write or a discard makes a swept slot readable again, and does not affect other swept slots.
        fixture.write(freed_at(0), &vec![0; frame_bytes]).unwrap();
        let (start, end) = (freed_at(1) as u64, freed_at(3) as u64);
        fixture.handle.discard(start, end - start).unwrap();
        let reads = [0, 1, 2, 3].map(|word| fixture.handle.read(freed_at(word) as u64, &mut [0]));
        assert_eq!(reads, [Ok(()), Ok(()), Ok(()), Err(Error::Swept)]);
        assert!(!fixture.store.0.core.dead.as_ref().unwrap().is_pending());
    }
}

#[test]
fn a_stream_of_writes_wakes_maintenance_once_a_mebibyte() {
    let mut fixture = TestStore::new(Options::new(8 * MIB as u64));
    fixture.write(0, &[1; PAGE]).unwrap();
    fixture.store.signals().maintenance.was_woken();
    let wake_ups = (1..=1024).filter(|page| {
        fixture
            .handle
            .write((page * PAGE) as u64, &[1; PAGE])
            .unwrap();
        fixture.store.signals().maintenance.was_woken()
    });
    assert_eq!(wake_ups.count(), 4);
}

#[test]
fn the_least_limit_that_is_accepted_holds_data_with_any_page_size() {
    for (frame_bytes, least_mebibytes) in [(4 << 10, 2), (16 << 10, 4), (64 << 10, 13)] {
        let options = |mebibytes: u64| Options {
            frame_bytes,
            ..Options::new(64 << 20).limit(mebibytes << 20)
        };
        assert!(SharedRegion::create(&options(least_mebibytes - 1), None).is_err());
        let data = noise(&mut Rng::with_seed(1), 64);
        let mut fixture = TestStore::new(options(least_mebibytes));
        fixture.write(0, &data).unwrap();
        fixture.expect(&data);
    }
}

#[test]
fn near_the_limit_only_maintenance_may_fill_slab_holes() {
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64));
    let data = heap(&mut Rng::with_seed(1), 0, 256);
    fixture.write(0, &data).unwrap();
    let core = &fixture.store.0.core;
    let room = core.frames.room();
    core.frames
        .change_marks(room.watermarks(room.used + 64, None));
    let mut encoder = codec::PageEncoder::new(codec::SharedCompressor::new().unwrap());
    let object = encoder.encode(data[..PAGE].try_into().unwrap(), codec::EncodeMethod::Lz4);
    let [_, hole, _] =
        [(); 3].map(|()| core.store(object, Tier::Hot, Purpose::Maintenance).unwrap());
    core.free(hole);
    assert_eq!(
        core.store(object, Tier::Hot, Purpose::Write).err(),
        Some(Error::NoSpace)
    );
}
