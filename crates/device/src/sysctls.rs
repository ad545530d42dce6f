//! Lets swap devices share the kernel's settings: the first device changes them, and the last restores them.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use denseram_linux::swap;
use denseram_swap::sysctls::Sysctls;

use crate::daemon::record::Usage;
use crate::daemon::registry::{self, CommandLock, RegistryEntry};

const LOCK: &str = "sysctls-lock";

/// The right to change the settings. A new swap device holds it until its record is saved. Otherwise the
/// removal of another device could overlook the new one, and restore the settings.
pub struct LockedSysctls {
    sysctls: Sysctls,
    _lock: CommandLock,
}

impl LockedSysctls {
    pub fn lock(directory: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            _lock: CommandLock::take(directory, LOCK, || Ok(()))?,
            sysctls: Sysctls::saved_in(directory),
        })
    }

    /// Restores the old values, unless a device other than `leaving` may still be swap.
    pub fn restore_after(&self, leaving: &str) -> anyhow::Result<()> {
        let mut others = registry::names()?
            .into_iter()
            .filter(|name| name != leaving);
        match self.has_changes()? && !others.any(|name| may_be_swap(&name)) {
            true => self.restore(),
            false => Ok(()),
        }
    }
}

impl Deref for LockedSysctls {
    type Target = Sysctls;

    fn deref(&self) -> &Sysctls {
        &self.sysctls
    }
}

fn may_be_swap(name: &str) -> bool {
    let Ok(Some(record)) = RegistryEntry::new(name).and_then(|entry| entry.load()) else {
        return true;
    };
    let node = fs::metadata(&record.device);
    let is_on = node.is_ok_and(|node| swap::area_of(&node).is_ok_and(|it| it.is_some()));
    let has_data = !record.entry().has_ended() || record.has_lasting_region();
    has_data && (is_on || matches!(record.usage, Usage::Swap { .. }))
}
