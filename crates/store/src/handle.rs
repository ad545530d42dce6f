//! Serves reads, writes and discards at byte offsets, by splitting each request into pages.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use denseram_codec::zstd::CompressorInput;
use denseram_codec::{
    self as codec, CLUSTER, DenseEncoder, EncodeMethod, PAGE, Page, PageEncoder, SharedCompressor,
};
use denseram_linux::Unpoisoned;

use super::algorithm::Algorithm;
use super::core::{Core, QUIESCE_LOCKS};
use super::counters::CounterId;
use super::error::Error;
use super::frames::Purpose;
use super::reader::{Access, PageReader, PageSnapshot};
use super::slot::{Place, Slot, Tier};
use super::table::Leaf;

/// A byte range of the store that is either all data or all hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Its length in bytes.
    pub length: u64,
    /// False for a hole: a range that was never written or was discarded, and so reads as zeros.
    pub has_data: bool,
}

/// One thread's access to a [`Store`](super::Store). A handle owns all the scratch memory that it needs, so
/// no request allocates.
///
/// A request may have any offset and length inside the store. It is atomic for each 4 KiB page that it
/// touches, but not as a whole. It is complete when it returns, so there is nothing to flush.
pub struct Handle {
    core: Arc<Core>,
    reader: PageReader,
    encoder: PageEncoder,
    dense_encoder: DenseEncoder,
    /// The index of the quiesce lock that this handle takes.
    quiesce_lock: usize,
}

/// The part of a request that falls in one page.
struct PageSpan {
    page: u32,
    within: Range<usize>,
    /// The position of this part in the request's buffer.
    bytes: Range<usize>,
}

fn spans(offset: u64, length: usize) -> impl Iterator<Item = PageSpan> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let position = offset + done as u64;
        let start = (position % PAGE as u64) as usize;
        let count = (PAGE - start).min(length - done);
        done += count;
        (count > 0).then(|| PageSpan {
            page: (position / PAGE as u64) as u32,
            within: start..start + count,
            bytes: done - count..done,
        })
    })
}

impl Handle {
    pub(super) fn new(core: Arc<Core>, with_flash: bool) -> io::Result<Self> {
        static HANDLES: AtomicUsize = AtomicUsize::new(0);
        let is_locked = core.frames.has_reserve();
        let compressor = core
            .compressor
            .clone()
            .map_or_else(SharedCompressor::new, Ok)?;
        Ok(Self {
            quiesce_lock: HANDLES.fetch_add(1, Relaxed) % QUIESCE_LOCKS,
            reader: PageReader::new(PageReader::clusters_for(is_locked), with_flash)?,
            encoder: PageEncoder::new(compressor),
            dense_encoder: DenseEncoder::new(CompressorInput::QuickPage)?,
            core,
        })
    }

    /// Reads from `offset` until `buffer` is full. Bytes that were never written read as zeros.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.admit(offset, buffer.len() as u64)?;
        let access = if buffer.len() >= CLUSTER * PAGE {
            Access::Sequential
        } else {
            Access::Random
        };
        for PageSpan {
            page,
            within,
            bytes,
        } in spans(offset, buffer.len())
        {
            let out = &mut buffer[bytes];
            if let Ok(whole) = out.try_into() {
                self.read_page(page, access, whole)?;
            } else {
                let mut whole = [0; PAGE];
                self.read_page(page, access, &mut whole)?;
                out.copy_from_slice(&whole[within]);
            }
        }
        self.core
            .counters
            .add(CounterId::BytesRead, buffer.len() as i64);
        Ok(())
    }

    /// Stores `data` at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        self.admit(offset, data.len() as u64)?;
        for PageSpan {
            page,
            within,
            bytes,
        } in spans(offset, data.len())
        {
            let data = &data[bytes];
            match data.try_into() {
                Ok(whole) => {
                    _ = self.write_page(page, whole, Purpose::Write, true, |_| Some(Slot::EMPTY))?
                }
                Err(_) => self.patch(page, Purpose::Write, |whole| {
                    whole[within.clone()].copy_from_slice(data)
                })?,
            }
        }
        Ok(())
    }

    /// Makes the range read as zeros, and frees the pages that lie wholly inside it.
    ///
    /// This works even at the memory limit. Only a page that is partly inside the range needs memory, because
    /// that page is stored again. Such pages may use an extra 512 KiB that writes may not use. Once that is
    /// used up, the discard fails with [`Error::NoSpace`].
    pub fn discard(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        self.admit(offset, length)?;
        let page_bytes = PAGE as u64;
        let end = match offset + length {
            end if end == self.core.region.geometry.size && length > 0 => {
                end.next_multiple_of(page_bytes)
            }
            end => end,
        };
        let first_whole = offset.next_multiple_of(page_bytes).min(end);
        let end_of_whole = (end - end % page_bytes).max(first_whole);
        let whole = (first_whole / page_bytes) as u32..(end_of_whole / page_bytes) as u32;
        self.clear(whole.clone());
        self.core
            .dead
            .iter()
            .for_each(|dead| dead.note_discard(whole.clone()));
        for edge in [offset..first_whole, end_of_whole..end] {
            for PageSpan { page, within, .. } in spans(edge.start, (edge.end - edge.start) as usize)
            {
                if self.core.table.lock(page).get(page) != Slot::EMPTY {
                    self.patch(page, Purpose::Discard, |whole| {
                        whole[within.clone()].fill(0)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Describes the run of data or the hole that starts at `offset`. The result is at most `length` bytes
    /// long.
    pub fn extent(&mut self, offset: u64, length: u64) -> Result<Extent, Error> {
        self.check(offset, length)?;
        let table = &self.core.table;
        let mut page = (offset / PAGE as u64) as u32;
        let end = (offset + length).div_ceil(PAGE as u64) as u32;
        let has_data = page < end && table.lock(page).get(page) != Slot::EMPTY;
        while page < end {
            let (leaf, leaf_end) = (table.lock(page), table.leaf_end(page).min(end));
            if leaf.is_present() || has_data {
                let mut rest = page..leaf_end;
                if let Some(other) = rest.find(|&page| (leaf.get(page) != Slot::EMPTY) != has_data)
                {
                    // Always report at least the first page, even if another thread changed it after
                    // `has_data` was read.
                    page = other.max((offset / PAGE as u64) as u32 + 1);
                    break;
                }
            }
            page = leaf_end;
        }
        let run = (u64::from(page) * PAGE as u64).saturating_sub(offset);
        Ok(Extent {
            length: run.min(length),
            has_data,
        })
    }

    /// Returns the scratch memory to the kernel. The next request faults it in again.
    #[doc(hidden)]
    pub fn release_buffers(&mut self) {
        self.reader.release();
        self.encoder.release();
        self.dense_encoder.release();
    }

    fn check(&self, offset: u64, length: u64) -> Result<(), Error> {
        match offset.checked_add(length) {
            Some(end) if end <= self.core.region.geometry.size => Ok(()),
            _ => Err(Error::OutOfRange),
        }
    }

    fn admit(&self, offset: u64, length: u64) -> Result<(), Error> {
        self.core.signals.note_activity();
        self.check(offset, length)
    }

    fn clear(&self, pages: Range<u32>) {
        let table = &self.core.table;
        let mut page = pages.start;
        while page < pages.end {
            let _unpaused = self.core.request_quiesce[self.quiesce_lock]
                .0
                .read()
                .unpoisoned();
            let (mut leaf, end) = (table.lock(page), table.leaf_end(page).min(pages.end));
            if leaf.is_present() {
                (page..end).for_each(|page| self.core.clear(&mut leaf, page));
            }
            page = end;
        }
    }

    fn read_page(&mut self, page: u32, access: Access, out: &mut Page) -> Result<(), Error> {
        let PageSnapshot {
            resolved_page,
            slot,
            resolved_version,
            ..
        } = self.reader.read(&self.core, page, access, out)?;
        let slow = match slot.place() {
            Place::Ram(member) => {
                !matches!(member.tier, Tier::Hot | Tier::Raw)
                    && access == Access::Random
                    && !self.core.frames.room().is_low()
            }
            Place::Flash(_) => self.core.frames.room().allows_promotion_from_flash(),
            _ => false,
        };
        if slow && slot.heat() == Slot::MAX_HEAT {
            // Promote this often-read page to the hot tier. A failure is ignored, because the read has
            // succeeded.
            let unchanged = |leaf: &Leaf| {
                (leaf.version(resolved_page) == resolved_version).then(|| leaf.get(resolved_page))
            };
            let _ = self.write_page(resolved_page, out, Purpose::Write, false, unchanged);
        }
        Ok(())
    }

    /// Changes part of a page by read, modify and write. Starts over if another thread changes the page
    /// meanwhile.
    fn patch(
        &mut self,
        page: u32,
        purpose: Purpose,
        edit: impl Fn(&mut Page),
    ) -> Result<(), Error> {
        let mut whole = [0; PAGE];
        loop {
            let version = self
                .reader
                .read(&self.core, page, Access::None, &mut whole)?
                .version;
            edit(&mut whole);
            let unchanged = |leaf: &Leaf| (leaf.version(page) == version).then_some(Slot::EMPTY);
            if self.write_page(page, &whole, purpose, true, unchanged)? {
                return Ok(());
            }
        }
    }

    /// Compresses and stores a whole page.
    ///
    /// `precondition` runs under the leaf's lock. If it returns `None`, the write is cancelled and the result
    /// is `Ok(false)`. Otherwise it returns the slot whose age and heat the page keeps, which is
    /// [`Slot::EMPTY`] for new contents.
    fn write_page(
        &mut self,
        page: u32,
        data: &Page,
        purpose: Purpose,
        may_be_dense: bool,
        precondition: impl FnOnce(&Leaf) -> Option<Slot>,
    ) -> Result<bool, Error> {
        let core = &*self.core;
        let _unpaused = core.request_quiesce[self.quiesce_lock]
            .0
            .read()
            .unpoisoned();
        let method = match core.algorithm() {
            Algorithm::Lz4 => EncodeMethod::Lz4,
            Algorithm::Zstd(level) => EncodeMethod::Zstd(level),
            Algorithm::Auto => EncodeMethod::Fastest,
        };
        let is_dense = may_be_dense
            && method == EncodeMethod::Fastest
            && core.frames.room().wants_dense_writes();
        // This guard lives until the slot is published.
        let dictionary = is_dense.then(|| core.dictionaries.for_write()).flatten();
        let no_space = |error| {
            if core.frames.room().is_full() {
                core.signals.note_failed_write();
            }
            error
        };
        let place = match codec::pattern(data) {
            Some(pattern) => Place::Filled(pattern),
            None => {
                let (object, tier) = match &dictionary {
                    Some(dictionary) => (
                        self.dense_encoder.encode_page(data, dictionary.get()),
                        Tier::Warm,
                    ),
                    None => (self.encoder.encode(data, method), Tier::Hot),
                };
                let member = core.store(object, tier, purpose).map_err(no_space)?;
                if member.tier != Tier::Raw {
                    core.counters.add(CounterId::Compressed, 1);
                    core.counters
                        .add(CounterId::CompressedTo, object.0.len() as i64);
                }
                Place::Ram(member)
            }
        };
        let mut leaf = core.table.lock(page);
        let allowed = precondition(&leaf).map(|kept| leaf.ensure(purpose).map(|()| kept));
        if let Some(Ok(kept)) = allowed {
            if let (Some(dead), Slot::EMPTY) = (&core.dead, kept) {
                dead.note_write(page);
            }
            core.change(&mut leaf, page, kept.moved_to(place));
        } else if let Place::Ram(member) = place {
            core.free(member);
        }
        Ok(allowed.transpose().map_err(no_space)?.is_some())
    }
}
