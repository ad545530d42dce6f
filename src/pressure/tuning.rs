//! Every threshold of the policy, each with its reason.

use std::time::Duration;

const MIB: u64 = 1 << 20;
const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// Watermarks

/// Writers stop this far below the limit, since maintenance makes an object before it frees one.
/// It also holds a whole flash segment's records, which garbage collection relies on.
pub const MARGIN_BYTES: u64 = MIB;
/// Reclaim starts this fraction of the room before writers stop, so that most never wait.
pub const RECLAIM_AHEAD: u32 = 16;
/// A small store starts a margin before, but no earlier than this fraction of its room.
pub const RECLAIM_AHEAD_AT_MOST: u32 = 4;
/// Frames that cover the leaf, slab record and object of any one write, several times over.
pub const WRITE_FRAMES: u32 = 16;
/// Frames of swap's reserve that writers leave to maintenance, for the same reason as the margin.
pub const MAINTENANCE_FRAMES: u32 = 64;

// The machine, in fractions of its RAM

/// Swap starts to reclaim when programs have less than this left, since they would thrash.
pub const SWAP_RECLAIMS_BELOW: u64 = 4;
/// A disk does so later: its data is not what programs are waiting for.
pub const DISK_RECLAIMS_BELOW: u64 = 10;
/// Swap stops growing here, or at the bytes below if those are more: nothing could run in less.
pub const SWAP_STOPS_BELOW: u64 = 32;
pub const SWAP_STOPS_BELOW_BYTES: u64 = 10 * MIB;
/// Until programs have this fraction of those first two left, recompression yields the processor to
/// them: freeing a mebibyte takes longer than all the faults that it would spare them for a while.
pub const PRESSING_BELOW: (u64, u64) = (2, 3);
/// With less than this available, the whole machine is stuck, and not just one cgroup.
pub const EXHAUSTED_BELOW: u64 = 20;

// A file system's quota

/// It is full when programs have this fraction of RAM left, or the bytes below if those are more.
pub const DISK_IS_FULL_BELOW: u64 = 16;
pub const DISK_IS_FULL_BELOW_BYTES: u64 = 16 * MIB;
/// Writes wait for reclaim this fraction of the room early. It must hold all that is dirty by then.
pub const HEADROOM: u32 = 8;
pub const MOST_HEADROOM_BYTES: u64 = 32 * MIB;
/// This fraction of the room is not offered, within the bounds below. It is for inodes, the store's
/// tables and partly filled slabs.
pub const QUOTA_SLACK: u64 = 32;
pub const QUOTA_SLACK_BYTES: (u64, u64) = (MIB / 4, 4 * MIB);
/// A disk offers all of its free blocks until so many 256ths of its limit are used, and only what is sure
/// to fit from the second figure on. By then little can be dirty.
pub const HOPE_WHILE_USED: (u64, u64) = (32, 160);
/// This fraction of the room may be dirty. The kernel lets writers overshoot it.
pub const DIRTY_OF_ROOM: u64 = 4;
/// The bound on dirty data is never lower than this. It has no fixed upper end: the kernel keeps the bound
/// as a share of the machine's dirty threshold, and gives a cgroup only that share of its own threshold.
pub const LEAST_DIRTY_BYTES: u64 = MIB / 4;
/// A full file system makes no request, so a machine that is short is measured this often.
pub const MEASURE_EVERY_WHEN_IDLE: Duration = ms(1000);

// The reserve

/// Refilling starts once this fraction of it is used, so that it works in batches.
pub const REFILL_AFTER: u32 = 4;
/// Spare frames that are kept beyond it, so that churn makes no system calls.
pub const SLACK_FRAMES: u32 = 128;
/// Refilling takes at most this fraction of what only real-time threads get, since requests need some.
pub const REFILL_OF_MARGIN: u64 = 2;
/// Drained zones stop counting once writes have waited so long in all, without the reserve filling up.
/// Reclaim sleeps for up to 100 ms, so by then it has freed what was written.
pub const ZONES_COUNT_AFTER: Duration = ms(250);
/// After this long without any refill while writes wait, what requests keep is halved. That fits
/// twice before a refusal.
pub const REFILL_STALLED_AFTER: Duration = ms(300);
/// The pause after a refill has failed.
pub const REFILL_RETRY: Duration = ms(1);
/// The same in a full store, where writers wait for maintenance, which needs the processor more.
pub const REFILL_RETRY_WHEN_FULL: Duration = ms(20);

// Reclaim

/// The machine is measured this often while maintenance works.
pub const MEASURE_EVERY: Duration = ms(100);
/// And this often while the store is full, so that no refusal or kill rests on an old reading.
pub const MEASURE_EVERY_WHEN_FULL: Duration = ms(10);
/// Dead slots are gathered for this long, so that a stream of frees costs few sweeps. Any longer, and
/// their frames would go back to the kernel just after others were taken from it.
pub const SWEEP_DELAY: Duration = ms(20);
/// Waste in slabs that is worth a walk of the table as a last resort.
pub const LEAST_WASTE_BYTES: u64 = 32 << 10;
/// The same while other remedies are left.
pub const USUAL_WASTE_BYTES: u64 = 512 << 10;
/// While no write waits, waste must also exceed this fraction of the store.
pub const USUAL_WASTE: u64 = 32;
/// While no write waits, a remedy that found nothing is tried again only after this many changes.
pub const RETRY_AFTER_CHANGES: u64 = 256;
/// Swap tries no remedy that would free under this fraction of the store. Each remedy walks the whole table, and ever smaller
/// gains would keep the machine crawling where a kill would end its trouble.
pub const SWAP_LEAST_GAIN: u64 = 128;
/// While no write waits, pages below this age (a second or two) are not recompressed: they may be
/// read or freed at any moment.
pub const YOUNGEST_TO_RECOMPRESS: u8 = 2;
/// On swap, windows are skipped after one that shrank by less than this fraction. Those of real
/// heaps shrink by about a fifth.
pub const WORTH_RECOMPRESSING: usize = 12;
/// The most windows that are skipped between two that are tried.
pub const MOST_SKIPPED_WINDOWS: u32 = 63;
/// A spill takes at least this fraction of the pages, oldest first, to pay for its walk.
pub const SPILLED_AT_ONCE: u32 = 16;
/// Incompressible pages go first once there are this many. Fewer are not worth their own write.
pub const FEWEST_RAW_TO_SPILL: u32 = 64;
/// A backing store that gave an error is left alone for this long.
pub const PAUSE_AFTER_FLASH_ERROR: Duration = ms(2000);

// The write budget

/// It yields once writes have waited for recompression of the store this many times over, plus the
/// pages below. Beyond that, the same pages are being packed again and again.
pub const RECOMPRESSIONS_BEFORE_OVER_BUDGET: u64 = 2;
pub const PAGES_BEFORE_OVER_BUDGET: u64 = 4096;
/// Once it has yielded, spilling keeps this fraction of the store free, so that writes need not wait.
pub const ROOM_WHEN_OVER_BUDGET: u64 = 32;
/// It holds again after this long without such a spill or a waiting write.
pub const SHORTAGE_ENDS_AFTER: Duration = ms(5000);

// A write that finds no room

/// It asks the policy again this often.
pub const POLL_INTERVAL: Duration = ms(1);
/// The most that one such interval counts for, so that a suspend uses up no timeout.
pub const LONGEST_INTERVAL: Duration = ms(20);
/// If only the reserve is empty, it waits this long for a refill before it asks for reclaim.
pub const REFILL_TIMEOUT: Duration = ms(200);
/// If reclaim cannot help either, it waits this long for the refill, and is refused.
pub const RESERVE_TIMEOUT: Duration = ms(1000);
/// It is refused after this long without progress from maintenance, which must be stuck.
pub const MAINTENANCE_TIMEOUT: Duration = ms(10_000);
/// A disk waits longer. Its threads are not locked in RAM, so on a machine that thrashes they may
/// only be slow, and its refused write is lost where swap's is tried again.
pub const DISK_MAINTENANCE_TIMEOUT: Duration = ms(60_000);
/// After a write has timed out, the writes behind it wait only this long, until one succeeds.
pub const REPEAT_TIMEOUT: Duration = ms(5);
/// On swap a refusal holds this long for the writes behind it. The kernel offers every page in turn
/// before it lets a program go on, or die, so a wait for each would take minutes.
pub const REFUSAL_HOLDS: Duration = ms(50);
/// Writes that have waited this long in all, without the reserve filling up once, take as much
/// memory as they free. They succeed at a trickle, which is as bad as a refusal.
pub const THRASHING_AFTER: Duration = ms(3000);

// Kills

/// Swap must have been stuck for this long, since a program may be about to free its memory.
pub const KILL_AFTER: Duration = ms(1000);
/// The same with a backing store: longer than the pause after an error there.
pub const KILL_AFTER_WITH_FLASH: Duration = ms(3000);
/// The same while there is no worker, and no memory to start one in. With CMA a restart that
/// will succeed can look like that for some seconds.
pub const KILL_AFTER_WITHOUT_WORKER: Duration = ms(10_000);
/// A reply for which the kernel has found no memory in this long counts as a refusal. It is longer
/// than the second for which reclaim puts a thread to sleep.
pub const REPLY_STUCK_AFTER: Duration = ms(2000);
/// This long without a refusal means that the machine has found a way out.
pub const STUCK_ENDS_AFTER: Duration = ms(3000);
/// The time for a victim to die, and for its slots to be swept.
pub const BETWEEN_KILLS: Duration = ms(10_000);
