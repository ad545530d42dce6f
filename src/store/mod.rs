//! The store: a compressed disk in shared memory. It starts no thread and reads no clock.

mod algorithm;
mod core;
mod counters;
mod dead;
mod dictionaries;
mod error;
mod flash;
mod footprint;
mod frames;
mod handle;
mod maintain;
mod pool;
mod reader;
mod recover;
mod region;
mod shared_region;
mod signals;
mod slabs;
mod slot;
mod table;
#[cfg(test)]
mod tests;
mod training;
mod verify;
mod watch;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub use self::algorithm::Algorithm;
use self::core::Core;
pub(crate) use self::dead::Marks;
pub use self::error::Error;
pub(crate) use self::flash::io::{Executor, Transfer};
pub(crate) use self::flash::ledger::DAY;
pub(crate) use self::flash::ledger::{HEADER_BYTES, is_ours};
pub(crate) use self::flash::log::FlashStop;
pub(crate) use self::flash::{MAX_BACKING, MIN_BACKING};
pub(crate) use self::footprint::Footprint;
pub use self::handle::{Extent, Handle};
pub(crate) use self::maintain::{Job, Progress};
pub use self::maintain::{Maintainer, Next};
pub(crate) use self::region::FORMAT_VERSION;
pub(crate) use self::shared_region::{Environment, OpenOptions, SharedRegion};
pub(crate) use self::verify::ReadReport;
pub(crate) use crate::codec::PAGE;
use crate::codec::Page;

use self::counters::Count;
pub(crate) use self::counters::Kind;
#[cfg(test)]
use self::tests::{crash_point, race_point};
pub(crate) use self::training::{TRAINING_BYTES, TRAINING_HEAP_BYTES, Trainer, train_dictionary};

/// The largest store.
pub(crate) const MAX_SIZE: u64 = 4 << 40;
/// The smallest limit: below it, the margin for maintenance leaves nothing for data.
pub(crate) const MIN_LIMIT: u64 = 2 << 20;

/// Where tests stop a mutation, as a kill would.
#[cfg(not(test))]
fn crash_point() {}

/// Where tests run other requests or maintenance, as another thread could.
#[cfg(not(test))]
fn race_point() {}

/// How to make a [`Store`].
#[derive(Clone, Debug)]
pub struct Options {
    size: u64,
    limit: Option<u64>,
    algorithm: Algorithm,
    frame_bytes: usize,
    /// The System V key of a region that outlasts its processes.
    key: Option<i32>,
}

impl Options {
    /// A store of `size` bytes, at most 4 TiB, with no limit and [`Algorithm::Auto`].
    pub fn new(size: u64) -> Self {
        Self {
            size,
            limit: None,
            algorithm: Algorithm::Auto,
            frame_bytes: rustix::param::page_size(),
            key: None,
        }
    }

    /// Bounds [`Stats::memory_bytes`]. At least 2 MiB, and 3 MiB more for each TiB of size.
    /// System pages of 16 KiB need 4 MiB, and those of 64 KiB 13 MiB.
    #[must_use]
    pub fn limit(self, bytes: u64) -> Self {
        Self {
            limit: Some(bytes),
            ..self
        }
    }

    /// Chooses the compression.
    #[must_use]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }
}

/// What a [`Store`] holds, and at what cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The pages that were written and not discarded, uncompressed.
    pub data_bytes: u64,
    /// The objects that hold them in RAM, each rounded up to its size class.
    pub compressed_bytes: u64,
    /// The RAM of those objects, the tables and the dictionaries. Each handle adds about
    /// 200 KiB once it is used.
    pub memory_bytes: u64,
}

/// A compressed disk in RAM. Clones are the same disk, and its memory is freed with the last
/// clone, [`Handle`] or [`Maintainer`].
#[derive(Clone)]
pub struct Store(Arc<Parts>);

struct Parts {
    core: Arc<Core>,
    environment: Mutex<Environment>,
    has_maintainer: AtomicBool,
}

impl Store {
    /// Makes an empty store. Until data arrives, it costs a few KiB of RAM for each GiB of size.
    pub fn new(options: Options) -> io::Result<Self> {
        Self::open(
            &SharedRegion::create(&options, None)?,
            OpenOptions::default(),
        )
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.0.core.region.geometry.size
    }

    /// Makes a handle. Each thread needs its own.
    pub fn handle(&self) -> io::Result<Handle> {
        Handle::new(self.0.core.clone(), self.has_flash())
    }

    /// A handle whose requests fail with [`Error::WouldBlock`] if they need flash.
    pub(crate) fn handle_off_flash(&self) -> io::Result<Handle> {
        Handle::new(self.0.core.clone(), false)
    }

    /// Makes the store's one maintainer; a second call fails. A store works without it, but then
    /// trains no dictionary, and keeps the memory that discards free for its own later use.
    pub fn maintainer(&self) -> io::Result<Maintainer> {
        self.maintainer_with(Some(self.trainer()?))
    }

    /// What it holds now.
    pub fn stats(&self) -> Stats {
        let core = &self.0.core;
        let in_ram = Kind::ALL.iter().filter(|&&kind| kind != Kind::Flash);
        Stats {
            data_bytes: core.counters.get(Count::Data) * PAGE as u64,
            compressed_bytes: in_ram
                .map(|&kind| core.counters.get(Count::Bytes(kind)))
                .sum(),
            memory_bytes: core.frames.resident_bytes() + self.bytes_outside_frames(),
        }
    }

    /// Checks every invariant between the store's slots, slabs, frames, links and counts. An error
    /// names the one that does not hold, which means a bug or faulty RAM. It reads no page.
    ///
    /// Writes, discards and maintenance wait meanwhile, for a time that grows with the data.
    pub fn verify(&self) -> io::Result<()> {
        self.violation().map_or(Ok(()), |violation| {
            Err(io::Error::new(io::ErrorKind::InvalidData, violation))
        })
    }

    /// [`verify`](Self::verify), without allocating.
    pub(crate) fn violation(&self) -> Option<&'static str> {
        verify::invariants(&self.0.core).err()
    }

    /// Flash segments and dictionaries belong to one maintainer, so there must never be two.
    pub(crate) fn maintainer_with(&self, trainer: Option<Trainer>) -> io::Result<Maintainer> {
        if self.0.has_maintainer.swap(true, SeqCst) {
            return Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "the store has had its maintainer",
            ));
        }
        Maintainer::new(self.0.core.clone(), trainer)
    }
}
