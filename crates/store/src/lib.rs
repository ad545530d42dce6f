//! The store: a compressed disk in shared memory. It starts no thread and reads no clock, so tests can run it
//! deterministically.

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
pub mod pressure;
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
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

pub use denseram_codec::PAGE;
use denseram_codec::Page;

pub use self::algorithm::Algorithm;
use self::core::Core;
use self::counters::CounterId;
pub use self::counters::PageKind;
pub use self::dead::Marks;
pub use self::error::Error;
pub use self::flash::io::{Executor, Transfer};
pub use self::flash::ledger::{DAY, HEADER_BYTES, is_ours};
pub use self::flash::log::FlashStop;
pub use self::flash::{MAX_BACKING, MIN_BACKING};
pub use self::footprint::StoreFootprint;
pub use self::handle::{Extent, Handle};
pub use self::maintain::{Job, JobProgress, Maintainer, Next};
pub use self::region::FORMAT_VERSION;
pub use self::shared_region::{Environment, OpenOptions, SharedRegion};
#[cfg(test)]
use self::tests::{crash_point, race_point};
pub use self::training::{TRAINING_BYTES, TRAINING_HEAP_BYTES, Trainer, train_dictionary};
pub use self::verify::ReadReport;

/// The largest size of a store, in bytes.
pub const MAX_SIZE: u64 = 4 << 40;
/// The smallest memory limit, in bytes. Below this, the margin kept for maintenance leaves no room for data.
pub const MIN_LIMIT: u64 = 2 << 20;

/// Marks a point where tests can simulate a kill in the middle of a change. It does nothing outside tests.
#[cfg(not(test))]
fn crash_point() {}

/// Marks a point where tests can run other requests or maintenance, as another thread could. It does nothing
/// outside tests.
#[cfg(not(test))]
fn race_point() {}

/// The settings for a new [`Store`].
#[derive(Clone, Debug)]
pub struct Options {
    size: u64,
    limit: Option<u64>,
    algorithm: Algorithm,
    frame_bytes: usize,
    /// The System V IPC key, if the region must outlive the processes that use it.
    key: Option<i32>,
}

impl Options {
    /// Options for a store of `size` bytes, at most 4 TiB, with no memory limit and [`Algorithm::Auto`].
    pub fn new(size: u64) -> Self {
        Self {
            size,
            limit: None,
            algorithm: Algorithm::Auto,
            frame_bytes: rustix::param::page_size(),
            key: None,
        }
    }

    /// Limits [`Stats::memory_bytes`] to `bytes`. The limit must be at least 2 MiB, plus 3 MiB for each TiB
    /// of the store's size. The minimum is 4 MiB on systems with 16 KiB pages, and 13 MiB with 64 KiB pages.
    #[must_use]
    pub fn limit(self, bytes: u64) -> Self {
        Self {
            limit: Some(bytes),
            ..self
        }
    }

    /// Sets the compression algorithm.
    #[must_use]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }
}

/// How much data a [`Store`] holds, and how much RAM that takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The uncompressed size of the pages that were written and not discarded.
    pub data_bytes: u64,
    /// The compressed size of those pages in RAM. Each compressed object is rounded up to its size class.
    pub compressed_bytes: u64,
    /// The RAM used for the compressed objects, the tables and the dictionaries. This does not include the
    /// handles, which take about 200 KiB each once they are used.
    pub memory_bytes: u64,
}

/// A compressed disk in RAM. A clone refers to the same disk. The memory is freed when the last clone,
/// [`Handle`] and [`Maintainer`] has been dropped.
#[derive(Clone)]
pub struct Store(Arc<Parts>);

struct Parts {
    core: Arc<Core>,
    environment: Mutex<Environment>,
    has_maintainer: AtomicBool,
}

impl Store {
    /// Creates an empty store. While empty, it uses a few KiB of RAM for each GiB of its size.
    pub fn new(options: Options) -> io::Result<Self> {
        Self::open(
            &SharedRegion::create(&options, None)?,
            OpenOptions::default(),
        )
    }

    /// The store's size in bytes.
    pub fn size(&self) -> u64 {
        self.0.core.region.geometry.size
    }

    /// Creates a handle for reads and writes. Each thread needs its own.
    pub fn handle(&self) -> io::Result<Handle> {
        Handle::new(self.0.core.clone(), self.has_flash())
    }

    /// Creates a handle whose requests fail with [`Error::WouldBlock`] if they would have to read flash.
    #[doc(hidden)]
    pub fn handle_off_flash(&self) -> io::Result<Handle> {
        Handle::new(self.0.core.clone(), false)
    }

    /// Creates the store's only maintainer. A second call fails.
    ///
    /// A store works without a maintainer. But it then trains no dictionary, and it keeps the memory of
    /// discarded pages for reuse instead of returning it to the kernel.
    pub fn maintainer(&self) -> io::Result<Maintainer> {
        self.maintainer_with(Some(self.trainer()?))
    }

    /// The current amounts of data and RAM.
    pub fn stats(&self) -> Stats {
        let core = &self.0.core;
        let in_ram = PageKind::ALL
            .iter()
            .filter(|&&kind| kind != PageKind::Flash);
        Stats {
            data_bytes: core.counters.get(CounterId::Data) * PAGE as u64,
            compressed_bytes: in_ram
                .map(|&kind| core.counters.get(CounterId::Bytes(kind)))
                .sum(),
            memory_bytes: core.frames.resident_bytes() + self.bytes_outside_frames(),
        }
    }

    /// Checks that the store's internal tables and counters are consistent. An error names the broken
    /// invariant, and means a bug or faulty RAM. The contents of pages are not read.
    ///
    /// Writes, discards and maintenance are paused during the check, which takes longer the more data there
    /// is.
    pub fn verify(&self) -> io::Result<()> {
        self.violation().map_or(Ok(()), |violation| {
            Err(io::Error::new(io::ErrorKind::InvalidData, violation))
        })
    }

    /// Like [`verify`](Self::verify), but does not allocate. Returns the broken invariant, or `None` if all
    /// hold.
    #[doc(hidden)]
    pub fn violation(&self) -> Option<&'static str> {
        verify::invariants(&self.0.core).err()
    }

    /// Creates the maintainer, with or without a trainer. There must never be two, because the code that
    /// writes flash segments and retires dictionaries assumes a single owner.
    #[doc(hidden)]
    pub fn maintainer_with(&self, trainer: Option<Trainer>) -> io::Result<Maintainer> {
        if self.0.has_maintainer.swap(true, SeqCst) {
            return Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "a store can have only one maintainer; keep and reuse the first",
            ));
        }
        Maintainer::new(self.0.core.clone(), trainer)
    }
}

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: denseram_linux::counting::Counting = denseram_linux::counting::Counting;
