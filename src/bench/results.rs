//! Results as plain data. Serialized, this is the stored JSON format: add fields, never change one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::phase::Phase;

/// Rises only for a change that an older reader would misread.
pub const FORMAT_VERSION: u32 = 1;
/// The size of one read or write, unless a run says otherwise.
pub const DEFAULT_CHUNK: u64 = 8192;
/// The number of seeks, unless a run says otherwise.
pub const DEFAULT_SEEKS: u64 = 8192;

/// Everything that one command measured or read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    #[serde(default = "first_format_version")]
    pub format_version: u32,
    pub runs: Vec<Run>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
    /// What a comparison means, and its warnings, as sentences.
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

/// A row of a comparison that could not run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

/// The phases measured on one directory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    /// `bonnie++`, or `denseram` and, when known, its version. Empty if not known.
    #[serde(default)]
    pub program: String,
    /// The version of bonnie++ that ran, or whose method was followed.
    pub version: Option<String>,
    /// `mixed`, `random`, `bonnie` or `file`.
    pub data: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_lz4_ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<String>,
    #[serde(default)]
    pub settings: Settings,
    pub phases: BTreeMap<Phase, Measurement>,
    /// The RAM that the device held once the large file was on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// What a comparison made to run on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<Machine>,
    /// Why the run ended before its last phase.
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

/// The work that was asked for. What an imported result does not tell is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub large_file: Option<LargeFile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub small_files: Option<SmallFiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u64>,
    /// A number, or the name of a file of random numbers.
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

/// The work of the six data phases, for each concurrent worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LargeFile {
    pub size_bytes: u64,
    /// Absent when unknown: 2.00a leaves it out of its CSV.
    pub chunk_bytes: Option<u64>,
    pub seeks: u64,
    pub seekers: Option<u64>,
}

/// The work of the six small-file phases, for each concurrent worker.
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

/// One phase of one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// KiB or operations a second; `None` if the phase ran but its rate is not known.
    pub rate: Option<f64>,
    /// What follows from bonnie++'s `+++++`: the work took less than half a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_at_least: Option<f64>,
    /// The rate of each repeat of a comparison; the other fields are the median repeat's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repeat_rates: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// How often the phase's work was done to fill `seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_p50_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_p99_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_max_us: Option<f64>,
    /// Whether the kernel's caches, not the device, did most of the work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
}

impl Measurement {
    /// The slowest and the fastest repeat, if there were several.
    pub fn range(&self) -> Option<(f64, f64)> {
        let rates = || self.repeat_rates.iter().copied();
        let range = rates().reduce(f64::min).zip(rates().reduce(f64::max));
        range.filter(|_| self.repeat_rates.len() > 1)
    }
}

/// Drops digits that are only noise, so that stored results stay readable.
pub fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
