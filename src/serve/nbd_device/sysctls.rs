//! The kernel's settings that swap on this driver needs, so that a reply always gets its buffer.

use std::fs;
use std::thread::available_parallelism;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::size::{self, KIB, MIB};
use crate::sys::watermarks::{self, MIN_FREE_KBYTES};

const BOOST_FACTOR: &str = "/proc/sys/vm/watermark_boost_factor";

/// What real-time threads must be able to take. Refills use half. The rest is for a refill's last
/// batch, for messages, and for the pages that each processor takes ahead for its own list.
const MARGIN: u64 = MIB;
const MARGIN_PER_PROCESSOR: u64 = 512 * KIB;
/// The min watermark is not raised beyond this fraction of RAM.
const MIN_FREE_OF_RAM: u64 = 16;

/// The values that we have replaced.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Replaced {
    boost_factor: Option<u64>,
    min_free_kbytes: Option<u64>,
}

impl Replaced {
    /// Sets what swap needs. Whatever the outcome, `self` can [restore](Self::restore) it.
    pub fn prepare_for_swap(&mut self) -> anyhow::Result<()> {
        // Older kernels raise their watermarks against real-time threads too, until swap-outs have
        // freed that much.
        if !watermarks::favours_real_time() {
            self.boost_factor = replace(BOOST_FACTOR, |_| 0)?;
        }
        let margin = MARGIN + MARGIN_PER_PROCESSOR * available_parallelism()?.get() as u64;
        let least =
            (margin * watermarks::real_time_fraction()).min(size::total_ram() / MIN_FREE_OF_RAM);
        self.min_free_kbytes = replace(MIN_FREE_KBYTES, |old| old.max(least / KIB))?;
        Ok(())
    }

    /// Unless another swap on this driver has come to rely on ours.
    pub fn restore(&self) {
        if fs::read_to_string("/proc/swaps").is_ok_and(|swaps| !swaps.contains("/nbd")) {
            for (path, old) in [
                (BOOST_FACTOR, self.boost_factor),
                (MIN_FREE_KBYTES, self.min_free_kbytes),
            ] {
                let _ = old.map(|old| fs::write(path, old.to_string()));
            }
        }
    }
}

/// Returns the old value, if the `wanted` one is another.
fn replace(path: &str, wanted: impl Fn(u64) -> u64) -> anyhow::Result<Option<u64>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let old = text.trim().parse()?;
    let new = wanted(old);
    if new == old {
        return Ok(None);
    }
    fs::write(path, new.to_string()).with_context(|| {
        format!("swap on an NBD device could deadlock; write {new} to {path} first")
    })?;
    Ok(Some(old))
}
