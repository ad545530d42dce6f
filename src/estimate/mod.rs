//! Estimates the RAM that denseram and zram would need for some memory or files, from a sample of the pages.
//!
//! The pages are listed and grouped into *runs* of 32. Runs are read in an order that keeps the sample evenly
//! spread wherever reading stops. Costlier work is done on fewer runs: the first 40 MiB go through a real
//! store, the first 256 MiB through zram's codecs, and every run that is read is hashed to find duplicates and similar pages.

mod advice;
mod duplicates;
mod files;
mod limits;
mod listing;
mod memory;
mod partners;
mod population;
mod processes;
mod progress;
mod report;
mod sample;
mod source;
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
use denseram_linux::{machine, systemd};
use denseram_size::{self as size, GIB, KIB, MIB};
use denseram_store::{IdleAges, MAX_SIZE, PAGE};

use self::advice::advise;
pub use self::limits::Limits;
use self::listing::PageListing;
pub use self::processes::Processes;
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
    /// The anonymous memory of these processes, stored as swap.
    Memory(&'a Processes),
    /// A file, block device or directory tree, stored on a disk.
    Files(&'a Path),
}

/// The devices and the machine that an estimate is for.
#[derive(Clone, Copy, Default)]
pub struct Target {
    /// The capacity of both devices, in bytes. By default swap has denseram's default size, and a disk fits the data.
    pub size: Option<u64>,
    /// The machine's RAM in bytes, if it is not this machine's. The number of CPUs is always this machine's.
    pub ram: Option<u64>,
}

pub fn estimate(
    subject: Subject,
    target: Target,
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
    if let Some(size) = target.size {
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

    let (ram, is_swap) = (
        target.ram.unwrap_or_else(size::total_ram),
        usage == EstimatedUse::Swap,
    );
    let size_bytes = match (target.size, usage) {
        (Some(size), _) => size,
        (None, EstimatedUse::Swap) => device::amount::parse(device::default_swap_size(true), ram)
            .map_err(anyhow::Error::msg)?,
        (None, EstimatedUse::Mount) => size_for(data_bytes, inodes),
    };
    let plan = plan_for(usage, size_bytes, ram);
    let (fixed, program_bytes) = match usage {
        EstimatedUse::Swap => (
            plan.tables + plan.reserve + plan.process_bytes(),
            plan.program_text,
        ),
        // An idle disk has freed its buffers and codec contexts.
        EstimatedUse::Mount => (plan.tables + plan.heap + plan.stacks, 0),
    };
    let cost = |bytes: u64, fixed_bytes: u64, program_bytes: u64| {
        let room = (ram / 2).saturating_sub(fixed_bytes + program_bytes);
        let holds = (room as f64 * data_bytes as f64 / bytes.max(1) as f64) as u64;
        Cost {
            memory_bytes: bytes + inodes * BYTES_PER_FILE + fixed_bytes,
            fixed_bytes,
            size_bytes,
            half_of_ram_holds_bytes: is_swap.then_some(holds),
        }
    };
    let [zram_lz4, zram_zstd] = zram::ZramCodec::BOTH.map(|codec| {
        let fixed = codec.fixed_bytes(size_bytes, machine::processors() as u64);
        cost(sizes.zram[codec as usize], fixed, 0)
    });
    let mut estimate = Estimate {
        format_version: FORMAT_VERSION,
        usage,
        data_bytes,
        read_bytes,
        sources,
        denseram: cost(sizes.idle, fixed, program_bytes),
        denseram_under_pressure: cost(sizes.under_pressure, fixed, program_bytes),
        denseram_just_written: cost(sizes.just_written, fixed, program_bytes),
        zram_lz4,
        zram_zstd,
        settle_seconds: IdleAges::for_store(is_swap).longest_wait().as_secs()
            + sizes.recompression.as_secs() / (1 + plan.assistants),
        ram_bytes: ram,
        program_bytes,
        notes,
        advice: Advice::default(),
    };
    if estimate.denseram.half_of_ram_holds_bytes > Some(size_bytes) {
        let note = "Half of RAM could hold more than that capacity. To use all that room, choose a larger --size.";
        estimate.notes.insert(0, note.into());
    }
    let is_default_swap = is_swap && target.size.is_none() && target.ram.is_none();
    if is_default_swap && let Some(disk) = device::other_swap() {
        let note = format!(
            "Beside the swap on {}, denseram offers at most {}, and further pages go to that disk. The densities \
             hold, but the room above needs a backing store in place of that swap.",
            disk.display(),
            size::format(device::uncompressed_swap_in(ram))
        );
        estimate.notes.insert(0, note);
    }
    let command = command_for(usage, target, size_bytes, systemd::is_running());
    estimate.advice = advise(&estimate, command);
    Ok(estimate)
}

/// The command that sets up the device of an estimate.
fn command_for(usage: EstimatedUse, target: Target, size: u64, has_systemd: bool) -> String {
    let size = device::amount::write(size);
    let arguments = match (usage, target.size) {
        (EstimatedUse::Swap, None) if has_systemd => "switch".into(),
        (EstimatedUse::Swap, None) => "create swap --swap".into(),
        (EstimatedUse::Swap, Some(_)) => format!("create swap --size {size} --swap"),
        (EstimatedUse::Mount, _) => format!("create scratch --size {size} --mount /mnt/scratch"),
    };
    format!("sudo denseram {arguments}")
}

/// A capacity for the data and its inodes with a quarter to spare, rounded up.
fn size_for(data_bytes: u64, inodes: u64) -> u64 {
    let needed = data_bytes.max(inodes * CAPACITY_PER_FILE);
    let roomy = needed + needed / 4 + 16 * MIB;
    let step = if roomy > 4 * GIB { GIB } else { 64 * MIB };
    roomy.next_multiple_of(step).min(MAX_SIZE)
}

fn plan_for(usage: EstimatedUse, size: u64, ram: u64) -> MemoryPlan {
    let (processors, is_swap) = (machine::processors() as u64, usage == EstimatedUse::Swap);
    MemoryPlan::new(Inputs {
        ram,
        processors,
        size,
        arena_bytes: None,
        limit: None,
        is_swap,
        writes_zstd: false,
        backing_bytes: 0,
        frontend: UblkGeometry::new(processors, ram, is_swap, None).footprint(),
        has_journal: false,
        program_bytes: machine::mapped_file_bytes(),
    })
}
