//! Creates a region or attaches one, and reads its header, without opening it as a [`Store`](super::Store).

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use denseram_codec::PAGE;
use denseram_linux::memory::SharedMemory;
use denseram_size::MIB;

use super::algorithm::Algorithm;
use super::dictionaries::Dictionaries;
use super::flash::backing::Flash;
use super::flash::layout::{FIRST_SEGMENT, SEGMENT_BYTES};
use super::geometry::MAX_SIZE;
use super::options::Options;
use super::pressure::Room;
use super::region::{FORMAT_VERSION, Region, Word};

/// The smallest memory limit, in bytes. Below this, the margin kept for maintenance leaves no room for data.
const MIN_LIMIT: u64 = 2 << 20;

/// Keeps a store's region attached, without opening it for requests.
#[derive(Clone)]
pub struct SharedRegion(pub(super) Arc<Region>);

impl SharedRegion {
    /// Creates an empty region. `backing` is the backing store, if any, and its size in bytes.
    pub fn create(options: &Options, backing: Option<(&File, u64)>) -> io::Result<Self> {
        let invalid = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if !(1..=MAX_SIZE).contains(&options.size) {
            return invalid("a store's size is from 1 byte to 4 TiB");
        }
        if options.limit.is_some_and(|limit| limit < MIN_LIMIT) {
            return invalid("a store's limit is at least 2 MiB");
        }
        if !(PAGE..=64 << 10).contains(&options.frame_bytes) {
            return invalid("the system's page size is not from 4 to 64 KiB");
        }
        let geometry = options.geometry(backing.map_or(0, |(_, bytes)| bytes));
        let [_, leaves, ..] = geometry.fixed_tables();
        // The limit must cover the leaf table, the dictionaries, the margin for maintenance, and half a
        // margin more for data.
        let margin = Room::margin_bytes(options.frame_bytes as u64);
        let least = (leaves.len() as u64 + margin * 3 / 2 + Dictionaries::share_of(None))
            .next_multiple_of(MIB);
        if options.limit.is_some_and(|limit| {
            limit < least && (leaves.len() as u64 > limit / 8 || limit < 2 * margin)
        }) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!(
                    "its tables and the margin for maintenance leave no room for data; its limit must be at least {}",
                    denseram_size::format(least)
                ),
            ));
        }
        let region = Region::create(geometry, options.key)?;
        region.set(Word::Algorithm, options.algorithm.to_code());
        region.set(Word::Limit, options.limit.unwrap_or(0));
        if let Some((file, _)) = backing {
            Flash::format(&region, file)?;
        }
        Ok(Self(Arc::new(region)))
    }

    /// Attaches a region that another process created. A region of a newer format is refused, and left
    /// unchanged.
    pub fn attach(id: i32) -> io::Result<Self> {
        Region::attach(id).map(|region| Self(Arc::new(region)))
    }

    /// Upgrades the region to this release's format. Releases with an older format can no longer serve it.
    pub fn raise_format(&self) {
        self.0.set(Word::Version, FORMAT_VERSION);
    }

    pub fn format(&self) -> u64 {
        self.0.get(Word::Version)
    }

    pub fn segment(&self) -> &SharedMemory {
        self.0.segment()
    }

    /// The header words that are reserved for the store's owner. They are zero in a new region.
    pub fn owner_words(&self) -> &[AtomicU64] {
        self.0.words(Word::Owner)
    }

    /// The address space for frames, in bytes.
    pub fn arena_bytes(&self) -> u64 {
        u64::from(self.0.geometry.frames) * self.0.geometry.frame_bytes as u64
    }

    pub fn size(&self) -> u64 {
        self.0.geometry.size
    }

    /// The bytes of all frames that were ever used. The owner may need page tables for this much RAM.
    pub fn mapped_bytes(&self) -> u64 {
        self.0.get(Word::TopFrame) * self.0.geometry.frame_bytes as u64
    }

    pub fn algorithm(&self) -> Algorithm {
        Algorithm::from_code(self.0.get(Word::Algorithm))
    }

    pub fn limit(&self) -> Option<u64> {
        self.0.limit()
    }

    /// The bytes of the backing store that the store uses, or 0 if there is no backing store.
    pub fn backing_bytes(&self) -> u64 {
        match self.0.geometry.segments {
            0 => 0,
            segments => FIRST_SEGMENT + u64::from(segments) * SEGMENT_BYTES as u64,
        }
    }

    pub fn set_write_budget(&self, bytes: Option<u64>) {
        self.0.set(Word::WriteBudget, bytes.unwrap_or(u64::MAX));
    }
}
