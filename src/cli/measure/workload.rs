//! Parses the workload flags that `bench` and `compare` share, and turns them into a plan.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use denseram_bench::engine::{BenchPlan, BonnieVersion, Data, LargeFilePlan, MAX_WORKERS, Numbers};
use denseram_bench::results::{DEFAULT_CHUNK, DEFAULT_SEEKS, FileKind, SmallFiles};
use denseram_size::{GIB, KIB, MIB};

use super::usage_error::usage_error;
use crate::cli::output::note;

/// The largest size that `-s` accepts: 1 PiB.
const MAX_SIZE_MIB: u64 = 1 << 30;
const MAX_SEEKS: u64 = 1 << 30;
const MAX_KILOFILES: u64 = 1 << 20;
const MAX_DIRECTORIES: u64 = 99_999;

#[derive(clap::Args)]
pub struct Workload {
    /// The size of the large file, in MiB or with a unit like 8g; 0 skips it. CHUNK is the bytes in each read
    /// or write [8k], SEEKS the number of seeks [8192], and SEEKERS the threads that seek [5]
    #[arg(short = 's', long, value_name = "MIB[:CHUNK[:SEEKS[:SEEKERS]]]", value_parser = size_flag)]
    size: Option<SizeFlag>,
    /// Create N times 1024 small files; 0 skips them. MAX and MIN are their largest and smallest size in
    /// bytes [0], DIRS the number of directories [1], and CHUNK the bytes in each read or write [8k]. A MAX
    /// of -1 makes hard links, and -2 symbolic links
    #[arg(short = 'n', long, value_name = "N[:MAX[:MIN[:DIRS[:CHUNK]]]]")]
    #[arg(default_value = "16", value_parser = files_flag)]
    files: SmallFiles,
    /// fsync after each seek's write, and after creating or deleting each file
    #[arg(short = 'b', long)]
    pub fsync: bool,
    /// Use direct I/O in all four block phases
    #[arg(short = 'D', long)]
    pub direct: bool,
    /// The data to write: mixed (compresses about 2.5:1), random (does not compress), bonnie (as in bonnie++,
    /// over 100:1), or the contents of a file
    #[arg(long, value_name = "KIND|FILE", default_value = "mixed")]
    data: PathBuf,
    /// The version of bonnie++ to imitate
    #[arg(long, value_name = "VERSION", value_enum, default_value_t)]
    pub like: BonnieVersion,
    /// Repeat each phase until it has run for this long; 0 runs each phase once
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = seconds)]
    min_time: Duration,
}

/// The parts of a plan that `bench` and `compare` set differently.
pub struct Choices {
    pub default_size_mib: u64,
    /// The bytes for each per-character phase; 0 skips both phases. The 1.03e method uses the whole file for
    /// any other value.
    pub per_character_bytes: u64,
    pub concurrency: u64,
    pub numbers: Numbers,
    pub evict_cache: bool,
}

impl Workload {
    pub fn plan(&self, choices: Choices) -> Result<BenchPlan> {
        let size = self.size.unwrap_or_default();
        let bytes = size.mib.unwrap_or(choices.default_size_mib) * MIB;
        if size.has_ignored_k {
            let size = denseram_size::format(bytes);
            note(&format!(
                "Note: -s counts MiB and ignores a k, as in bonnie++, so the file has {size}.\n"
            ));
        }
        let chunk = size.chunk.unwrap_or(DEFAULT_CHUNK);
        let large_file = (bytes > 0).then(|| LargeFilePlan {
            bytes,
            chunk,
            per_character_bytes: match (choices.per_character_bytes, self.like) {
                (1.., BonnieVersion::V1) => bytes,
                (wanted, _) => wanted.next_multiple_of(chunk).min(bytes),
            },
            seeks: size.seeks.unwrap_or(DEFAULT_SEEKS),
            seekers: size.seekers.unwrap_or(self.like.default_seekers()),
        });
        let default_chunk = if self.like == BonnieVersion::V1 {
            chunk
        } else {
            DEFAULT_CHUNK
        };
        let small_files = (self.files.count > 0).then(|| SmallFiles {
            chunk_bytes: self.files.chunk_bytes.or(Some(default_chunk)),
            ..self.files
        });
        if large_file.is_none() && small_files.is_none() {
            return usage_error("-s 0 and -n 0 leave nothing to measure; drop one");
        }
        let mut plan = BenchPlan {
            method: self.like,
            large_file,
            small_files,
            concurrency: choices.concurrency,
            data: Data::Bonnie,
            numbers: choices.numbers,
            direct: self.direct,
            fsync_each: self.fsync,
            evict_cache: choices.evict_cache,
            min_time: self.min_time,
        };
        plan.check_limits()?;
        plan.data = Data::choose(&self.data, plan.space_needed(4 * KIB))?;
        Ok(plan)
    }
}

#[derive(Clone, Copy, Default)]
struct SizeFlag {
    mib: Option<u64>,
    has_ignored_k: bool,
    chunk: Option<u64>,
    seeks: Option<u64>,
    seekers: Option<u64>,
}

/// Unit suffixes, each with its multiplier.
type Units = &'static [(&'static str, u64)];
const MEBIBYTES: Units = &[("m", 1), ("g", KIB), ("t", MIB)];
const BYTES: Units = &[("k", KIB), ("m", MIB), ("g", GIB)];

fn size_flag(text: &str) -> Result<SizeFlag, String> {
    let [mib, chunk, seeks, seekers] = parts(text)?;
    let before_k = mib
        .strip_suffix(['k', 'K'])
        .filter(|it| it.ends_with(|c: char| c.is_ascii_digit()));
    Ok(SizeFlag {
        mib: Some(mebibytes(before_k.unwrap_or(mib))?),
        has_ignored_k: before_k.is_some(),
        chunk: chunk_size(chunk)?,
        seeks: optional("SEEKS", seeks, BYTES, 1..=MAX_SEEKS)?,
        seekers: optional("SEEKERS", seekers, &[], 1..=MAX_WORKERS)?,
    })
}

fn files_flag(text: &str) -> Result<SmallFiles, String> {
    let [kilofiles, max, min, directories, chunk] = parts(text)?;
    let (kind, max) = match max {
        "-1" => (FileKind::Link, ""),
        "-2" => (FileKind::Symlink, ""),
        _ => (FileKind::Regular, max),
    };
    let max_bytes = optional("MAX", max, BYTES, 0..=1024 * GIB)?.unwrap_or(0);
    // Ignore MIN for links. Scripts may give a negative MIN there, because bonnie++ requires MIN <= MAX.
    let min = if kind == FileKind::Regular { min } else { "" };
    Ok(SmallFiles {
        count: 1024 * number("N", kilofiles, &[("k", 1), ("m", KIB)], 0..=MAX_KILOFILES)?,
        kind,
        max_bytes,
        min_bytes: optional("MIN, which cannot pass MAX,", min, BYTES, 0..=max_bytes)?.unwrap_or(0),
        directories: (optional("DIRS", directories, BYTES, 0..=MAX_DIRECTORIES)?.unwrap_or(1))
            .max(1),
        chunk_bytes: chunk_size(chunk)?,
    })
}

pub fn mebibytes(text: &str) -> Result<u64, String> {
    number("the size in MiB", text, MEBIBYTES, 0..=MAX_SIZE_MIB)
}

fn chunk_size(text: &str) -> Result<Option<u64>, String> {
    match optional("CHUNK", text, BYTES, 256..=MIB)? {
        Some(bytes) if !bytes.is_power_of_two() => Err("CHUNK must be a power of two".into()),
        bytes => Ok(bytes),
    }
}

/// Splits `text` at colons into `N` parts. Missing parts are empty, and extra parts are an error.
fn parts<const N: usize>(text: &str) -> Result<[&str; N], String> {
    let mut found = text.split(':');
    let parts = std::array::from_fn(|_| found.next().unwrap_or(""));
    match found.next() {
        Some(_) => Err(format!("it has at most {N} parts")),
        None => Ok(parts),
    }
}

fn optional(
    what: &str,
    text: &str,
    units: Units,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>, String> {
    (!text.is_empty())
        .then(|| number(what, text, units, range))
        .transpose()
}

fn number(what: &str, text: &str, units: Units, range: RangeInclusive<u64>) -> Result<u64, String> {
    let lower = text.to_ascii_lowercase();
    let lower = lower.trim_end_matches("ib").trim_end_matches('b');
    let with_unit = |&(suffix, unit): &(&str, u64)| Some((lower.strip_suffix(suffix)?, unit));
    let plain = (text, 1);
    let (digits, unit) = units.iter().find_map(with_unit).unwrap_or(plain);
    let value = digits
        .parse::<u64>()
        .ok()
        .and_then(|it| it.checked_mul(unit));
    value.filter(|value| range.contains(value)).ok_or_else(|| {
        let (least, most) = range.into_inner();
        format!("{what} must be a whole number from {least} to {most}")
    })
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|it| (0.0..=3600.0).contains(it));
    (seconds.map(Duration::from_secs_f64)).ok_or_else(|| "give seconds from 0 to 3600".into())
}
