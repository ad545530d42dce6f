//! Appends batches of records to the log on flash.
//!
//! A page's slot is changed to point to flash only after its batch has been written. So a failed write or a
//! crash leaves the page where it was.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use denseram_codec::Object;
use denseram_linux::Unpoisoned;

use super::backing::Flash;
use super::io::{FlashOperation, SharedBuffer, shared_buffer};
use super::layout::{BLOCK, MAX_RECORD, SEGMENT_BYTES, TAG_BYTES, offset_of};
use super::ledger_writer::LedgerWriter;
use super::write_context::{FlashStop, SMALLEST_BATCH, WriteContext};
use crate::region::Word;
use crate::shared_atomic::SharedAtomic;
use crate::slot::{FlashRecord, Place};
use crate::watch::Watch;

/// The most records in a batch.
pub const BATCH_RECORDS: usize = 2048;

pub struct Log {
    ledger: LedgerWriter,
    batch: SharedBuffer,
    pending: Vec<(Watch, FlashRecord)>,
    /// The segment that is being filled, or was filled last. Segments are used in rotation, to spread wear.
    segment: u32,
    /// The byte offset of the batch in `segment`, or `SEGMENT_BYTES` once the segment is closed.
    start: usize,
    length: usize,
    room: usize,
    /// For each segment, its generation when it was last discarded.
    discarded: Vec<u32>,
}

impl Log {
    pub fn new(flash: &Flash) -> io::Result<Self> {
        let generations = flash.region.generations();
        let newest = (0..)
            .zip(generations)
            .max_by_key(|(_, generation)| generation.get());
        Ok(Self {
            ledger: LedgerWriter::new()?,
            batch: shared_buffer(SEGMENT_BYTES)?,
            pending: Vec::with_capacity(BATCH_RECORDS),
            segment: newest.map_or(0, |(segment, _)| segment),
            start: SEGMENT_BYTES,
            length: 0,
            room: 0,
            discarded: vec![0; generations.len()],
        })
    }

    pub fn release(&mut self) {
        if let Ok(mut batch) = self.batch.try_lock() {
            batch.release();
        }
    }

    /// Calls [`LedgerWriter::follow_clock`]. An error is ignored, because the next batch stores the date too.
    pub fn follow_clock(&mut self, io: WriteContext) {
        if !io.flash.is_stalled() {
            let _ = self.ledger.follow_clock(io);
        }
    }

    /// Starts a batch in the open segment, or in the next free segment if none is open.
    pub fn begin(&mut self, io: WriteContext) -> Result<(), FlashStop> {
        let (flash, allowance) = (io.flash, io.allowance()?);
        if self.is_closed() {
            self.segment = self.free_segments(flash).next().ok_or(FlashStop::Full)?;
            flash.region.generations()[self.segment as usize]
                .publish(flash.region.add(Word::Generation, 1));
            self.start = 0;
        }
        self.room = allowance.min((SEGMENT_BYTES - self.start) as u64) as usize / BLOCK * BLOCK;
        Ok(())
    }

    /// True if the batch has room for one more record of the largest size.
    pub fn has_room(&self) -> bool {
        self.length + MAX_RECORD <= self.room && self.pending.len() < BATCH_RECORDS
    }

    /// Encrypts a watched page's object, and adds it to the batch. The batch must have room.
    pub fn push(&mut self, flash: &Flash, watch: Watch, object: &[u8]) {
        let bytes = (object.len() + TAG_BYTES).next_multiple_of(FlashRecord::UNIT);
        let offset =
            u64::from(self.segment) * SEGMENT_BYTES as u64 + (self.start + self.length) as u64;
        let record = FlashRecord {
            position: offset / FlashRecord::UNIT as u64,
            units: (bytes / FlashRecord::UNIT) as u16,
            dictionary: Object(object).dictionary(),
        };
        let mut batch = self.batch.lock().unpoisoned();
        let sealed = &mut batch[self.length..][..bytes];
        flash.seal(object, watch.page(), record, sealed);
        self.length += bytes;
        self.pending.push((watch, record));
    }

    /// Writes the batch. Then points the slots of the pages that have not changed to their new records.
    /// Returns the bytes written.
    pub fn commit(&mut self, io: WriteContext) -> Result<u64, FlashStop> {
        let WriteContext { core, flash, .. } = io;
        let length = std::mem::take(&mut self.length);
        let padded = length.next_multiple_of(BLOCK);
        if padded == 0 {
            return Ok(0);
        }
        self.batch.lock().unpoisoned()[length..padded].fill(0);
        let offset = offset_of(self.segment) + self.start as u64;
        let written = self.ledger.charge(io, padded as u64).and_then(|()| {
            flash.record_if_error(io.transfer(
                FlashOperation::Write(self.batch.clone()),
                offset,
                padded,
            ))
        });
        if written.is_err() {
            // Close the segment. A retry at this offset would reuse the batch's nonces, and the segment may
            // have bad blocks.
            self.start = SEGMENT_BYTES;
            self.pending.clear();
            return Err(FlashStop::Failing);
        }
        flash.last_error.store(0, Relaxed);
        self.start += padded;
        for (watch, record) in self.pending.drain(..) {
            let mut leaf = core.table.lock(watch.page());
            core.publish_copy(&mut leaf, watch, Place::Flash(record));
        }
        Ok(padded as u64)
    }

    /// Sends a discard for one segment that has become empty. Returns false if there is no such segment, or
    /// if the backing store is hung.
    pub fn discard_one(&mut self, io: WriteContext) -> bool {
        let flash = io.flash;
        let generation = |segment: u32| flash.region.generations()[segment as usize].get() as u32;
        let emptied = self
            .free_segments(flash)
            .find(|&segment| self.discarded[segment as usize] != generation(segment));
        let Some(segment) = emptied.filter(|_| !flash.is_stalled()) else {
            return false;
        };
        self.discarded[segment as usize] = generation(segment);
        // A discard is only a hint, and some devices and file systems do not support it.
        let _ = io.transfer(FlashOperation::Discard, offset_of(segment), SEGMENT_BYTES);
        true
    }

    /// True if the next batch needs a new segment.
    pub fn is_closed(&self) -> bool {
        self.start + SMALLEST_BATCH > SEGMENT_BYTES
    }

    /// Every segment except the open one, as (number, live bytes), in the order in which the log will reach
    /// them.
    pub fn closed_segments<'a>(
        &self,
        flash: &'a Flash,
    ) -> impl Iterator<Item = (u32, u64)> + use<'a> {
        let after = self.segment + 1..flash.region.geometry.segments;
        let before = 0..self.segment + u32::from(self.is_closed());
        after
            .chain(before)
            .map(|segment| (segment, flash.live[segment as usize].load(SeqCst)))
    }

    pub fn free_segments<'a>(&self, flash: &'a Flash) -> impl Iterator<Item = u32> + use<'a> {
        self.closed_segments(flash)
            .filter(|&(_, live)| live == 0)
            .map(|(segment, _)| segment)
    }
}
