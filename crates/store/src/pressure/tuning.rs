//! Every threshold of the pressure policy, each with its reason.
//!
//! A constant that is described as "1/N" holds the divisor N.

use std::time::Duration;

const MIB: u64 = 1 << 20;
const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// Watermarks

/// Writes stop this many bytes below the limit, because maintenance must store a new object before it frees
/// the old one. The margin must also hold all the records of one flash segment, which flash garbage
/// collection may have to move to RAM.
pub(crate) const MARGIN_BYTES: u64 = MIB;
/// Writes may compress densely in the last 1/N of what writes may use, or once the machine is short of RAM.
pub(crate) const DENSE_FROM_DIVISOR: u32 = 3;
/// A dictionary is trained and prepared for writes 1/N below the dense watermark. While a program fills
/// the store, training gets a tenth of the CPU, and so takes seconds.
pub(crate) const DENSE_LEAD_DIVISOR: u32 = 2;
/// Reclaim starts 1/N below the write watermark, so that most writes never wait.
pub(crate) const RECLAIM_LEAD_DIVISOR: u32 = 16;
/// In a small store reclaim starts one margin below the write watermark, but at most 1/N below it.
pub(crate) const MAX_RECLAIM_LEAD_DIVISOR: u32 = 4;
/// The frames that must be free for a write: several times what its leaf, slab record and object need.
pub(crate) const WRITE_FRAMES: u32 = 16;
/// The frames of the reserve that writes leave for maintenance, which must store a new object before it
/// frees the old one.
pub const MAINTENANCE_FRAMES: u32 = 64;

/// Once the machine's free RAM is under this fraction (2/3) of the reclaim threshold, recompression stops
/// yielding the CPU. Until then, freeing 1 MiB costs more CPU time than the page faults that it saves.
pub(crate) const PRESSING_BELOW: (u64, u64) = (2, 3);

// The reserve of spare frames

/// Refilling starts once 1/N of the reserve is used, so that it works in batches.
pub(crate) const REFILL_START_DIVISOR: u32 = 4;
/// The most spare frames that are kept beyond the reserve, so that a steady mix of allocating and freeing
/// needs no system calls.
pub(crate) const SLACK_FRAMES: u32 = 128;

// Reclaim

/// How often the machine's memory is read while maintenance works.
pub const MEASURE_EVERY: Duration = ms(100);
/// How often the machine's memory is read while the store is full, so that no refusal is based on
/// an old reading.
pub(crate) const MEASURE_EVERY_WHEN_FULL: Duration = ms(10);
/// How long dead pages are collected before they are dropped, so that a stream of marks costs
/// few sweeps. With a longer delay, the store would take new frames from the kernel just before it returned
/// the old ones.
pub(crate) const SWEEP_DELAY: Duration = ms(20);
/// The least wasted space in slabs, in bytes, that is worth compacting as a last resort.
pub(crate) const LEAST_WASTE_BYTES: u64 = 32 << 10;
/// The least wasted space in slabs, in bytes, that is worth compacting while other remedies are left.
pub(crate) const USUAL_WASTE_BYTES: u64 = 512 << 10;
/// While no write waits, the wasted space must also exceed 1/N of the store to be worth compacting.
pub(crate) const USUAL_WASTE_DIVISOR: u64 = 32;
/// While no write waits, a remedy that ran out of work is retried only after this many page changes.
pub(crate) const RETRY_AFTER_CHANGES: u64 = 256;
/// A store with a reserve skips any remedy that would free under 1/N of the store. Each remedy scans the whole
/// page table, so ever smaller gains would keep the writers crawling, when a refusal would end their wait.
pub const MIN_GAIN_DIVISOR: u64 = 128;
/// On a machine that is out of RAM, writes wait for at most this many pages to be clustered, which takes about
/// 60 ms on a fast CPU. Clustering frees memory at a tenth of the rate at which a program can fill it, so a
/// longer wait would freeze the machine.
pub(crate) const MOST_AWAITED_PAGES: u64 = 1024;
/// That allowance renews within this time, so a program that grows slowly gets all the room there is.
pub(crate) const AWAITED_PAGES_FORGIVEN_IN: Duration = ms(1000);
/// On such a machine, no write waits for longer than this, whatever the remedy and the size of the store. With the
/// kill that follows, programs stand still for about a second.
pub(crate) const LONGEST_MACHINE_STOP: Duration = ms(400);
/// While no write waits, pages below this age (a second or two) are not recompressed, because they may be
/// read or freed at any moment.
pub(crate) const YOUNGEST_TO_RECOMPRESS: u8 = 2;
/// In a store with a reserve, recompression skips the next windows if one window of 64 pages shrinks by under
/// 1/N. Windows of real heaps shrink by 1/10 to 1/3.
pub(crate) const MIN_SHRINK_DIVISOR: usize = 24;
/// The most windows that recompression skips in a row.
pub(crate) const MOST_SKIPPED_WINDOWS: u32 = 63;
/// A spill moves at least 1/N of the pages, oldest first, so that its scan of the page table pays off.
pub(crate) const SPILL_BATCH_DIVISOR: u32 = 16;
/// Incompressible pages are spilled first once there are this many. Fewer are not worth a separate write.
pub(crate) const FEWEST_RAW_TO_SPILL: u32 = 64;
/// How long the backing store is left unused after an I/O error.
pub const PAUSE_AFTER_FLASH_ERROR: Duration = ms(2000);

// The daily budget for writes to flash

/// Spills may exceed the budget once writes have waited for the whole store to be recompressed this many
/// times. Any further work would only recompress the same pages again and again.
pub(crate) const RECOMPRESSIONS_BEFORE_OVER_BUDGET: u64 = 2;
/// Pages of work that writes must wait for on top of [`RECOMPRESSIONS_BEFORE_OVER_BUDGET`].
pub(crate) const PAGES_BEFORE_OVER_BUDGET: u64 = 4096;
/// Once the budget is exceeded, spills keep 1/N of the store free, so that writes need not wait.
pub(crate) const OVER_BUDGET_ROOM_DIVISOR: u64 = 32;
/// The budget applies again after this long without a waiting write or a spill beyond the budget.
pub(crate) const SHORTAGE_ENDS_AFTER: Duration = ms(5000);

// A write that finds no room

/// How often a waiting write asks the policy again.
pub const POLL_INTERVAL: Duration = ms(1);
/// The most that one poll interval counts towards a timeout, so that a suspend does not use the timeout up.
pub const MAX_COUNTED_INTERVAL: Duration = ms(20);
/// If only the reserve is empty, a write waits this long for a refill before it asks for reclaim.
pub(crate) const REFILL_TIMEOUT: Duration = ms(200);
/// If the reserve stays empty and reclaim has no remedy, a write is refused after this long. Without this
/// timeout, writing incompressible pages would use up all memory and crawl on without ever failing.
pub const RESERVE_TIMEOUT: Duration = ms(1000);
/// With a reserve, a write is refused after this long without progress from maintenance, which must be stuck.
pub(crate) const MAINTENANCE_TIMEOUT: Duration = ms(10_000);
/// Without a reserve, a write is refused after this much longer time without progress. The threads of such a
/// store are not locked in RAM, so on a thrashing machine they may only be slow.
pub(crate) const MAINTENANCE_TIMEOUT_WITHOUT_RESERVE: Duration = ms(60_000);
/// After a write has timed out, the writes behind it wait only this long, until one of them succeeds.
pub(crate) const REPEAT_TIMEOUT: Duration = ms(5);
/// For this long after a refusal, a full store with a reserve refuses further writes at once. The kernel's
/// reclaim offers every page in turn, so with a wait for each page a machine would take minutes to go on.
pub(crate) const REFUSAL_HOLDS: Duration = ms(50);
/// The store counts as thrashing once writes have waited this long in total without the reserve ever filling up.
/// The writes then use as much memory as they free, and succeed so slowly that it is as bad as a refusal.
pub(crate) const THRASHING_AFTER: Duration = ms(3000);
