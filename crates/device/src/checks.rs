//! Validates a device's settings, before anything is created.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_block::ublk::UblkGeometry;
use denseram_block::{fuse, nbd};
use denseram_size::{self as size, MIB};
use denseram_store::{MAX_BACKING, MAX_SIZE, MIN_BACKING};
use rustix::process::geteuid;

use super::{Spec, Usage, file_system};
use crate::daemon::memory_plan::{Inputs, MemoryPlan};

const MIN_SIZE: u64 = MIB;
const SYNC_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(366 * 86_400)];

/// Checks that a device's size is within the supported range.
pub fn check_size(bytes: u64) -> Result<u64, String> {
    if (MIN_SIZE..=MAX_SIZE).contains(&bytes) {
        return Ok(bytes);
    }
    let [least, most, given] = [MIN_SIZE, MAX_SIZE, bytes].map(size::format);
    Err(format!(
        "a device's size is from {least} to {most}, not {given}; a number with no unit is bytes"
    ))
}

/// Reads a device's size from the command line.
pub fn parse_size(text: &str) -> Result<u64, String> {
    size::parse(text).and_then(check_size)
}

/// Checks that a memory limit is large enough for the smallest possible device. 0 means no limit.
pub fn check_any_limit(bytes: u64) -> Result<u64, String> {
    let limit = Some(bytes).filter(|&bytes| bytes > 0);
    let smallest = MemoryPlan::new(Inputs {
        writes_zstd: false,
        ram: size::total_ram(),
        processors: 1,
        size: MIN_SIZE,
        arena_bytes: None,
        limit,
        is_swap: false,
        backing_bytes: 0,
        frontend: fuse::FOOTPRINT,
        has_journal: false,
        program_bytes: 0,
    });
    let checked = smallest.check_limit(limit);
    checked.map(|()| bytes).map_err(|error| error.to_string())
}

/// True if swap of `size` bytes needs at most half of `limit` for its fixed costs, on a machine with `ram`
/// bytes and any number of CPUs.
pub fn is_roomy_swap_limit(limit: u64, size: u64, ram: u64) -> bool {
    // No cost grows beyond this many CPUs.
    const MANY_PROCESSORS: u64 = 1024;
    let plan = MemoryPlan::new(Inputs {
        writes_zstd: false,
        ram,
        processors: MANY_PROCESSORS,
        size,
        arena_bytes: None,
        limit: Some(limit),
        is_swap: true,
        backing_bytes: 0,
        frontend: UblkGeometry::new(MANY_PROCESSORS, ram, true, Some(limit)).footprint(),
        has_journal: false,
        program_bytes: 0,
    });
    plan.least_limit() <= limit / 2
}

/// Checks that a backing store's size is within the supported range.
pub fn check_backing_size(bytes: u64) -> Result<u64, String> {
    if (MIN_BACKING..=MAX_BACKING).contains(&bytes) {
        return Ok(bytes);
    }
    let [least, most, given] = [MIN_BACKING, MAX_BACKING, bytes].map(size::format);
    Err(format!(
        "a backing store is from {least} to {most}, not {given}"
    ))
}

pub fn parse_sector_size(text: &str) -> Result<u32, String> {
    match size::parse(text) {
        Ok(bytes @ (512 | 1024 | 2048 | 4096)) => Ok(bytes as u32),
        _ => Err(format!("{text:?} is not 512, 1024, 2048 or 4096")),
    }
}

/// Parses a time such as `30s`, `10m` or `1h`. The unit `M` is refused: people mean minutes by it, and the
/// parser would take it for months.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|_| !text.contains('M'));
    time.ok_or_else(|| format!("{text:?} is not a time; write it like 30s, 10m or 1h"))
}

/// Parses the time between syncs. Zero means that there are no periodic syncs.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let [least, most] = SYNC_INTERVALS;
    match parse_duration(text) {
        _ if matches!(text, "0" | "never") => Ok(Duration::ZERO),
        Ok(time) if time.is_zero() || (least..=most).contains(&time) => Ok(time),
        _ => Err(format!(
            "{text:?} is not a time from a second to a year; write it like 30m or 1h, or never"
        )),
    }
}

/// Checks the syntax of an NBD export's address, without listening on it.
pub fn check_address(text: &str) -> Result<String, String> {
    nbd::Endpoint::parse(text).map(|_| text.into())
}

pub fn check_rights(spec: &Spec) -> anyhow::Result<()> {
    ensure!(
        matches!(spec.usage, Usage::Nbd(_)) || geteuid().is_root(),
        "a block device needs root; use sudo, or --nbd SOCKET, which needs no privileges"
    );
    Ok(())
}

/// Checks `spec`, and returns a copy with a block device's size rounded up to whole pages, and with an
/// absolute mount point.
pub fn checked(spec: &Spec) -> anyhow::Result<Spec> {
    check_size(spec.size).map_err(anyhow::Error::msg)?;
    let unit = match spec.usage {
        Usage::Nbd(_) => 1,
        _ => rustix::param::page_size() as u64,
    };
    let mut spec = Spec {
        size: spec.size.next_multiple_of(unit),
        ..spec.clone()
    };
    if let Usage::Mount(directory) = &mut spec.usage {
        *directory = std::path::absolute(&directory).context("the mount point has no name")?;
        file_system::mkfs()?;
    }
    Ok(spec)
}

/// Parses a colon-separated list of subdirectories of a kept directory.
pub fn parse_pass_through(text: &str) -> Result<Vec<PathBuf>, String> {
    let parse = |part: &str| {
        let path = PathBuf::from_iter(
            Path::new(part)
                .components()
                .filter(|&it| it != Component::CurDir),
        );
        let is_below = path
            .components()
            .all(|it| matches!(it, Component::Normal(_)));
        match is_below && !path.as_os_str().is_empty() && !part.contains(char::is_control) {
            true => Ok(path),
            false => Err(format!(
                "{part:?} is not a path within the directory, such as archive or apt/old"
            )),
        }
    };
    text.split(':').map(str::trim).map(parse).collect()
}
