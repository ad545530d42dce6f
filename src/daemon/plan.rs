//! What can be checked and worked out before anything is created.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use rustix::process::geteuid;

use super::{Attach, Spec, Usage, usage};
use crate::serve::{fuse, nbd, ublk};
use crate::size::{self, MIB};
use crate::store::{MAX_BACKING, MAX_SIZE, MIN_BACKING, Options};
use crate::sys::programs;

const MIN_SIZE: u64 = MIB;
/// What the processes take besides the front end: their own data, and maintenance's scratch.
const BASE_BYTES: u64 = 5 * MIB / 2;
/// The buffers of the NBD or the FUSE server, with their ports.
const SOCKET_FRONT_BYTES: u64 = 5 * MIB / 2;
/// The log's two segments, and the slow lane's readers.
const FLASH_BYTES: u64 = 2 * MIB;
/// The least room for data under a limit.
const LEAST_ROOM: u64 = 3 * MIB;
/// Without the probe dead slots stay, so the whole swap area must fit in RAM at this density.
const DENSITY_WITHOUT_PROBE: u64 = 2;

/// A front end that is ready for its server.
pub enum Front {
    Ublk(OwnedFd, ublk::Geometry),
    Fuse(fuse::Mount),
    Nbd(nbd::Endpoint),
}

/// Accepts a device's size.
pub fn check_size(bytes: u64) -> Result<u64, String> {
    if (MIN_SIZE..=MAX_SIZE).contains(&bytes) {
        return Ok(bytes);
    }
    let [least, most, given] = [MIN_SIZE, MAX_SIZE, bytes].map(size::format);
    Err(format!(
        "a device's size is from {least} to {most}, not {given}; a number with no unit is bytes"
    ))
}

/// Accepts a limit that some device could have, or 0 for none.
pub fn check_any_limit(bytes: u64) -> Result<u64, String> {
    let checked = check_limit(
        Some(bytes).filter(|&bytes| bytes > 0),
        BASE_BYTES + SOCKET_FRONT_BYTES,
    );
    checked.map(|()| bytes).map_err(|error| error.to_string())
}

/// Accepts a backing store's size.
pub fn check_backing_size(bytes: u64) -> Result<u64, String> {
    if (MIN_BACKING..=MAX_BACKING).contains(&bytes) {
        return Ok(bytes);
    }
    let [least, most, given] = [MIN_BACKING, MAX_BACKING, bytes].map(size::format);
    Err(format!(
        "a backing store is from {least} to {most}, not {given}"
    ))
}

/// Accepts the form of an NBD address.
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

/// The spec with its size in whole pages and its mount point absolute.
pub fn checked(spec: &Spec) -> anyhow::Result<Spec> {
    check_size(spec.size).map_err(anyhow::Error::msg)?;
    let mut spec = Spec {
        size: spec
            .size
            .next_multiple_of(rustix::param::page_size() as u64),
        ..spec.clone()
    };
    if let Usage::Mount(directory) = &mut spec.usage {
        *directory = std::path::absolute(&directory).context("the mount point has no name")?;
        usage::check_mount_point(directory)?;
        usage::mkfs()?;
    }
    Ok(spec)
}

pub fn choose_front(spec: &Spec) -> anyhow::Result<Front> {
    let swap = matches!(spec.usage, Usage::Swap { .. });
    let ublk = || {
        load_module("ublk_drv", ublk::DRIVER_IN_SYSFS);
        ublk::open_driver().map(|driver| Front::Ublk(driver, ublk::Geometry::new(swap, spec.limit)))
    };
    let fuse = || {
        load_module("fuse", "/dev/fuse");
        load_module("loop", "/dev/loop-control");
        fuse::Mount::new(spec.size).map(Front::Fuse)
    };
    match (&spec.usage, spec.attach) {
        (Usage::Nbd(address), _) => nbd::Endpoint::parse(address)
            .map(Front::Nbd)
            .map_err(anyhow::Error::msg),
        (Usage::Swap { .. }, attach) => {
            ensure!(
                attach != Attach::Fuse,
                "swap on FUSE would deadlock; it needs ublk, so leave out --attach fuse"
            );
            ublk().context("swap needs ublk")
        }
        (_, Attach::Ublk) => ublk(),
        (_, Attach::Fuse) => fuse(),
        (_, Attach::Auto) => {
            ublk().or_else(|why| fuse().with_context(|| format!("{why:#}. Nor does FUSE work")))
        }
    }
}

/// A failure shows when the driver is opened, with a better message.
fn load_module(module: &str, sign: &str) {
    if let (false, Some(modprobe)) = (
        std::path::Path::new(sign).exists(),
        programs::find("modprobe"),
    ) {
        let _ = Command::new(modprobe)
            .args(["-q", module])
            .stdin(Stdio::null())
            .output();
    }
}

/// The reserve, and the most that the processes are expected to take outside the store.
pub fn memory(spec: &Spec, front: &Front) -> anyhow::Result<(u64, u64)> {
    let front_bytes = match front {
        Front::Ublk(_, geometry) => geometry.memory_bytes(),
        Front::Fuse(_) | Front::Nbd(_) => SOCKET_FRONT_BYTES,
    };
    let mut overhead = BASE_BYTES
        + front_bytes
        + if spec.backing.is_some() {
            FLASH_BYTES
        } else {
            0
        };
    let mut reserve = 0;
    if let Usage::Swap { .. } = spec.usage {
        reserve = (size::total_ram() / 64)
            .clamp(4 * MIB, 32 * MIB)
            .min(spec.limit.map_or(u64::MAX, |limit| limit / 8));
        // All of it is locked, and the keeper holds as much again for the next worker's start.
        overhead = 2 * (overhead + MIB) + page_tables(spec.size, spec.limit);
    }
    let backing_bytes = spec.backing.as_ref().and_then(|backing| backing.size);
    // Swap's index of duplicates is locked in full, in the worker and in the ballast.
    if let Usage::Swap { .. } = spec.usage {
        overhead += 2 * (spec.size / 4096).saturating_sub(256 << 10);
    }
    let tables = Options::new(spec.size).table_bytes(backing_bytes.unwrap_or(0));
    check_limit(spec.limit, overhead + tables)?;
    Ok((reserve, overhead))
}

/// The most that mapping a store can take.
pub fn page_tables(size: u64, limit: Option<u64>) -> u64 {
    size.min(limit.unwrap_or(u64::MAX)).min(size::total_ram()) / 512
}

pub fn least_limit(overhead: u64) -> u64 {
    // A small store's tables fit the least room, as the dictionaries do.
    (overhead - overhead % (MIB / 4) + LEAST_ROOM).next_multiple_of(MIB)
}

pub fn check_limit(limit: Option<u64>, overhead: u64) -> anyhow::Result<()> {
    let least = least_limit(overhead);
    let limit = limit.unwrap_or(u64::MAX);
    ensure!(
        limit >= least,
        "a limit of {} leaves no room for data; this device needs at least {}",
        size::format(limit),
        size::format(least)
    );
    Ok(())
}

/// How much swap to offer when dead slots go unnoticed.
pub fn swap_without_probe(spec: &Spec) -> u64 {
    let ram = spec.limit.unwrap_or(u64::MAX).min(size::total_ram());
    let flash = spec
        .backing
        .as_ref()
        .and_then(|backing| backing.size)
        .unwrap_or(0);
    spec.size
        .min((ram + flash) * DENSITY_WITHOUT_PROBE / MIB * MIB)
}
