//! Changes the memory limit: when a user asks, or when the limit is a formula and the machine's RAM
//! changes.

use std::sync::Mutex;

use anyhow::ensure;

use super::WorkerState;
use crate::daemon::log;
use crate::daemon::shared_state::StateField;
use crate::sys::Unpoisoned;
use crate::{amount, size};

/// A lock that makes the limit and its formula change together.
#[derive(Default)]
pub struct LimitLock(Mutex<()>);

impl LimitLock {
    /// Fails if `limit` is too small for the device to work. Without a backing store, it also fails if the
    /// present data would not fit.
    pub(super) fn check(device: &WorkerState, limit: u64) -> anyhow::Result<()> {
        device.plan.check_limit(Some(limit))?;
        let frames = device.store.frames();
        let needed = device.monitor.update(device) - frames.resident_bytes() + frames.used_bytes();
        ensure!(
            limit >= needed || device.store.has_flash(),
            "the device holds {} of RAM, which is more than that limit; run `denseram compact`, or delete some data, first",
            size::format(needed)
        );
        Ok(())
    }

    pub(super) fn set(&self, device: &WorkerState, limit: Option<u64>, formula: Option<&str>) {
        let _changing = self.0.lock().unpoisoned();
        device
            .state
            .set_limit_formula(limit.and(formula), size::total_ram());
        device.store.set_limit(limit);
    }

    /// Evaluates the limit's formula again if the machine's RAM has changed, by hotplug or ballooning. The
    /// limit never falls below what the device needs to work. A store that is over its new limit accepts no
    /// more data until it is under the limit again.
    pub(super) fn follow_ram(&self, device: &WorkerState) {
        let Ok(_changing) = self.0.try_lock() else {
            return;
        };
        let (state, ram) = (&device.state, size::total_ram());
        if [0, ram].contains(&state.get(StateField::LimitRam)) {
            return;
        }
        match state
            .limit_formula()
            .map(|formula| amount::parse(&formula, ram))
        {
            Some(Ok(limit)) => device
                .store
                .set_limit(Some(limit.max(device.plan.least_limit()))),
            Some(Err(why)) => log(
                &device.record.name,
                format_args!(
                    "the limit is unchanged, because its formula fails for the new amount of RAM: {why}"
                ),
            ),
            None => {}
        }
        state.set(StateField::LimitRam, ram);
    }
}
