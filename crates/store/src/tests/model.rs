//! Compares the store with a plain byte array under random requests.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::*;

/// Makes one random request, and applies it to `model` or checks it against `model`. `model` mirrors the
/// store from byte offset `base` on.
pub fn random_request(
    random: &mut Rng,
    handle: &mut Handle,
    base: usize,
    model: &mut [u8],
    source: &[u8],
) {
    let align = if random.bool() { PAGE } else { 1 };
    let offset =
        ((base + random.usize(..model.len())).next_multiple_of(align) - base).min(model.len());
    let length = random
        .usize(..12 * PAGE)
        .next_multiple_of(align)
        .min(model.len() - offset);
    let (position, part) = ((base + offset) as u64, &mut model[offset..offset + length]);
    match random.u8(..10) {
        0 => {
            handle.discard(position, length as u64).unwrap();
            part.fill(0);
        }
        1..=4 => {
            let from = random.usize(..source.len() / PAGE - 13) * PAGE;
            part.copy_from_slice(&source[from..from + length]);
            handle.write(position, part).unwrap();
        }
        _ => {
            let mut data = vec![0xee; length];
            handle.read(position, &mut data).unwrap();
            assert!(data == part, "{length} bytes at {position} are wrong");
        }
    }
}

#[test]
fn every_algorithm_and_frame_size_agrees_with_a_byte_array() {
    let algorithms = [
        Algorithm::Auto,
        Algorithm::Lz4,
        Algorithm::Zstd(1),
        Algorithm::Zstd(19),
    ];
    for (seed, algorithm) in (0..8).zip(algorithms.into_iter().cycle()) {
        let mut random = Rng::with_seed(seed);
        let mut model = vec![0; 3 * MIB + 1234];
        let mut options = Options::new(model.len() as u64).algorithm(algorithm);
        options.frame_bytes = options.frame_bytes.max(PAGE << (seed / 4 * 2));
        let (mut fixture, source) = (TestStore::new(options), assorted(&mut random, 2000));
        for round in 0..8 {
            (0..150).for_each(|_| {
                random_request(&mut random, &mut fixture.handle, 0, &mut model, &source)
            });
            fixture.store.verify().unwrap();
            fixture.wait(random.u64(..100));
            if round % 3 == 2 {
                fixture.maintainer.compact();
                fixture = fixture.reopen();
            }
        }
        fixture.expect(&model);
        fixture.expect_no_leak();
    }
}

#[test]
fn threads_agree_with_their_arrays_while_everything_moves() {
    // A thread's share is not a whole number of pages, so neighbouring threads write parts of the same page.
    const SHARE: usize = MIB + 1000;
    for seed in 0..3 {
        let mut fixture = TestStore::with_flash(Options::new(4 * SHARE as u64), 8 * MIB);
        let random = &mut Rng::with_seed(seed);
        let source = [assorted(random, 1000), like_heaps(random, 10, 50)].concat();
        let mut model = vec![0; 4 * SHARE];
        let (store, done) = (fixture.store.clone(), AtomicBool::new(false));
        thread::scope(|scope| {
            let mover = scope.spawn(|| {
                while !done.load(SeqCst) {
                    fixture.wait(40);
                    fixture.maintainer.compact();
                    let _ = fixture.run_job(Job::WriteBack(Duration::from_secs(2)));
                }
            });
            let users: Vec<_> = (model.chunks_mut(SHARE).enumerate())
                .map(|(number, share)| {
                    let (mut handle, source) = (store.handle().unwrap(), &source);
                    let mut random = Rng::with_seed(seed * 10 + number as u64);
                    scope.spawn(move || {
                        (0..4000).for_each(|_| {
                            random_request(&mut random, &mut handle, number * SHARE, share, source)
                        })
                    })
                })
                .collect();
            let mut verdict = Ok(());
            while verdict.is_ok() && !users.iter().all(|user| user.is_finished()) {
                verdict = store.verify();
                thread::sleep(Duration::from_millis(2));
            }
            let outcomes: Vec<_> = users.into_iter().map(|user| user.join()).collect();
            done.store(true, SeqCst);
            mover.join().unwrap();
            verdict.unwrap();
            assert!(outcomes.iter().all(Result::is_ok), "seed {seed}");
        });
        fixture.expect(&model);
        fixture.expect_no_leak();
    }
}

#[test]
fn patches_to_one_page_never_undo_each_other() {
    let store = Store::new(Options::new(PAGE as u64)).unwrap();
    thread::scope(|scope| {
        for number in 0..4 {
            let mut handle = store.handle().unwrap();
            scope.spawn(move || {
                for count in 0..3000_u64 {
                    let mut seen = [0; 8];
                    handle.read(number * 100, &mut seen).unwrap();
                    assert_eq!(u64::from_le_bytes(seen), count);
                    handle
                        .write(number * 100, &(count + 1).to_le_bytes())
                        .unwrap();
                }
            });
        }
    });
}

#[test]
fn ranges_are_checked_and_extents_follow_the_data() {
    let mut fixture = TestStore::new(Options::new(64 * MIB as u64));
    let size = fixture.store.size();
    assert_eq!(
        fixture.handle.write(size - 1, &[1, 2]),
        Err(Error::OutOfRange)
    );
    assert_eq!(fixture.handle.discard(u64::MAX, 2), Err(Error::OutOfRange));
    assert_eq!(fixture.handle.read(size, &mut []), Ok(()));
    fixture.write(9 * MIB, &[7; 3 * PAGE]).unwrap();
    let mut extent = |offset: usize| {
        let extent = fixture
            .handle
            .extent(offset as u64, size - offset as u64)
            .unwrap();
        (extent.length as usize, extent.has_data)
    };
    assert_eq!(extent(5), (9 * MIB - 5, false));
    assert_eq!(extent(9 * MIB + 1), (3 * PAGE - 1, true));
    assert_eq!(extent(10 * MIB), (54 * MIB, false));
    assert!(
        Store::new(Options::new(0)).is_err() && Store::new(Options::new(MAX_SIZE + 1)).is_err()
    );
    assert!(fixture.store.maintainer().is_err());
}
