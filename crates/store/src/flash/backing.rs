//! An open backing store: reads its records, and seals the records that the log writes.
//!
//! To *seal* a record is to encrypt and authenticate it. The nonce is the segment's *generation* and the
//! record's offset. A segment gets a new generation each time it is reused. The generation is stored in the
//! region before it is used, so no crash can cause a nonce to repeat. The page number is authenticated too.
//! So a stale, torn, misplaced or altered record fails to decrypt.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce, Tag};
use denseram_linux::memory::{Buffer, Words};
use rustix::io::Errno;

use super::io::{Executor, FlashOperation, Transfer};
use super::layout::{
    BLOCK, FIRST_SEGMENT, MAX_BACKING, MAX_RECORD, MAX_VICTIM_LIVE_BYTES, RESERVED_SEGMENTS,
    SEGMENT_BYTES, TAG_BYTES, segment_of,
};
use super::ledger;
use crate::error::Error;
use crate::region::{Region, Word};
use crate::shared_atomic::SharedAtomic;
use crate::slot::FlashRecord;

/// The most bytes that one read fetches once reads have become sequential.
pub const READ_AHEAD: usize = 64 << 10;

pub struct Flash {
    pub(super) region: Arc<Region>,
    file: Arc<File>,
    executor: Arc<dyn Executor>,
    cipher: ChaCha20Poly1305,
    /// For each segment, the total bytes of the records that slots point to.
    pub(super) live: Words,
    pub(super) last_error: AtomicI32,
}

/// A cache of the blocks that one reader last fetched from flash.
pub struct ReadAhead {
    blocks: Buffer,
    offsets: Range<u64>,
    generation: u64,
    /// The number of sequential reads in a row.
    streak: u32,
}

impl ReadAhead {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            blocks: Buffer::scratch(READ_AHEAD)?,
            offsets: 0..0,
            generation: 0,
            streak: 0,
        })
    }

    pub fn release(&mut self) {
        self.offsets = 0..0;
        self.blocks.release();
    }
}

fn nonce(generation: u64, record: FlashRecord) -> Nonce {
    let mut nonce = Nonce::default();
    nonce[..8].copy_from_slice(&generation.to_le_bytes());
    nonce[8..].copy_from_slice(&((record.offset() % SEGMENT_BYTES as u64) as u32).to_le_bytes());
    nonce
}

impl Flash {
    /// The number of segments in a backing store of `bytes`.
    pub fn segments_in(bytes: u64) -> u32 {
        (bytes.min(MAX_BACKING).saturating_sub(FIRST_SEGMENT) / SEGMENT_BYTES as u64) as u32
    }

    /// Generates the encryption key for a new region, and loads the backing store's ledger.
    pub fn format(region: &Region, file: &File) -> std::io::Result<()> {
        for word in &region.words(Word::Key)[..4] {
            let mut random = [0; 8];
            rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
            word.publish(u64::from_le_bytes(random));
        }
        ledger::load(region, file)
    }

    pub fn open(
        region: Arc<Region>,
        file: File,
        executor: Arc<dyn Executor>,
    ) -> std::io::Result<Self> {
        let mut key = [0_u8; 32];
        for (bytes, word) in key
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(region.words(Word::Key))
        {
            *bytes = word.get().to_le_bytes();
        }
        Ok(Self {
            cipher: ChaCha20Poly1305::new(&key.into()),
            live: Words::new(region.geometry.segments as usize)?,
            last_error: AtomicI32::new(0),
            file: Arc::new(file),
            executor,
            region,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The last error from a read or write of the backing store. `None` if there was none, or if a batch has
    /// been written successfully since.
    pub fn last_error(&self) -> Option<Errno> {
        Some(self.last_error.load(Relaxed))
            .filter(|&code| code != 0)
            .map(Errno::from_raw_os_error)
    }

    /// The live bytes that the backing store can hold however fragmented it is. This is less than its size,
    /// because garbage collection needs free segments, and does not collect nearly full ones.
    pub fn sure_capacity(&self) -> u64 {
        let reserved = RESERVED_SEGMENTS as u64 + 2;
        let segments = u64::from(self.region.geometry.segments).saturating_sub(reserved);
        segments * (MAX_VICTIM_LIVE_BYTES - 4 * BLOCK as u64)
    }

    /// True if `record` has a valid length, and lies inside one segment of the backing store.
    pub fn holds(&self, record: FlashRecord) -> bool {
        let within = record.offset() as usize % SEGMENT_BYTES;
        segment_of(record) < self.region.geometry.segments
            && (2 * TAG_BYTES..=MAX_RECORD).contains(&record.bytes())
            && within + record.bytes() <= SEGMENT_BYTES
    }

    /// The live bytes of each segment.
    pub fn live_bytes(&self) -> impl Iterator<Item = u64> {
        self.live.iter().map(|bytes| bytes.load(SeqCst))
    }

    pub fn count(&self, record: FlashRecord, sign: i64) {
        self.live[segment_of(record) as usize]
            .fetch_add((sign * record.bytes() as i64) as u64, SeqCst);
    }

    /// The generation of the segment that holds `record`. It is sure to be the record's own generation only
    /// while a slot in a locked leaf points to the record.
    pub fn generation(&self, record: FlashRecord) -> u64 {
        self.region.generations()[segment_of(record) as usize].get()
    }

    /// Reads the record of `page`, and decrypts it into `out`. Returns the object's length, including
    /// padding.
    pub fn read(
        &self,
        read_ahead: &mut ReadAhead,
        page: u32,
        record: FlashRecord,
        generation: u64,
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let wanted = record.offset()..record.offset() + record.bytes() as u64;
        let held = read_ahead.generation == generation
            && read_ahead.offsets.start <= wanted.start
            && wanted.end <= read_ahead.offsets.end;
        self.region.add(Word::FlashReads, 1);
        // The cached blocks may have been fetched before this record was written to its open segment. So if
        // the cached copy fails to decrypt, read the record again.
        if held && let Ok(length) = self.open_from(read_ahead, page, record, out) {
            return Ok(length);
        }
        let start = wanted.start - wanted.start % BLOCK as u64;
        let follows =
            (read_ahead.offsets.start..=read_ahead.offsets.end + BLOCK as u64).contains(&start);
        read_ahead.streak = if follows { read_ahead.streak + 1 } else { 0 };
        let needed = wanted.end.next_multiple_of(BLOCK as u64);
        let ahead = ((2 * BLOCK as u64) << read_ahead.streak.min(3)).min(READ_AHEAD as u64);
        let far = (start + ahead)
            .min(wanted.end.next_multiple_of(SEGMENT_BYTES as u64))
            .max(needed);
        read_ahead.generation = generation;
        // If the read-ahead fails, read only the needed blocks. A bad block further on must not fail this
        // page.
        if read_ahead.streak == 0 || self.fetch(read_ahead, start..far).is_err() {
            self.fetch(read_ahead, start..needed)
                .map_err(|_| Error::Backing)?;
        }
        self.open_from(read_ahead, page, record, out)
    }

    fn fetch(&self, read_ahead: &mut ReadAhead, offsets: Range<u64>) -> std::io::Result<()> {
        read_ahead.offsets = 0..0;
        self.read_at(
            &mut read_ahead.blocks[..(offsets.end - offsets.start) as usize],
            offsets.start,
        )?;
        read_ahead.offsets = offsets;
        Ok(())
    }

    fn open_from(
        &self,
        read_ahead: &ReadAhead,
        page: u32,
        record: FlashRecord,
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let start = (record.offset() - read_ahead.offsets.start) as usize;
        self.unseal(
            &read_ahead.blocks[start..][..record.bytes()],
            page,
            record,
            read_ahead.generation,
            out,
        )
    }

    pub(super) fn unseal(
        &self,
        sealed: &[u8],
        page: u32,
        record: FlashRecord,
        generation: u64,
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (text, tag) = sealed
            .split_last_chunk::<TAG_BYTES>()
            .ok_or(Error::Damaged)?;
        let out = &mut out[..text.len()];
        out.copy_from_slice(text);
        self.cipher
            .decrypt_inout_detached(
                &nonce(generation, record),
                &page.to_le_bytes(),
                out.into(),
                &Tag::from(*tag),
            )
            .map_err(|_| Error::Damaged)?;
        Ok(text.len())
    }

    /// Pads and encrypts `object` into `sealed`, which must have the length of `record`.
    pub(super) fn seal(&self, object: &[u8], page: u32, record: FlashRecord, sealed: &mut [u8]) {
        let (text, tag) = sealed.split_at_mut(sealed.len() - TAG_BYTES);
        text[..object.len()].copy_from_slice(object);
        text[object.len()..].fill(0);
        let nonce = nonce(self.generation(record), record);
        let made = self
            .cipher
            .encrypt_inout_detached(&nonce, &page.to_le_bytes(), text.into());
        tag.copy_from_slice(&made.expect("a record is far below the cipher's limit"));
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.executor.is_stalled()
    }

    pub(super) fn transfer(
        &self,
        operation: FlashOperation,
        offset: u64,
        length: usize,
        meanwhile: &dyn Fn(),
    ) -> std::io::Result<()> {
        let file = self.file.clone();
        self.executor.run(
            Transfer {
                file,
                operation,
                offset,
                length,
            },
            meanwhile,
        )
    }

    fn read_at(&self, blocks: &mut [u8], offset: u64) -> std::io::Result<()> {
        self.record_if_error(self.file.read_exact_at(blocks, FIRST_SEGMENT + offset))
    }

    pub(super) fn record_if_error(&self, result: std::io::Result<()>) -> std::io::Result<()> {
        if let Err(error) = &result {
            // A short read has no errno. It means that the backing store has shrunk or disappeared.
            let code = error.raw_os_error().unwrap_or(Errno::NODATA.raw_os_error());
            self.last_error.store(code, Relaxed);
            self.region.add(Word::FlashErrors, 1);
        }
        result
    }
}
