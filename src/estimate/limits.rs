//! Bounds the time and memory that an estimate may take.

use std::time::Duration;

use denseram_size::MIB;
use denseram_store::PAGE;

/// Limits that keep an estimate's time and memory independent of the size of the data.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most pages to write to the real store.
    pub stored_pages: u64,
    /// The time after which no more pages go to the real store. Recompressing them takes about 15 times as
    /// long as their first compression, so a slow machine must make do with fewer.
    pub storing: Duration,
    /// The most pages to compress with zram's codecs.
    pub compressed_pages: u64,
    /// The most memory for the list of runs to read, in bytes.
    pub list_bytes: usize,
    /// The time allowed for listing the pages.
    pub listing: Duration,
    /// The time allowed for reading the sample.
    pub reading: Duration,
    /// The time from the start of the estimate after which recompression stops.
    pub total_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            stored_pages: 40 * MIB / PAGE as u64,
            compressed_pages: 256 * MIB / PAGE as u64,
            storing: Duration::from_millis(600),
            list_bytes: 12 << 20,
            listing: Duration::from_secs(6),
            reading: Duration::from_secs(6),
            total_time: Duration::from_secs(17),
        }
    }
}
