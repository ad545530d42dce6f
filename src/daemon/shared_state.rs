//! The few words that a device's processes share, in the region's header.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::store::SharedRegion;

#[derive(Clone, Copy)]
pub enum Field {
    /// The keeper in charge.
    KeeperPid = 0,
    WorkerPid = 1,
    /// Workers that have been started, and those of them that came to serve.
    WorkersStarted = 2,
    WorkersServed = 3,
    /// The number of the last worker that came to serve.
    LastServed = 4,
    /// The RAM that the keeper alone holds.
    KeeperBytes = 5,
    /// The RAM that the worker took to start.
    WorkerBytes = 6,
    PeakBytes = 7,
    OomKills = 8,
    /// The machine's RAM when the limit was last worked out; 0 if the limit has no formula.
    LimitRam = 9,
    /// The number of the block device, once its ext4 is to be held to a quota; else 0.
    FileSystem = 10,
    /// Where that one's own tables end, and the blocks that it has for files.
    FirstDataBlock = 11,
    DataBlocks = 12,
    /// When a kept directory is next synced, in milliseconds of the monotonic clock.
    NextSync = 13,
    /// The process that takes over if the keeper dies.
    StandbyPid = 14,
    /// The RAM that the standby alone holds, and that the supplier does.
    StandbyBytes = 15,
    SupplierBytes = 16,
    /// [`WorkersServed`](Self::WorkersServed) when the device last got a new route.
    ServedBeforeRoute = 17,
    /// A bare device: 1 if the last write to its first page left a swap header there.
    HasSwapHeader = 18,
    /// 1 from a change of that field until a command has acted on the change.
    SwapHeaderIsNew = 19,
    /// A bare device: 1 while it is in `/proc/swaps`.
    IsSwappedOn = 20,
    /// How often a keeper has started `recover`, and that count when the last success began.
    RecoveriesAsked = 21,
    RecoveriesDone = 22,
    /// 1 while swap is off for its area to be cut.
    IsAreaBeingCut = 23,
    /// The seconds between a kept directory's syncs plus one, if that was changed since its creation.
    SyncInterval = 24,
    /// The bytes of a file system that has room to grow; 0 if it has the whole device.
    FileSystemBytes = 25,
}

/// The words that hold the limit's formula, padded with zeros.
const FORMULA: Range<usize> = 32..64;
/// A limit with a longer formula is a fixed one.
const MAX_FORMULA_BYTES: usize = (FORMULA.end - FORMULA.start) * size_of::<u64>();

#[derive(Clone)]
pub struct SharedState(pub SharedRegion);

impl SharedState {
    pub fn get(&self, field: Field) -> u64 {
        self.word(field).load(SeqCst)
    }

    pub fn set(&self, field: Field, value: u64) {
        self.word(field).store(value, SeqCst);
    }

    pub fn is_set(&self, field: Field) -> bool {
        self.get(field) != 0
    }

    /// Sets it, and returns what it was.
    pub fn replace(&self, field: Field, value: u64) -> u64 {
        self.word(field).swap(value, SeqCst)
    }

    /// The device's size as its user knows it.
    pub fn capacity(&self) -> u64 {
        match self.get(Field::FileSystemBytes) {
            0 => self.0.size(),
            bytes => bytes,
        }
    }

    /// Whether the last worker that was started has come to serve.
    pub fn is_settled(&self) -> bool {
        self.get(Field::LastServed) == self.get(Field::WorkersStarted)
    }

    /// Adds one, and returns the new count.
    pub fn count(&self, field: Field) -> u64 {
        self.word(field).fetch_add(1, SeqCst) + 1
    }

    /// Raises it to at least `value`, and returns what it then is.
    pub fn raise(&self, field: Field, value: u64) -> u64 {
        self.word(field).fetch_max(value, SeqCst).max(value)
    }

    /// Makes the limit follow the machine's RAM by `formula`, or stay as it is.
    pub fn set_limit_formula(&self, formula: Option<&str>, ram: u64) {
        self.set(Field::LimitRam, 0);
        let Some(formula) = formula.filter(|text| text.len() <= MAX_FORMULA_BYTES) else {
            return;
        };
        let mut bytes = [0; MAX_FORMULA_BYTES];
        bytes[..formula.len()].copy_from_slice(formula.as_bytes());
        for (word, &bytes) in self.0.owner_words()[FORMULA]
            .iter()
            .zip(bytes.as_chunks().0)
        {
            word.store(u64::from_ne_bytes(bytes), SeqCst);
        }
        self.set(Field::LimitRam, ram);
    }

    pub fn limit_formula(&self) -> Option<String> {
        let words = self.0.owner_words()[FORMULA].iter();
        let bytes = words
            .flat_map(|word| word.load(SeqCst).to_ne_bytes())
            .take_while(|&byte| byte != 0);
        (self.get(Field::LimitRam) != 0)
            .then(|| String::from_utf8_lossy(&Vec::from_iter(bytes)).into())
    }

    fn word(&self, field: Field) -> &AtomicU64 {
        &self.0.owner_words()[field as usize]
    }
}
