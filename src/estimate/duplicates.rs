//! Estimates how much the store would save by keeping duplicate pages only once.
//!
//! A page that occurs in m runs is stored once, so each of those runs is charged 1/m of its size. If only a
//! sample of the runs was read, m is unknown, and the number of other runs seen with the page follows a
//! binomial distribution. The distribution of m is then fitted to those numbers by expectation maximisation.

/// The most duplicates that can share one stored copy of a page.
const LINKS_PER_COPY: u32 = 127;
/// Only pages seen in at most this many runs are fitted. For the others, scaling the count up is accurate
/// enough.
const MAX_FITTED_RUNS: usize = 32;
/// Values of m with less than this chance of showing a second copy in the sample are not fitted. Such pages
/// look unique and are counted as unique, which overestimates denseram's cost.
const MIN_DETECTION_CHANCE: f64 = 0.05;
/// The number of iterations of expectation maximisation.
const ROUNDS: usize = 5000;

/// How often the sample contained pages with one particular content.
#[derive(Clone, Copy, Default)]
pub struct Sightings {
    /// The number of runs that contain the page.
    pub runs: u32,
    /// How many of those runs were compressed, rather than only hashed.
    pub compressed_runs: u32,
    pub copies: u32,
}

pub struct Duplicates {
    share_read: f64,
    /// Entry i is the mean of 1/m for a page that was seen in i other runs.
    shares: [f64; MAX_FITTED_RUNS],
}

impl Duplicates {
    pub fn fit(pages: impl Iterator<Item = Sightings>, share_read: f64) -> Self {
        let mut counts = [0.0; MAX_FITTED_RUNS];
        for page in pages {
            if let Some(count) = counts.get_mut(page.runs as usize - 1) {
                *count += f64::from(page.compressed_runs);
            }
        }
        let shares = match share_read < 1.0 {
            true => fitted_shares(&counts, share_read),
            false => [1.0; MAX_FITTED_RUNS],
        };
        Self { share_read, shares }
    }

    /// The number of stored copies of this page that are charged to the compressed runs. It is often a
    /// fraction.
    pub fn weight(&self, page: Sightings) -> f64 {
        let runs = f64::from(page.runs);
        let each = if self.share_read < 1.0 {
            let fitted = self.shares.get(page.runs as usize - 1);
            let least = f64::from(page.copies) / runs / f64::from(LINKS_PER_COPY);
            fitted
                .map_or(self.share_read / runs, |&share| share)
                .max(least)
        } else {
            f64::from(page.copies.div_ceil(LINKS_PER_COPY)) / runs
        };
        each * f64::from(page.compressed_runs)
    }
}

fn fitted_shares(counts: &[f64; MAX_FITTED_RUNS], share_read: f64) -> [f64; MAX_FITTED_RUNS] {
    let candidates = std::iter::successors(Some(1.0_f64), |m| Some((m * 1.1).ceil()))
        .take_while(|m| m * share_read <= 2.0 * MAX_FITTED_RUNS as f64)
        .filter(|&m| m == 1.0 || (m - 1.0) * share_read >= MIN_DETECTION_CHANCE);
    let candidates = Vec::from_iter(candidates.map(|m| (m, binomial(m - 1.0, share_read))));
    let mut weights = vec![1.0 / candidates.len() as f64; candidates.len()];
    // For each count of sightings, sums `value(m)` over all candidate m, weighted by their probability.
    let mixed = |weights: &[f64], value: fn(f64) -> f64| -> [f64; MAX_FITTED_RUNS] {
        std::array::from_fn(|seen| {
            let terms = candidates.iter().zip(weights);
            let terms = terms.map(|((m, chances), weight)| weight * chances[seen] * value(*m));
            terms.sum::<f64>().max(f64::MIN_POSITIVE)
        })
    };
    let total = counts.iter().sum::<f64>().max(1.0);
    for _ in 0..ROUNDS {
        let all = mixed(&weights, |_| 1.0);
        for ((_, chances), weight) in candidates.iter().zip(&mut weights) {
            let owned =
                (0..MAX_FITTED_RUNS).map(|seen| *weight * chances[seen] / all[seen] * counts[seen]);
            *weight = owned.sum::<f64>() / total;
        }
    }
    let (all, paid) = (mixed(&weights, |_| 1.0), mixed(&weights, f64::recip));
    std::array::from_fn(|seen| (paid[seen] / all[seen]).min(1.0 / (seen + 1) as f64))
}

/// The binomial distribution: entry i is the probability of i successes in `tries` tries.
fn binomial(tries: f64, chance: f64) -> [f64; MAX_FITTED_RUNS] {
    let mut ways = 1.0;
    std::array::from_fn(|count| {
        let count = count as f64;
        let this = ways * chance.powf(count) * (1.0 - chance).powf((tries - count).max(0.0));
        ways *= (tries - count).max(0.0) / (count + 1.0);
        this
    })
}
