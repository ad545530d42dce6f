//! The backing store's header, and in it the count of today's writes, which outlives the device.
//!
//! Two blocks take turns, so a torn write leaves the other. The count is stored ahead of the
//! writes it covers, so a crash can overstate it, never understate it. A power cut can lose what
//! the disk had only in its cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::BLOCK;
use super::io::{Operation, SharedBuffer, shared_buffer};
use super::log::WriteContext;
use crate::store::region::{Region, Word};
use crate::sys::Unpoisoned;
use crate::sys::memory::Buffer;

/// The seconds that a budget lasts.
pub const DAY: u64 = 24 * 60 * 60;
const MAGIC: [u8; 16] = *b"denseram backing";
/// The version of the header's format.
const VERSION: u64 = 1;
/// The most that is charged ahead of the writes.
const ADVANCE: u64 = 4 << 20;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Entry {
    magic: [u8; 16],
    version: U64,
    sequence: U64,
    /// Days since 1970, UTC.
    day: U64,
    charged: U64,
    checksum: U64,
}

impl Entry {
    fn sum(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.as_bytes()[..size_of::<Self>() - size_of::<U64>()])
    }
}

/// The bytes at the start of a backing store that hold the header.
pub const HEADER_BYTES: usize = 2 * BLOCK;

fn entries(header: &[u8]) -> impl Iterator<Item = Entry> {
    let blocks = header.chunks(BLOCK).take(2);
    blocks
        .filter_map(|block| Some(Entry::read_from_prefix(block).ok()?.0))
        .filter(|entry| entry.magic == MAGIC)
}

/// Whether a backing store that starts with `header` is one of ours.
pub fn is_ours(header: &[u8]) -> bool {
    entries(header).next().is_some()
}

/// Copies the stored count into a new region, or starts one.
pub fn load(region: &Region, file: &File) -> io::Result<()> {
    let mut header = Buffer::new(HEADER_BYTES)?;
    file.read_exact_at(&mut header, 0)?;
    let latest = entries(&header)
        .filter(|entry| entry.checksum == entry.sum())
        .max_by_key(|entry| entry.sequence.get());
    if let Some(entry) = latest {
        if entry.version != VERSION {
            let why = format!(
                "its ledger has format {}, and this denseram reads only format {VERSION}",
                entry.version
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        region.set(Word::LedgerSequence, entry.sequence.get());
        region.set(Word::LedgerDay, entry.day.get());
        region.set(Word::LedgerToday, entry.charged.get());
        return Ok(());
    }
    for _ in 0..2 {
        let offset = next_entry(region, &mut header[..BLOCK], 0);
        file.write_all_at(&header[..BLOCK], offset)?;
        region.add(Word::LedgerSequence, 1);
    }
    file.sync_all()
}

/// Fills `block` with the next entry, and returns where it goes. The caller counts the sequence up
/// once that is written.
fn next_entry(region: &Region, block: &mut [u8], charged: u64) -> u64 {
    let sequence = region.get(Word::LedgerSequence) + 1;
    let mut entry = Entry {
        magic: MAGIC,
        version: VERSION.into(),
        sequence: sequence.into(),
        day: region.get(Word::LedgerDay).into(),
        charged: charged.into(),
        checksum: 0.into(),
    };
    entry.checksum = entry.sum().into();
    block.fill(0);
    block[..size_of::<Entry>()].copy_from_slice(entry.as_bytes());
    sequence % 2 * BLOCK as u64
}

/// What has been written on `day`. A clock that went back keeps the ledger's count.
pub fn written_on(region: &Region, day: u64) -> u64 {
    if day > region.get(Word::LedgerDay) {
        0
    } else {
        region.get(Word::LedgerToday)
    }
}

pub struct Ledger {
    block: SharedBuffer,
    /// What the stored count covers today.
    covered: u64,
    /// The ledger's day before the clock went back.
    day_before_setback: Option<u64>,
}

impl Ledger {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            block: shared_buffer(BLOCK)?,
            covered: 0,
            day_before_setback: None,
        })
    }

    /// The bytes that may still be written on `day`, leaving room to record them.
    pub fn allowance(region: &Region, day: u64) -> u64 {
        region
            .get(Word::WriteBudget)
            .saturating_sub(written_on(region, day) + BLOCK as u64)
    }

    /// Moves today's count to the clock's day, if the clock has gone back or has returned from that.
    /// Either date may be the wrong one. So neither step renews the budget, and the next midnight does.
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

    /// Counts `bytes` that are about to be written.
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
            let covered =
                today + bytes + left.map_or(ADVANCE, |left| ADVANCE.min(budget / 32).min(left));
            self.store(io, covered)?;
        }
        region.add(Word::LedgerToday, bytes);
        region.add(Word::FlashWritten, bytes);
        Ok(())
    }

    fn store(&mut self, io: WriteContext, covered: u64) -> io::Result<()> {
        let flash = io.flash;
        let offset = next_entry(&flash.region, &mut self.block.lock().unpoisoned(), covered);
        flash.noted(io.transfer(Operation::Write(self.block.clone()), offset, BLOCK))?;
        flash.region.add(Word::LedgerSequence, 1);
        self.covered = covered;
        Ok(())
    }
}
