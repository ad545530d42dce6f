//! Decides when writes compress densely, and prepares the dictionary for them.
//!
//! A dense write takes five times the instructions of a fast one. That pays off for pages that stay. A store
//! whose pages only come and go is better served by fast writes, until room gets pressing.

use std::sync::atomic::Ordering::SeqCst;

use denseram_codec::PAGE;

use crate::algorithm::Algorithm;
use crate::core::Core;
use crate::counters::CounterId;

/// The number of written pages over which growth is measured.
const SPAN_PAGES: u64 = 1024;

#[derive(Default)]
pub struct DenseWrites {
    span_start: PageCounts,
}

#[derive(Clone, Copy, Default)]
struct PageCounts {
    /// The compressible pages that have been written, and those that the store holds.
    written: u64,
    held: u64,
    read: u64,
}

impl DenseWrites {
    pub fn update(&mut self, core: &Core) {
        let written = core.counters.get(CounterId::Compressed);
        if written >= self.span_start.written + SPAN_PAGES {
            let end = PageCounts {
                written,
                held: core.counters.compressed_pages(),
                read: core.counters.get(CounterId::BytesRead) / PAGE as u64,
            };
            let start = std::mem::replace(&mut self.span_start, end);
            let (written, read) = (end.written - start.written, end.read - start.read);
            let is_filling = 2 * end.held.saturating_sub(start.held) > written;
            let are_growing = is_filling && 2 * read < written;
            core.signals.is_filling.store(is_filling, SeqCst);
            core.signals.programs_are_growing.store(are_growing, SeqCst);
        }
        // Without a dictionary, writes stay fast for as long as they can. A hot page will soon be
        // recompressed with the first dictionary, but a warm one will not.
        let pays_off = core.signals.is_filling.load(SeqCst) && core.dictionaries.current().id != 0;
        let room = core.frames.room();
        let is_wanted = room.is_pressing() || (pays_off && room.expects_dense_writes());
        core.dictionaries
            .prepare_for_writes(is_wanted && core.algorithm() == Algorithm::Auto);
    }
}

/// True if a store with a reserve must recompress any hot pages now, however busy the CPUs are. Programs are
/// then running out of RAM, and the pages that were written before the shortage hold much of it.
///
/// While programs grow, the work starts as soon as writes are dense. Left for later, it would come on top of
/// thrashing. The store recompresses only enough to get back to that watermark, so a program that soon stops
/// growing pays little.
pub fn hot_pages_are_due(core: &Core) -> bool {
    let room = core.frames.room();
    room.has_reserve()
        && (room.is_pressing()
            || (room.wants_dense_writes() && core.signals.programs_are_growing.load(SeqCst)))
        && core.dictionaries.current().id != 0
}
