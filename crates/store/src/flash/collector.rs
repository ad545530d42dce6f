//! Garbage collection for flash. It frees the emptiest segment, the *victim*, by copying its live records to
//! the end of the log.
//!
//! Collection can always finish, for two reasons. First, new records are never written while fewer than
//! [`RESERVED_SEGMENTS`] segments are free. So a collection that the write budget interrupts still has room
//! when it resumes. Second, if crashes or failed writes use up even those segments, the victim's records move
//! to RAM instead. That needs no segment, and fits in the memory margin kept for maintenance.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use denseram_codec::Object;
use denseram_linux::Unpoisoned;

use super::backing::Flash;
use super::io::{FlashOperation, SharedBuffer, shared_buffer};
use super::layout::{
    MAX_RECORD, MAX_VICTIM_LIVE_BYTES, RESERVED_SEGMENTS, SEGMENT_BYTES, offset_of, segment_of,
};
use super::log::{BATCH_RECORDS, Log};
use super::write_context::{FlashStop, WriteContext};
use crate::frames::Purpose;
use crate::region::Word;
use crate::shared_atomic::SharedAtomic;
use crate::slot::{FlashRecord, Place, Slot, Tier};
use crate::table::WINDOW;

/// The most windows of the slot table that one step searches. The search is needed because a record does not
/// point back to its slot.
const WINDOWS_PER_STEP: usize = 1024;

/// The segment being emptied.
struct Victim {
    segment: u32,
    /// Detects that the segment became empty by other means, and was then reused.
    generation: u64,
    /// The page at which the search for the victim's pages resumes.
    next: u32,
}

pub struct Collector {
    victim: Option<Victim>,
    /// The victim's pages that have been found but not yet moved. `found_bytes` is the size of their records.
    found: Vec<u32>,
    found_bytes: u64,
    contents: SharedBuffer,
    /// For each segment, the number of times in a row that reading it has failed.
    read_failures: Vec<u8>,
}

impl Collector {
    pub fn new(flash: &Flash) -> io::Result<Self> {
        Ok(Self {
            victim: None,
            found: Vec::with_capacity(BATCH_RECORDS + WINDOW as usize),
            found_bytes: 0,
            contents: shared_buffer(SEGMENT_BYTES)?,
            read_failures: vec![0; flash.region.geometry.segments as usize],
        })
    }

    pub fn release(&mut self) {
        if let Ok(mut contents) = self.contents.try_lock() {
            contents.release();
        }
    }

    /// True if so few segments are free that new records must wait for garbage collection.
    pub fn is_needed(log: &Log, flash: &Flash) -> bool {
        let wanted = RESERVED_SEGMENTS + usize::from(log.is_closed());
        log.free_segments(flash).take(wanted).count() < wanted
    }

    /// Searches the next part of the slot table, and moves the records found once there are enough for a
    /// batch.
    pub fn step(&mut self, log: &mut Log, io: WriteContext) -> Result<(), FlashStop> {
        let flash = io.flash;
        io.allowance()?;
        let resumed = self.victim.take().filter(|victim| victim.is_live(flash));
        let mut victim = match resumed {
            Some(victim) => victim,
            None => self.choose(log, flash)?,
        };
        let at_end = self.search(&mut victim, io);
        let has_all = self.found_bytes >= victim.live_bytes(flash);
        if at_end || has_all || self.found.len() >= BATCH_RECORDS {
            self.relocate(&victim, log, io)?;
            self.forget_found();
        }
        self.victim = (!at_end).then_some(victim);
        Ok(())
    }

    fn choose(&mut self, log: &Log, flash: &Flash) -> Result<Victim, FlashStop> {
        self.forget_found();
        let (segment, _) = log
            .closed_segments(flash)
            .filter(|(_, live)| (1..=MAX_VICTIM_LIVE_BYTES).contains(live))
            .min_by_key(|&(segment, live)| (self.read_failures[segment as usize], live))
            .ok_or(FlashStop::Full)?;
        Ok(Victim {
            segment,
            generation: flash.region.generations()[segment as usize].get(),
            next: 0,
        })
    }

    fn forget_found(&mut self) {
        self.found.clear();
        self.found_bytes = 0;
    }

    /// Adds the victim's pages in the next part of the slot table to `found`. Returns true at the end of the
    /// table.
    fn search(&mut self, victim: &mut Victim, io: WriteContext) -> bool {
        let table = &io.core.table;
        for _ in 0..WINDOWS_PER_STEP {
            if self.found.len() >= BATCH_RECORDS {
                break;
            }
            let Some(window) = table.next_window(victim.next) else {
                return true;
            };
            victim.next = window + WINDOW;
            for (page, slot) in table.lock(window).window(window) {
                if let Some(record) = victim.record_in(slot) {
                    self.found.push(page);
                    self.found_bytes += record.bytes() as u64;
                }
            }
        }
        false
    }

    /// Moves the pages in `found` that are still in the victim, to the end of the log or else to RAM.
    fn relocate(
        &mut self,
        victim: &Victim,
        log: &mut Log,
        io: WriteContext,
    ) -> Result<(), FlashStop> {
        let WriteContext { core, flash, .. } = io;
        let read = FlashOperation::Read(self.contents.clone());
        let read =
            flash.record_if_error(io.transfer(read, offset_of(victim.segment), SEGMENT_BYTES));
        // After a read error the pages stay where they are, because the error may be temporary. `choose` then
        // prefers other segments.
        let read_failures = &mut self.read_failures[victim.segment as usize];
        *read_failures = read
            .as_ref()
            .map_or(read_failures.saturating_add(1), |()| 0);
        read.or(Err(FlashStop::Failing))?;

        let commit = |log: &mut Log| {
            let written = log.commit(io)?;
            core.region.add(Word::FlashCollected, written);
            Ok(())
        };
        let begin = |log: &mut Log| match log.begin(io) {
            Err(FlashStop::Full) => Ok(false),
            begun => begun.map(|()| true),
        };
        let contents = self.contents.lock().unpoisoned();
        let mut has_segment = begin(log)?;
        for &page in &self.found {
            if has_segment && !log.has_room() {
                commit(log)?;
                has_segment = begin(log)?;
            }
            // Stop once the victim is empty, because the log may already have reused the segment.
            if !victim.is_live(flash) {
                break;
            }
            let mut leaf = core.table.lock(page);
            let slot = leaf.get(page);
            let Some(record) = victim.record_in(slot) else {
                continue;
            };
            let sealed = &contents[record.offset() as usize % SEGMENT_BYTES..][..record.bytes()];
            let mut object = [0; MAX_RECORD];
            let opened = flash.unseal(sealed, page, record, victim.generation, &mut object);
            match opened
                .ok()
                .and_then(|length| Object(&object[..length]).trimmed())
            {
                None => {
                    core.region.add(Word::Damaged, 1);
                    core.replace(&mut leaf, page, slot.moved_to(Place::Lost));
                }
                Some(object) if has_segment => {
                    let watch = leaf.watch(page);
                    drop(leaf);
                    log.push(flash, watch, object);
                }
                Some(object) => {
                    let member = core.store(Object(object), Tier::Hot, Purpose::Maintenance);
                    let member = member.or(Err(FlashStop::Full))?;
                    core.replace(&mut leaf, page, slot.moved_to(Place::Ram(member)));
                }
            }
        }
        commit(log)
    }
}

impl Victim {
    fn live_bytes(&self, flash: &Flash) -> u64 {
        flash.live[self.segment as usize].load(SeqCst)
    }

    fn is_live(&self, flash: &Flash) -> bool {
        let generation = flash.region.generations()[self.segment as usize].get();
        generation == self.generation && self.live_bytes(flash) > 0
    }

    fn record_in(&self, slot: Slot) -> Option<FlashRecord> {
        match slot.place() {
            Place::Flash(record) if segment_of(record) == self.segment => Some(record),
            _ => None,
        }
    }
}
