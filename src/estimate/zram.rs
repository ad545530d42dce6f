//! What zram would take: its codecs on each system page, and zsmalloc's packing of the results.

use std::collections::BTreeMap;
use std::io;

use rustix::param::page_size;

use crate::codec::zstd::{Compressor, Effort, Input, Parameters};
use crate::size::KIB;

/// The kernel's level, and what its frames have more than ours: a magic number and a length.
const ZSTD_LEVEL: u8 = 3;
const ZSTD_HEADER_BYTES: usize = 5;
/// An entry of zram's table. Kernels that note access times have 24.
const SLOT_BYTES: u64 = 16;
/// zsmalloc keeps a handle with each object, has 256 steps of size, and chains up to 8 pages.
const HANDLE_BYTES: usize = 8;
const SMALLEST_CLASS: usize = 32;
const CLASS_STEPS: usize = 256;
const LONGEST_CHAIN: usize = 8;

#[derive(Clone, Copy)]
pub enum Codec {
    Lz4,
    Zstd,
}

impl Codec {
    pub const BOTH: [Self; 2] = [Self::Lz4, Self::Zstd];

    /// The table for a capacity, and a compression stream for each processor.
    pub fn fixed_bytes(self, size: u64, processors: u64) -> u64 {
        let stream = match self {
            Self::Lz4 => 32 * KIB,
            Self::Zstd => 192 * KIB,
        };
        size / page_size() as u64 * SLOT_BYTES + processors * stream
    }
}

/// A size class: so many objects in a chain of so many pages. Sizes that pack alike share one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    pages: usize,
    objects: usize,
}

impl Class {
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

/// A device for each codec, of which only the counts of objects are kept.
pub struct Devices {
    objects: [BTreeMap<Class, u64>; 2],
    zstd: Compressor,
    out: Vec<u8>,
}

impl Devices {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            objects: Default::default(),
            // The largest context there is, since a system page may have 64 KiB.
            zstd: Compressor::new(Input::Cluster(Effort::Densest))?,
            out: vec![0; 2 * page_size()],
        })
    }

    /// Adds a system page. Returns the bytes that it takes with zstd.
    pub fn add(&mut self, page: &[u8]) -> usize {
        // One that repeats a word lives in its slot.
        if page[..page.len() - size_of::<usize>()] == page[size_of::<usize>()..] {
            return 0;
        }
        let lz4 = lz4_flex::block::compress_into(page, &mut self.out).ok();
        let zstd = (self.zstd).compress(page, &mut self.out, Parameters::Level(ZSTD_LEVEL));
        let lengths = [lz4, zstd.map(|length| length + ZSTD_HEADER_BYTES)];
        let classes = lengths.map(|length| Class::of(length.unwrap_or(page.len()), page_size()));
        for (objects, class) in self.objects.iter_mut().zip(classes) {
            *objects.entry(class).or_default() += 1;
        }
        let Class { pages, objects } = classes[Codec::Zstd as usize];
        pages * page_size() / objects
    }

    /// Each one's `mem_used_total`, if it held `scale` times what was added.
    pub fn pool_bytes(&self, scale: f64) -> [u64; 2] {
        self.objects.each_ref().map(|objects| {
            let chains =
                |class: &Class, count| (count as f64 * scale / class.objects as f64).ceil();
            let pages = objects
                .iter()
                .map(|(class, &count)| chains(class, count) as u64 * class.pages as u64);
            pages.sum::<u64>() * page_size() as u64
        })
    }
}
