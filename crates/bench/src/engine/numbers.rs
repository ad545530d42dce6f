//! Supplies the random numbers for seeks, file names, file sizes and shuffles (`-z` and `-Z`).

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use denseram_size::MIB;

/// The most bytes read from a `-Z` file. This is enough for a million small files, and stops
/// `-Z /dev/urandom` from reading forever.
const MAX_FILE_BYTES: u64 = 64 * MIB;

/// A reproducible sequence of random numbers. A clone yields the same sequence.
#[derive(Clone)]
pub struct Numbers {
    source: NumberSource,
    /// The seed or the file name, to record in the results.
    pub origin: String,
}

#[derive(Clone)]
enum NumberSource {
    Generator(fastrand::Rng),
    Cycle { numbers: Arc<[u32]>, next: usize },
}

impl Numbers {
    pub fn from_seed(seed: Option<u64>) -> Self {
        let seed = seed.unwrap_or_else(|| fastrand::u64(..1 << 31));
        Self {
            source: NumberSource::Generator(fastrand::Rng::with_seed(seed)),
            origin: seed.to_string(),
        }
    }

    /// Reads a file of big-endian 32-bit integers, and uses their absolute values in a cycle.
    pub fn from_file(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read random numbers from {origin}"))?;
        let words = bytes.as_chunks().0.iter();
        let numbers: Arc<[u32]> = words
            .map(|&word| i32::from_be_bytes(word).unsigned_abs())
            .collect();
        ensure!(
            !numbers.is_empty(),
            "{origin} holds no random number; -Z needs at least 4 bytes"
        );
        let source = NumberSource::Cycle { numbers, next: 0 };
        Ok(Self { source, origin })
    }

    pub(super) fn draw(&mut self) -> u64 {
        match &mut self.source {
            NumberSource::Generator(generator) => generator.u64(..),
            NumberSource::Cycle { numbers, next } => {
                let number = numbers[*next];
                *next = (*next + 1) % numbers.len();
                number.into()
            }
        }
    }

    pub(super) fn below(&mut self, bound: u64) -> u64 {
        self.draw() % bound
    }

    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}
