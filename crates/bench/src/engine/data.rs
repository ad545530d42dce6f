//! Generates the bytes that the benchmark writes, and verifies the bytes that it reads back.
//!
//! The data is one endless stream whose content is a function of the position, so any block can be verified
//! without storing it. Generating and verifying run inside the timed loops, because pausing the clock would
//! give read-ahead and write-back free time. To stay cheap, both use only copies, comparisons and XORs on
//! tables that fit in the CPU cache.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use denseram_size::{GIB, MIB};
use xxhash_rust::xxh3::xxh3_64;

pub const PAGE: usize = 4096;
/// The random bytes in each page of mixed data. They are a quarter of the page, so no compressor can exceed
/// 4:1.
const MIXED_NOISE_BYTES: usize = PAGE / 4;
const RECORD_POOL_BYTES: usize = 128 << 10;
/// The most bytes used from a `--data` file, which is held in RAM.
const MAX_FILE_BYTES: u64 = GIB;

pub enum Data {
    /// Each page is `noise` XORed with a key for that page, followed by a slice of `records`. For random
    /// data, the noise fills the page and `records` is empty.
    Generated { noise: Vec<u8>, records: Vec<u8> },
    /// bonnie++'s data: each block is two runs of equal bytes.
    Bonnie,
    /// A user's file, padded to whole pages and repeated. The first 8 bytes of each page are XORed with the
    /// repeat number, so that the repeats are not duplicates.
    File { path: PathBuf, pages: Vec<u8> },
}

/// A contiguous part of the stream, described by how to produce its bytes.
#[derive(Clone, Copy)]
enum StreamPiece<'a> {
    Copy(&'a [u8]),
    /// The bytes XORed with a repeating key.
    Masked(&'a [u8], [u8; 8]),
    Run(u8, usize),
}

impl Data {
    /// Creates the data for `--data`. `choice` is `mixed`, `random`, `bonnie` or a path. `needed_bytes` is
    /// how much the benchmark will write, and limits how much of a file is loaded.
    pub fn choose(choice: &Path, needed_bytes: u64) -> Result<Self> {
        let mut generator = fastrand::Rng::with_seed(1);
        let mut noise = vec![0; PAGE];
        generator.fill(&mut noise);
        match choice.to_str() {
            Some("mixed") => {
                noise.truncate(MIXED_NOISE_BYTES);
                let records = record_pool(&mut generator);
                Ok(Self::Generated { noise, records })
            }
            Some("random") => {
                let records = Vec::new();
                Ok(Self::Generated { noise, records })
            }
            Some("bonnie") => Ok(Self::Bonnie),
            _ => Self::load(choice, needed_bytes),
        }
    }

    fn load(path: &Path, needed_bytes: u64) -> Result<Self> {
        let shown = path.display();
        let limit = needed_bytes.clamp(MIB, MAX_FILE_BYTES);
        let mut pages = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limit).read_to_end(&mut pages))
            .with_context(|| {
                format!("--data takes mixed, random, bonnie or a file; cannot read {shown}")
            })?;
        ensure!(
            !pages.is_empty(),
            "{shown} is empty; --data needs some bytes"
        );
        // Pad with the file's own bytes, because zeros would make the data more compressible.
        while pages.len() % PAGE != 0 {
            let missing = PAGE - pages.len() % PAGE;
            pages.extend_from_within(..missing.min(pages.len()));
        }
        let path = path.into();
        Ok(Self::File { path, pages })
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Generated { records, .. } if records.is_empty() => "random",
            Self::Generated { .. } => "mixed",
            Self::Bonnie => "bonnie",
            Self::File { .. } => "file",
        }
    }

    pub fn file_name(&self) -> Option<String> {
        match self {
            Self::File { path, .. } => Some(path.display().to_string()),
            _ => None,
        }
    }

    /// The stream for writes of `chunk` bytes. Only bonnie++'s data depends on the chunk size.
    pub(super) fn stream(&self, chunk: u64) -> Stream<'_> {
        Stream { data: self, chunk }
    }
}

/// Generates text that resembles a log: a few kinds of line, each ending in a random number.
fn record_pool(generator: &mut fastrand::Rng) -> Vec<u8> {
    const KINDS: usize = 4;
    const LINE_BYTES: usize = 64;
    const FIELD_BYTES: usize = 4;
    let mut letters = |count| -> Vec<u8> {
        let letter = |_| generator.lowercase() as u8;
        (0..count).map(letter).collect()
    };
    let kinds: [_; KINDS] = std::array::from_fn(|_| letters(LINE_BYTES - FIELD_BYTES));
    let mut pool = Vec::new();
    while pool.len() < RECORD_POOL_BYTES + PAGE {
        pool.extend(&kinds[generator.usize(..KINDS)]);
        pool.extend((0..FIELD_BYTES).map(|_| generator.digit(10) as u8));
    }
    pool
}

#[derive(Clone, Copy)]
pub struct Stream<'a> {
    data: &'a Data,
    chunk: u64,
}

impl<'a> Stream<'a> {
    pub fn fill(self, position: u64, mut buffer: &mut [u8]) {
        for piece in self.pieces(position, buffer.len()) {
            let (target, rest) = buffer.split_at_mut(piece.len());
            piece.write(target);
            buffer = rest;
        }
    }

    pub fn matches(self, position: u64, mut buffer: &[u8]) -> bool {
        self.pieces(position, buffer.len()).all(|piece| {
            let (found, rest) = buffer.split_at(piece.len());
            buffer = rest;
            piece.equals(found)
        })
    }

    /// The compression ratio of lz4 on single pages, sampled from the first `bytes` of the stream.
    pub fn lz4_ratio(self, bytes: u64) -> f64 {
        const SAMPLES: u64 = 256;
        let mut page = [0; PAGE];
        let compressed = (0..SAMPLES).map(|sample| {
            let index = sample * (bytes / PAGE as u64) / SAMPLES;
            self.fill(index * PAGE as u64, &mut page);
            lz4_flex::block::compress(&page).len().min(PAGE)
        });
        (SAMPLES as usize * PAGE) as f64 / compressed.sum::<usize>() as f64
    }

    fn pieces(self, mut position: u64, mut bytes: usize) -> impl Iterator<Item = StreamPiece<'a>> {
        std::iter::from_fn(move || {
            let piece = (bytes > 0).then(|| self.piece_at(position).cut_to(bytes))?;
            position += piece.len() as u64;
            bytes -= piece.len();
            Some(piece)
        })
    }

    /// The part of the stream that starts at `position` and is produced in one way. It is never empty.
    fn piece_at(self, position: u64) -> StreamPiece<'a> {
        let (page, within) = (position / PAGE as u64, position as usize % PAGE);
        let masked = |bytes: &'a [u8], key: u64| {
            let key = key.rotate_right(8 * (within % 8) as u32);
            StreamPiece::Masked(&bytes[within..], key.to_le_bytes())
        };
        match self.data {
            Data::Generated { noise, records } => {
                let key = xxh3_64(&page.to_le_bytes());
                if within < noise.len() {
                    return masked(noise, key);
                }
                let start = (key as usize % RECORD_POOL_BYTES) & !63;
                StreamPiece::Copy(&records[start..][within..PAGE])
            }
            Data::Bonnie => {
                let (block, within) = (position / self.chunk, position % self.chunk);
                let (lap, last_raised) = ((block / self.chunk) as u8, block % self.chunk);
                match last_raised.checked_sub(within) {
                    Some(further) => StreamPiece::Run(lap.wrapping_add(1), further as usize + 1),
                    None => StreamPiece::Run(lap, (self.chunk - within) as usize),
                }
            }
            Data::File { pages, .. } => {
                let count = (pages.len() / PAGE) as u64;
                let bytes = &pages[(page % count) as usize * PAGE..][..PAGE];
                match within {
                    0..8 => masked(&bytes[..8], page / count),
                    _ => StreamPiece::Copy(&bytes[within..]),
                }
            }
        }
    }
}

// The loops below have no early exit and work on whole words, so that they vectorize.
impl StreamPiece<'_> {
    fn len(self) -> usize {
        match self {
            Self::Copy(bytes) | Self::Masked(bytes, _) => bytes.len(),
            Self::Run(_, length) => length,
        }
    }

    fn cut_to(self, limit: usize) -> Self {
        let length = self.len().min(limit);
        match self {
            Self::Copy(bytes) => Self::Copy(&bytes[..length]),
            Self::Masked(bytes, key) => Self::Masked(&bytes[..length], key),
            Self::Run(byte, _) => Self::Run(byte, length),
        }
    }

    fn write(self, target: &mut [u8]) {
        match self {
            Self::Copy(bytes) => target.copy_from_slice(bytes),
            Self::Run(byte, _) => target.fill(byte),
            Self::Masked(bytes, key) => {
                let (words, tail) = bytes.as_chunks();
                let (target_words, target_tail) = target.as_chunks_mut();
                for (target, &source) in target_words.iter_mut().zip(words) {
                    *target = (word(source) ^ word(key)).to_ne_bytes();
                }
                for ((target, source), key) in target_tail.iter_mut().zip(tail).zip(key) {
                    *target = source ^ key;
                }
            }
        }
    }

    fn equals(self, found: &[u8]) -> bool {
        match self {
            Self::Copy(bytes) => found == bytes,
            Self::Run(byte, length) => found[0] == byte && found[1..] == found[..length - 1],
            Self::Masked(bytes, key) => {
                let (words, tail) = bytes.as_chunks();
                let (found_words, found_tail) = found.as_chunks();
                let differences = (found_words.iter().zip(words))
                    .fold(0, |all, (&a, &b)| all | (word(a) ^ word(b) ^ word(key)));
                let mut tails = found_tail.iter().zip(tail).zip(key);
                differences == 0 && tails.all(|((a, b), key)| a ^ b == key)
            }
        }
    }
}

fn word(bytes: [u8; 8]) -> u64 {
    u64::from_ne_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn named(name: &str) -> Data {
        Data::choose(Path::new(name), MIB).unwrap()
    }

    fn from_short_file() -> Data {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a few bytes of a user's own").unwrap();
        Data::choose(file.path(), MIB).unwrap()
    }

    #[test]
    fn each_kind_compresses_as_documented() {
        let ratio = |name| named(name).stream(8192).lz4_ratio(200 * MIB);
        assert!((2.4..2.6).contains(&ratio("mixed")), "{}", ratio("mixed"));
        assert_eq!(ratio("random"), 1.0);
        assert!(ratio("bonnie") > 100.0);
    }

    #[test]
    fn no_page_repeats() {
        for data in [named("mixed"), named("random"), from_short_file()] {
            let mut bytes = vec![0; 16 * MIB as usize];
            data.stream(8192).fill(0, &mut bytes);
            let distinct: HashSet<_> = bytes.chunks(PAGE).collect();
            assert_eq!(distinct.len(), bytes.len() / PAGE, "{}", data.kind());
        }
    }

    #[test]
    fn bonnie_data_raises_one_more_byte_in_each_block() {
        let (mut expected, mut found) = ([0u8; 256], [0; 256]);
        for block in 0..70_000 {
            expected[block % 256] = expected[block % 256].wrapping_add(1);
            Data::Bonnie
                .stream(256)
                .fill(block as u64 * 256, &mut found);
            assert_eq!(found, expected, "block {block}");
        }
    }

    proptest! {
        #[test]
        fn any_part_matches_until_a_bit_flips(
            position in 0..1u64 << 40,
            skipped in 0..9000usize,
            flipped in 0..3000usize,
        ) {
            for data in [named("mixed"), named("random"), Data::Bonnie, from_short_file()] {
                let stream = data.stream(512);
                let mut bytes = vec![0; skipped + 3000];
                stream.fill(position, &mut bytes);
                let (position, part) = (position + skipped as u64, &mut bytes[skipped..]);
                prop_assert!(stream.matches(position, part));
                part[flipped] ^= 4;
                prop_assert!(!stream.matches(position, part));
            }
        }
    }
}
