//! Holding the mounted file system to its [quota](crate::pressure::Quota), by reserving the blocks
//! for which there is no RAM. It uses sysfs only: a worker that waited for its own file system
//! could not even die.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use super::WorkerState;
use crate::daemon::shared_state::StateField;
use crate::pressure::tuning::MEASURE_EVERY_WHEN_IDLE;
use crate::pressure::{Allowance, Quota};
use crate::store::PAGE;
use crate::sys::Unpoisoned;
use crate::sys::ext4::{DirtyLimit, ReservedBlocks};

/// What ext4 reserves by itself, so that write-back never lacks a block: this fraction of them, and
/// at most so many.
const USUALLY_RESERVED: (u64, u64) = (50, 4096);

pub struct FreeSpace {
    /// `None` while the file system is not known to be mounted.
    settings: Mutex<Option<Ext4Settings>>,
    /// Whether it may have been mounted since the last look. Only a write shows that the device
    /// is still ours.
    may_be_mounted: AtomicBool,
    /// The bytes that may change before the next update.
    bytes_until_update: AtomicI64,
    /// Whether the serving threads run in real time.
    is_real_time: AtomicBool,
}

struct Ext4Settings {
    reserved: ReservedBlocks,
    dirty: Option<DirtyLimit>,
    /// What was last set there.
    dirty_bytes: u64,
}

impl FreeSpace {
    pub fn new() -> Self {
        Self {
            settings: Mutex::default(),
            may_be_mounted: true.into(),
            bytes_until_update: 0.into(),
            is_real_time: false.into(),
        }
    }

    /// A discard gives the file system its blocks back, but may free far less RAM. So the update
    /// cannot wait for another thread.
    pub(super) fn note_change(&self, device: &WorkerState, bytes: u64) {
        if self.bytes_until_update.fetch_sub(bytes as i64, Relaxed) <= bytes as i64 {
            self.may_be_mounted.store(true, Relaxed);
            self.update(device);
        }
    }

    /// For threads that no request waits for. Returns how soon to come again, should none arrive.
    pub(super) fn refresh(&self, device: &WorkerState) -> Option<Duration> {
        let number = device.state.get(StateField::FileSystem);
        if number == 0 {
            return None;
        }
        // Even where ext4 cannot be told of the room, what it has accepted must be stored.
        if device.store.frames().quota().is_none() {
            *device.store.frames().quota() = Some(Quota::new(device.store.has_flash()));
            device.monitor.update(device);
        }
        let is_open = self.settings.lock().unpoisoned().is_some();
        if !is_open
            && self.may_be_mounted.swap(false, Relaxed)
            && let Ok(reserved) = ReservedBlocks::open(number)
        {
            *self.settings.lock().unpoisoned() = Some(Ext4Settings {
                reserved,
                dirty: DirtyLimit::open(number).ok(),
                dirty_bytes: 0,
            });
        }
        let allowance = self.update(device)?;
        allowance.follows_machine.then_some(MEASURE_EVERY_WHEN_IDLE)
    }

    /// For a write that would be refused. True if it should try again, as it must once the file
    /// system exists: that has accepted the write, and could not tell the writer of a failure.
    pub(super) fn relax_bound(&self, device: &WorkerState) -> bool {
        let has_relaxed = device
            .store
            .frames()
            .quota()
            .as_mut()
            .map(Quota::relax_bound);
        if has_relaxed.is_some() {
            device.monitor.update(device);
            self.update(device);
        }
        has_relaxed.is_some()
    }

    /// A thread that serves I/O cannot start the OOM killer, so it must never be the one that finds no
    /// page: the writer would wait for it for ever. In real time it gets pages that programs do not.
    fn follow_quota(&self, device: &WorkerState, quota: Quota) {
        if self.is_real_time.swap(quota.is_unbounded(), Relaxed) != quota.is_unbounded() {
            device.scheduler.apply(quota.is_unbounded());
        }
    }

    fn update(&self, device: &WorkerState) -> Option<Allowance> {
        let (store, mut guard) = (&device.store, self.settings.lock().unpoisoned());
        let quota = (*store.frames().quota())?;
        self.follow_quota(device, quota);
        let settings = guard.as_mut()?;
        // Counted before the room, so that a page that is stored meanwhile errs on the safe side.
        let [first, blocks] =
            [StateField::FirstDataBlock, StateField::DataBlocks].map(|it| device.state.get(it));
        let unused = blocks.saturating_sub(store.pages_from(first as u32));
        let allowance = quota.allowance(store.frames().room(), store.flash_room());
        let [sure, overcommitted] =
            [allowance.free_bytes, allowance.overcommit_bytes].map(|it| it / PAGE as u64);
        let overcommit_256ths = if settings.dirty.is_some() {
            allowance.overcommit_256ths
        } else {
            0
        };
        let lacking = unused.saturating_sub(
            sure + overcommitted.min(unused).saturating_sub(sure) * overcommit_256ths / 256,
        );
        let usual = (blocks / USUALLY_RESERVED.0).min(USUALLY_RESERVED.1);
        if settings.reserved.set(lacking.max(usual)).is_err() {
            *guard = None;
            self.bytes_until_update.store(0, Relaxed);
            return None;
        }
        let dirty_bytes = 1 << allowance.dirty_bytes.ilog2();
        if std::mem::replace(&mut settings.dirty_bytes, dirty_bytes) != dirty_bytes {
            (settings.dirty.iter()).for_each(|limit| limit.set(Some(dirty_bytes)));
        }
        self.bytes_until_update
            .store(allowance.bytes_until_update as i64, Relaxed);
        Some(allowance)
    }
}
