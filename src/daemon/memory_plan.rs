//! What a device costs besides its data, line by line. `create`'s refusals, the limit and `status`
//! all read it.
//!
//! Swap locks its memory, so its lines are what it holds from the start. Any other device touches
//! memory only as it works and gives it back when idle, so its lines are allowances for a busy one.

use anyhow::ensure;
use rustix::param::page_size;
use serde::{Deserialize, Serialize};

use crate::pressure::Room;

use crate::serve::{self, FLASH_READERS};
use crate::size::{self, KIB, MIB};
use crate::store;
use crate::sys::process::STACK_BYTES;

/// A limit must leave this many of maintenance's margins: that, the dictionaries, and some data.
const LEAST_MARGINS: u64 = 3;
/// Tables up to this size come out of that room.
const SMALL_TABLES: u64 = 256 * KIB;

/// The reserve has so much for each queue, or this fraction of RAM if that is more. It stays within
/// these bounds, and within this fraction of a limit. What swap-outs free shows late: about 500 pages, of
/// whatever size, wait for reclaim's next look or on a processor's list. The least reserve lasts until then.
const RESERVE_PER_THREAD: u64 = 512 * KIB;
const RESERVE_OF_RAM: u64 = 2048;
const LEAST_RESERVE_PAGES: u64 = 512;
const MOST_RESERVE_BYTES: u64 = 32 * MIB;
const RESERVE_OF_LIMIT: u64 = 8;
const MIN_FREE_BOOST: u64 = 4;
/// Ballast beyond a worker's own memory: the kernel's for its threads and rings, and freed pages
/// that stay on a processor's list.
const BALLAST_MARGIN: u64 = 3 * MIB / 2;
/// The ballast for page tables grows in steps of this much of the store, and half a step ahead.
const MAPPED_STEP: u64 = 128 * MIB;
/// One byte of page table maps this many.
const MAPPED_PER_TABLE_BYTE: u64 = 512;

/// Maintenance, refill, helper, canary and watchdog. Flash I/O and the front end add theirs.
const SWAP_THREADS: u64 = 5;
/// A locked process's first stack.
const MAIN_STACK: u64 = 132 * KIB;
/// The heap and the libraries' data, in the locked worker and in its keeper.
const WORKER_HEAP: u64 = 950 * KIB;
const KEEPER_HEAP: u64 = 400 * KIB;
/// What the standby or the supplier does not share with the keeper, besides its stack.
const HELPER_HEAP: u64 = 160 * KIB;
const HELPERS: u64 = 2;
/// The page tables of each process for all but the store.
const OWN_PAGE_TABLES: u64 = 84 * KIB;

/// Allowances for what a device that is not locked touches. They hold at zstd's usual levels.
const TOUCHED_HEAP: u64 = 512 * KIB;
const TOUCHED_STACK: u64 = 32 * KIB;
const TOUCHED_SHARED_STACKS: u64 = 256 * KIB;
const TOUCHED_CONTEXT: u64 = 608 * KIB;
const TOUCHED_SHARED_CONTEXTS: u64 = 3 * MIB / 2;
const TOUCHED_INDEX: u64 = 256 * KIB;
/// The log's two segments, and as much again for the threads that read flash.
const TOUCHED_FLASH: u64 = MIB;

fn usual_reserve(ram: u64, threads: u64, page_bytes: u64) -> u64 {
    (ram / RESERVE_OF_RAM)
        .max(threads * RESERVE_PER_THREAD)
        .max(LEAST_RESERVE_PAGES * page_bytes)
        .min(MOST_RESERVE_BYTES)
}

fn largest_reserve(limit: Option<u64>) -> u64 {
    limit.map_or(u64::MAX, |limit| limit / RESERVE_OF_LIMIT)
}

/// What a plan depends on.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub ram: u64,
    pub size: u64,
    pub limit: Option<u64>,
    pub is_swap: bool,
    /// Whether each thread needs a zstd context of its own.
    pub writes_zstd: bool,
    /// 0 for no backing store.
    pub backing_bytes: u64,
    /// The route's needs on this many processors.
    pub frontend: serve::Footprint,
    /// Whether its buffers are in a journal, and so not in the scratch segment.
    pub has_journal: bool,
    pub program_bytes: u64,
}

/// Bytes of RAM. This is a part of `status --json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryPlan {
    /// The store's fixed tables.
    pub tables: u64,
    /// Swap: frames that are kept ready for swap-outs. They are a part of the room for data.
    pub reserve: u64,
    /// Swap: what the supplier holds for the next worker to start in.
    pub ballast: u64,
    /// For requests, flash, the probe and the search for duplicates.
    pub buffers: u64,
    pub codec_contexts: u64,
    pub stacks: u64,
    /// The processes' heaps, libraries' data and own page tables.
    pub heap: u64,
    /// The program and its libraries, which swap locks. They are page cache that every denseram
    /// shares, so neither `memory_bytes` nor the limit counts them.
    pub program_text: u64,
    /// Swap: how much of `tables`, `buffers` and `codec_contexts` the keeper holds for every worker in turn.
    #[serde(skip)]
    pub scratch: u64,
    /// Swap: how much of `buffers` is in the route's journal.
    #[serde(skip)]
    pub journal: u64,
    /// Swap that does not write with zstd: its threads have one zstd context among them.
    #[serde(skip)]
    pub shares_compressor: bool,
}

impl MemoryPlan {
    pub fn new(inputs: Inputs) -> Self {
        let store = store::Footprint::of(inputs.size, inputs.backing_bytes);
        if inputs.is_swap {
            Self::locked(inputs, &store)
        } else {
            Self::on_demand(inputs, &store)
        }
    }

    /// The ballast for a worker that took `worker_bytes` to start, and must map so much of the store.
    pub fn ballast_for(worker_bytes: u64, mapped: u64) -> u64 {
        let mapped = (mapped + MAPPED_STEP / 2).next_multiple_of(MAPPED_STEP);
        worker_bytes + mapped / MAPPED_PER_TABLE_BYTE + BALLAST_MARGIN
    }

    /// The reserve for swap without real-time scheduling, given `vm.min_free_kbytes` in bytes. An
    /// ordinary thread gets nothing below that mark, or four times it should boosts be on. The reserve
    /// must carry swap-outs until they have freed as much.
    pub fn reserve_without_real_time(&self, min_free: u64, limit: Option<u64>) -> u64 {
        let wanted = (MIN_FREE_BOOST * min_free).min(MOST_RESERVE_BYTES);
        self.reserve.max(
            wanted
                .min(largest_reserve(limit))
                .next_multiple_of(page_size() as u64),
        )
    }

    /// The probe's bitmaps, which are the kernel's memory: two bits for each swap slot.
    pub fn probe_bytes(size: u64) -> u64 {
        size / page_size() as u64 / 4
    }

    /// All that counts against the limit outside the store.
    pub fn process_bytes(&self) -> u64 {
        self.ballast + self.buffers + self.codec_contexts + self.stacks + self.heap
    }

    /// The smallest limit that leaves room for data.
    pub fn least_limit(&self) -> u64 {
        let tables = self.tables - self.tables % SMALL_TABLES;
        let room = LEAST_MARGINS * Room::margin_bytes(page_size() as u64);
        (self.process_bytes() + tables + room).next_multiple_of(MIB)
    }

    pub fn check_limit(&self, limit: Option<u64>) -> anyhow::Result<()> {
        let (limit, least) = (limit.unwrap_or(u64::MAX), self.least_limit());
        ensure!(
            limit >= least,
            "a limit of {} leaves no room for data; this device needs at least {}",
            size::format(limit),
            size::format(least)
        );
        Ok(())
    }

    fn locked(inputs: Inputs, store: &store::Footprint) -> Self {
        let Inputs {
            ram,
            size,
            limit,
            frontend,
            ..
        } = inputs;
        let has_flash = u64::from(inputs.backing_bytes > 0);
        let blocking_threads = 1 + has_flash * FLASH_READERS as u64;
        let threads = SWAP_THREADS + has_flash + blocking_threads + frontend.threads;
        let buffers = frontend.buffer_bytes + store.buffers + store.flash_buffers;
        let handles = frontend.threads + blocking_threads;
        let scratch_contexts = frontend.threads * store.handle
            + blocking_threads * store.flash_handle
            + if inputs.writes_zstd { handles } else { 1 } * store.compressor
            + store.shared_contexts;
        let on_heap = handles * store.handle_on_heap + store.flash_tables;
        let worker_stacks = threads * STACK_BYTES as u64 + MAIN_STACK;
        let worker = worker_stacks + on_heap + WORKER_HEAP;
        let journal = u64::from(inputs.has_journal) * frontend.buffer_bytes;
        let frame_bytes = page_size() as u64;
        let reserve = usual_reserve(ram, frontend.threads, frame_bytes).min(largest_reserve(limit));
        Self {
            tables: store.tables + store.slab_table + store.bitmaps,
            reserve: u64::from(Room::reserve_for(reserve, frame_bytes)) * frame_bytes,
            ballast: Self::ballast_for(worker, 0),
            buffers: buffers + Self::probe_bytes(size),
            codec_contexts: scratch_contexts + on_heap,
            scratch: buffers - journal + scratch_contexts + store.bitmaps,
            journal,
            shares_compressor: !inputs.writes_zstd,
            stacks: worker_stacks + (1 + HELPERS) * MAIN_STACK,
            heap: WORKER_HEAP
                + KEEPER_HEAP
                + HELPERS * HELPER_HEAP
                + (2 + HELPERS) * OWN_PAGE_TABLES,
            program_text: inputs.program_bytes,
        }
    }

    fn on_demand(inputs: Inputs, store: &store::Footprint) -> Self {
        let (frontend, flash) = (
            inputs.frontend,
            u64::from(inputs.backing_bytes > 0) * TOUCHED_FLASH,
        );
        Self {
            tables: store.tables,
            reserve: 0,
            ballast: 0,
            scratch: 0,
            journal: 0,
            shares_compressor: false,
            buffers: frontend.buffer_bytes + TOUCHED_INDEX + flash,
            codec_contexts: frontend.threads * TOUCHED_CONTEXT + TOUCHED_SHARED_CONTEXTS + flash,
            stacks: frontend.threads * TOUCHED_STACK + TOUCHED_SHARED_STACKS,
            heap: TOUCHED_HEAP,
            program_text: inputs.program_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::serve::ublk::Geometry;
    use crate::size::GIB;

    fn plan(
        is_swap: bool,
        ram: u64,
        processors: u64,
        limit: Option<u64>,
        backing_bytes: u64,
    ) -> MemoryPlan {
        let frontend = Geometry::new(processors, ram, is_swap, limit).footprint();
        MemoryPlan::new(Inputs {
            ram,
            size: 2 * ram,
            limit,
            is_swap,
            writes_zstd: false,
            backing_bytes,
            frontend,
            has_journal: false,
            program_bytes: 0,
        })
    }

    #[test]
    fn a_disk_needs_the_limits_that_the_reference_gives() {
        let least = |backing_bytes| plan(false, GIB, 2, Some(8 * MIB), backing_bytes).least_limit();
        assert_eq!([least(0), least(GIB)], [8 * MIB, 10 * MIB]);
    }

    #[test]
    fn swaps_lines_follow_ram_processors_and_limit() {
        let reserves = [
            (256 * MIB, None),
            (8 * GIB, None),
            (128 * GIB, None),
            (8 * GIB, Some(16 * MIB)),
        ];
        assert_eq!(
            reserves.map(|(ram, limit)| plan(true, ram, 1, limit, 0).reserve / MIB),
            [2, 4, 32, 2]
        );
        let [one, four] = [1, 4].map(|processors| plan(true, GIB, processors, None, 0));
        // Buffers follow RAM, however many processors there are, and need no ballast.
        assert_eq!(
            plan(true, GIB, 64, None, 0).buffers,
            plan(true, GIB, 8, None, 0).buffers
        );
        assert!(four.ballast - one.ballast < (four.scratch - one.scratch) / 2);
        assert!(one.check_limit(Some(one.least_limit())).is_ok());
        assert!(one.check_limit(Some(one.least_limit() - 1)).is_err());
    }

    #[test]
    fn the_least_reserve_grows_with_the_size_of_a_page() {
        let reserves = [4, 16, 64].map(|kib| usual_reserve(1024 * MIB, 1, kib * KIB) / MIB);
        assert_eq!(reserves, [2, 8, 32]);
    }
}
