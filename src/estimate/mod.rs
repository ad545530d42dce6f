//! Estimates the RAM that denseram and zram would need for some memory or files, from a sample of the pages.
//!
//! The pages are listed and grouped into *runs* of 32. Runs are read in an order that keeps the sample evenly
//! spread wherever reading stops. Costlier work is done on fewer runs: the first 40 MiB go through a real
//! store, the first 256 MiB through zram's codecs, and every run that is read is hashed to find duplicates.

mod advice;
mod duplicates;
mod files;
mod limits;
mod listing;
mod memory;
mod plural;
mod population;
mod progress;
mod report;
mod sample;
#[cfg(test)]
mod tests;
mod trial;
mod zram;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use denseram_block::ublk::UblkGeometry;
use denseram_device as device;
use denseram_device::daemon::memory_plan::{Inputs, MemoryPlan};
use denseram_linux::machine;
use denseram_size::{self as size, GIB, KIB, MIB};
use denseram_store::{MAX_SIZE, PAGE};

use self::advice::advise;
pub use self::limits::Limits;
use self::listing::PageListing;
pub use self::plural::counted;
pub use self::progress::EstimateStage;
use self::progress::ProgressCallback;
use self::report::{Advice, Cost, FORMAT_VERSION};
pub use self::report::{Estimate, EstimatedUse};
use self::sample::PageSample;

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
        EstimatedUse::Swap => match size {
            Some(size) => size,
            None => device::amount::parse(device::default_swap_size(true), size::total_ram())
                .map_err(anyhow::Error::msg)?,
        },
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
    estimate.advice = advise(&estimate, size::total_ram());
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
    let processors = machine::processors() as u64;
    let plan = MemoryPlan::new(Inputs {
        ram,
        processors,
        size,
        limit: None,
        is_swap,
        writes_zstd: false,
        backing_bytes: 0,
        frontend: UblkGeometry::new(processors, ram, is_swap, None).footprint(),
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
