//! Keeps the list of pages to estimate, and chooses which of them to read and in what order.
//!
//! Pages are numbered as they are listed, so small files lie side by side as on a disk. They are grouped into
//! runs, and each run has a *rank*: its place in the reading order. In every aligned block of 2^n runs,
//! exactly one run, chosen by a hash, has a rank whose top n bits are zero. So the runs below any given rank
//! are a stratified random sample.

use std::path::PathBuf;
use std::rc::Rc;

use denseram_store::PAGE;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The pages in one run: four clusters, so that recompression sees the same neighbours as on a real device.
pub const RUN_PAGES: u64 = 32;
/// The bits in a rank. No input has 2^40 runs.
const RANK_BITS: u32 = 40;

#[derive(PartialEq)]
pub enum PageSource {
    File(PathBuf),
    Process(u32),
}

/// The part of a run that is contiguous in one file or process.
pub struct RunPiece {
    pub rank: u64,
    /// The number of the first page.
    pub number: u64,
    pub source: Rc<PageSource>,
    pub offset: u64,
    pub pages: u32,
}

impl RunPiece {
    /// The bytes of memory that this entry takes, counting its path as if no other entry shared it.
    fn bytes(&self) -> usize {
        let path = match &*self.source {
            PageSource::File(path) => path.as_os_str().len() + 64,
            PageSource::Process(_) => 0,
        };
        size_of::<Self>() + path
    }
}

pub struct Population {
    pages: u64,
    /// Only one run in 2^`level` is kept. The level rises whenever the list outgrows `most_bytes`.
    level: u32,
    pieces: Vec<RunPiece>,
    bytes: usize,
    most_bytes: usize,
}

impl Population {
    pub fn new(most_bytes: usize) -> Self {
        Self {
            pages: 0,
            level: 0,
            pieces: Vec::new(),
            bytes: 0,
            most_bytes,
        }
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Adds `pages` pages of `source`, starting at byte `offset`. The time taken depends on the number of
    /// runs that are kept, not on `pages`.
    pub fn add(&mut self, source: &Rc<PageSource>, offset: u64, pages: u64) {
        let (start, end) = (self.pages, self.pages + pages);
        self.pages = end;
        let mut next = start / RUN_PAGES;
        while next * RUN_PAGES < end {
            let block = next >> self.level;
            let run = chosen(block, self.level);
            let (first, last) = (start.max(run * RUN_PAGES), end.min((run + 1) * RUN_PAGES));
            // When `level` rises, blocks merge, and the merged block's chosen run may have been added
            // already.
            let is_new = run >= next;
            next = (block + 1) << self.level;
            if is_new && first < last {
                self.keep(RunPiece {
                    rank: rank(run),
                    number: first,
                    source: source.clone(),
                    offset: offset + (first - start) * PAGE as u64,
                    pages: (last - first) as u32,
                });
            }
        }
    }

    fn keep(&mut self, piece: RunPiece) {
        self.bytes += piece.bytes();
        self.pieces.push(piece);
        if self.bytes > self.most_bytes {
            self.level += 1;
            let end = 1 << (RANK_BITS - self.level);
            self.pieces.retain(|piece| piece.rank < end);
            self.bytes = self.pieces.iter().map(RunPiece::bytes).sum();
        }
    }

    /// The kept pieces, sorted by rank. The pieces of one run keep their order.
    pub fn into_pieces(mut self) -> Vec<RunPiece> {
        self.pieces.sort_by_key(|piece| piece.rank);
        self.pieces
    }
}

/// Which half (0 or 1) of a block of 2^(`level` + 1) runs is read first.
fn first_half(block: u64, level: u32) -> u64 {
    xxh3_64_with_seed(&block.to_le_bytes(), level.into()) & 1
}

fn rank(run: u64) -> u64 {
    (0..RANK_BITS).fold(0, |rank, level| {
        rank << 1 | (run >> level & 1) ^ first_half(run >> (level + 1), level)
    })
}

/// The run with the lowest rank in a block of 2^`level` runs.
fn chosen(block: u64, level: u32) -> u64 {
    (0..level)
        .rev()
        .fold(block, |block, level| block << 1 | first_half(block, level))
}
