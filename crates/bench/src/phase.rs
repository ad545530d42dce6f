//! Names the twelve phases of the benchmark.

use serde::{Deserialize, Serialize};

/// A phase of the benchmark, in running order. The serialized names are bonnie++'s CSV column names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Putc,
    PutBlock,
    Rewrite,
    Getc,
    GetBlock,
    Seeks,
    SeqCreate,
    SeqStat,
    SeqDel,
    RanCreate,
    RanStat,
    RanDel,
}

use Phase::*;

impl Phase {
    /// The phases on one large file.
    pub const DATA: [Phase; 6] = [Putc, PutBlock, Rewrite, Getc, GetBlock, Seeks];
    /// The phases on many small files.
    pub const FILES: [Phase; 6] = [SeqCreate, SeqStat, SeqDel, RanCreate, RanStat, RanDel];

    pub fn all() -> impl Iterator<Item = Phase> {
        Self::DATA.into_iter().chain(Self::FILES)
    }

    /// The name in CSV headers and JSON.
    pub fn key(self) -> &'static str {
        self.names().0
    }

    /// The name in reports and progress bars.
    pub fn title(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Putc => ("putc", "Char write"),
            PutBlock => ("put_block", "Block write"),
            Rewrite => ("rewrite", "Rewrite"),
            Getc => ("getc", "Char read"),
            GetBlock => ("get_block", "Block read"),
            Seeks => ("seeks", "Seeks"),
            SeqCreate => ("seq_create", "Seq create"),
            SeqStat => ("seq_stat", "Seq stat"),
            SeqDel => ("seq_del", "Seq delete"),
            RanCreate => ("ran_create", "Rand create"),
            RanStat => ("ran_stat", "Rand stat"),
            RanDel => ("ran_del", "Rand delete"),
        }
    }

    /// True if the phase's rate is in KiB a second, false if it is in operations a second.
    pub fn moves_bytes(self) -> bool {
        self < Seeks
    }

    /// True for the two phases that make one call for each byte. They measure the CPU rather than the
    /// storage.
    pub fn is_per_character(self) -> bool {
        matches!(self, Putc | Getc)
    }
}
