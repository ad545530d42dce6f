//! The daemon's interface to the store. It creates a region that outlives processes, opens that region as a
//! [`Store`], and changes settings and reads statistics while the store runs.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use denseram_codec::SharedCompressor;
use denseram_linux::Unpoisoned;
use denseram_linux::memory::SharedMemory;
use denseram_size::MIB;
use rustix::io::Errno;

use super::core::Core;
use super::counters::{CounterId, PageKind, StoreCounters};
use super::dead::{DeadPages, Marks};
use super::dictionaries::Dictionaries;
use super::flash::io::{Executor, Inline};
use super::flash::{FIRST_SEGMENT, Flash, SEGMENT_BYTES, ledger};
use super::frames::Frames;
use super::recover::recover;
use super::region::{FORMAT_VERSION, Region, RegionGeometry, Word};
use super::signals::StoreSignals;
use super::slabs::Slabs;
use super::table::SlotTable;
use super::training::Trainer;
use super::{Algorithm, MAX_SIZE, MIN_LIMIT, Options, PAGE, Parts, Store};
use crate::pressure::{Decision, MachineRoom, Room, Verdict, Watermarks};

/// Keeps a store's region attached, without opening it for requests.
#[derive(Clone)]
pub struct SharedRegion(pub(super) Arc<Region>);

/// The resources and settings that a process supplies when it opens a region.
#[derive(Default)]
pub struct OpenOptions {
    /// The bytes of spare frames to keep ready. If this is not 0, requests never take a page fault. Another
    /// thread must then call [`Frames::refill`] whenever [`StoreSignals::refill`] is woken.
    pub reserve: u64,
    /// The backing store that the region was created with.
    pub backing: Option<File>,
    /// Runs maintenance's I/O on the backing store. With `None`, that I/O runs on the maintainer's thread.
    pub executor: Option<Arc<dyn Executor>>,
    /// The bitmaps in which the owner marks dead pages.
    pub marks: Option<Arc<dyn Marks>>,
    /// Whether all handles share one zstd context, which saves locked memory.
    pub shares_compressor: bool,
}

/// The conditions outside the store that restrict its memory, in addition to its limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Environment {
    /// The bytes of RAM that the daemon uses outside the store. They count against the store's limit.
    pub overhead: u64,
    pub machine: Option<MachineRoom>,
    /// A bound in frames that applies like the limit, if it is lower.
    pub frame_cap: Option<u32>,
    /// If true, the limit and the cap only start reclaim. Writes go on for as long as the kernel has memory.
    pub may_exceed_limit: bool,
}

/// Statistics of the flash tier. The amounts are in bytes, except for `pages_read` and `errors`.
#[derive(Default)]
pub struct FlashFigures {
    pub written: u64,
    pub collected: u64,
    pub written_today: u64,
    pub budget: Option<u64>,
    pub pages_read: u64,
    pub errors: u64,
    pub last_error: Option<Errno>,
}

#[doc(hidden)]
impl Options {
    /// Makes the region outlive its processes. It lasts until the System V segment with `key` is destroyed.
    pub fn lasting(self, key: i32) -> Self {
        let key = Some(key);
        Self { key, ..self }
    }

    pub(super) fn geometry(&self, backing_bytes: u64) -> RegionGeometry {
        // Unused address space costs no RAM, so leave ample room for raw pages, tables and fragmentation.
        let arena = (self.size.min(2 * denseram_size::total_ram()) * 2).saturating_add(64 * MIB);
        RegionGeometry {
            size: self.size,
            frame_bytes: self.frame_bytes,
            frames: (arena / self.frame_bytes as u64).min(1 << 31) as u32,
            segments: Flash::segments_in(backing_bytes),
        }
    }
}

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

    /// The header words that are reserved for the daemon's own use. They are zero in a new region.
    pub fn owner_words(&self) -> &[AtomicU64] {
        self.0.words(Word::Owner)
    }

    pub fn size(&self) -> u64 {
        self.0.geometry.size
    }

    /// The bytes of all frames that were ever used. A worker may need page tables for this much memory.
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

// These methods are for the other crates of this workspace, and are no part of the public API.
#[doc(hidden)]
impl Store {
    /// Opens a region, and recovers it from any crash. No other process may have the region open.
    pub fn open(shared_region: &SharedRegion, options: OpenOptions) -> io::Result<Self> {
        let region = shared_region.0.clone();
        if options.backing.is_some() != (region.geometry.segments > 0) {
            return Err(io::Error::other(
                "a store must be opened with a backing store if, and only if, it was created with one",
            ));
        }
        if options.reserve > 0 {
            region
                .geometry
                .fixed_tables()
                .into_iter()
                .try_for_each(|table| region.segment().populate(table))?;
        }
        let signals = Arc::<StoreSignals>::default();
        let frames = Arc::new(Frames::new(
            region.clone(),
            signals.clone(),
            options.reserve,
        )?);
        let core = Core {
            policy: Default::default(),
            request_quiesce: Default::default(),
            maintenance_quiesce: Default::default(),
            table: SlotTable::new(region.clone(), frames.clone()),
            slabs: Slabs::new(region.clone(), frames.clone())?,
            dictionaries: Dictionaries::open(region.clone())?,
            counters: StoreCounters::default(),
            compressor: options
                .shares_compressor
                .then(SharedCompressor::new)
                .transpose()?,
            flash: options
                .backing
                .map(|file| {
                    Flash::open(
                        region.clone(),
                        file,
                        options.executor.unwrap_or(Arc::new(Inline)),
                    )
                })
                .transpose()?,
            dead: options
                .marks
                .map(|marks| DeadPages::new(marks, region.geometry.frame_bytes)),
            region,
            signals,
            frames,
        };
        recover(&core)?;
        let store = Self(Arc::new(Parts {
            core: Arc::new(core),
            environment: Default::default(),
            has_maintainer: false.into(),
        }));
        store.set_environment(Environment::default());
        Ok(store)
    }

    pub fn trainer(&self) -> io::Result<Trainer> {
        Trainer::new(self.0.core.clone())
    }

    pub fn signals(&self) -> &StoreSignals {
        &self.0.core.signals
    }

    /// Asks the pressure policy what to do with the write that is waiting for memory.
    pub fn decide(&self, now: SystemTime) -> Verdict {
        let (core, now) = (&self.0.core, now.duration_since(SystemTime::UNIX_EPOCH));
        let verdict = core
            .policy()
            .decide(now.unwrap_or_default(), core.frames.room());
        if verdict.decision == Decision::Reclaim {
            core.signals.maintenance.wake();
        }
        verdict
    }

    /// The frame allocator, which has the state of the store's memory.
    pub fn frames(&self) -> &Frames {
        &self.0.core.frames
    }

    pub fn has_flash(&self) -> bool {
        self.0.core.flash.is_some()
    }

    pub fn algorithm(&self) -> Algorithm {
        SharedRegion(self.0.core.region.clone()).algorithm()
    }

    /// Sets the algorithm for future writes. Pages that are already compressed stay as they are.
    pub fn set_algorithm(&self, algorithm: Algorithm) {
        let changed = self.algorithm() != algorithm;
        self.0.core.region.set(Word::Algorithm, algorithm.to_code());
        self.signals().algorithm_changed.fetch_or(changed, SeqCst);
        self.signals().note_activity();
    }

    pub fn set_write_budget(&self, bytes: Option<u64>) {
        SharedRegion(self.0.core.region.clone()).set_write_budget(bytes);
        self.signals().note_activity();
    }

    pub fn set_limit(&self, limit: Option<u64>) {
        let environment = self.0.environment.lock().unpoisoned();
        self.0.core.region.set(Word::Limit, limit.unwrap_or(0));
        self.apply_bounds(*environment);
        self.signals().maintenance.wake();
    }

    pub fn set_environment(&self, new: Environment) {
        let mut environment = self.0.environment.lock().unpoisoned();
        *environment = new;
        self.apply_bounds(new);
    }

    /// The number of pages of `kind`, and the bytes that they occupy.
    pub fn usage_of(&self, kind: PageKind) -> (u64, u64) {
        let counters = &self.0.core.counters;
        (
            counters.get(CounterId::Pages(kind)),
            counters.get(CounterId::Bytes(kind)),
        )
    }

    pub fn dictionaries(&self) -> u64 {
        self.0.core.dictionaries.installed().count() as u64
    }

    pub fn moved_objects(&self) -> u64 {
        self.0.core.region.get(Word::Moved)
    }

    pub fn damaged_reads(&self) -> u64 {
        self.0.core.region.get(Word::Damaged)
    }

    /// The flash tier's statistics. `day` is today's date, in days since 1970.
    pub fn flash_figures(&self, day: u64) -> FlashFigures {
        let Core {
            region,
            flash: Some(flash),
            ..
        } = &*self.0.core
        else {
            return FlashFigures::default();
        };
        FlashFigures {
            written: region.get(Word::FlashWritten),
            collected: region.get(Word::FlashCollected),
            written_today: ledger::written_on(region, day),
            budget: Some(region.get(Word::WriteBudget)).filter(|&budget| budget != u64::MAX),
            pages_read: region.get(Word::FlashReads),
            errors: region.get(Word::FlashErrors),
            last_error: flash.last_error(),
        }
    }

    /// The bytes that the backing store can certainly still take, even if the pages do not compress. It is 0
    /// while the backing store is failing.
    pub fn flash_room(&self) -> u64 {
        let flash = self.0.core.flash.as_ref();
        let capacity = flash.filter(|flash| flash.last_error().is_none());
        let capacity = capacity.map_or(0, Flash::sure_capacity);
        capacity.saturating_sub(self.usage_of(PageKind::Flash).1)
    }

    /// The number of pages from `first` on that hold data. This scans the pages below `first`, so it is slow
    /// if `first` is large.
    pub fn pages_from(&self, first: u32) -> u64 {
        let core = &self.0.core;
        let all = core.counters.get(CounterId::Data);
        all.saturating_sub(core.table.count_below(first))
    }

    pub fn backing(&self) -> Option<&File> {
        self.0.core.flash.as_ref().map(Flash::file)
    }

    pub(super) fn bytes_outside_frames(&self) -> u64 {
        self.table_bytes() + self.0.core.dictionaries.resident_bytes()
    }

    /// The resident bytes of the fixed tables. Even reading shared memory makes it resident, so a table that
    /// is ever scanned counts in full.
    fn table_bytes(&self) -> u64 {
        let region = &self.0.core.region;
        let [header, leaves, mut slabs, generations] =
            region.geometry.fixed_tables().map(|table| table.len());
        if !self.frames().has_reserve() {
            slabs = size_of_val(region.used_slab_frames())
                .next_multiple_of(region.geometry.frame_bytes);
        }
        (header + leaves + slabs + generations) as u64
    }

    /// How many frames fit under the limit, beside the tables, the dictionaries and `overhead` bytes.
    pub fn allowed_frames(&self, overhead: u64) -> u32 {
        let Core {
            region,
            dictionaries,
            ..
        } = &*self.0.core;
        let bytes = region.limit().map_or(u64::MAX, |limit| {
            let dictionaries =
                Dictionaries::share_of(Some(limit)).max(dictionaries.resident_bytes());
            limit.saturating_sub(overhead + self.table_bytes() + dictionaries)
        });
        (bytes / region.geometry.frame_bytes as u64).min(region.geometry.frames.into()) as u32
    }

    fn apply_bounds(&self, environment: Environment) {
        let allowed = self
            .allowed_frames(environment.overhead)
            .min(environment.frame_cap.unwrap_or(u32::MAX));
        let room = self.frames().room();
        let within = room.watermarks(allowed, environment.machine);
        self.frames()
            .change_marks(match environment.may_exceed_limit {
                false => within,
                true => Watermarks {
                    reclaim: within.reclaim,
                    pressing: within.pressing,
                    ..room.watermarks(self.0.core.region.geometry.frames, environment.machine)
                },
            });
    }
}
