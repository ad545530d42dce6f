//! Says how large swap's reserve and ballast are, and how much RAM the store leaves to programs.

use denseram_linux::meminfo::MachineMemory;
use denseram_size::{KIB, MIB};
use denseram_store::pressure::{MachineRoom, Room};
use rustix::param::page_size;

use crate::watermarks;

/// Reclaim starts when programs have under 1/N of RAM left, because they would soon thrash.
const RECLAIM_BELOW_DIVISOR: u64 = 4;
/// The store stops growing when programs have 1/N of RAM left, because nothing could run in less.
const STOP_BELOW_DIVISOR: u64 = 32;
/// The store also stops growing when programs have this many bytes left.
const STOP_BELOW_BYTES: u64 = 10 * MIB;

/// The least bytes of swap's reserve for each thread that serves requests.
const RESERVE_PER_THREAD: u64 = 512 * KIB;
/// The reserve is also at least 1/N of RAM.
const RESERVE_RAM_DIVISOR: u64 = 2048;
/// The smallest reserve, in system pages. The memory that a swap-out frees appears late: about 500 pages,
/// whatever their size, wait for reclaim's next scan or on a per-CPU list. The reserve must last until
/// then.
const LEAST_RESERVE_PAGES: u64 = 512;
const MOST_RESERVE_BYTES: u64 = 32 * MIB;
/// The reserve is at most 1/N of the device's limit.
const RESERVE_LIMIT_DIVISOR: u64 = 8;
/// A watermark boost can raise the kernel's min watermark to this many times its usual level.
const MIN_FREE_BOOST: u64 = 4;
/// Bytes of ballast beyond the worker's own memory. They cover the kernel's memory for the worker's threads
/// and rings, and freed pages that stay on a per-CPU list.
const BALLAST_MARGIN: u64 = 3 * MIB / 2;
/// The ballast for page tables grows each time the store grows by this many bytes, half a step in advance.
const MAPPED_STEP: u64 = 128 * MIB;
/// The bytes of memory that one byte of page table maps.
const MAPPED_PER_TABLE_BYTE: u64 = 512;

/// How far a swap device's store may grow. Programs' anonymous memory counts as left, because it can still be
/// swapped out.
pub fn machine_room(memory: MachineMemory) -> MachineRoom {
    MachineRoom {
        left: memory.available + memory.anonymous,
        reclaim_below: memory.total / RECLAIM_BELOW_DIVISOR,
        stop_below: Some((memory.total / STOP_BELOW_DIVISOR).max(STOP_BELOW_BYTES)),
    }
}

/// Like [`machine_room`], just after a kill. The victim is usually inside the kernel's reclaim, and cannot exit until
/// that has freed a few pages or has tried them all. Trying them all takes seconds on a large machine, so the store
/// takes up to half of what it had left to programs.
pub fn machine_room_after_a_kill(memory: MachineMemory) -> MachineRoom {
    let usual = machine_room(memory);
    MachineRoom {
        stop_below: usual
            .stop_below
            .map(|bytes| (bytes / 2).max(STOP_BELOW_BYTES)),
        ..usual
    }
}

/// The reserve, in bytes, for a machine with `ram` bytes and a device with `threads` serving threads.
pub fn reserve(ram: u64, threads: u64, limit: Option<u64>) -> u64 {
    let frame_bytes = page_size() as u64;
    let bytes = usual_reserve(ram, threads, frame_bytes).min(largest_reserve(limit));
    u64::from(Room::reserve_for(bytes, frame_bytes)) * frame_bytes
}

/// The reserve, in bytes, for swap that may not use real-time scheduling. It is at least `usual`.
///
/// An ordinary thread cannot allocate below the min watermark, or below four times the watermark during a
/// boost. So the reserve must last until swap-outs have freed that much.
pub fn reserve_without_real_time(usual: u64, limit: Option<u64>) -> u64 {
    let wanted = (MIN_FREE_BOOST * watermarks::min_free_bytes()).min(MOST_RESERVE_BYTES);
    usual.max(
        wanted
            .min(largest_reserve(limit))
            .next_multiple_of(page_size() as u64),
    )
}

/// The bytes of ballast for a worker that needs `worker_bytes` to start, and that must also build page
/// tables for `mapped` bytes of the store.
pub fn ballast_for(worker_bytes: u64, mapped: u64) -> u64 {
    let mapped = (mapped + MAPPED_STEP / 2).next_multiple_of(MAPPED_STEP);
    worker_bytes + mapped / MAPPED_PER_TABLE_BYTE + BALLAST_MARGIN
}

/// The kernel memory that the probe's two bitmaps take. Each has one bit for each swap slot.
pub fn probe_bytes(size: u64) -> u64 {
    size / page_size() as u64 / 4
}

fn usual_reserve(ram: u64, threads: u64, page_bytes: u64) -> u64 {
    (ram / RESERVE_RAM_DIVISOR)
        .max(threads * RESERVE_PER_THREAD)
        .max(LEAST_RESERVE_PAGES * page_bytes)
        .min(MOST_RESERVE_BYTES)
}

fn largest_reserve(limit: Option<u64>) -> u64 {
    limit.map_or(u64::MAX, |limit| limit / RESERVE_LIMIT_DIVISOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_reserve_grows_with_the_size_of_a_page() {
        let reserves = [4, 16, 64].map(|kib| usual_reserve(1024 * MIB, 1, kib * KIB) / MIB);
        assert_eq!(reserves, [2, 8, 32]);
    }

    #[test]
    fn the_store_leaves_programs_a_share_of_ram_but_at_least_10_mib() {
        let room = |total_mib: u64| {
            let memory = MachineMemory {
                total: total_mib * MIB,
                available: MIB,
                anonymous: 2 * MIB,
                free_swap: 0,
            };
            let (room, after_a_kill) = (machine_room(memory), machine_room_after_a_kill(memory));
            [
                room.left,
                room.reclaim_below,
                room.stop_below.unwrap(),
                after_a_kill.stop_below.unwrap(),
            ]
            .map(|bytes| bytes / MIB)
        };
        assert_eq!([room(1024), room(200)], [[3, 256, 32, 16], [3, 50, 10, 10]]);
    }
}
