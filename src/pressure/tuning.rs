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
pub const MARGIN_BYTES: u64 = MIB;
/// Reclaim starts 1/N below the write watermark, so that most writes never wait.
pub const RECLAIM_LEAD_DIVISOR: u32 = 16;
/// In a small store reclaim starts one margin below the write watermark, but at most 1/N below it.
pub const MAX_RECLAIM_LEAD_DIVISOR: u32 = 4;
/// The frames that must be free for a write: several times what its leaf, slab record and object need.
pub const WRITE_FRAMES: u32 = 16;
/// The frames of swap's reserve that writes leave for maintenance, which must store a new object before it
/// frees the old one.
pub const MAINTENANCE_FRAMES: u32 = 64;

// The machine's memory. What programs "have left" is `MemAvailable` plus their anonymous memory, which
// could still be swapped out.

/// Swap starts to reclaim when programs have under 1/N of RAM left, because they would soon thrash.
pub const SWAP_RECLAIMS_BELOW: u64 = 4;
/// A disk starts to reclaim when programs have under 1/N of RAM left. That is later than swap, because
/// programs are not waiting for a disk's data.
pub const DISK_RECLAIMS_BELOW: u64 = 10;
/// Swap stops growing when programs have 1/N of RAM left, because nothing could run in less.
pub const SWAP_STOPS_BELOW: u64 = 32;
/// Swap also stops growing when programs have this many bytes left.
pub const SWAP_STOPS_BELOW_BYTES: u64 = 10 * MIB;
/// Below this fraction (2/3) of the reclaim thresholds above, recompression stops yielding the CPU to
/// programs. Until then, freeing 1 MiB costs programs more time than the page faults that it saves them.
pub const PRESSING_BELOW: (u64, u64) = (2, 3);
/// With under 1/N of RAM available, the whole machine is out of memory, and not just one cgroup.
pub const EXHAUSTED_BELOW: u64 = 20;

// A file system's quota

/// The file system counts as full when programs have 1/N of RAM left.
pub const DISK_IS_FULL_BELOW: u64 = 16;
/// The file system also counts as full when programs have this many bytes left.
pub const DISK_IS_FULL_BELOW_BYTES: u64 = 16 * MIB;
/// Writes start to wait for reclaim when 1/N of the room is still free. This headroom must hold all the
/// data that is dirty by then.
pub const HEADROOM_DIVISOR: u32 = 8;
/// The upper bound on that headroom, in bytes.
pub const MOST_HEADROOM_BYTES: u64 = 32 * MIB;
/// This fraction of the room is not offered, within the bounds below. It is for inodes, the store's
/// tables and partly filled slabs.
pub const QUOTA_SLACK: u64 = 32;
pub const QUOTA_SLACK_BYTES: (u64, u64) = (MIB / 4, 4 * MIB);
/// A disk offers all of its free blocks until so many 256ths of its limit are used, and only what is sure
/// to fit from the second figure on. By then little can be dirty.
pub const OVERCOMMIT_FADE_RANGE: (u64, u64) = (32, 160);
/// This fraction of the room may be dirty. The kernel lets writers overshoot it.
pub const DIRTY_ROOM_DIVISOR: u64 = 4;
/// The bound on dirty data is never lower than this.
pub const MIN_DIRTY_BYTES: u64 = MIB / 4;
/// How often the machine's memory is read while it is short and no requests arrive. A full file system
/// sends no requests, so nothing else would notice that memory has become free.
pub const MEASURE_EVERY_WHEN_IDLE: Duration = ms(1000);

// Swap's reserve of spare frames

/// Refilling starts once 1/N of the reserve is used, so that it works in batches.
pub const REFILL_START_DIVISOR: u32 = 4;
/// The most spare frames that are kept beyond the reserve, so that a steady mix of allocating and freeing
/// needs no system calls.
pub const SLACK_FRAMES: u32 = 128;
/// Refills take at most 1/N of the memory that only real-time threads can get. I/O requests need the rest.
pub const REFILL_MARGIN_DIVISOR: u64 = 2;
/// Once writes have waited this long in total without the reserve filling up, refills check each memory
/// zone separately. The kernel's reclaim sleeps for up to 100 ms, so by then it has freed the pages that
/// were written.
pub const CHECK_ZONES_AFTER: Duration = ms(250);
/// After writes have waited this long without a refill, halve the free memory that is kept for I/O
/// requests. It is short enough to happen twice before [`RESERVE_TIMEOUT`] refuses a write.
pub const REFILL_STALLED_AFTER: Duration = ms(300);
/// How long the refill thread sleeps after a refill has failed.
pub const REFILL_RETRY: Duration = ms(1);
/// How long the refill thread sleeps after a failed refill in a full store. Writes are then waiting for
/// maintenance, which needs the CPU more.
pub const REFILL_RETRY_WHEN_FULL: Duration = ms(20);

// Reclaim

/// How often the machine's memory is read while maintenance works.
pub const MEASURE_EVERY: Duration = ms(100);
/// How often the machine's memory is read while the store is full, so that no refusal or kill is based on
/// an old reading.
pub const MEASURE_EVERY_WHEN_FULL: Duration = ms(10);
/// How long freed swap slots are collected before their pages are dropped, so that a stream of frees costs
/// few sweeps. With a longer delay, the store would take new frames from the kernel just before it returned
/// the old ones.
pub const SWEEP_DELAY: Duration = ms(20);
/// The least wasted space in slabs, in bytes, that is worth compacting as a last resort.
pub const LEAST_WASTE_BYTES: u64 = 32 << 10;
/// The least wasted space in slabs, in bytes, that is worth compacting while other remedies are left.
pub const USUAL_WASTE_BYTES: u64 = 512 << 10;
/// While no write waits, the wasted space must also exceed 1/N of the store to be worth compacting.
pub const USUAL_WASTE_DIVISOR: u64 = 32;
/// While no write waits, a remedy that ran out of work is retried only after this many page changes.
pub const RETRY_AFTER_CHANGES: u64 = 256;
/// Swap skips any remedy that would free under 1/N of the store. Each remedy scans the whole page table, so
/// ever smaller gains would keep the machine crawling, when a kill would let it recover.
pub const SWAP_MIN_GAIN_DIVISOR: u64 = 128;
/// While no write waits, pages below this age (a second or two) are not recompressed, because they may be
/// read or freed at any moment.
pub const YOUNGEST_TO_RECOMPRESS: u8 = 2;
/// On swap, if recompression shrinks a window of 64 pages by under 1/N, it skips the next windows. Windows
/// of real heaps shrink by about 1/5.
pub const MIN_SHRINK_DIVISOR: usize = 12;
/// The most windows that recompression skips in a row.
pub const MOST_SKIPPED_WINDOWS: u32 = 63;
/// A spill moves at least 1/N of the pages, oldest first, so that its scan of the page table pays off.
pub const SPILL_BATCH_DIVISOR: u32 = 16;
/// Incompressible pages are spilled first once there are this many. Fewer are not worth a separate write.
pub const FEWEST_RAW_TO_SPILL: u32 = 64;
/// How long the backing store is left unused after an I/O error.
pub const PAUSE_AFTER_FLASH_ERROR: Duration = ms(2000);

// The daily budget for writes to flash

/// Spills may exceed the budget once writes have waited for the whole store to be recompressed this many
/// times. Any further work would only recompress the same pages again and again.
pub const RECOMPRESSIONS_BEFORE_OVER_BUDGET: u64 = 2;
/// Pages of work that writes must wait for on top of [`RECOMPRESSIONS_BEFORE_OVER_BUDGET`].
pub const PAGES_BEFORE_OVER_BUDGET: u64 = 4096;
/// Once the budget is exceeded, spills keep 1/N of the store free, so that writes need not wait.
pub const OVER_BUDGET_ROOM_DIVISOR: u64 = 32;
/// The budget applies again after this long without a waiting write or a spill beyond the budget.
pub const SHORTAGE_ENDS_AFTER: Duration = ms(5000);

// A write that finds no room

/// How often a waiting write asks the policy again.
pub const POLL_INTERVAL: Duration = ms(1);
/// The most that one poll interval counts towards a timeout, so that a suspend does not use the timeout up.
pub const MAX_COUNTED_INTERVAL: Duration = ms(20);
/// If only the reserve is empty, a write waits this long for a refill before it asks for reclaim.
pub const REFILL_TIMEOUT: Duration = ms(200);
/// If the reserve stays empty and reclaim has no remedy, a write is refused after this long. Without this
/// timeout, swapping out incompressible pages would use up all memory and crawl on without ever failing.
pub const RESERVE_TIMEOUT: Duration = ms(1000);
/// On swap, a write is refused after this long without progress from maintenance, which must be stuck.
pub const MAINTENANCE_TIMEOUT: Duration = ms(10_000);
/// On a disk, a write is refused after this long without progress from maintenance. A disk waits longer
/// than swap for two reasons. Its threads are not locked in RAM, so on a thrashing machine they may only be
/// slow. And a disk's refused write is lost, while the kernel retries a swap-out.
pub const DISK_MAINTENANCE_TIMEOUT: Duration = ms(60_000);
/// After a write has timed out, the writes behind it wait only this long, until one of them succeeds.
pub const REPEAT_TIMEOUT: Duration = ms(5);
/// For this long after a refusal, a full swap device refuses further writes at once. The kernel's reclaim
/// offers every page in turn, so with a wait for each page even a killed program would take minutes to end.
pub const REFUSAL_HOLDS: Duration = ms(50);
/// Swap counts as thrashing once writes have waited this long in total without the reserve ever filling up.
/// The writes then use as much memory as they free, and succeed so slowly that it is as bad as a refusal.
pub const THRASHING_AFTER: Duration = ms(3000);

// Kills

/// How long swap must be stuck before a program is killed. A program may be about to free memory anyway.
pub const KILL_AFTER: Duration = ms(1000);
/// How long swap with a backing store must be stuck before a kill. It exceeds [`PAUSE_AFTER_FLASH_ERROR`],
/// so that the backing store gets another try first.
pub const KILL_AFTER_WITH_FLASH: Duration = ms(3000);
/// How long there must be no memory to start a worker in before a kill. On a machine with CMA, even a
/// restart that will succeed can lack memory for several seconds.
pub const KILL_AFTER_WITHOUT_WORKER: Duration = ms(10_000);
/// Swap counts as stuck once an NBD reply has waited this long for the kernel to allocate memory. It is
/// longer than the 1 s for which the kernel's reclaim puts a thread to sleep.
pub const REPLY_STUCK_AFTER: Duration = ms(2000);
/// Swap no longer counts as stuck after this long without a refusal.
pub const STUCK_ENDS_AFTER: Duration = ms(3000);
/// The least time between two starts of the OOM killer. It lets the victim exit, and its swap slots be
/// swept.
pub const BETWEEN_KILLS: Duration = ms(10_000);
