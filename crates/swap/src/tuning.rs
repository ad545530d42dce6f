//! The thresholds for refills and kills, each with its reason.

use std::time::Duration;

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// Refilling the reserve

/// Refills take at most 1/N of the memory that only real-time threads can get. I/O requests need the rest.
pub const REFILL_MARGIN_DIVISOR: u64 = 2;
/// Once writes have waited this long in total without the reserve filling up, refills check each memory
/// zone separately. The kernel's reclaim sleeps for up to 100 ms, so by then it has freed the pages that
/// were written.
pub const CHECK_ZONES_AFTER: Duration = ms(250);
/// After writes have waited this long without a refill, halve the free memory that is kept for I/O
/// requests. It is short enough to happen twice before the store's `RESERVE_TIMEOUT` refuses a write.
pub const REFILL_STALLED_AFTER: Duration = ms(300);
/// How long the refill thread sleeps after a refill has failed.
pub const REFILL_RETRY: Duration = ms(1);
/// How long the refill thread sleeps after a failed refill in a full store. Writes are then waiting for
/// maintenance, which needs the CPU more.
pub const REFILL_RETRY_WHEN_FULL: Duration = ms(20);

// Kills

/// How long swap must be stuck before a program is killed. A program may be about to free memory anyway.
pub const KILL_AFTER: Duration = ms(1000);
/// The same for unbroken refusals by a full store, on a machine that is out of memory. All programs stand still during this time.
pub const KILL_AFTER_WHEN_FULL: Duration = ms(200);
/// How long swap with a backing store must be stuck before a kill. It exceeds `PAUSE_AFTER_FLASH_ERROR`,
/// so that the backing store gets another try first.
pub const KILL_AFTER_WITH_FLASH: Duration = ms(3000);
/// How long there must be no memory to start a worker in before a kill. On a machine with CMA, even a
/// restart that will succeed can lack memory for several seconds.
pub const KILL_AFTER_WITHOUT_WORKER: Duration = ms(10_000);
/// No program is killed for a worker's start while over 1/N of RAM is free, which is far above any watermark.
pub const PLENTY_ABOVE: u64 = 4;
/// How long after its worker's end the supplier waits for an order or a new worker. An upgrade forks its worker
/// sooner, and so leaves the old ballast whole for the old release to resume with.
pub const OVERRULE_KEEPER_AFTER: Duration = ms(3000);
/// Swap counts as stuck once an NBD reply has waited this long for the kernel to allocate memory. It is
/// longer than the 1 s for which the kernel's reclaim puts a thread to sleep.
pub const REPLY_STUCK_AFTER: Duration = ms(2000);
/// Swap no longer counts as stuck after this long without a refusal.
pub const STUCK_ENDS_AFTER: Duration = ms(3000);
/// The least time between two starts of the OOM killer. It lets the victim exit, and its swap slots be
/// swept.
pub const BETWEEN_KILLS: Duration = ms(10_000);
/// With under 1/N of RAM available, the whole machine is out of memory, and not just one cgroup.
pub const EXHAUSTED_BELOW: u64 = 20;
/// For this long after a kill, recompression leaves the CPU to the victim.
pub const VICTIM_EXITS_WITHIN: Duration = ms(1500);
