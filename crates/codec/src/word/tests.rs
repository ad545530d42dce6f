//! Tests the word codec's two builds against each other, and the codec with damaged models.

use fastrand::Rng;
use zerocopy::{FromZeros, IntoBytes};

use super::dispatch::encode;
use super::tokens::Tokens;
use super::*;
use crate::tests::objects;
use crate::{PAGE, Page};

fn trained(random: &mut Rng) -> Box<WordModel> {
    let pages = Vec::from_iter((0..100).map(|_| objects(random)));
    train(&Vec::from_iter(&pages)).unwrap()
}

#[test]
fn every_processor_makes_and_reads_the_same_bytes() {
    let random = &mut Rng::with_seed(1);
    let (model, mut codebook) = (trained(random), Codebook::new_box_zeroed().unwrap());
    assert!(codebook.load(&model));
    let mut compared = 0;
    for page in (0..300).map(|_| objects(random)) {
        let [mut portable, mut chosen]: [(Tokens, Page); 2] = [([0; _], [0; _]); 2];
        let part = encode::encode(&codebook, &page, &mut portable.0, &mut portable.1);
        assert_eq!(part, encode(&codebook, &page, &mut chosen.0, &mut chosen.1));
        assert!(portable == chosen);
        let Some(part) = part else { continue };
        for decode in [decode::decode, decode] {
            let mut back = [0xee; _];
            assert_eq!(
                decode(&model, &chosen.0, &chosen.1[..part.literals], &mut back),
                Some(part.tokens)
            );
            assert!(back == page);
        }
        compared += 1;
    }
    assert!(compared > 200);
}

#[test]
fn random_input_never_panics_or_hangs_the_decoder() {
    let random = &mut Rng::with_seed(2);
    let (mut model, mut tokens, mut literals, mut page) =
        (trained(random), [0; _], [0; PAGE], [0; _]);
    for round in 0..4000 {
        // The model starts valid, and is damaged a little more in each round until it is noise.
        let bytes = model.as_mut_bytes();
        (0..round / 30).for_each(|_| bytes[random.usize(..bytes.len())] = random.u8(..));
        random.fill(&mut tokens);
        random.fill(&mut literals);
        let taken = decode(
            &model,
            &tokens,
            &literals[..random.usize(..=PAGE) >> random.u32(..14)],
            &mut page,
        );
        assert!(taken.is_none_or(|bytes| bytes > 0));
    }
}

#[test]
fn a_damaged_model_is_refused_or_still_gives_every_page_back() {
    let random = &mut Rng::with_seed(3);
    let (mut model, mut codebook) = (trained(random), Codebook::new_box_zeroed().unwrap());
    let (sound, mut refused) = (model.as_bytes().to_vec(), 0);
    let (mut tokens, mut literals, mut back) = ([0; _], [0; _], [0; _]);
    for _ in 0..600 {
        let bytes = model.as_mut_bytes();
        bytes.copy_from_slice(&sound);
        // Damage the start of the model more often, because the first ops are the most used.
        bytes[random.usize(..sound.len()) >> random.u32(..6)] ^= 1 << random.u8(..8);
        if !codebook.load(&model) {
            refused += 1;
            continue;
        }
        for page in (0..20).map(|_| objects(random)) {
            if let Some(part) = encode(&codebook, &page, &mut tokens, &mut literals) {
                assert_eq!(
                    decode(&model, &tokens, &literals[..part.literals], &mut back),
                    Some(part.tokens)
                );
                assert!(back == page);
            }
        }
    }
    assert!((100..500).contains(&refused), "{refused}");
}
