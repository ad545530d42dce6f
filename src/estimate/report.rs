//! Defines the result of an estimate, which is also the format of `estimate --json`.

use serde::Serialize;

/// The version of the JSON output. Raise it only for a change that an older reader would misread.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EstimatedUse {
    Swap,
    Mount,
}

/// The result of an estimate. It is serialized as `estimate --json`, so add fields but never change one.
#[derive(Debug, Serialize)]
pub struct Estimate {
    pub format_version: u32,
    pub usage: EstimatedUse,
    /// The size of the data, counted in whole pages.
    pub data_bytes: u64,
    pub read_bytes: u64,
    /// The number of processes or files that hold the data.
    pub sources: u64,
    pub denseram: Cost,
    /// denseram's cost while memory is short, when each page is compressed densely but alone.
    pub denseram_under_pressure: Cost,
    /// denseram's cost right after the data is written, before any recompression.
    pub denseram_just_written: Cost,
    pub zram_lz4: Cost,
    pub zram_zstd: Cost,
    /// About how long denseram takes to reach its final cost, once the data and the CPUs are idle.
    pub settle_seconds: u64,
    /// The RAM of the machine that the estimate is for.
    pub ram_bytes: u64,
    /// The bytes of program text that a swap device locks in RAM. As in `status`, `memory_bytes` excludes
    /// them.
    pub program_bytes: u64,
    /// Messages about data that was left out, and about anything else that affects the choice.
    pub notes: Vec<String>,
    pub advice: Advice,
}

/// The RAM that one device would take.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that even an empty device takes.
    pub fixed_bytes: u64,
    /// The device capacity that was assumed.
    pub size_bytes: u64,
    /// Swap only: the bytes of such data that the device would hold in half of the machine's RAM, given the capacity.
    pub half_of_ram_holds_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recommendation {
    Denseram,
    Zram,
    /// The data does not fit in RAM.
    #[default]
    Neither,
}

#[derive(Debug, Default, Serialize)]
pub struct Advice {
    pub choice: Recommendation,
    pub text: String,
    /// The command that creates the device. `None` unless denseram is the better choice.
    pub command: Option<String>,
}
