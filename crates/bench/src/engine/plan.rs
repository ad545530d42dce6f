//! Describes the work of a benchmark run, and checks that the machine and the directory have room for it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use denseram_size::{self as size, GIB, MIB};

use super::data::{Data, PAGE};
use super::numbers::Numbers;
use crate::results::{self, DEFAULT_CHUNK, LargeFile, RunSettings, SmallFiles};

/// The upper limit for `-c`, and for the number of seeker threads on one file.
pub const MAX_WORKERS: u64 = 200;
const MAX_THREADS: u64 = 2000;
/// The bytes of RAM that the benchmark itself needs for each small file, and for each seek.
const BYTES_PER_NAME: u64 = 80;
const BYTES_PER_SEEK: u64 = 16;

/// The version of bonnie++ whose system calls, table and CSV row are imitated.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum BonnieVersion {
    /// Buffered characters, files of 1 GiB, fsync only with -b, 27 CSV fields
    #[value(name = "1.03e", alias = "1.03")]
    V1,
    /// A system call for each character, fsync in every phase, 50 CSV fields
    #[default]
    #[value(name = "2.00a", alias = "2.00")]
    V2,
}

impl BonnieVersion {
    pub fn version(self) -> &'static str {
        match self {
            Self::V1 => "1.03e",
            Self::V2 => "2.00a",
        }
    }

    pub fn default_seekers(self) -> u64 {
        match self {
            Self::V1 => 3,
            Self::V2 => 5,
        }
    }

    /// The largest part of the large file, in bytes. 1.03e splits the data into several files.
    pub(super) fn part_bytes(self) -> u64 {
        match self {
            Self::V1 => GIB,
            Self::V2 => u64::MAX,
        }
    }
}

/// The work of one run. Each of the `concurrency` workers does all of this work, on its own files.
pub struct BenchPlan {
    pub method: BonnieVersion,
    pub large_file: Option<LargeFilePlan>,
    pub small_files: Option<SmallFiles>,
    pub concurrency: u64,
    pub data: Data,
    pub numbers: Numbers,
    pub direct: bool,
    pub fsync_each: bool,
    pub evict_cache: bool,
    /// A phase is repeated until it has been timed for this long.
    pub min_time: Duration,
}

/// The work on the large file. `bytes` and `per_character_bytes` are multiples of `chunk`, and
/// `per_character_bytes` may be zero.
#[derive(Clone, Copy)]
pub struct LargeFilePlan {
    pub bytes: u64,
    pub chunk: u64,
    pub per_character_bytes: u64,
    pub seeks: u64,
    pub seekers: u64,
}

impl BenchPlan {
    /// Fails if the plan needs too many threads, or over half of RAM for its lists of files and seeks.
    pub fn check_limits(&self) -> Result<()> {
        let (seeks, seekers) = self.large_file.map_or((0, 0), |it| (it.seeks, it.seekers));
        let threads = seekers * self.concurrency;
        ensure!(
            threads <= MAX_THREADS,
            "{threads} seekers are more than the limit of {MAX_THREADS}; lower -c or the seekers of -s"
        );
        let files = self.small_files.map_or(0, |files| files.count);
        let tables = (files * BYTES_PER_NAME).max(seeks * BYTES_PER_SEEK) * self.concurrency;
        ensure!(
            tables <= size::total_ram() / 2,
            "listing the files and seeks would take {}, over half of RAM; lower -n, -c or the seeks of -s",
            size::format(tables)
        );
        Ok(())
    }

    /// The peak space that the run needs, in bytes, on a file system with blocks of `block_bytes`.
    pub fn space_needed(&self, block_bytes: u64) -> u64 {
        let large = self.large_file.map_or(0, |file| file.bytes);
        let small = self.small_files.map_or(0, |files| {
            let mean = (files.min_bytes + files.max_bytes).div_ceil(2);
            let content = mean.next_multiple_of(block_bytes.max(1));
            files.count.saturating_mul(content)
        });
        large.max(small).saturating_mul(self.concurrency)
    }

    /// Fails if `directory` is not writable, or has too little free space or too few inodes.
    pub fn check_room(&self, directory: &Path) -> Result<()> {
        let shown = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        let shown = shown.display();
        let wanted = rustix::fs::Access::WRITE_OK | rustix::fs::Access::EXEC_OK;
        let room = rustix::fs::access(directory, wanted)
            .and_then(|()| rustix::fs::statvfs(directory))
            .with_context(|| format!("cannot create files in {shown}"))?;
        let needed = self.space_needed(room.f_frsize);
        let free = room.f_bavail.saturating_mul(room.f_frsize);
        // A total of zero means that the file system does not report its capacity.
        ensure!(
            needed <= free || room.f_blocks == 0,
            "not enough free space in {shown}: the test needs {} and {} is free; lower -s or -n",
            size::format(needed),
            size::format(free)
        );
        let inodes = self.small_files.map_or(0, |files| match files.kind {
            results::FileKind::Link => files.directories,
            _ => files.directories + files.count,
        }) * self.concurrency;
        ensure!(
            inodes <= room.f_favail || room.f_files == 0,
            "not enough free inodes in {shown}: the test needs {inodes} and finds {}; lower -n",
            room.f_favail
        );
        Ok(())
    }

    /// True if the block phases end with an fsync of the large file.
    pub(super) fn flushes_blocks(&self) -> bool {
        self.method == BonnieVersion::V2 || self.fsync_each
    }

    pub(super) fn data_lz4_ratio(&self) -> f64 {
        let chunk = self.large_file.map_or(DEFAULT_CHUNK, |file| file.chunk);
        let bytes = self.space_needed(PAGE as u64).clamp(MIB, 1024 * GIB);
        results::rounded(self.data.stream(chunk).lz4_ratio(bytes))
    }

    pub(super) fn settings(&self) -> RunSettings {
        RunSettings {
            large_file: self.large_file.map(|file| LargeFile {
                size_bytes: file.bytes,
                chunk_bytes: Some(file.chunk),
                seeks: file.seeks,
                seekers: Some(file.seekers),
            }),
            small_files: self.small_files,
            concurrency: Some(self.concurrency),
            seed: Some(self.numbers.origin.clone()),
            per_character_bytes: self.large_file.map(|file| file.per_character_bytes),
            direct: Some(self.direct),
            fsync_each: Some(self.fsync_each),
            evict_cache: Some(self.evict_cache),
        }
    }
}
