//! All the pages that an estimate is for, and which of them to read in what order.
//!
//! Pages are numbered as they are listed, so that small files lie side by side as on a disk. Each
//! run has a *rank*. Of any 2^n aligned runs exactly one, chosen by a hash, has a rank whose first
//! n bits are zero. So the runs below any rank are a stratified random sample.

use std::path::PathBuf;
use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::store::PAGE;

/// Four clusters, so that recompression meets the neighbours that it would meet on a device.
pub const RUN_PAGES: u64 = 32;
/// No list has 2^40 runs.
const RANK_BITS: u32 = 40;

#[derive(PartialEq)]
pub enum Source {
    File(PathBuf),
    Process(u32),
}

/// The pages of one run that lie together in one source.
pub struct Piece {
    pub rank: u64,
    pub source: Rc<Source>,
    pub offset: u64,
    pub pages: u32,
}

impl Piece {
    /// Its memory, as if it were the only one to hold its source.
    fn bytes(&self) -> usize {
        let path = match &*self.source {
            Source::File(path) => path.as_os_str().len() + 64,
            Source::Process(_) => 0,
        };
        size_of::<Self>() + path
    }
}

pub struct Population {
    pages: u64,
    /// One run in 2^`level` is kept.
    level: u32,
    pieces: Vec<Piece>,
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

    /// Adds `pages` from the byte `offset` on. The work depends on the runs kept, not on `pages`.
    pub fn add(&mut self, source: &Rc<Source>, offset: u64, pages: u64) {
        let (start, end) = (self.pages, self.pages + pages);
        self.pages = end;
        let mut next = start / RUN_PAGES;
        while next * RUN_PAGES < end {
            let block = next >> self.level;
            let run = chosen(block, self.level);
            let (first, last) = (start.max(run * RUN_PAGES), end.min((run + 1) * RUN_PAGES));
            // After thinning, the new block's run may be one that has been added.
            let is_new = run >= next;
            next = (block + 1) << self.level;
            if is_new && first < last {
                self.keep(Piece {
                    rank: rank(run),
                    source: source.clone(),
                    offset: offset + (first - start) * PAGE as u64,
                    pages: (last - first) as u32,
                });
            }
        }
    }

    fn keep(&mut self, piece: Piece) {
        self.bytes += piece.bytes();
        self.pieces.push(piece);
        if self.bytes > self.most_bytes {
            self.level += 1;
            let end = 1 << (RANK_BITS - self.level);
            self.pieces.retain(|piece| piece.rank < end);
            self.bytes = self.pieces.iter().map(Piece::bytes).sum();
        }
    }

    /// The pieces that were kept, by rank. Those of one run stay in their order.
    pub fn into_pieces(mut self) -> Vec<Piece> {
        self.pieces.sort_by_key(|piece| piece.rank);
        self.pieces
    }
}

/// Which half of a block of 2^(`level` + 1) runs has the lower ranks.
fn first_half(block: u64, level: u32) -> u64 {
    xxh3_64_with_seed(&block.to_le_bytes(), level.into()) & 1
}

fn rank(run: u64) -> u64 {
    (0..RANK_BITS).fold(0, |rank, level| {
        rank << 1 | (run >> level & 1) ^ first_half(run >> (level + 1), level)
    })
}

/// The run of lowest rank in a block of 2^`level`.
fn chosen(block: u64, level: u32) -> u64 {
    (0..level)
        .rev()
        .fold(block, |block, level| block << 1 | first_half(block, level))
}
