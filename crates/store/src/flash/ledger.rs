//! The *ledger*: the count of the bytes written to flash today, which enforces the daily write budget. It is
//! kept in the backing store's header, so that it outlives the device.
//!
//! Updates alternate between two blocks, so a torn write leaves the other block intact. The count is stored
//! before the writes that it covers. So after a crash it can be too high, but never too low. A power cut can
//! still lose an update that was only in the disk's cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use denseram_linux::memory::Buffer;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::layout::BLOCK;
use crate::region::{Region, Word};

/// The seconds in a day, which is the period of the write budget.
pub const DAY: u64 = 24 * 60 * 60;
const MAGIC: [u8; 16] = *b"denseram backing";
/// The version of the header's format.
const VERSION: u64 = 1;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct LedgerEntry {
    magic: [u8; 16],
    version: U64,
    sequence: U64,
    /// Days since 1970, UTC.
    day: U64,
    charged: U64,
    checksum: U64,
}

impl LedgerEntry {
    fn sum(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.as_bytes()[..size_of::<Self>() - size_of::<U64>()])
    }
}

/// The size in bytes of the header at the start of a backing store.
pub const HEADER_BYTES: usize = 2 * BLOCK;

fn entries(header: &[u8]) -> impl Iterator<Item = LedgerEntry> {
    let blocks = header.chunks(BLOCK).take(2);
    blocks
        .filter_map(|block| Some(LedgerEntry::read_from_prefix(block).ok()?.0))
        .filter(|entry| entry.magic == MAGIC)
}

/// True if `header`, the start of a file or device, shows that it is a denseram backing store.
pub fn is_ours(header: &[u8]) -> bool {
    entries(header).next().is_some()
}

/// Copies the ledger from the backing store into a new region. If there is no valid ledger, writes an empty
/// one.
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

/// Fills `block` with the next ledger entry, and returns the byte offset at which to write it. The caller
/// must increment the sequence number after the write.
pub(super) fn next_entry(region: &Region, block: &mut [u8], charged: u64) -> u64 {
    let sequence = region.get(Word::LedgerSequence) + 1;
    let mut entry = LedgerEntry {
        magic: MAGIC,
        version: VERSION.into(),
        sequence: sequence.into(),
        day: region.get(Word::LedgerDay).into(),
        charged: charged.into(),
        checksum: 0.into(),
    };
    entry.checksum = entry.sum().into();
    block.fill(0);
    block[..size_of::<LedgerEntry>()].copy_from_slice(entry.as_bytes());
    sequence % 2 * BLOCK as u64
}

/// The bytes written on `day`. If the clock has gone back to an earlier day, the ledger's count still
/// applies.
pub fn written_on(region: &Region, day: u64) -> u64 {
    if day > region.get(Word::LedgerDay) {
        0
    } else {
        region.get(Word::LedgerToday)
    }
}

/// The bytes that may still be written on `day`, less one block for the ledger update.
pub fn allowance(region: &Region, day: u64) -> u64 {
    region
        .get(Word::WriteBudget)
        .saturating_sub(written_on(region, day) + BLOCK as u64)
}
