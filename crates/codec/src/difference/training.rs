//! Trains the weights in `priors.rs`. New priors are a new format, so this is a record of how they were made.

use std::collections::HashMap;

use super::odds::{PRIOR_UNIT, TRAINED};
use super::{Likeness, Sketch};
use crate::fuzz::difference_coder;
use crate::page::{PAGE, Page};

/// A page, its reference, and their likeness.
type Pair<'a> = (&'a Page, &'a Page, Likeness);

/// Pairs one page in `step` with its likest earlier page.
fn pairs(image: &[Page], step: usize) -> Vec<Pair<'_>> {
    let (mut index, mut pairs) = (HashMap::new(), Vec::new());
    for (number, page) in image.iter().enumerate() {
        let hashes = Sketch::of(page).0.into_iter().flatten();
        let earlier = Vec::from_iter(hashes.filter_map(|hash| index.insert(hash, page)));
        if number % step == 0 {
            let others = earlier.into_iter().filter(|&other| other != page);
            let likes = others.filter_map(|other| Some((page, other, Likeness::of(page, other)?)));
            pairs.extend(likes.max_by_key(|(_, _, likeness)| likeness.score));
        }
    }
    pairs
}

/// Moves each starting weight towards where it ends up after a page, in steps that shrink (AdaGrad).
fn train(pairs: &mut [Pair], rounds: usize) -> [i8; TRAINED] {
    let (mut coder, mut random) = (difference_coder(), fastrand::Rng::with_seed(0));
    let (mut weights, mut squares) = ([0_f32; TRAINED], [1e3_f32; TRAINED]);
    for round in 0..rounds {
        random.shuffle(pairs);
        // Larger differences are seldom stored. But the first round has no priors to make them small.
        let mut out = vec![0; if round == 0 { 1400 } else { 900 }];
        for &(page, reference, likeness) in &*pairs {
            let start = weights.map(|weight| weight as i16);
            if coder
                .encode_from(&start, page, reference, likeness, &mut out)
                .is_some()
            {
                for (index, &end) in coder.0.odds.trained.iter().enumerate() {
                    let moved = f32::from(end) - f32::from(start[index]);
                    squares[index] += moved * moved;
                    weights[index] += 150.0 * moved / squares[index].sqrt();
                }
            }
        }
    }
    weights.map(|weight| (weight / f32::from(PRIOR_UNIT)).round() as i8)
}

#[test]
#[ignore = "needs the tuning images of tools/bench/corpus.py"]
fn trained_priors_beat_none() {
    let corpus = std::env::home_dir().unwrap().join(".cache/denseram/corpus");
    let images = ["pythons", "services", "jvms", "compilers"]
        .map(|name| std::fs::read(corpus.join(format!("{name}.pages"))).unwrap());
    let mut all = Vec::from_iter(
        images
            .iter()
            .flat_map(|image| pairs(image.as_chunks().0, 7)),
    );
    let priors = train(&mut all, 3);
    // Printed and not saved, so that no test run can change the format.
    println!("{priors:?}");

    let (mut coder, mut out) = (difference_coder(), [0; 2 * PAGE]);
    let [untrained, trained] = [[0; TRAINED], priors].map(|priors| {
        let start = priors.map(|prior| i16::from(prior) * PRIOR_UNIT);
        let lengths = all.iter().map(|&(page, reference, likeness)| {
            let length = coder.encode_from(&start, page, reference, likeness, &mut out);
            length.unwrap_or(PAGE)
        });
        lengths.sum::<usize>()
    });
    assert!(trained < untrained, "{trained} bytes against {untrained}");
}
