//! Tests that every codec round-trips, and that no input makes a decoder go out of bounds.

use super::page_words::{WORDS, put_word, word};
use fastrand::Rng;

use super::dictionary::{self, EncodingDictionary};
use super::fuzz::{Codecs, fuzz_codecs};
use super::object::Codec;
use super::zstd::{CompressorInput, Effort};
use super::*;

/// A page of heap objects with a random stride, in which each field follows a random pattern. Some pages are
/// then partly overwritten with noise, text or zeros.
pub fn objects(random: &mut Rng) -> Page {
    let any = |random: &mut Rng| random.u64(..) >> random.u32(..64) << random.u32(..40);
    let stride = 1 + random.usize(..300) % (1 << random.u32(..10));
    let fields = Vec::from_iter((0..stride).map(|_| (random.u8(..9), any(random) >> 16)));
    let mut page = [0; PAGE];
    for index in 0..WORDS {
        let (behaviour, base) = fields[index % stride];
        let value = match behaviour {
            0..=2 => base,
            3 => 0,
            4 => base.wrapping_add(48 * index as u64),
            5 => base.wrapping_sub(8 * random.u64(..500)),
            6 => word(&page, random.usize(..=index)),
            7 => random.u64(..100) << 32,
            _ => any(random),
        };
        put_word(&mut page, index, value);
    }
    let start = random.usize(..PAGE);
    let part = &mut page[start..random.usize(start..=PAGE)];
    match random.u8(..8) {
        0 => random.fill(part),
        1 => part.fill_with(|| b"eetao in"[random.usize(..8)]),
        2 => part.fill(0),
        _ => {}
    }
    page
}

/// `count` pages from [`objects`], followed by pages that are edge cases for the codecs.
fn pages(seed: u64, count: usize) -> Vec<Page> {
    let random = &mut Rng::with_seed(seed);
    let mut pages = Vec::from_iter((0..count).map(|_| objects(random)));
    pages.extend([[0; PAGE], [0xff; PAGE]]);
    pages.push(std::array::from_fn(|_| random.u8(..)));
    pages.push(std::array::from_fn(|_| random.alphanumeric() as u8));
    for at in [0, 7, 8, PAGE - 17, PAGE - 9, PAGE - 1] {
        pages.push(std::array::from_fn(|index| u8::from(index == at) << 7));
    }
    pages
}

fn page_encoder() -> PageEncoder {
    PageEncoder::new(SharedCompressor::new().unwrap())
}

#[test]
fn every_written_page_comes_back_and_each_method_uses_only_its_own_codecs() {
    let (mut codecs, mut encoder) = (Codecs::trained_on(Vec::new()), page_encoder());
    let pages = pages(1, 2000);
    for (method, expected) in [
        (
            EncodeMethod::Fastest,
            &[Codec::Raw, Codec::Lz4, Codec::Zstd, Codec::Stride][..],
        ),
        (EncodeMethod::Lz4, &[Codec::Raw, Codec::Lz4]),
        (EncodeMethod::Zstd(3), &[Codec::Raw, Codec::Zstd]),
    ] {
        let mut used = Vec::new();
        for page in &pages {
            let object = encoder.encode(page, method);
            used.extend(object.codec());
            assert!(codecs.decode(object.0).unwrap() == [*page]);
        }
        used.sort_by_key(|&codec| codec as u8);
        used.dedup();
        assert_eq!(used, expected);
    }
}

#[test]
fn the_stride_codec_round_trips_even_unsuitable_pages() {
    let mut out = [0; _];
    for page in pages(2, 2000) {
        let (length, mut back) = (stride::encode(&page, &mut out), [0xee; PAGE]);
        assert!(length <= 10 * WORDS);
        if length <= PAGE {
            stride::decode(out.first_chunk().unwrap(), length, &mut back).unwrap();
            assert!(back == page);
        }
    }
}

#[test]
fn lz4_finds_the_matches_behind_a_stretch_of_noise() {
    let random = &mut Rng::with_seed(9);
    let words: [[u8; 8]; 20] = std::array::from_fn(|_| random.u64(..).to_le_bytes());
    let (mut total, mut page) = (0, [0; PAGE]);
    for _ in 0..100 {
        page.as_chunks_mut()
            .0
            .fill_with(|| words[random.usize(..20)]);
        random.fill(&mut page[..PAGE / 2]);
        total += page_encoder().encode(&page, EncodeMethod::Lz4).0.len();
    }
    assert!(total < 100 * PAGE * 85 / 100, "{total}");
}

#[test]
fn clusters_come_back_whatever_the_model_was_trained_on() {
    let mut shrunk = 0;
    for sample in [Vec::new(), vec![[0; PAGE]; 3], pages(3, 200)] {
        let (mut codecs, pages) = (Codecs::trained_on(sample), pages(4, 600));
        let (mut rest, mut words) = (&pages[..], 0);
        for count in (1..=CLUSTER).cycle() {
            let Some(cluster) = rest.split_off(..count) else {
                break;
            };
            let object = codecs.encode(cluster);
            words += usize::from(Object(&object).codec() == Some(Codec::Word));
            assert!(codecs.decode(&object).unwrap() == cluster);
            let better = codecs.encode_twice(cluster);
            shrunk += usize::from(better.len() < object.len());
            assert!(better.len() <= object.len());
            assert!(codecs.decode(&better).unwrap() == cluster);
        }
        assert!(words > 50, "{words}");
    }
    assert!(shrunk > 0, "zstd alone never won");
}

/// zstd fails if its context is too small. The pages would then be stored raw, with no error.
#[test]
fn every_zstd_context_is_large_enough_for_its_input() {
    let random = &mut Rng::with_seed(7);
    let mut text = vec![[0; PAGE]; 300];
    text.as_flattened_mut()
        .fill_with(|| b"eetao in"[random.usize(..8)]);
    let content = dictionary::aligned(&dictionary::train(&mut text.clone(), 112 << 10).unwrap());
    for effort in [Effort::Quick, Effort::Thorough, Effort::Densest] {
        let mut encoder = DenseEncoder::new(CompressorInput::Cluster(effort)).unwrap();
        let mut prepared = EncodingDictionary::new(effort).unwrap();
        for content in [None, Some((1, content.clone()))] {
            prepared.load(content.clone(), effort);
            assert_eq!(prepared.id(), u8::from(content.is_some()));
            for count in 1..=CLUSTER {
                assert!(!encoder.encode(&text[..count], &prepared).is_raw());
            }
            if effort == Effort::Quick {
                let mut encoder = DenseEncoder::new(CompressorInput::QuickPage).unwrap();
                assert!(!encoder.encode_page(&text[0], &prepared).is_raw());
            }
        }
    }
    for level in 1..=zstd::MAX_LEVEL {
        assert!(
            page_encoder()
                .encode(&text[0], EncodeMethod::Zstd(level))
                .0
                .len()
                < PAGE / 2
        );
    }
}

#[test]
fn the_fuzzers_checks_hold_for_every_codec_and_any_bytes() {
    let random = &mut Rng::with_seed(8);
    for page in pages(8, 1000) {
        let header = [random.u8(..), random.u8(..3)];
        fuzz_codecs(&[&header, &page[..random.usize(..PAGE)]].concat());
    }
}

/// The decoders are safe Rust, so an access out of bounds would show here as a panic.
#[test]
fn a_damaged_object_fails_or_gives_the_same_pages() {
    let (mut codecs, mut encoder) = (Codecs::trained_on(pages(5, 200)), page_encoder());
    let (random, mut failures) = (&mut Rng::with_seed(5), 0);
    for cluster in pages(6, 300).windows(3) {
        let objects = [
            (
                encoder
                    .encode(&cluster[0], EncodeMethod::Fastest)
                    .0
                    .to_vec(),
                &cluster[..1],
            ),
            (codecs.encode(&cluster[..1]), &cluster[..1]),
            (codecs.encode(cluster), cluster),
        ];
        for (object, pages) in objects.iter().cycle().take(60) {
            let mut damaged = object.clone();
            // Damage the start more often, because the header and the parts steer the decoder.
            let start = random.usize(..damaged.len()) >> random.u32(..8);
            match random.u8(..4) {
                0 => random.fill(&mut damaged[start..]),
                1 => damaged.truncate(start.max(8)),
                _ => damaged[start] ^= 1 << random.u8(..8),
            }
            match codecs.decode(&damaged) {
                Ok(decoded) => assert!(pages.starts_with(&decoded)),
                Err(Damaged) => failures += 1,
            }
        }
    }
    assert!(failures > 15_000, "{failures}");
}
