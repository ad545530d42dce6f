//! The role of a mounted disk, which holds ext4 to its [`Quota`] by reserving the blocks for which there is no
//! RAM. This code uses only sysfs: a worker that waited for its own file system could not even be killed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use denseram_block::BlockOperation;
use denseram_linux::Unpoisoned;
use denseram_linux::ext4::{DelayedBlocks, DirtyLimit, ReservedBlocks};
use denseram_store::{PAGE, Store};
use denseram_swap::scheduling::{SERVING_PRIORITY, Scheduler};

use super::dirty_bound::{DirtyBound, STREAM_GAP};
use super::monitor::Monitor;
use super::quota::{Allowance, Quota};
use super::role::Role;
use crate::daemon::shared_state::{SharedState, StateField};

/// How often the machine's memory is read while it is short and no requests arrive. A full file system sends
/// no requests, so nothing else would notice that memory has become free.
const MEASURE_EVERY_WHEN_IDLE: Duration = Duration::from_secs(1);
/// By default ext4 reserves 1/50 of its blocks, but at most 4,096, so that write-back never lacks a block.
const DEFAULT_RESERVE_DIVISOR: u64 = 50;
const MAX_DEFAULT_RESERVE_BLOCKS: u64 = 4096;

pub struct MountedRole {
    state: SharedState,
    store: Store,
    monitor: Arc<Monitor>,
    scheduler: Arc<Scheduler>,
    /// `None` while the file system is not known to be mounted.
    settings: Mutex<Option<Ext4Settings>>,
    /// Whether the file system may have been mounted since the last check. Only a write shows that the
    /// device number still belongs to our device.
    may_be_mounted: AtomicBool,
    /// How many more bytes may be written or discarded before the settings must be updated.
    bytes_until_update: AtomicI64,
    /// The bytes that were written since the last update.
    written_bytes: AtomicU64,
    /// Whether the serving threads run in real time.
    is_real_time: AtomicBool,
}

struct Ext4Settings {
    reserved: ReservedBlocks,
    /// `None` before Linux 6.2.
    dirty: Option<DirtySettings>,
}

struct DirtySettings {
    limit: DirtyLimit,
    delayed: DelayedBlocks,
    bound: DirtyBound,
    /// The value that `limit` was last given.
    limit_bytes: u64,
}

impl DirtySettings {
    fn open(device_number: u64) -> std::io::Result<Self> {
        Ok(Self {
            limit: DirtyLimit::open(device_number)?,
            delayed: DelayedBlocks::open(device_number)?,
            bound: DirtyBound::default(),
            limit_bytes: 0,
        })
    }

    /// Returns true if the cap on dirty data is lifted, and so must be checked again soon.
    fn update(&mut self, written_bytes: u64, quota_bytes: u64) -> bool {
        let now = Instant::now();
        if written_bytes > 0
            && let Ok(blocks) = self.delayed.get()
        {
            self.bound
                .note_writes(now, written_bytes, blocks * PAGE as u64);
        }
        let bytes = self.bound.bytes(now, quota_bytes);
        if std::mem::replace(&mut self.limit_bytes, bytes) != bytes {
            self.limit.set(bytes);
        }
        self.bound.is_cap_lifted(now)
    }
}

impl Role for MountedRole {
    fn prepare_serving_thread(&self) {
        self.scheduler.register(SERVING_PRIORITY);
    }

    /// Runs before the reply to a write or discard. A discard gives the file system its blocks back, but may
    /// free far less RAM, so the update cannot be left to another thread.
    fn note_change(&self, operation: BlockOperation, bytes: u64) {
        if operation == BlockOperation::Write {
            self.written_bytes.fetch_add(bytes, Relaxed);
        }
        if self.bytes_until_update.fetch_sub(bytes as i64, Relaxed) <= bytes as i64 {
            self.may_be_mounted.store(true, Relaxed);
            if self.update().is_some() {
                // The maintenance thread makes the later update, through `update_free_space`.
                self.store.signals().maintenance.wake();
            }
        }
    }

    /// Opens and updates the settings, on a thread that no request waits for. Returns how soon to call again
    /// if no request arrives.
    fn update_free_space(&self) -> Option<Duration> {
        let number = self.state.get(StateField::FileSystem);
        if number == 0 {
            return None;
        }
        // The quota starts even if sysfs is read-only: whatever ext4 has accepted must still be stored.
        if self.monitor.quota().is_none() {
            *self.monitor.quota() = Some(Quota::new(self.store.has_flash()));
            self.monitor.update();
        }
        let is_open = self.settings.lock().unpoisoned().is_some();
        if !is_open
            && self.may_be_mounted.swap(false, Relaxed)
            && let Ok(reserved) = ReservedBlocks::open(number)
        {
            // What mkfs wrote is no stream of a program's.
            self.written_bytes.store(0, Relaxed);
            let dirty = DirtySettings::open(number).ok();
            *self.settings.lock().unpoisoned() = Some(Ext4Settings { reserved, dirty });
        }
        self.update()
    }

    /// Handles a write that would be refused. Returns true if the write should be tried again. That is always
    /// so once the file system exists, because ext4 has accepted the data and could not report a failure.
    fn relax_bound(&self) -> bool {
        let has_quota = self
            .monitor
            .quota()
            .as_mut()
            .map(Quota::relax_bound)
            .is_some();
        if has_quota {
            self.monitor.update();
            self.update();
        }
        has_quota
    }
}

impl MountedRole {
    pub fn new(
        state: &SharedState,
        store: &Store,
        monitor: Arc<Monitor>,
        scheduler: Arc<Scheduler>,
    ) -> Self {
        Self {
            state: state.clone(),
            store: store.clone(),
            monitor,
            scheduler,
            settings: Mutex::default(),
            may_be_mounted: true.into(),
            bytes_until_update: 0.into(),
            written_bytes: 0.into(),
            is_real_time: false.into(),
        }
    }

    /// Makes the serving threads real-time while writes have no bound. A thread that serves I/O cannot start
    /// the OOM killer, so if it were the one to find no free page, the writer would wait for it for ever. A
    /// real-time thread still gets pages when programs get none.
    fn follow_quota(&self, quota: Quota) {
        if self.is_real_time.swap(quota.is_unbounded(), Relaxed) != quota.is_unbounded() {
            self.scheduler.apply(quota.is_unbounded());
        }
    }

    /// Gives the kernel the current settings. Returns how soon they can go stale without any request.
    fn update(&self) -> Option<Duration> {
        let (store, mut guard) = (&self.store, self.settings.lock().unpoisoned());
        let quota = (*self.monitor.quota())?;
        self.follow_quota(quota);
        let settings = guard.as_mut()?;
        // Counted before the room, so that a page that is stored in between errs on the safe side.
        let [first, blocks] =
            [StateField::FirstDataBlock, StateField::DataBlocks].map(|it| self.state.get(it));
        let unused_blocks = blocks.saturating_sub(store.pages_from(first as u32));
        let allowance = quota.allowance(store.frames().room(), store.flash_room());
        let offered = offered_blocks(allowance, unused_blocks, settings.dirty.is_some());
        let default = (blocks / DEFAULT_RESERVE_DIVISOR).min(MAX_DEFAULT_RESERVE_BLOCKS);
        if settings
            .reserved
            .set(unused_blocks.saturating_sub(offered).max(default))
            .is_err()
        {
            // The file system has been unmounted.
            *guard = None;
            self.bytes_until_update.store(0, Relaxed);
            return None;
        }
        let written_bytes = self.written_bytes.swap(0, Relaxed);
        let is_cap_lifted = (settings.dirty.as_mut())
            .is_some_and(|dirty| dirty.update(written_bytes, allowance.dirty_bytes));
        self.bytes_until_update
            .store(allowance.bytes_until_update as i64, Relaxed);
        match is_cap_lifted {
            true => Some(STREAM_GAP),
            false => allowance.follows_machine.then_some(MEASURE_EVERY_WHEN_IDLE),
        }
    }
}

/// How many free blocks programs may take. More than is sure to fit is offered only if dirty data is bounded.
fn offered_blocks(allowance: Allowance, unused_blocks: u64, has_dirty_bound: bool) -> u64 {
    let [sure, most] =
        [allowance.free_bytes, allowance.overcommit_bytes].map(|bytes| bytes / PAGE as u64);
    let share = if has_dirty_bound {
        allowance.overcommit_256ths
    } else {
        0
    };
    sure + most.min(unused_blocks).saturating_sub(sure) * share / 256
}
