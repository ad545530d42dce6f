use fastrand::Rng;

use super::{DifferenceCoder, Likeness, Sketch};
use crate::fuzz::{difference_coder, fuzz_difference};
use crate::page::{PAGE, Page, check};
use crate::page_words::{WORDS, put_word, word};

const EDGES: [u64; 8] = [
    0,
    1,
    u64::MAX,
    1 << 63,
    (1 << 63) - 1,
    1 << 31,
    1 << 40,
    (1 << 48) - 1,
];
const TEXT: &[u8] =
    b"A page is stored as its difference from a similar page, which is its reference. ";

/// A generator of our own, because the golden payloads must outlive any library's choice of algorithm.
fn numbers(mut state: u64) -> impl FnMut() -> u64 {
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 31
    }
}

/// A page of objects, as a process with its heap at `heap` would hold it.
fn heap_page(seed: u64, heap: u64) -> Page {
    let (mut next, mut page) = (numbers(seed), [0; PAGE]);
    let stride = 3 + next() % 20;
    for index in 0..WORDS as u64 {
        let value = match (seed + index % stride) % 8 {
            0 => heap + 8 * index,
            1 => heap + next() % 4096 * 16,
            2 => next() % 300,
            3 => (0x0800_0000 + next() % 512) << 32 | ((heap >> 12 & 0x7fff_ffff) + next() % 64),
            4 => u64::from_le_bytes(*TEXT[next() as usize % 70..].first_chunk().unwrap()),
            5 => heap + (1 << 33) + next() % 4 * 64,
            6 => next(),
            _ => 0,
        };
        put_word(&mut page, index as usize, value);
    }
    page
}

/// A page and its reference, from two processes. The page is rotated, and has `changes` other changes.
fn like_pages(seed: u64, changes: usize) -> (Page, Page) {
    let (reference, mut page) = (
        heap_page(seed, 0x7f12_3456_7000),
        heap_page(seed, 0x55aa_0bcd_e000),
    );
    let mut next = numbers(!seed);
    page.rotate_left(8 * (seed as usize % 3 * 7));
    for _ in 0..changes {
        let (index, other) = (next() as usize % WORDS, next() as usize % WORDS);
        let old = word(&page, index);
        let new = match next() % 8 {
            0 => EDGES[other % 8],
            1 => old.wrapping_add(EDGES[other % 8]),
            2 => old.wrapping_sub(next() >> (other % 64)),
            3 => old ^ 1 << (other % 64),
            4 => word(&page, other),
            5 => old.wrapping_add((next() % 9) << 32 | (next() % 9)),
            6 => {
                page.copy_within(other..other + 48, 7 * index);
                continue;
            }
            _ => next(),
        };
        put_word(&mut page, index, new);
    }
    (page, reference)
}

fn round_trip(
    coder: &mut DifferenceCoder,
    page: &Page,
    reference: &Page,
    alignment: usize,
) -> Vec<u8> {
    let (mut out, mut decoded) = (vec![0xff; 4 * PAGE], [0xee; PAGE]);
    let length = coder.encode(
        page,
        reference,
        Likeness {
            score: 0,
            alignment,
        },
        &mut out,
    );
    out.truncate(length.unwrap());
    coder.decode(&out, reference, &mut decoded).unwrap();
    assert!(decoded == *page);
    out
}

#[test]
fn like_pages_come_back() {
    let mut coder = difference_coder();
    for seed in 0..1000 {
        let (page, reference) = like_pages(seed, seed as usize % 300);
        let alignment =
            Likeness::of(&page, &reference).map_or(seed as usize % WORDS, |it| it.alignment);
        round_trip(&mut coder, &page, &reference, alignment);
    }
}

#[test]
fn edge_words_come_back() {
    let (mut coder, mut random) = (difference_coder(), Rng::with_seed(1));
    for _ in 0..500 {
        let [page, reference] = [(); 2].map(|()| {
            let (mut page, edges, spread) = ([0; PAGE], random.usize(1..=8), random.u64(1..4));
            for index in 0..WORDS {
                put_word(
                    &mut page,
                    index,
                    EDGES[random.usize(..edges)].wrapping_sub(random.u64(..spread)),
                );
            }
            page
        });
        round_trip(&mut coder, &page, &reference, random.usize(..WORDS));
    }
}

#[test]
fn a_payload_needs_exactly_its_length() {
    let mut coder = difference_coder();
    for seed in 0..100 {
        let (page, reference) = like_pages(seed, seed as usize);
        let payload = round_trip(&mut coder, &page, &reference, 0);
        for room in [0, 1]
            .into_iter()
            .chain(payload.len() - 6..payload.len() + 2)
        {
            let mut out = vec![0xff; room];
            let length = coder.encode(
                &page,
                &reference,
                Likeness {
                    score: 0,
                    alignment: 0,
                },
                &mut out,
            );
            assert_eq!(
                length.map(|length| &out[..length]),
                (room >= payload.len()).then_some(&payload[..])
            );
        }
        let longer = [&payload[..], &[0]].concat();
        assert!(coder.decode(&longer, &reference, &mut [0; PAGE]).is_err());
    }
}

#[test]
fn damaged_payloads_do_no_harm() {
    let (mut coder, mut random) = (difference_coder(), Rng::with_seed(2));
    for seed in 0..500 {
        let (page, reference) = like_pages(seed, 50);
        let payload = round_trip(&mut coder, &page, &reference, 0);
        let (mut flipped, mut noise) = (payload.clone(), vec![0; random.usize(..2 * PAGE)]);
        flipped[random.usize(..payload.len())] ^= 1 << random.u8(..8);
        random.fill(&mut noise);
        let (cut, same) = (
            &payload[..random.usize(..payload.len())],
            vec![seed as u8; noise.len()],
        );
        for damaged in [cut, &flipped, &noise, &same] {
            let _ = coder.decode(damaged, &reference, &mut [0; PAGE]);
        }
        // Damage leaves nothing behind in the coder.
        assert_eq!(round_trip(&mut coder, &page, &reference, 0), payload);
        fuzz_difference(&[&noise[..], &page][seed as usize % 2][..noise.len() / 2]);
    }
}

#[test]
fn moved_pages_are_found_and_small() {
    let mut coder = difference_coder();
    let shared = |a: &Page, b: &Page| {
        Sketch::of(a)
            .0
            .iter()
            .zip(Sketch::of(b).0)
            .any(|(a, b)| *a == b)
    };
    let mut found = 0;
    for seed in 0..100 {
        let (page, reference) = like_pages(seed, 0);
        found += usize::from(shared(&page, &reference));
        let likeness = Likeness::of(&page, &reference).unwrap();
        assert_eq!(likeness.alignment, seed as usize % 3 * 7);
        assert!(round_trip(&mut coder, &page, &reference, likeness.alignment).len() < 100);

        let mut noise = [0; PAGE];
        Rng::with_seed(seed).fill(&mut noise);
        assert!(!shared(&page, &noise) && Likeness::of(&page, &noise).is_none());
    }
    assert!(found >= 90, "{found}");
    assert!(Sketch::of(&[0; PAGE]).0.iter().all(Option::is_none));
    const { assert!(DifferenceCoder::BYTES < 32 << 10) };
}

/// If this fails, stored pages can no longer be read. A better encoder needs no change here.
/// `golden.bin` holds each payload after its length in two bytes.
#[test]
fn the_format_is_frozen() {
    let (mut coder, mut rest) = (difference_coder(), &include_bytes!("golden.bin")[..]);
    for seed in 0..12 {
        let (page, reference) = like_pages(seed, [0, 10, 60, 250][seed as usize % 4]);
        let (length, payload, mut decoded);
        (length, rest) = rest.split_first_chunk().unwrap();
        (payload, rest) = rest.split_at(u16::from_le_bytes(*length).into());
        decoded = [0; PAGE];
        coder.decode(payload, &reference, &mut decoded).unwrap();
        assert!(decoded == page);
    }
    // The payloads do not use every prior.
    assert_eq!(
        check(&super::priors::PRIORS.map(i8::cast_unsigned)),
        1_050_715_397
    );
}
