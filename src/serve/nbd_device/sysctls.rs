//! The kernel's settings that swap on this driver needs, so that a reply always gets its buffer.

use std::fs;
use std::thread::available_parallelism;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::size::{self, KIB, MIB};
use crate::sys::machine::kernel_version;
use crate::sys::sysctl::Sysctl;
use crate::sys::watermarks::{self, BOOST_FACTOR, MIN_FREE_KBYTES};

/// Bounds the processors' own lists of free pages, from Linux 5.14.
const LIST_FRACTION: &str = "percpu_pagelist_high_fraction";

/// What real-time threads must be able to take. Refills use half. The rest is for a refill's last
/// batch, for messages, and for the pages that each processor takes ahead for its own list.
const MARGIN: u64 = MIB;
const MARGIN_PER_PROCESSOR: u64 = 512 * KIB;
/// The min watermark is not raised beyond this fraction of RAM.
const MIN_FREE_OF_RAM: u64 = 16;
/// The lists together get this fraction of the margin, or the kernel's minimum.
const LISTS_OF_MARGIN: u64 = 8;

/// The values that we have replaced.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Replaced {
    boost_factor: Option<u64>,
    min_free_kbytes: Option<u64>,
    list_fraction: Option<u64>,
}

impl Replaced {
    /// Sets what swap needs. Whatever the outcome, `self` can [restore](Self::restore) it.
    pub fn prepare_for_swap(&mut self) -> anyhow::Result<()> {
        // A boost ends only once swap-outs have freed that much. Until then it holds up programs,
        // and before Linux 6.3 real-time threads too.
        self.boost_factor = replace(BOOST_FACTOR, |_| 0)?;
        let margin = MARGIN + MARGIN_PER_PROCESSOR * available_parallelism()?.get() as u64;
        let least =
            (margin * watermarks::real_time_fraction()).min(size::total_ram() / MIN_FREE_OF_RAM);
        self.min_free_kbytes = replace(MIN_FREE_KBYTES, |old| old.max(least / KIB))?;
        // A page on such a list does not count as free. The socket takes pages past every watermark
        // and frees them there, so long lists could empty a zone unknown to kswapd.
        if kernel_version() >= (5, 14) {
            let listed = watermarks::real_time_margin() / LISTS_OF_MARGIN;
            let fraction = size::total_ram() / listed.max(KIB);
            self.list_fraction = replace(LIST_FRACTION, |old| old.max(fraction))?;
        }
        Ok(())
    }

    /// Unless another swap on this driver has come to rely on ours.
    pub fn restore(&self) {
        if fs::read_to_string("/proc/swaps").is_ok_and(|swaps| !swaps.contains("/nbd")) {
            for (name, old) in [
                (BOOST_FACTOR, self.boost_factor),
                (MIN_FREE_KBYTES, self.min_free_kbytes),
                (LIST_FRACTION, self.list_fraction),
            ] {
                let _ = old.map(|old| Sysctl::open_to_change(name)?.set(old));
            }
        }
    }
}

/// Returns the old value, if the `wanted` one is another.
fn replace(name: &str, wanted: impl Fn(u64) -> u64) -> anyhow::Result<Option<u64>> {
    let old = Sysctl::open(name).and_then(|setting| setting.get());
    let old = old.with_context(|| format!("cannot read vm.{name}"))?;
    let new = wanted(old);
    if new == old {
        return Ok(None);
    }
    let changed = Sysctl::open_to_change(name).and_then(|setting| setting.set(new));
    changed.with_context(|| {
        format!("swap on an NBD device could deadlock; run `sysctl vm.{name}={new}` first")
    })?;
    Ok(Some(old))
}
