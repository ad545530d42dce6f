//! [`Store`]: an open store. It hands out handles and the maintainer, applies settings, and reports statistics.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use denseram_codec::{PAGE, SharedCompressor};
use denseram_linux::Unpoisoned;
use rustix::io::Errno;

use super::algorithm::Algorithm;
use super::core::Core;
use super::counters::{CounterId, PageKind, StoreCounters};
use super::dead::DeadPages;
use super::dictionaries::Dictionaries;
use super::environment::Environment;
use super::flash::backing::Flash;
use super::flash::io::Inline;
use super::flash::ledger;
use super::frames::Frames;
use super::handle::Handle;
use super::maintain::{Maintainer, dense_writes};
use super::options::{OpenOptions, Options};
use super::pressure::{Decision, Verdict, Watermarks};
use super::recover::recover;
use super::region::Word;
use super::shared_region::SharedRegion;
use super::signals::StoreSignals;
use super::sketch_index::SketchIndex;
use super::slabs::Slabs;
use super::table::SlotTable;
use super::training::Trainer;
use super::verify;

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
pub struct Store(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub core: Arc<Core>,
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

    /// Creates a handle whose requests fail with [`Error::WouldBlock`](super::Error::WouldBlock) if they
    /// would have to read flash.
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
            sketches: SketchIndex::new(region.clone(), frames.clone())?,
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

    /// The number of pages that maintenance has yet to make denser, once they are idle.
    pub fn backlog_pages(&self) -> u64 {
        let pages = |kind| self.usage_of(kind).0;
        let cold = self.0.core.signals.cold_backlog_pages.load(SeqCst);
        match self.algorithm() {
            Algorithm::Auto => {
                pages(PageKind::Hot)
                    + pages(PageKind::Warm)
                    + pages(PageKind::Cold).min(cold.into())
            }
            _ => 0,
        }
    }

    /// True if maintenance is in a pass over the hot pages, which must go on however busy the CPUs are.
    pub fn has_hot_backlog(&self) -> bool {
        let core = &self.0.core;
        core.signals.is_recompressing_hot.load(SeqCst) && dense_writes::hot_pages_are_due(core)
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

    fn bytes_outside_frames(&self) -> u64 {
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
        let mut within = room.watermarks(allowed, environment.machine);
        // The kernel does not report the first few MiB that are freed as available. Writes would stand still for
        // seconds if they had to wait for those too.
        if self.has_hot_backlog() {
            within.write = within.write.max(room.mark_without_growth(allowed));
        }
        self.frames()
            .change_marks(match environment.may_exceed_limit {
                false => within,
                true => Watermarks {
                    dense: within.dense,
                    reclaim: within.reclaim,
                    pressing: within.pressing,
                    ..room.watermarks(self.0.core.region.geometry.frames, environment.machine)
                },
            });
    }
}
