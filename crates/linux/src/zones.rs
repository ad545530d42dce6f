//! Reads the kernel's memory zones from `/proc/zoneinfo`. Each zone has its own watermarks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

/// The size of the line buffer, which is longer than any line of `/proc/zoneinfo`.
const LINE_BYTES: usize = 256;

/// The figures of one zone, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Zone {
    pub managed: u64,
    pub free: u64,
    /// The min watermark.
    pub min: u64,
    /// What a low zone reserves for devices on top of the min watermark, and never gives to programs.
    pub protection: u64,
    /// The sum, over all CPUs, of what a CPU moves to its own list of free pages in one batch.
    pub batches: u64,
}

/// The bytes that a block driver needs real-time threads to be able to allocate below the min watermark.
#[derive(Clone, Copy, Default)]
pub struct RealTimeMargin {
    pub fixed: u64,
    /// The need of all CPUs together. More is used if the per-CPU lists of free pages require it.
    pub for_processors: u64,
}

/// A reader of `/proc/zoneinfo`. The file stays open, so that only the first reading allocates.
pub struct Zones<R = File> {
    /// `None` in a sandbox that lacks the file. No zones are reported then.
    text: Option<BufReader<R>>,
    line: String,
    zones: Vec<Zone>,
}

impl Zones {
    pub fn open() -> Self {
        Self::new(File::open("/proc/zoneinfo").ok())
    }
}

impl<R: io::Read + Seek> Zones<R> {
    fn new(text: Option<R>) -> Self {
        let mut info = Self {
            text: text.map(BufReader::new),
            line: String::with_capacity(LINE_BYTES),
            zones: Vec::new(),
        };
        info.read_at_most(usize::MAX);
        info
    }

    /// Reads the zones again. To avoid allocating, it may leave out zones that were added since the file
    /// was opened.
    pub fn read(&mut self) -> &[Zone] {
        self.read_at_most(self.zones.capacity());
        &self.zones
    }

    fn read_at_most(&mut self, most: usize) {
        self.zones.clear();
        let Some(text) = &mut self.text else { return };
        let _ = text.rewind();
        loop {
            self.line.clear();
            let has_line = text.read_line(&mut self.line).is_ok_and(|n| n > 0);
            let begins_zone = self.line.starts_with("Node");
            if !has_line || (begins_zone && self.zones.len() == most) {
                return;
            }
            if begins_zone {
                self.zones.push(Zone::default());
            } else if let Some(zone) = self.zones.last_mut() {
                zone.parse_line(&self.line);
            }
        }
    }
}

impl Zone {
    /// The most bytes that this zone's per-CPU lists of free pages hold, when they are set to their
    /// shortest.
    pub fn lists(&self) -> u64 {
        4 * self.batches
    }

    fn parse_line(&mut self, line: &str) {
        let bytes = || {
            let numbers = line.split(|letter: char| !letter.is_ascii_digit());
            let pages = numbers.filter_map(|number| number.parse::<u64>().ok());
            pages.max().unwrap_or(0) * rustix::param::page_size() as u64
        };
        match line.split_ascii_whitespace().next() {
            Some("managed") => self.managed = bytes(),
            Some("pages") => self.free = bytes(),
            Some("min") => self.min = bytes(),
            Some("protection:") => self.protection = bytes(),
            Some("batch:") => self.batches += bytes(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "\
Node 0, zone      DMA
  per-node stats
      nr_inactive_anon 7
  pages free     3808
        boost    0
        min      36
        managed  3840
        protection: (0, 174, 180, 180)
      nr_free_pages 3808
  pagesets
    cpu: 0
              batch: 1
    cpu: 1
              batch: 1
Node 0, zone    DMA32
  pages free     900
        min      475
        managed  5000
        protection: (0, 0, 0, 0)
              batch: 15
";

    #[test]
    fn every_reading_has_every_zone() {
        let page = rustix::param::page_size() as u64;
        let mut info = Zones::new(Some(io::Cursor::new(TEXT)));
        for _ in 0..2 {
            let pages = |zone: &Zone| {
                [
                    zone.managed,
                    zone.free,
                    zone.min,
                    zone.protection,
                    zone.batches,
                ]
                .map(|bytes| bytes / page)
            };
            let zones: Vec<_> = info.read().iter().map(pages).collect();
            assert_eq!(zones, [[3840, 3808, 36, 180, 2], [5000, 900, 475, 0, 15]]);
        }
    }

    #[test]
    fn the_kernel_has_a_zone_with_free_pages_and_a_watermark() {
        assert!(
            Zones::open()
                .read()
                .iter()
                .any(|zone| zone.free > 0 && zone.min > 0)
        );
    }
}
