//! Estimates the RAM that denseram and zram would need for some memory or files, from a sample of the pages.
//!
//! The pages are listed and grouped into *runs* of 32. Runs are read in an order that keeps the sample evenly
//! spread wherever reading stops. Costlier work is done on fewer runs: the first 40 MiB go through a real
//! store, the first 256 MiB through zram's codecs, and every run that is read is hashed to find duplicates.

mod advice;
mod duplicates;
mod files;
mod memory;
mod population;
mod sample;
#[cfg(test)]
mod tests;
mod trial;
mod zram;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use denseram_block::ublk::UblkGeometry;
use denseram_device::daemon::memory_plan::{Inputs, MemoryPlan};
use denseram_linux::machine;
use denseram_size::{self as size, GIB, KIB, MIB};
use denseram_store::{MAX_SIZE, PAGE};
use serde::Serialize;

pub use self::advice::Advice;
use self::population::Population;
use self::sample::PageSample;

/// The version of the JSON output. Raise it only for a change that an older reader would misread.
const FORMAT_VERSION: u32 = 1;
/// The compressed size of one file's inode and directory entry on ext4, in bytes.
const BYTES_PER_FILE: u64 = 48;
/// The disk capacity needed for each file, in bytes: a large disk has one inode for every 16 KiB.
const CAPACITY_PER_FILE: u64 = 16 * KIB;

/// The data to estimate.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// The anonymous memory of these processes, stored as swap. An empty list means all processes.
    Memory(&'a [u32]),
    /// A file, block device or directory tree, stored on a disk.
    Files(&'a Path),
}

/// Limits that keep an estimate's time and memory independent of the size of the data.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most pages to write to the real store.
    stored_pages: u64,
    /// The most pages to compress with zram's codecs.
    compressed_pages: u64,
    /// The most memory for the list of runs to read, in bytes.
    list_bytes: usize,
    /// The time allowed for listing the pages.
    listing: Duration,
    /// The time allowed for reading the sample.
    reading: Duration,
    /// The time from the start of the estimate after which recompression stops.
    total_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            stored_pages: 40 * MIB / PAGE as u64,
            compressed_pages: 256 * MIB / PAGE as u64,
            list_bytes: 12 << 20,
            listing: Duration::from_secs(6),
            reading: Duration::from_secs(6),
            total_time: Duration::from_secs(17),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum EstimateStage {
    Listing,
    Reading,
    Recompressing,
}

/// A callback that receives the current stage, and the fraction of that stage that is done (0 to 1).
pub type ProgressCallback<'a> = &'a dyn Fn(EstimateStage, f64);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EstimatedUse {
    Swap,
    Mount,
}

/// The result of an estimate. It is serialized as `estimate --json`, so add fields but never change one.
#[derive(Debug, Serialize)]
pub struct Estimate {
    format_version: u32,
    pub usage: EstimatedUse,
    /// The size of the data, counted in whole pages.
    pub data_bytes: u64,
    pub read_bytes: u64,
    /// The number of processes or files that hold the data.
    pub sources: u64,
    pub denseram: Cost,
    /// denseram's cost right after the data is written, before any recompression.
    pub denseram_just_written: Cost,
    pub zram_lz4: Cost,
    pub zram_zstd: Cost,
    /// The bytes of program text that a swap device locks in RAM. As in `status`, `memory_bytes` excludes
    /// them.
    pub program_bytes: u64,
    /// Messages about data that was left out, and about anything else that affects the choice.
    pub notes: Vec<String>,
    pub advice: Advice,
}

/// The RAM that one device would take.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that even an empty device takes.
    pub fixed_bytes: u64,
    /// The device capacity that was assumed.
    pub size_bytes: u64,
}

/// The result of listing the pages of some processes or files.
struct PageListing {
    population: Population,
    sources: u64,
    /// The number of inodes that a directory tree needs.
    inodes: u64,
    notes: Vec<String>,
}

impl PageListing {
    fn new(limits: &Limits) -> Self {
        Self {
            population: Population::new(limits.list_bytes),
            sources: 0,
            inodes: 0,
            notes: Vec::new(),
        }
    }
}

/// Runs an estimate. `size` is the capacity of both devices; if it is `None`, a suitable one is chosen.
pub fn estimate(
    subject: Subject,
    size: Option<u64>,
    limits: &Limits,
    progress: ProgressCallback,
) -> Result<Estimate> {
    let started = Instant::now();
    progress(EstimateStage::Listing, 0.0);
    let (usage, listing) = match subject {
        Subject::Memory(processes) => (EstimatedUse::Swap, memory::list(processes, limits)?),
        Subject::Files(path) => (EstimatedUse::Mount, files::list(path, limits)?),
    };
    let PageListing {
        population,
        sources,
        inodes,
        mut notes,
    } = listing;
    let pages = population.pages();
    let data_bytes = pages * PAGE as u64;
    if let Some(size) = size {
        let [size_shown, data] = [size, data_bytes].map(size::format);
        ensure!(
            size >= data_bytes,
            "{data} of data does not fit a device of {size_shown}; raise --size, or leave it out"
        );
    }

    let sample = PageSample::read(population, limits, progress)?;
    let read_bytes = sample.read_pages * PAGE as u64;
    let sizes = sample
        .extrapolate(pages, usage, started + limits.total_time, progress)
        .context("cannot compress the sample")?;
    notes.extend(sizes.notes);

    // zram's table grows with its capacity. To be fair, give zram only the capacity that this data needs.
    let fitting = size.unwrap_or_else(|| size_for(data_bytes, inodes));
    let own_size = match usage {
        EstimatedUse::Swap => size.unwrap_or((2 * size::total_ram()).min(MAX_SIZE)),
        EstimatedUse::Mount => fitting,
    };
    let (fixed, program_bytes) = fixed_costs(usage, own_size);
    let cost = |bytes: u64, fixed_bytes, size_bytes| Cost {
        memory_bytes: bytes + inodes * BYTES_PER_FILE + fixed_bytes,
        fixed_bytes,
        size_bytes,
    };
    let [zram_lz4, zram_zstd] = zram::ZramCodec::BOTH.map(|codec| {
        let fixed = codec.fixed_bytes(fitting, machine::processors() as u64);
        cost(sizes.zram[codec as usize], fixed, fitting)
    });
    let mut estimate = Estimate {
        format_version: FORMAT_VERSION,
        usage,
        data_bytes,
        read_bytes,
        sources,
        denseram: cost(sizes.idle, fixed, own_size),
        denseram_just_written: cost(sizes.just_written, fixed, own_size),
        zram_lz4,
        zram_zstd,
        program_bytes,
        notes,
        advice: Advice::default(),
    };
    estimate.advice = Advice::from(&estimate, size::total_ram());
    Ok(estimate)
}

/// A capacity for the data and its inodes with a quarter to spare, rounded up.
fn size_for(data_bytes: u64, inodes: u64) -> u64 {
    let needed = data_bytes.max(inodes * CAPACITY_PER_FILE);
    let roomy = needed + needed / 4 + 16 * MIB;
    let step = if roomy > 4 * GIB { GIB } else { 64 * MIB };
    roomy.next_multiple_of(step).min(MAX_SIZE)
}

/// The bytes of RAM that an empty device takes, and the bytes of program text that it locks.
fn fixed_costs(usage: EstimatedUse, size: u64) -> (u64, u64) {
    let (ram, is_swap) = (size::total_ram(), usage == EstimatedUse::Swap);
    let plan = MemoryPlan::new(Inputs {
        ram,
        size,
        limit: None,
        is_swap,
        writes_zstd: false,
        backing_bytes: 0,
        frontend: UblkGeometry::new(machine::processors() as u64, ram, is_swap, None).footprint(),
        has_journal: false,
        program_bytes: machine::mapped_file_bytes(),
    });
    match usage {
        EstimatedUse::Swap => (
            plan.tables + plan.reserve + plan.process_bytes(),
            plan.program_text,
        ),
        // An idle disk has freed its buffers and codec contexts.
        EstimatedUse::Mount => (plan.tables + plan.heap + plan.stacks, 0),
    }
}

/// Formats a count with the right noun: `1 file`, `2 files`.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
