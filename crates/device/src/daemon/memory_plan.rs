//! Computes how much RAM a device needs besides its data. `create`, the limit and `status` all use this
//! plan.
//!
//! A swap device locks its memory, so its figures are what it holds from the start. Any other device
//! touches memory only as it works, and returns it when idle, so its figures are allowances for a busy
//! device.

use anyhow::ensure;
use denseram_block::{FLASH_READERS, RouteFootprint};
use denseram_linux::process::STACK_BYTES;
use denseram_size::{self as size, KIB, MIB};
use denseram_store as store;
use denseram_store::pressure::Room;
use denseram_swap::sizing;
use rustix::param::page_size;
use serde::{Deserialize, Serialize};

/// The least room that a limit must leave, in margins (usually 1 MiB each): one for maintenance, and the
/// rest for dictionaries and some data.
const LEAST_MARGINS: u64 = 3;
/// Tables smaller than this many bytes fit in that room, and so do not raise the smallest limit.
const SMALL_TABLES: u64 = 256 * KIB;

/// The threads that every swap worker has: maintenance, refill, helper, canary and watchdog. Flash I/O and
/// the front end add more.
const SWAP_THREADS: u64 = 5;
/// The bytes that the main thread's stack takes in a process that is locked in RAM.
const MAIN_STACK: u64 = 132 * KIB;
/// The stack of the supplier's second thread.
const SUPPLIER_TIMER_STACK: u64 = STACK_BYTES as u64;
/// The bytes of heap and library data in a locked worker, and in its keeper.
const WORKER_HEAP: u64 = 950 * KIB;
const KEEPER_HEAP: u64 = 400 * KIB;
/// The bytes that the standby or the supplier does not share with the keeper, not counting its stack.
const HELPER_HEAP: u64 = 160 * KIB;
/// The number of helper processes: the standby and the supplier.
const HELPERS: u64 = 2;
/// The bytes of page tables in each process, not counting those that map the store.
const OWN_PAGE_TABLES: u64 = 84 * KIB;

/// Allowances, in bytes, for what a device that is not locked in RAM touches. They are enough for the usual
/// zstd levels.
const TOUCHED_HEAP: u64 = 512 * KIB;
const TOUCHED_STACK: u64 = 32 * KIB;
const TOUCHED_SHARED_STACKS: u64 = 256 * KIB;
const TOUCHED_CONTEXT: u64 = 608 * KIB;
const TOUCHED_SHARED_CONTEXTS: u64 = 3 * MIB / 2;
const TOUCHED_INDEX: u64 = 256 * KIB;
/// Two segment buffers for the flash log. The threads that read flash are allowed the same amount again.
const TOUCHED_FLASH: u64 = MIB;

/// A device gets one assistant for each this many bytes that it may use, so that a small device pays for none.
const BYTES_PER_ASSISTANT: u64 = 256 * MIB;
/// Swap has at most this many assistants, because their memory is locked even while they have no work.
const MOST_SWAP_ASSISTANTS: u64 = 3;

/// The facts from which a plan is computed. Sizes are in bytes.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub ram: u64,
    pub processors: u64,
    pub size: u64,
    /// The running store's address space for frames, or `None` for a store that is yet to be created.
    pub arena_bytes: Option<u64>,
    pub limit: Option<u64>,
    pub is_swap: bool,
    /// True if writes are compressed with zstd, so that each thread needs a zstd context of its own.
    pub writes_zstd: bool,
    /// The backing store's size, or 0 if there is none.
    pub backing_bytes: u64,
    /// The threads and buffers that the front end needs on this machine.
    pub frontend: RouteFootprint,
    /// True if the front end's buffers are in its journal, and so not in the scratch segment.
    pub has_journal: bool,
    pub program_bytes: u64,
}

impl Inputs {
    /// The number of threads that help maintenance.
    fn assistants(&self) -> u64 {
        let most = if self.is_swap {
            MOST_SWAP_ASSISTANTS
        } else {
            store::MOST_ASSISTANTS as u64
        };
        let affordable = self.ram.min(self.limit.unwrap_or(u64::MAX)) / BYTES_PER_ASSISTANT;
        self.processors.saturating_sub(1).min(affordable).min(most)
    }
}

/// The RAM that a device needs besides its data, in bytes. This is a part of `status --json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryPlan {
    /// The store's fixed tables.
    pub tables: u64,
    /// Swap only: frames that are kept ready for swap-outs. They count as a part of the room for data.
    pub reserve: u64,
    /// Swap only: memory that the supplier holds, so that the next worker can start.
    pub ballast: u64,
    /// Buffers for requests, flash, the probe and the search for duplicates.
    pub buffers: u64,
    pub codec_contexts: u64,
    pub stacks: u64,
    /// The processes' heaps, library data and own page tables.
    pub heap: u64,
    /// The code of the program and its libraries, which swap locks in RAM. It is page cache that all
    /// denseram processes share, so neither `memory_bytes` nor the limit counts it.
    pub program_text: u64,
    /// Swap only: the part of `tables`, `buffers` and `codec_contexts` that is in the scratch segment,
    /// which the keeper holds and each worker reuses.
    #[serde(skip)]
    pub scratch: u64,
    /// Swap only: the part of `buffers` that is in the front end's journal.
    #[serde(skip)]
    pub journal: u64,
    /// True for swap that does not compress writes with zstd. Its threads share one zstd context.
    #[serde(skip)]
    pub shares_compressor: bool,
    /// The number of threads that help maintenance.
    #[serde(skip)]
    pub assistants: u64,
}

impl MemoryPlan {
    pub fn new(inputs: Inputs) -> Self {
        let new_arena = store::Options::arena_for(inputs.size, inputs.ram, inputs.is_swap);
        let arena_bytes = inputs.arena_bytes.unwrap_or(new_arena);
        let store = store::StoreFootprint::of(inputs.size, arena_bytes, inputs.backing_bytes);
        if inputs.is_swap {
            Self::locked(inputs, &store)
        } else {
            Self::on_demand(inputs, &store)
        }
    }

    /// All the memory outside the store that counts against the limit.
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

    fn locked(inputs: Inputs, store: &store::StoreFootprint) -> Self {
        let Inputs {
            ram,
            size,
            limit,
            frontend,
            ..
        } = inputs;
        let has_flash = u64::from(inputs.backing_bytes > 0);
        let blocking_threads = 1 + has_flash * FLASH_READERS as u64;
        let assistants = inputs.assistants();
        let threads = SWAP_THREADS + assistants + has_flash + blocking_threads + frontend.threads;
        let buffers = frontend.buffer_bytes + store.buffers + store.flash_buffers;
        let handles = frontend.threads + blocking_threads;
        let scratch_contexts = frontend.threads * store.handle
            + blocking_threads * store.flash_handle
            + if inputs.writes_zstd { handles } else { 1 } * store.compressor
            + assistants * store.assistant
            + store.shared_contexts;
        let on_heap = handles * store.handle_on_heap + store.flash_tables;
        let worker_stacks = threads * STACK_BYTES as u64 + MAIN_STACK;
        let worker = worker_stacks + on_heap + WORKER_HEAP;
        let journal = u64::from(inputs.has_journal) * frontend.buffer_bytes;
        Self {
            tables: store.tables + store.slab_table + store.bitmaps,
            reserve: sizing::reserve(ram, frontend.threads, limit),
            ballast: sizing::ballast_for(worker, 0),
            buffers: buffers + sizing::probe_bytes(size),
            codec_contexts: scratch_contexts + on_heap,
            scratch: buffers - journal + scratch_contexts + store.bitmaps,
            journal,
            shares_compressor: !inputs.writes_zstd,
            assistants,
            stacks: worker_stacks + (1 + HELPERS) * MAIN_STACK + SUPPLIER_TIMER_STACK,
            heap: WORKER_HEAP
                + KEEPER_HEAP
                + HELPERS * HELPER_HEAP
                + (2 + HELPERS) * OWN_PAGE_TABLES,
            program_text: inputs.program_bytes,
        }
    }

    fn on_demand(inputs: Inputs, store: &store::StoreFootprint) -> Self {
        let (frontend, flash) = (
            inputs.frontend,
            u64::from(inputs.backing_bytes > 0) * TOUCHED_FLASH,
        );
        let assistants = inputs.assistants();
        Self {
            tables: store.tables,
            reserve: 0,
            ballast: 0,
            scratch: 0,
            journal: 0,
            shares_compressor: false,
            assistants,
            buffers: frontend.buffer_bytes + TOUCHED_INDEX + flash,
            codec_contexts: frontend.threads * TOUCHED_CONTEXT
                + assistants * store.unlocked_assistant
                + TOUCHED_SHARED_CONTEXTS
                + flash,
            stacks: (frontend.threads + assistants) * TOUCHED_STACK + TOUCHED_SHARED_STACKS,
            heap: TOUCHED_HEAP,
            program_text: inputs.program_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use denseram_block::ublk::UblkGeometry;
    use denseram_size::GIB;

    use super::*;

    fn plan(
        is_swap: bool,
        ram: u64,
        processors: u64,
        limit: Option<u64>,
        backing_bytes: u64,
    ) -> MemoryPlan {
        let frontend = UblkGeometry::new(processors, ram, is_swap, limit).footprint();
        MemoryPlan::new(Inputs {
            ram,
            processors,
            size: 2 * ram,
            arena_bytes: None,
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
    fn a_disks_smallest_limit_matches_the_documentation() {
        let least = |backing_bytes| plan(false, GIB, 2, Some(8 * MIB), backing_bytes).least_limit();
        assert_eq!([least(0), least(GIB)], [8 * MIB, 10 * MIB]);
    }

    #[test]
    fn assistants_are_bounded_by_cpus_ram_and_limit() {
        let machines = [
            (8 * GIB, 1, None),
            (8 * GIB, 16, None),
            (600 * MIB, 16, None),
            (8 * GIB, 16, Some(64 * MIB)),
        ];
        let counts = |is_swap| {
            machines.map(|(ram, cpus, limit)| plan(is_swap, ram, cpus, limit, 0).assistants)
        };
        assert_eq!([counts(false), counts(true)], [[0, 7, 2, 0], [0, 3, 2, 0]]);
    }

    #[test]
    fn the_swap_plan_depends_on_ram_cpus_and_limit() {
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
        // The amount of RAM bounds the buffers, however many CPUs there are. Buffers need no ballast.
        assert_eq!(
            plan(true, GIB, 64, None, 0).buffers,
            plan(true, GIB, 8, None, 0).buffers
        );
        assert!(four.ballast - one.ballast < (four.scratch - one.scratch) / 2);
        assert!(one.check_limit(Some(one.least_limit())).is_ok());
        assert!(one.check_limit(Some(one.least_limit() - 1)).is_err());
    }
}
