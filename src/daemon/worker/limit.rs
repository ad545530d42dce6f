//! Changing the limit: on a user's request, and when the machine's RAM changes under a formula.

use std::sync::Mutex;

use anyhow::ensure;

use super::Device;
use crate::daemon::log;
use crate::daemon::shared_state::Field;
use crate::sys::Unpoisoned;
use crate::{amount, size};

/// Held while the limit and its formula change together.
#[derive(Default)]
pub struct Limit(Mutex<()>);

impl Limit {
    /// Fails unless the device could work, and keep what it holds, within `limit`.
    pub(super) fn check(device: &Device, limit: u64) -> anyhow::Result<()> {
        device.plan.check_limit(Some(limit))?;
        let frames = device.store.frames();
        let needed = device.monitor.update(device) - frames.resident_bytes() + frames.used_bytes();
        ensure!(
            limit >= needed || device.store.has_flash(),
            "it holds {} of RAM, which is more than that limit; run `denseram compact`, or delete some data, first",
            size::format(needed)
        );
        Ok(())
    }

    pub(super) fn set(&self, device: &Device, limit: Option<u64>, formula: Option<&str>) {
        let _changing = self.0.lock().unpoisoned();
        device
            .state
            .set_limit_formula(limit.and(formula), size::total_ram());
        device.store.set_limit(limit);
    }

    /// Works the formula out again if memory was plugged or ballooned. The limit never falls below
    /// what the device needs to work, and a store that is past it takes no more until it is not.
    pub(super) fn follow_ram(&self, device: &Device) {
        let Ok(_changing) = self.0.try_lock() else {
            return;
        };
        let (state, ram) = (&device.state, size::total_ram());
        if [0, ram].contains(&state.get(Field::LimitRam)) {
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
                format_args!("the limit stays as it is: {why}"),
            ),
            None => {}
        }
        state.set(Field::LimitRam, ram);
    }
}
