//! Changes the kernel settings that swap needs when the first swap device starts, and restores them when
//! the last one is removed.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use denseram_linux::machine::kernel_version;
use denseram_linux::sysctl::Sysctl;
use denseram_linux::zones::RealTimeMargin;
use denseram_size::{self as size, KIB};
use serde::{Deserialize, Serialize};

use crate::scheduling::may_use_real_time;
use crate::watermarks::{self, BOOST_FACTOR, MIN_FREE_KBYTES};

/// The file in the runtime directory that holds the old values. Its name cannot clash with a device's
/// files, which all have a dot in their names.
const FILE: &str = "sysctls";
const NEW_FILE: &str = "sysctls-new";
const FORMAT: u32 = 1;

const ZSWAP: &str = "/sys/module/zswap/parameters/enabled";
/// The sysctl that bounds the per-CPU lists of free pages. It exists from Linux 5.14.
const LIST_FRACTION: &str = "percpu_pagelist_high_fraction";
/// The largest value of that sysctl, which gives the shortest lists. A length computed from the min
/// watermark would be too long if someone lowered `vm.min_free_kbytes` later.
const SHORTEST_LISTS: u64 = i32::MAX as u64;
/// `vm.min_free_kbytes` is never raised beyond 1/N of RAM.
const MIN_FREE_RAM_DIVISOR: u64 = 16;

#[derive(Default, Serialize, Deserialize)]
struct SavedSysctls {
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

/// The kernel's settings, with their old values. Only one process at a time may use this.
pub struct Sysctls {
    path: PathBuf,
}

impl Sysctls {
    /// Keeps the old values in the runtime `directory`.
    pub fn saved_in(directory: &Path) -> Self {
        Self {
            path: directory.join(FILE),
        }
    }

    /// Applies the settings that swap needs on every front end. An error names the setting that could not
    /// be changed.
    pub fn prepare(&self) -> anyhow::Result<()> {
        self.prepare_with_margin(RealTimeMargin::default())
    }

    /// Like [`prepare`](Self::prepare), for a front end that needs a larger real-time `margin`. An NBD device
    /// takes its socket buffers from that margin. Without it, refills and swap-outs would leave no page for a reply.
    pub fn prepare_with_margin(&self, margin: RealTimeMargin) -> anyhow::Result<()> {
        // Try both, because /proc/sys or /sys may be read-only while the other is not.
        self.change_sysctls(margin).and(self.turn_zswap_off())
    }

    fn change_sysctls(&self, margin: RealTimeMargin) -> anyhow::Result<()> {
        // Turn watermark boosts off. One boost (32 MiB with 16 KiB pages) can exceed the memory that
        // programs have left, and only swapping out that much ends it.
        self.change(BOOST_FACTOR, |_| 0)?;
        // Keep the per-CPU lists of free pages short, because their pages do not count as free. Long lists
        // can take a zone so far below its watermark that the reserve is never refilled. Programs can also
        // be throttled on that zone while kswapd sleeps, because another zone has enough free pages.
        if kernel_version() >= (5, 14) {
            self.change(LIST_FRACTION, |_| SHORTEST_LISTS)?;
        }
        if !may_use_real_time() {
            return Ok(());
        }
        // Raise the min watermark until the per-CPU lists fit in the real-time margin. This comes last,
        // because the change above makes the kernel recompute the lists' batch sizes.
        let least = watermarks::min_free_for(margin);
        let least = least.min(size::total_ram() / MIN_FREE_RAM_DIVISOR);
        self.change(MIN_FREE_KBYTES, |old| old.max(least / KIB))
    }

    /// True if there are old values to restore.
    pub fn has_changes(&self) -> anyhow::Result<bool> {
        let saved = self.load()?;
        Ok(saved.zswap_was_on || !saved.changes.is_empty())
    }

    /// Restores the old values. A sysctl that someone else has changed in the meantime keeps its value.
    pub fn restore(&self) -> anyhow::Result<()> {
        let saved = self.load()?;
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

    /// Turns zswap off. Its pool grows during reclaim, where it may take every free page, and it does so as
    /// soon as it starts, because each size class takes several pages. Our reserve could then not be
    /// refilled, and the NBD driver could not send.
    ///
    /// Pages that zswap already holds stay there until they are used or written back.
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
        let advice = || format!("run `sysctl vm.{name}={new}`");
        let setting = Sysctl::open_to_change(name).with_context(advice)?;
        let note = |saved: &mut SavedSysctls| {
            let ours = saved.changes.get(name).filter(|change| change.new == now);
            let old = ours.map_or(now, |change| change.old);
            saved.changes.insert(name.into(), Change { old, new });
        };
        self.save(note).with_context(advice)?;
        setting.set(new).with_context(advice)
    }

    fn save(&self, update: impl FnOnce(&mut SavedSysctls)) -> anyhow::Result<()> {
        let mut saved = self.load()?;
        update(&mut saved);
        // Write a new file and rename it, so that a kill leaves either the old contents or the new.
        let new = self.path.with_file_name(NEW_FILE);
        fs::write(&new, serde_json::to_vec(&saved)?)?;
        Ok(fs::rename(new, &self.path)?)
    }

    fn load(&self) -> anyhow::Result<SavedSysctls> {
        let text = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            text => text?,
        };
        // An older release left the file empty if it was killed while writing.
        if text.is_empty() {
            return Ok(SavedSysctls {
                format: FORMAT,
                ..SavedSysctls::default()
            });
        }
        let unreadable = || format!("{} is not of format {FORMAT}", self.path.display());
        let saved: SavedSysctls = serde_json::from_slice(&text).with_context(unreadable)?;
        ensure!(saved.format == FORMAT, unreadable());
        Ok(saved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kill leaves the file as a reader would see it at that moment, so a concurrent reader stands in for
    /// kills.
    #[test]
    fn saved_settings_are_whole_at_every_moment() {
        let directory = tempfile::tempdir().unwrap();
        let sysctls = Sysctls::saved_in(directory.path());
        sysctls.save(|saved| saved.zswap_was_on = true).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..500).for_each(|_| sysctls.save(|_| {}).unwrap()));
            while !writer.is_finished() {
                assert!(sysctls.load().unwrap().zswap_was_on);
            }
        });
    }
}
