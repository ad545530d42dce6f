//! What every write to flash goes through: the check of the write budget, and the wait for the transfer.

use std::io;

use super::backing::Flash;
use super::io::FlashOperation;
use super::layout::BLOCK;
use super::ledger;
use crate::core::Core;

/// The least room for a batch, in bytes. A smaller remainder of a segment is left unused, to avoid small
/// writes.
pub const SMALLEST_BATCH: usize = 4 * BLOCK;

/// Why no more can be written to flash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlashStop {
    /// Today's write budget is spent.
    Budget,
    /// The backing store has no room.
    Full,
    /// The backing store returned an error, or is not responding.
    Failing,
}

/// The state and settings that a write to flash needs.
#[derive(Clone, Copy)]
pub struct WriteContext<'a> {
    pub core: &'a Core,
    pub flash: &'a Flash,
    /// Today's date in days since 1970, for the ledger.
    pub day: u64,
    /// Whether the write budget may be exceeded.
    pub over_budget: bool,
}

impl WriteContext<'_> {
    /// The bytes that the write budget still allows. Fails if that is too little for a batch, or if an
    /// earlier transfer is still hung.
    pub fn allowance(self) -> Result<u64, FlashStop> {
        match ledger::allowance(&self.flash.region, self.day) {
            _ if self.flash.is_stalled() => Err(FlashStop::Failing),
            _ if self.over_budget => Ok(u64::MAX),
            bytes if bytes < SMALLEST_BATCH as u64 => Err(FlashStop::Budget),
            bytes => Ok(bytes),
        }
    }

    /// Runs one transfer, and sweeps dead pages while it waits. That is safe in the middle of a batch,
    /// because a sweep only ever empties slots.
    pub fn transfer(self, operation: FlashOperation, offset: u64, length: usize) -> io::Result<()> {
        let Self { core, flash, .. } = self;
        let dead = core.dead.as_ref();
        flash.transfer(operation, offset, length, &|| {
            dead.filter(|dead| dead.is_pending())
                .inspect(|dead| _ = core.sweep(dead));
        })
    }
}
