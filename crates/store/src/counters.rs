//! Counts the pages and bytes in the store. The counters are sharded by thread, so that threads do not
//! contend for a cache line.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

use super::slot::{Place, Tier};

const SHARDS: usize = 16;

/// How a page is stored, in the categories that `status` shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    Same,
    Hot,
    Warm,
    Cold,
    /// The bytes of differences include those of their references, which do not count as pages.
    Difference,
    Raw,
    Flash,
}

impl PageKind {
    pub const ALL: [Self; 7] = [
        Self::Same,
        Self::Hot,
        Self::Warm,
        Self::Cold,
        Self::Difference,
        Self::Raw,
        Self::Flash,
    ];

    pub(super) fn of_tier(tier: Tier) -> Self {
        match tier {
            Tier::Hot => Self::Hot,
            Tier::Warm => Self::Warm,
            Tier::Cold | Tier::Densest => Self::Cold,
            Tier::Difference | Tier::Reference => Self::Difference,
            Tier::Raw => Self::Raw,
        }
    }

    pub(super) fn of(place: Place) -> Option<Self> {
        match place {
            Place::Empty | Place::Link(_) => None,
            Place::Filled(_) => Some(Self::Same),
            Place::Ram(member) if member.tier == Tier::Reference => None,
            Place::Ram(member) => Some(Self::of_tier(member.tier)),
            Place::Flash(_) | Place::Lost => Some(Self::Flash),
        }
    }
}

#[derive(Clone, Copy)]
pub enum CounterId {
    Pages(PageKind),
    Bytes(PageKind),
    /// The number of user pages that hold data.
    Data,
    /// The number of pages written or dropped since the store was opened.
    Changes,
    /// The number of written pages that were compressible, since the store was opened.
    Compressed,
    /// The total compressed bytes of the pages in `Compressed`.
    CompressedTo,
    /// The bytes that requests have read since the store was opened.
    BytesRead,
}

impl CounterId {
    const END: usize = 2 * PageKind::ALL.len() + 5;

    fn index(self) -> usize {
        match self {
            Self::Data => 0,
            Self::Changes => 1,
            Self::Compressed => 2,
            Self::CompressedTo => 3,
            Self::BytesRead => 4,
            Self::Pages(kind) => 5 + 2 * kind as usize,
            Self::Bytes(kind) => 6 + 2 * kind as usize,
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Shard([AtomicI64; CounterId::END]);

#[derive(Default)]
pub struct StoreCounters {
    shards: [Shard; SHARDS],
}

impl StoreCounters {
    /// Adds `amount` to a counter. Returns the new value of this thread's shard, not the total.
    pub fn add(&self, count: CounterId, amount: i64) -> i64 {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: Cell<usize> = const { Cell::new(SHARDS) });
        if SHARD.get() == SHARDS {
            SHARD.set(THREADS.fetch_add(1, Relaxed) % SHARDS);
        }
        self.shards[SHARD.get()].0[count.index()].fetch_add(amount, Relaxed) + amount
    }

    pub fn get(&self, count: CounterId) -> u64 {
        let shares = self
            .shards
            .iter()
            .map(|shard| shard.0[count.index()].load(Relaxed));
        shares.sum::<i64>().max(0) as u64
    }

    /// The number of pages in compressed objects in RAM, not counting differences and references.
    pub fn compressed_pages(&self) -> u64 {
        [PageKind::Hot, PageKind::Warm, PageKind::Cold]
            .iter()
            .map(|&kind| self.get(CounterId::Pages(kind)))
            .sum()
    }
}
