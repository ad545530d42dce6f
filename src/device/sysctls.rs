//! The kernel's settings that swap needs, from the first swap device's start to the last one's end.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::Usage;
use crate::daemon::may_use_real_time;
use crate::daemon::registry::{self, CommandLock, Entry};
use crate::size::{self, KIB};
use crate::sys::machine::kernel_version;
use crate::sys::swap;
use crate::sys::sysctl::Sysctl;
use crate::sys::watermarks::{BOOST_FACTOR, MIN_FREE_KBYTES, Margin};

/// In the runtime directory. Every file of a device has a dot in its name.
const FILE: &str = "sysctls";
const NEW_FILE: &str = "sysctls-new";
const LOCK: &str = "sysctls-lock";
const FORMAT: u32 = 1;

const ZSWAP: &str = "/sys/module/zswap/parameters/enabled";
/// Bounds the processors' own lists of free pages, from Linux 5.14.
const LIST_FRACTION: &str = "percpu_pagelist_high_fraction";
/// The largest that it takes, which gives the kernel's shortest lists. A length that followed from
/// the min watermark would be too long once someone had lowered that.
const SHORTEST_LISTS: u64 = i32::MAX as u64;
/// The min watermark is not raised beyond this fraction of RAM.
const MIN_FREE_OF_RAM: u64 = 16;

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    format: u32,
    changes: BTreeMap<String, Change>,
    #[serde(default)]
    zswap_was_on: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Change {
    old: u64,
    new: u64,
}

/// The right to change the settings. A new swap device keeps it until it has a record, so that
/// another's removal cannot overlook it.
pub struct Sysctls {
    path: PathBuf,
    _lock: CommandLock,
}

impl Sysctls {
    pub fn lock(directory: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            path: directory.join(FILE),
            _lock: CommandLock::take(directory, LOCK, || Ok(()))?,
        })
    }

    /// Sets what swap needs on any route. The error names a setting that could not be changed.
    pub fn prepare(&self) -> anyhow::Result<()> {
        self.prepare_with_margin(Margin::default())
    }

    /// The same, for a route that has needs of its own.
    pub fn prepare_with_margin(&self, margin: Margin) -> anyhow::Result<()> {
        // Either of /proc/sys and /sys can be read-only.
        self.change_sysctls(margin).and(self.turn_zswap_off())
    }

    fn change_sysctls(&self, margin: Margin) -> anyhow::Result<()> {
        // One boost can be more than programs have left, and only swapping that much ends it.
        self.change(BOOST_FACTOR, |_| 0)?;
        // A page on such a list does not count as free. Long lists can take a zone so far below its
        // watermark that the reserve gets nothing, or that programs are throttled while kswapd sleeps.
        if kernel_version() >= (5, 14) {
            self.change(LIST_FRACTION, |_| SHORTEST_LISTS)?;
        }
        if !may_use_real_time() {
            return Ok(());
        }
        // Only now, since that change has the kernel work out its batches anew.
        let least = margin.min_free_bytes();
        let least = least.min(size::total_ram() / MIN_FREE_OF_RAM);
        self.change(MIN_FREE_KBYTES, |old| old.max(least / KIB))
    }

    /// Puts the old values back, unless a device other than `leaving` may be swap. A setting that
    /// someone else has changed since stays as it is.
    pub fn restore(&self, leaving: &str) -> anyhow::Result<()> {
        let may_be_swap = |name: &String| {
            let Ok(Some(record)) = Entry::new(name).and_then(|entry| entry.load()) else {
                return true;
            };
            let node = fs::metadata(&record.device);
            let is_on = node.is_ok_and(|node| swap::area_of(&node).is_ok_and(|it| it.is_some()));
            let has_data = !record.entry().has_ended() || record.has_lasting_region();
            has_data && (is_on || matches!(record.usage, Usage::Swap { .. }))
        };
        let mut others = registry::names()?
            .into_iter()
            .filter(|name| name != leaving);
        let saved = self.load()?;
        let has_changes = saved.zswap_was_on || !saved.changes.is_empty();
        if !has_changes || others.any(|name| may_be_swap(&name)) {
            return Ok(());
        }
        for (name, Change { old, new }) in saved.changes {
            let setting = Sysctl::open_to_change(&name)?;
            if setting.get()? == new {
                setting.set(old)?;
            }
        }
        if saved.zswap_was_on {
            fs::write(ZSWAP, "1")?;
        }
        Ok(fs::remove_file(&self.path)?)
    }

    /// Its pool grows in reclaim, where it may take every free page, and does so as it starts. Pages
    /// that it already holds stay there until they are used or written back.
    fn turn_zswap_off(&self) -> anyhow::Result<()> {
        if !fs::read_to_string(ZSWAP).is_ok_and(|enabled| enabled.trim() == "Y") {
            return Ok(());
        }
        let turn_off = || -> anyhow::Result<()> {
            let mut setting = fs::File::options().write(true).open(ZSWAP)?;
            self.save(|saved| saved.zswap_was_on = true)?;
            Ok(setting.write_all(b"0")?)
        };
        turn_off().with_context(|| format!("run `echo 0 > {ZSWAP}`"))
    }

    fn change(&self, name: &str, wanted: impl Fn(u64) -> u64) -> anyhow::Result<()> {
        let now = Sysctl::open(name).and_then(|setting| setting.get());
        let now = now.with_context(|| format!("cannot read vm.{name}"))?;
        let new = wanted(now);
        if new == now {
            return Ok(());
        }
        let way_on = || format!("run `sysctl vm.{name}={new}`");
        let setting = Sysctl::open_to_change(name).with_context(way_on)?;
        let note = |saved: &mut Saved| {
            let ours = saved.changes.get(name).filter(|change| change.new == now);
            let old = ours.map_or(now, |change| change.old);
            saved.changes.insert(name.into(), Change { old, new });
        };
        self.save(note).with_context(way_on)?;
        setting.set(new).with_context(way_on)
    }

    fn save(&self, update: impl FnOnce(&mut Saved)) -> anyhow::Result<()> {
        let mut saved = self.load()?;
        update(&mut saved);
        // A kill must leave the old values or the new, and never neither.
        let new = self.path.with_file_name(NEW_FILE);
        fs::write(&new, serde_json::to_vec(&saved)?)?;
        Ok(fs::rename(new, &self.path)?)
    }

    fn load(&self) -> anyhow::Result<Saved> {
        let text = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            text => text?,
        };
        // An earlier release left it empty if its writer was killed.
        if text.is_empty() {
            return Ok(Saved {
                format: FORMAT,
                ..Saved::default()
            });
        }
        let unreadable = || format!("{} is not of format {FORMAT}", self.path.display());
        let saved: Saved = serde_json::from_slice(&text).with_context(unreadable)?;
        ensure!(saved.format == FORMAT, unreadable());
        Ok(saved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kill leaves whatever a reader could see at that moment.
    #[test]
    fn saved_settings_are_whole_at_every_moment() {
        let directory = tempfile::tempdir().unwrap();
        let sysctls = Sysctls::lock(directory.path()).unwrap();
        sysctls.save(|saved| saved.zswap_was_on = true).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..500).for_each(|_| sysctls.save(|_| {}).unwrap()));
            while !writer.is_finished() {
                assert!(sysctls.load().unwrap().zswap_was_on);
            }
        });
    }
}
