//! Benchmark results as plain data. They are serialized as the stored JSON, so add fields but never change
//! one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::machine::MachineInfo;
use super::phase::Phase;

/// The version of the JSON format. Raise it only for a change that an older reader would misread.
pub const FORMAT_VERSION: u32 = 1;
/// The default size of one read or write, in bytes.
pub const DEFAULT_CHUNK: u64 = 8192;
/// The default number of seeks.
pub const DEFAULT_SEEKS: u64 = 8192;

/// Everything that one command measured or read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    #[serde(default = "first_format_version")]
    pub format_version: u32,
    pub runs: Vec<Run>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
    /// The sentences that summarise a comparison, followed by its warnings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conclusion: Vec<String>,
}

fn first_format_version() -> u32 {
    1
}

impl Results {
    pub fn new(runs: Vec<Run>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            runs,
            skipped: Vec::new(),
            conclusion: Vec::new(),
        }
    }

    pub fn append(&mut self, other: Self) {
        self.runs.extend(other.runs);
        self.skipped.extend(other.skipped);
        self.conclusion.extend(other.conclusion);
    }
}

/// A target of a comparison that could not be measured.
#[derive(Debug, Serialize, Deserialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

/// The results of one benchmark run on one directory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    /// `bonnie++`, or `denseram` followed by its version if known. Empty if the program is not known.
    #[serde(default)]
    pub program: String,
    /// The version of bonnie++ that ran, or that denseram imitated.
    pub version: Option<String>,
    /// The kind of data written: `mixed`, `random`, `bonnie` or `file`.
    pub data: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_lz4_ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<String>,
    #[serde(default)]
    pub settings: RunSettings,
    pub phases: BTreeMap<Phase, Measurement>,
    /// The RAM that the device used after the large file was first written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// A description of the device that `compare` created for this run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<MachineInfo>,
    /// Why the run ended early. `None` if it finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

impl Run {
    pub fn is_by_denseram(&self) -> bool {
        self.program.starts_with("denseram")
    }

    pub fn rate(&self, phase: Phase) -> Option<f64> {
        self.phases.get(&phase)?.rate
    }
}

/// The workload of a run. A field is `None` if an imported result does not record it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub large_file: Option<LargeFile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub small_files: Option<SmallFiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u64>,
    /// The random seed, or the name of a file of random numbers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_character_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direct: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fsync_each: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evict_cache: Option<bool>,
}

/// The workload of the six large-file phases, for each worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LargeFile {
    pub size_bytes: u64,
    /// The size of one read or write. `None` if unknown: bonnie++ 2.00a omits it from its CSV row.
    pub chunk_bytes: Option<u64>,
    pub seeks: u64,
    pub seekers: Option<u64>,
}

/// The workload of the six small-file phases, for each worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SmallFiles {
    pub count: u64,
    pub kind: FileKind,
    pub max_bytes: u64,
    pub min_bytes: u64,
    pub directories: u64,
    pub chunk_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    Regular,
    Link,
    Symlink,
}

impl FileKind {
    /// The name in CSV and JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Regular => "regular",
            Self::Link => "link",
            Self::Symlink => "symlink",
        }
    }
}

/// The result of one phase of one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// KiB or operations a second; `None` if the phase ran but its rate is not known.
    pub rate: Option<f64>,
    /// A lower bound on the rate. It is set when bonnie++ printed `+++++`, which means that the phase took
    /// less than half a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_at_least: Option<f64>,
    /// The rate of each repeat in a comparison. The other fields come from the median repeat.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repeat_rates: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// How many times the phase's work was done within `seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_p50_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_p99_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_max_us: Option<f64>,
    /// True if the kernel's caches, rather than the device, served most of the phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
}

impl Measurement {
    /// The rates of the slowest and the fastest repeat. `None` with fewer than two repeats.
    pub fn range(&self) -> Option<(f64, f64)> {
        let rates = || self.repeat_rates.iter().copied();
        let range = rates().reduce(f64::min).zip(rates().reduce(f64::max));
        range.filter(|_| self.repeat_rates.len() > 1)
    }
}

/// Rounds to three decimals, so that stored results stay readable.
pub fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
