//! The counters and flags that a device's processes share. Each is a 64-bit word in the region's header.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::process;
use denseram_store::SharedRegion;

use super::record::STATE_CHANGED_SIGNAL;

/// The index of a word. Other releases use the same indices, so they must never change.
#[derive(Clone, Copy)]
pub enum StateField {
    /// The process id of the current keeper.
    KeeperPid = 0,
    WorkerPid = 1,
    /// How many workers have been started, and how many of them got as far as serving requests.
    WorkersStarted = 2,
    WorkersServed = 3,
    /// The number of the last worker that got as far as serving, as counted by `WorkersStarted`.
    LastServed = 4,
    /// The bytes of RAM that the keeper holds and does not share.
    KeeperBytes = 5,
    /// The bytes of RAM that the worker needed to start.
    WorkerBytes = 6,
    PeakBytes = 7,
    OomKills = 8,
    /// The machine's RAM, in bytes, when the limit's formula was last evaluated. 0 if there is no formula.
    LimitRam = 9,
    /// The block device's number, once its ext4 file system must be held to a quota. Otherwise 0.
    FileSystem = 10,
    /// The first block after ext4's own tables, and the number of blocks that ext4 has for files.
    FirstDataBlock = 11,
    DataBlocks = 12,
    /// When a kept directory's next sync is due, in milliseconds of the monotonic clock.
    NextSync = 13,
    /// The id of the process that takes over if the keeper dies.
    StandbyPid = 14,
    /// The bytes of RAM that the standby, and the supplier, hold and do not share.
    StandbyBytes = 15,
    SupplierBytes = 16,
    /// The value of [`WorkersServed`](Self::WorkersServed) when the device last got a new route.
    ServedBeforeRoute = 17,
    /// For a bare device: 1 if the last write to its first page left a swap header there.
    HasSwapHeader = 18,
    /// 1 from the moment that `HasSwapHeader` changes until `recover` has acted on the change.
    SwapHeaderIsNew = 19,
    /// For a bare device: 1 while it is listed in `/proc/swaps`.
    IsSwappedOn = 20,
    /// How many times a keeper has started `recover`, and what that count was when the last successful
    /// `recover` began.
    RecoveriesAsked = 21,
    RecoveriesDone = 22,
    /// 1 while we have turned swap off and must turn it on again: to shrink the swap area, for discard, or for a pause.
    IsOffForNow = 23,
    /// One more than the seconds between a kept directory's syncs. 0 if the record's interval still
    /// applies.
    SyncInterval = 24,
    /// The size in bytes of a file system that is smaller than the device. 0 if it fills the device.
    FileSystemBytes = 25,
    /// 1 while swap is off and must stay off, so that the machine may hibernate.
    IsPaused = 26,
    /// For swap by hand that must be turned on again with discard: its priority plus 2. Otherwise 0.
    PriorityForDiscard = 27,
}

/// The indices of the words that hold the text of the limit's formula, padded with zeros.
const FORMULA: Range<usize> = 32..64;
/// The longest formula that can be stored. A limit with a longer formula stays fixed.
const MAX_FORMULA_BYTES: usize = (FORMULA.end - FORMULA.start) * size_of::<u64>();

#[derive(Clone)]
pub struct SharedState(pub SharedRegion);

impl SharedState {
    pub fn get(&self, field: StateField) -> u64 {
        self.word(field).load(SeqCst)
    }

    pub fn set(&self, field: StateField, value: u64) {
        self.word(field).store(value, SeqCst);
    }

    pub fn is_set(&self, field: StateField) -> bool {
        self.get(field) != 0
    }

    /// Sets the field, and returns its previous value.
    pub fn replace(&self, field: StateField, value: u64) -> u64 {
        self.word(field).swap(value, SeqCst)
    }

    /// The size that the user sees, in bytes: that of the file system, if it is smaller than the device.
    pub fn capacity(&self) -> u64 {
        match self.get(StateField::FileSystemBytes) {
            0 => self.0.size(),
            bytes => bytes,
        }
    }

    /// True if the most recently started worker has got as far as serving requests.
    pub fn latest_worker_has_served(&self) -> bool {
        self.get(StateField::LastServed) == self.get(StateField::WorkersStarted)
    }

    /// Signals the keeper to read this state again.
    pub fn alert_keeper(&self) {
        process::signal(self.get(StateField::KeeperPid) as i32, STATE_CHANGED_SIGNAL);
    }

    /// Adds one to the field, and returns the new value.
    pub fn count(&self, field: StateField) -> u64 {
        self.word(field).fetch_add(1, SeqCst) + 1
    }

    /// Raises the field to at least `value`, and returns the new value.
    pub fn raise(&self, field: StateField, value: u64) -> u64 {
        self.word(field).fetch_max(value, SeqCst).max(value)
    }

    /// Stores the `formula` by which the limit follows the machine's `ram`. `None` makes the limit fixed.
    pub fn set_limit_formula(&self, formula: Option<&str>, ram: u64) {
        self.set(StateField::LimitRam, 0);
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
        self.set(StateField::LimitRam, ram);
    }

    pub fn limit_formula(&self) -> Option<String> {
        let words = self.0.owner_words()[FORMULA].iter();
        let bytes = words
            .flat_map(|word| word.load(SeqCst).to_ne_bytes())
            .take_while(|&byte| byte != 0);
        (self.get(StateField::LimitRam) != 0)
            .then(|| String::from_utf8_lossy(&Vec::from_iter(bytes)).into())
    }

    fn word(&self, field: StateField) -> &AtomicU64 {
        &self.0.owner_words()[field as usize]
    }
}
