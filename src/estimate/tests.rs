//! Tests of sampling. The limits are so small that a few MiB behave like a large input.

use std::rc::Rc;
use std::time::Duration;

use denseram_store::{Options, Store};

use super::duplicates::{Duplicates, Sightings};
use super::population::{PageSource, Population, RUN_PAGES};
use super::report::Recommendation;
use super::*;

const NEVER: Duration = Duration::from_secs(3600);
const SMALL: Limits = Limits {
    stored_pages: 1024,
    compressed_pages: 2048,
    storing: NEVER,
    list_bytes: 1 << 20,
    listing: NEVER,
    reading: NEVER,
    total_time: NEVER,
};

/// `count` distinct pages, each with `noise` random bytes followed by zeros.
fn pages(count: usize, noise: usize, seed: u64) -> Vec<u8> {
    let (mut data, mut random) = (vec![0; count * PAGE], fastrand::Rng::with_seed(seed));
    data.chunks_mut(PAGE)
        .for_each(|page| random.fill(&mut page[..noise]));
    data
}

fn of_file(data: &[u8], limits: &Limits) -> Estimate {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, data).unwrap();
    estimate(
        Subject::Files(file.path()),
        Target::default(),
        limits,
        &|_, _| {},
    )
    .unwrap()
}

#[track_caller]
fn assert_near_a_real_store(estimate: &Estimate, data: &[u8]) {
    let store = Store::new(Options::new(data.len() as u64)).unwrap();
    store.handle().unwrap().write(0, data).unwrap();
    store.maintainer().unwrap().compact();
    let estimated = estimate.denseram.memory_bytes - estimate.denseram.fixed_bytes;
    let ratio = estimated as f64 / store.stats().memory_bytes as f64;
    assert!((0.9..1.1).contains(&ratio), "{ratio} for {estimate:#?}");
}

#[test]
fn a_thinned_list_keeps_whole_runs_evenly_spread() {
    let (mut population, source) = (Population::new(4096), Rc::new(PageSource::Process(1)));
    for pages in [7, 1 << 40, 100, 1 << 40] {
        population.add(&source, population.pages() * PAGE as u64, pages);
    }
    let pieces = population.into_pieces();
    assert!((32..=128).contains(&pieces.len()), "{}", pieces.len());
    assert!(pieces.iter().all(|it| u64::from(it.pages) == RUN_PAGES));
    // The first quarter of the list must be as evenly spread as the whole list.
    for count in [pieces.len(), pieces.len() / 4] {
        let stretch = (1 << 41) / count as u64;
        let stretches = pieces[..count]
            .iter()
            .map(|it| it.offset / PAGE as u64 / stretch);
        let mut stretches = Vec::from_iter(stretches);
        stretches.sort_unstable();
        assert_eq!(stretches, Vec::from_iter(0..count as u64));
    }
}

#[test]
fn the_estimate_for_mixed_data_is_near_a_real_store() {
    let data = [
        pages(2048, 300, 1),
        vec![0; 3000 * PAGE],
        pages(512, PAGE, 2).repeat(6),
        pages(2048, 2000, 3),
        pages(1, PAGE, 4).repeat(1000),
    ]
    .concat();
    let estimate = of_file(&data, &SMALL);
    assert_eq!(estimate.read_bytes, data.len() as u64);
    assert_near_a_real_store(&estimate, &data);
    assert_eq!(estimate.advice.choice, Recommendation::Denseram);

    let list_bytes = 32 << 10;
    let partly_read = of_file(
        &data,
        &Limits {
            list_bytes,
            ..SMALL
        },
    );
    assert!(partly_read.read_bytes < data.len() as u64 * 3 / 5);
    assert_near_a_real_store(&partly_read, &data);
}

#[test]
fn near_copies_count_although_the_trial_holds_few_of_them() {
    let original = pages(2048, 1000, 7);
    let mut data = original.repeat(4);
    for (number, page) in data.chunks_mut(PAGE).enumerate() {
        page[2000] = (number / 2048) as u8;
    }
    let estimate = of_file(
        &data,
        &Limits {
            stored_pages: 2048,
            ..SMALL
        },
    );
    assert_near_a_real_store(&estimate, &data);
    assert!(estimate.denseram_under_pressure.memory_bytes > 2 * estimate.denseram.memory_bytes);
}

#[test]
fn copies_are_inferred_from_a_share_of_the_data() {
    let mut random = fastrand::Rng::with_seed(1);
    for (share_read, kinds) in [
        (0.1, [1, 1]),
        (0.1, [1, 2]),
        (0.15, [3, 40]),
        (0.3, [10, 10]),
    ] {
        let mut seen = Vec::new();
        for copies in kinds {
            for _ in 0..200_000 / copies {
                let runs = (0..copies).filter(|_| random.f64() < share_read).count() as u32;
                seen.extend((runs > 0).then_some(Sightings {
                    runs,
                    compressed_runs: runs,
                    copies: runs,
                }));
            }
        }
        let duplicates = Duplicates::fit(seen.iter().copied(), share_read);
        let inferred = seen.iter().map(|&it| duplicates.weight(it)).sum::<f64>() / share_read;
        let ratio = inferred / f64::from(200_000 / kinds[0] + 200_000 / kinds[1]);
        assert!((0.9..1.1).contains(&ratio), "{kinds:?}: {ratio}");
    }
}

#[test]
fn when_time_runs_out_the_runs_count_as_they_are_and_it_says_so() {
    let data = pages(2048, 1000, 5);
    let total_time = Duration::ZERO;
    let hurried = of_file(
        &data,
        &Limits {
            total_time,
            ..SMALL
        },
    );
    assert!(hurried.notes[0].starts_with("Time ran out"), "{hurried:?}");
    let objects = hurried.denseram.memory_bytes - hurried.denseram.fixed_bytes;
    assert!((2048 * 1000..3 * MIB).contains(&objects), "{hurried:?}");
}

#[test]
fn the_advice_follows_the_figures() {
    let mut estimate = of_file(&pages(1, 100, 6), &SMALL);
    assert!(estimate.advice.text.starts_with("With only 4 KiB"));
    let cost = |memory: u64, holds: u64| Cost {
        memory_bytes: memory * MIB,
        fixed_bytes: MIB,
        size_bytes: GIB,
        half_of_ram_holds_bytes: (holds > 0).then_some(holds * MIB),
    };
    estimate.data_bytes = 100 * MIB;
    let (disk, swap) = (EstimatedUse::Mount, EstimatedUse::Swap);
    let (ours, zram) = (Recommendation::Denseram, Recommendation::Zram);
    for (usage, own, theirs, ram, choice, words) in [
        (
            disk,
            cost(20, 0),
            cost(30, 0),
            GIB,
            ours,
            "1.5 times the room",
        ),
        (
            disk,
            cost(30, 0),
            cost(31, 0),
            GIB,
            zram,
            "within the estimate's error",
        ),
        (
            disk,
            cost(40, 0),
            cost(31, 0),
            GIB,
            zram,
            "as much room or more",
        ),
        (
            disk,
            cost(102, 0),
            cost(101, 0),
            GIB,
            zram,
            "hardly compresses",
        ),
        (
            disk,
            cost(21, 0),
            cost(31, 0),
            20 * MIB,
            Recommendation::Neither,
            "does not fit",
        ),
        (
            swap,
            cost(40, 900),
            cost(31, 450),
            GIB,
            ours,
            "2.0 times the room",
        ),
        (
            swap,
            cost(40, 90),
            cost(31, 100),
            GIB,
            zram,
            "as much room or more",
        ),
    ] {
        (estimate.usage, estimate.ram_bytes) = (usage, ram);
        (estimate.denseram, estimate.zram_zstd, estimate.zram_lz4) = (own, theirs, cost(200, 0));
        let advice = advise(&estimate, "create".into());
        assert_eq!(
            (advice.choice, advice.command.is_some()),
            (choice, choice == ours)
        );
        assert!(advice.text.contains(words), "{advice:?}");
    }
}

#[test]
fn switch_is_advised_only_for_default_swap_under_systemd() {
    let command = |size, has_systemd| {
        let target = Target { ram: None, size };
        command_for(EstimatedUse::Swap, target, GIB, has_systemd)
    };
    assert_eq!(command(None, true), "sudo denseram switch");
    assert_eq!(command(None, false), "sudo denseram create swap --swap");
    assert_eq!(
        command(Some(GIB), true),
        "sudo denseram create swap --size 1G --swap"
    );
}
