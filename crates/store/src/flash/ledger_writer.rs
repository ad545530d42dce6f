//! Charges each write to the [ledger](super::ledger), and stores the new count on flash before that write.

use std::io;

use denseram_linux::Unpoisoned;

use super::io::{FlashOperation, SharedBuffer, shared_buffer};
use super::layout::BLOCK;
use super::ledger::next_entry;
use super::write_context::WriteContext;
use crate::region::Word;

/// The most bytes that the stored count runs ahead of the actual writes. Counting ahead avoids a ledger
/// update for every batch.
const MAX_CHARGED_AHEAD: u64 = 4 << 20;

pub struct LedgerWriter {
    block: SharedBuffer,
    /// Today's count as stored on flash, in bytes. Writes up to this total need no ledger update.
    covered: u64,
    /// If the clock has gone back, the day that the ledger had before.
    day_before_setback: Option<u64>,
}

impl LedgerWriter {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            block: shared_buffer(BLOCK)?,
            covered: 0,
            day_before_setback: None,
        })
    }

    /// Changes the ledger's day to the clock's day, and keeps the count. This happens when the clock goes
    /// back, and when it then returns to the original day. Either date may be the wrong one, so neither
    /// change renews the budget. The next midnight renews it.
    pub fn follow_clock(&mut self, io: WriteContext) -> io::Result<()> {
        let region = &io.flash.region;
        let ledger_day = region.get(Word::LedgerDay);
        if io.day == ledger_day {
            return Ok(());
        }
        let day_before_setback = self.day_before_setback.take();
        if io.day < ledger_day {
            self.day_before_setback = day_before_setback.max(Some(ledger_day));
        } else if day_before_setback != Some(io.day) {
            return Ok(());
        }
        region.set(Word::LedgerDay, io.day);
        region.add(Word::FlashWritten, BLOCK as u64);
        self.store(io, self.covered.max(region.get(Word::LedgerToday)))
    }

    /// Adds `bytes` to today's count. Call this before writing those bytes.
    pub fn charge(&mut self, io: WriteContext, mut bytes: u64) -> io::Result<()> {
        let WriteContext { flash, day, .. } = io;
        let region = &flash.region;
        if day > region.get(Word::LedgerDay) {
            region.set(Word::LedgerToday, 0);
            region.set(Word::LedgerDay, day);
            self.covered = 0;
        }
        let today = region.get(Word::LedgerToday);
        if today + bytes > self.covered {
            bytes += BLOCK as u64;
            let budget = region.get(Word::WriteBudget);
            let left = budget.checked_sub(today + bytes);
            let covered = today
                + bytes
                + left.map_or(MAX_CHARGED_AHEAD, |left| {
                    MAX_CHARGED_AHEAD.min(budget / 32).min(left)
                });
            self.store(io, covered)?;
        }
        region.add(Word::LedgerToday, bytes);
        region.add(Word::FlashWritten, bytes);
        Ok(())
    }

    fn store(&mut self, io: WriteContext, covered: u64) -> io::Result<()> {
        let flash = io.flash;
        let offset = next_entry(&flash.region, &mut self.block.lock().unpoisoned(), covered);
        flash.record_if_error(io.transfer(
            FlashOperation::Write(self.block.clone()),
            offset,
            BLOCK,
        ))?;
        flash.region.add(Word::LedgerSequence, 1);
        self.covered = covered;
        Ok(())
    }
}
