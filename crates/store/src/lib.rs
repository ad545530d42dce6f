//! Keeps a disk's pages compressed in shared memory, within a memory limit.
//!
//! Start at [`Store`]. Requests go through a [`Handle`], and a [`Maintainer`] makes the data denser or moves
//! it to flash. The store starts no thread and reads no clock, so tests can run it deterministically. The
//! store's *owner*, the code that opens the store, supplies the threads and the time.

mod algorithm;
mod bit_mask;
mod core;
mod counters;
mod dead;
mod dictionaries;
mod environment;
mod error;
mod flash;
mod footprint;
mod frames;
mod geometry;
mod handle;
mod invariant;
mod maintain;
mod options;
mod pool;
pub mod pressure;
mod reader;
mod recover;
mod references;
mod region;
mod shared_atomic;
mod shared_region;
mod signals;
mod sketch_index;
mod slabs;
mod slot;
mod store;
mod table;
mod test_points;
#[cfg(test)]
mod tests;
mod training;
mod verify;
mod watch;

pub use denseram_codec::PAGE;

pub use self::algorithm::Algorithm;
pub use self::counters::PageKind;
pub use self::dead::Marks;
pub use self::environment::Environment;
pub use self::error::Error;
pub use self::flash::io::{Executor, Transfer};
pub use self::flash::layout::{MAX_BACKING, MIN_BACKING};
pub use self::flash::ledger::{DAY, HEADER_BYTES, is_ours};
pub use self::flash::write_context::FlashStop;
pub use self::footprint::StoreFootprint;
pub use self::geometry::MAX_SIZE;
pub use self::handle::{Extent, Handle};
pub use self::maintain::age::IdleAges;
pub use self::maintain::{Assistant, Job, JobProgress, MOST_ASSISTANTS, Maintainer, Next};
pub use self::options::{OpenOptions, Options};
pub use self::region::FORMAT_VERSION;
pub use self::shared_region::SharedRegion;
pub use self::store::{Stats, Store};
pub use self::training::{TRAINING_BYTES, TRAINING_HEAP_BYTES, Trainer, train_dictionary};
pub use self::verify::ReadReport;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: denseram_linux::counting::Counting = denseram_linux::counting::Counting;
