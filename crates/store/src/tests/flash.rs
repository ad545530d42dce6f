//! Tests the flash tier: which pages move there, the write budget, and I/O faults.

use std::os::unix::fs::FileExt;

use super::damage::damaged_pages;
use super::*;

const TODAY: u64 = 20_000;
const ALL: Job = Job::WriteBack(Duration::ZERO);

fn limited(flash_bytes: usize) -> TestStore {
    TestStore::with_flash(
        Options::new(256 * MIB as u64).limit(6 * MIB as u64),
        flash_bytes,
    )
}

#[test]
fn incompressible_pages_spill_first_and_flash_is_encrypted() {
    let mut random = Rng::with_seed(1);
    let mut fixture = limited(32 * MIB);
    let model = [heap(&mut random, 0, 1024), noise(&mut random, 4096)].concat();
    fixture.write(0, &model[..4 * MIB]).unwrap();
    fixture.wait(10);
    fixture.write(4 * MIB, &model[4 * MIB..]).unwrap();
    assert_eq!(fixture.pages(PageKind::Hot), 1024);
    assert!(fixture.store.stats().memory_bytes <= 6 * MIB as u64);
    fixture.expect(&model);

    let mut stored = vec![0; 32 * MIB];
    fixture
        .backing
        .as_ref()
        .unwrap()
        .read_exact_at(&mut stored, 0)
        .unwrap();
    let secret = &model[4 * MIB + 100..][..16];
    assert!(!stored.windows(16).any(|window| window == secret));
}

#[test]
fn a_hot_set_settles_in_ram() {
    let mut random = Rng::with_seed(2);
    let mut fixture = limited(64 * MIB);
    fixture.write(0, &heap(&mut random, 0, 20_000)).unwrap();
    let mut reads = Vec::new();
    for _ in 0..10 {
        let before = fixture.store.flash_figures(TODAY).pages_read;
        for _ in 0..20 {
            (0..200).for_each(|_| drop(fixture.read(random.usize(..1250) * 16 * PAGE, PAGE)));
            fixture.wait(0);
        }
        fixture.wait(1);
        reads.push(fixture.store.flash_figures(TODAY).pages_read - before);
    }
    assert!(reads[0] > 1250 && reads[9] < 40, "{reads:?}");
}

#[test]
fn collection_keeps_a_nearly_full_log_going() {
    let mut random = Rng::with_seed(3);
    let mut fixture = limited(24 * MIB);
    let mut model = noise(&mut random, 5000);
    fixture.write(0, &model).unwrap();
    fixture.overwrite_at_random(&mut random, 20_000, &mut model);
    assert!(fixture.store.flash_figures(TODAY).collected > 0);
    fixture.expect(&model);

    // Once both RAM and flash are full, writes are refused and no data is lost.
    assert_eq!(
        fixture.write(128 * MIB, &noise(&mut random, 4096)),
        Err(Error::NoSpace)
    );
    fixture.expect(&model);
    fixture.expect_no_leak();
    fixture.wait(5);
    let mut segments = vec![1; 23 * MIB];
    fixture
        .backing
        .as_ref()
        .unwrap()
        .read_exact_at(&mut segments, MIB as u64)
        .unwrap();
    assert!(
        segments.iter().filter(|&&byte| byte != 0).count() <= MIB / 2,
        "emptied segments were kept"
    );
}

#[test]
fn idle_data_moves_to_flash_within_the_daily_budget() {
    let mut fixture = TestStore::with_flash(Options::new(64 * MIB as u64), 32 * MIB);
    fixture.shared_region.set_write_budget(Some(3 * MIB as u64));
    let model = noise(&mut Rng::with_seed(4), 2048);
    fixture.write(0, &model).unwrap();
    fixture.wait(8 * 3600);
    assert_eq!(fixture.pages(PageKind::Flash), 0);
    fixture.wait(15 * 3600);
    assert!((2 * MIB..=3 * MIB).contains(&(fixture.store.flash_figures(TODAY).written as usize)));
    assert_eq!(fixture.run_job(ALL), Err(FlashStop::Budget));
    assert!(fixture.wait(3 * 86_400) < 20);
    assert_eq!(fixture.pages(PageKind::Flash), 2048);
    fixture.expect(&model);
}

#[test]
fn full_ram_overrides_the_budget_and_the_ledger_outlives_the_device() {
    let mut fixture = limited(32 * MIB);
    fixture.shared_region.set_write_budget(Some(MIB as u64));
    let model = noise(&mut Rng::with_seed(5), 3000);
    fixture.write(0, &model).unwrap();
    fixture.expect(&model);
    let written = fixture.store.flash_figures(TODAY).written_today;
    assert!(written > 6 * MIB as u64);

    let file = fixture.backing.take().unwrap();
    let next = TestStore::on_backing(Options::new(MIB as u64), file.try_clone().unwrap());
    let today = |fixture: &TestStore, day| fixture.store.flash_figures(day).written_today;
    assert!((written..=written + 4 * MIB as u64).contains(&today(&next, TODAY)));
    assert_eq!(
        (today(&next, TODAY - 9), today(&next, TODAY + 1)),
        (today(&next, TODAY), 0)
    );

    for torn in [0, 4096] {
        let mut block = [0; 4096];
        file.read_exact_at(&mut block, torn).unwrap();
        file.write_all_at(&[0xff; 30], torn + 30).unwrap();
        assert!(
            today(
                &TestStore::on_backing(Options::new(MIB as u64), file.try_clone().unwrap()),
                TODAY
            ) > MIB as u64
        );
        file.write_all_at(&block, torn).unwrap();
    }
}

#[test]
fn a_failed_write_leaves_the_data_in_ram() {
    let mut fixture = limited(8 * MIB);
    let model = heap(&mut Rng::with_seed(6), 0, 500);
    fixture.write(0, &model).unwrap();
    let path = format!(
        "/proc/self/fd/{}",
        std::os::fd::AsRawFd::as_raw_fd(fixture.backing.as_ref().unwrap())
    );
    let mut fixture = TestStore::open(
        fixture.shared_region.clone(),
        Some(File::open(path).unwrap()),
    );
    assert_eq!(fixture.run_job(ALL), Err(FlashStop::Failing));
    let figures = fixture.store.flash_figures(TODAY);
    assert!(figures.errors > 0 && figures.last_error.is_some());
    assert_eq!(fixture.pages(PageKind::Flash), 0);
    fixture.expect(&model);
}

#[test]
fn flipped_bits_torn_writes_and_a_shrunken_file_fail_only_their_pages() {
    let mut random = Rng::with_seed(7);
    let mut fixture = TestStore::with_flash(Options::new(16 * MIB as u64), 8 * MIB);
    let mut model = noise(&mut random, 1024);
    fixture.write(0, &model).unwrap();
    fixture.run_job(ALL).unwrap();
    let file = fixture.backing.as_ref().unwrap().try_clone().unwrap();
    file.write_all_at(b"x", (2 * MIB + 77) as u64).unwrap();
    file.write_all_at(&[0; 8192], (3 * MIB + 8192) as u64)
        .unwrap();
    let damaged = damaged_pages(&mut fixture, &model);
    assert!((3..=5).contains(&damaged.len()), "{damaged:?}");

    // Garbage collection moves the neighbours of the damaged pages. The damaged pages must still fail.
    for _ in 0..12 {
        for page in (0..1024)
            .filter(|page| !damaged.contains(page) && random.u8(..3) == 0)
            .collect::<Vec<_>>()
        {
            random.fill(&mut model[page * PAGE..][..PAGE]);
            fixture
                .write(page * PAGE, &model[page * PAGE..][..PAGE])
                .unwrap();
        }
        fixture.run_job(ALL).unwrap();
    }
    assert_eq!(damaged_pages(&mut fixture, &model), damaged);

    fixture.write(0, &model[..100 * PAGE]).unwrap();
    file.set_len(MIB as u64).unwrap();
    assert_eq!(
        damaged_pages(&mut fixture, &model).len(),
        fixture.pages(PageKind::Flash)
    );
    fixture.expect_no_leak();
}

#[test]
fn collection_that_the_budget_keeps_stopping_never_uses_up_the_free_segments() {
    for budget in [300 << 10, 600 << 10, 900 << 10] {
        let mut random = Rng::with_seed(budget);
        let mut fixture = TestStore::with_flash(Options::new(8 * MIB as u64), 8 * MIB);
        let mut model = noise(&mut random, 1060);
        fixture.write(0, &model).unwrap();
        fixture.run_job(ALL).unwrap();
        fixture.shared_region.set_write_budget(Some(budget));
        for _ in 0..60 {
            fixture.now += Duration::from_secs(DAY);
            fixture.overwrite_at_random(&mut random, 120, &mut model);
            let _ = fixture.run_job(ALL);
        }
        fixture.shared_region.set_write_budget(None);
        assert_eq!(fixture.run_job(ALL), Ok(()), "a budget of {budget}");
        fixture.expect(&model);
    }
}

#[test]
fn a_spent_budget_does_not_make_writers_wait_for_recompression() {
    let steps_with = |budget| {
        let mut random = Rng::with_seed(8);
        let mut fixture = limited(64 * MIB);
        fixture.shared_region.set_write_budget(budget);
        let data = heap(&mut random, 0, 24_000);
        let (filling, measured) = data.split_at(12_000 * PAGE);
        fixture.write(0, filling).unwrap();
        fixture.steps = 0;
        fixture.write(filling.len(), measured).unwrap();
        fixture.expect(&data);
        fixture.steps
    };
    let (unbounded, spent) = (steps_with(None), steps_with(Some(0)));
    assert!(spent <= 3 * unbounded, "{spent} steps against {unbounded}");
}

#[test]
fn a_spill_does_not_write_the_pages_that_a_stopped_spill_found() {
    let mut fixture = TestStore::with_flash(Options::new(MIB as u64), 8 * MIB);
    let model = noise(&mut Rng::with_seed(9), 100);
    fixture.write(0, &model).unwrap();
    fixture.shared_region.set_write_budget(Some(0));
    assert_eq!(fixture.run_job(ALL), Err(FlashStop::Budget));
    fixture.shared_region.set_write_budget(None);
    let long_idle = Job::WriteBack(Duration::from_secs(3600));
    assert_eq!(fixture.run_job(long_idle), Ok(()));
    assert_eq!(fixture.pages(PageKind::Flash), 0);
    assert_eq!(fixture.run_job(ALL), Ok(()));
    assert!(fixture.store.flash_figures(TODAY).written < 110 * PAGE as u64);
    fixture.expect(&model);
}

#[test]
fn watching_a_page_again_does_not_revive_a_stale_watch() {
    let mut fixture = TestStore::new(Options::new(MIB as u64));
    let core = fixture.store.0.core.clone();
    let data = noise(&mut Rng::with_seed(10), 2);
    fixture.write(0, &data).unwrap();
    let [first, neighbour] = [0, 1].map(|page| core.table.lock(page).watch(page));
    let is_valid = |watch| core.table.lock(0).unchanged(watch).is_some();
    assert!(is_valid(first) && is_valid(neighbour));
    fixture.write(0, &data[PAGE..]).unwrap();
    assert!(!is_valid(first) && is_valid(neighbour));
    let second = core.table.lock(0).watch(0);
    assert!(!is_valid(first) && is_valid(second));
}

/// Starts a new device on the backing store `file` on `day`, and tries to write 2 MiB to flash with a budget
/// of 1 MiB. The flag is true if any page was written.
fn spends_budget_on(day: u64, file: &File) -> (TestStore, bool) {
    let mut fixture =
        TestStore::on_backing(Options::new(4 * MIB as u64), file.try_clone().unwrap());
    fixture.shared_region.set_write_budget(Some(MIB as u64));
    fixture
        .write(0, &noise(&mut Rng::with_seed(day), 512))
        .unwrap();
    let has_written = writes_on(day, &mut fixture);
    (fixture, has_written)
}

fn writes_on(day: u64, fixture: &mut TestStore) -> bool {
    let before = fixture.pages(PageKind::Flash);
    fixture.now = SystemTime::UNIX_EPOCH + Duration::from_secs(day * DAY);
    let _ = fixture.run_job(ALL);
    fixture.pages(PageKind::Flash) > before
}

#[test]
fn a_wrong_date_neither_stops_the_budget_for_long_nor_renews_it() {
    let file = TestStore::with_flash(Options::new(MIB as u64), 8 * MIB)
        .backing
        .unwrap();
    let after_a_boot = |day| spends_budget_on(day, &file).1;
    assert!(after_a_boot(TODAY + 9000));
    assert!(!after_a_boot(TODAY));
    assert!(after_a_boot(TODAY + 1));

    // A board with no real-time clock boots in 1970, and then learns the date.
    let (mut board, has_written) = spends_budget_on(0, &file);
    assert!(!has_written && !writes_on(TODAY + 1, &mut board));
    assert!(!after_a_boot(TODAY + 1));
    // Another such board never learns the date.
    let (mut board, has_written) = spends_budget_on(0, &file);
    assert!(!has_written && writes_on(1, &mut board));
}

#[test]
fn idle_pages_do_not_wait_for_a_wrong_date() {
    let mut fixture = TestStore::with_flash(Options::new(4 * MIB as u64), 8 * MIB);
    let today = fixture.now;
    fixture.now += Duration::from_secs(9000 * DAY);
    fixture.shared_region.set_write_budget(Some(0));
    fixture
        .write(0, &noise(&mut Rng::with_seed(11), 512))
        .unwrap();
    fixture.wait(9 * DAY);
    fixture.now = today;
    fixture.shared_region.set_write_budget(None);
    fixture.wait(2 * DAY);
    assert_eq!(fixture.pages(PageKind::Flash), 512);
}
