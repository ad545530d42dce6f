//! Models zram's memory use: compresses each system page with its codecs, and packs the results like
//! zsmalloc.

use std::collections::BTreeMap;
use std::io;

use denseram_codec::zstd::{Compressor, CompressorInput, Effort, Parameters};
use denseram_size::KIB;
use rustix::param::page_size;

/// The zstd level that the kernel uses by default.
const ZSTD_LEVEL: u8 = 3;
/// The bytes that the kernel's zstd frames have and ours omit: a magic number and a length.
const ZSTD_HEADER_BYTES: usize = 5;
/// The size of an entry in zram's table, in bytes. It is 24 in kernels that track access times.
const SLOT_BYTES: u64 = 16;
/// zsmalloc's layout: a handle of 8 bytes in each object, 256 size classes from 32 bytes up, and chains of up
/// to 8 pages.
const HANDLE_BYTES: usize = 8;
const SMALLEST_CLASS: usize = 32;
const CLASS_STEPS: usize = 256;
const LONGEST_CHAIN: usize = 8;

#[derive(Clone, Copy)]
pub enum ZramCodec {
    Lz4,
    Zstd,
}

impl ZramCodec {
    pub const BOTH: [Self; 2] = [Self::Lz4, Self::Zstd];

    /// The bytes that an empty device of capacity `size` takes: its table, and a compression stream for each
    /// CPU.
    pub fn fixed_bytes(self, size: u64, processors: u64) -> u64 {
        let stream = match self {
            Self::Lz4 => 32 * KIB,
            Self::Zstd => 192 * KIB,
        };
        size / page_size() as u64 * SLOT_BYTES + processors * stream
    }
}

/// A zsmalloc size class, which holds `objects` objects in a chain of `pages` pages. Sizes that give the same
/// two numbers share a class.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ZsmallocClass {
    pages: usize,
    objects: usize,
}

impl ZsmallocClass {
    fn of(length: usize, page: usize) -> Self {
        let above_smallest = (length + HANDLE_BYTES).saturating_sub(SMALLEST_CLASS);
        let size = (SMALLEST_CLASS + above_smallest.next_multiple_of(page / CLASS_STEPS)).min(page);
        let pages = (1..=LONGEST_CHAIN).min_by_key(|pages| pages * page % size);
        let pages = pages.unwrap_or(1);
        Self {
            pages,
            objects: pages * page / size,
        }
    }
}

/// One simulated zram device for each codec. Only the number of objects in each size class is kept.
pub struct Devices {
    objects: [BTreeMap<ZsmallocClass, u64>; 2],
    zstd: Compressor,
    out: Vec<u8>,
}

impl Devices {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            objects: Default::default(),
            // Use the largest zstd context, since a system page may be 64 KiB.
            zstd: Compressor::new(CompressorInput::Cluster(Effort::Densest))?,
            out: vec![0; 2 * page_size()],
        })
    }

    /// Adds a system page to both devices. Returns the bytes that the page takes on the zstd device.
    pub fn add(&mut self, page: &[u8]) -> usize {
        // zram stores a page that repeats one word in its table entry, at no extra cost.
        if page[..page.len() - size_of::<usize>()] == page[size_of::<usize>()..] {
            return 0;
        }
        let lz4 = lz4_flex::block::compress_into(page, &mut self.out).ok();
        let zstd = (self.zstd).compress(page, &mut self.out, Parameters::Level(ZSTD_LEVEL));
        let lengths = [lz4, zstd.map(|length| length + ZSTD_HEADER_BYTES)];
        let classes =
            lengths.map(|length| ZsmallocClass::of(length.unwrap_or(page.len()), page_size()));
        for (objects, class) in self.objects.iter_mut().zip(classes) {
            *objects.entry(class).or_default() += 1;
        }
        let ZsmallocClass { pages, objects } = classes[ZramCodec::Zstd as usize];
        pages * page_size() / objects
    }

    /// The `mem_used_total` of each device, if it held `scale` times the pages that were added.
    pub fn pool_bytes(&self, scale: f64) -> [u64; 2] {
        self.objects.each_ref().map(|objects| {
            let chains =
                |class: &ZsmallocClass, count| (count as f64 * scale / class.objects as f64).ceil();
            let pages = objects
                .iter()
                .map(|(class, &count)| chains(class, count) as u64 * class.pages as u64);
            pages.sum::<u64>() * page_size() as u64
        })
    }
}
