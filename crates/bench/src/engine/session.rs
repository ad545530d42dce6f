//! The state that the phases of one run share, and the start and end of each phase.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::meter::PhaseTimer;
use super::numbers::Numbers;
use super::plan::BenchPlan;
use super::progress::BenchProgress;
use super::rendezvous::Rendezvous;
use super::stop;
use crate::phase::Phase;
use crate::results::Measurement;

pub struct BenchSession<'a> {
    pub plan: &'a BenchPlan,
    pub directory: &'a Path,
    pub progress: &'a BenchProgress,
    pub rendezvous: Option<&'a Rendezvous>,
    /// Returns the bytes of RAM that the device uses.
    pub device_memory: Option<&'a dyn Fn() -> Result<u64>>,
    pub numbers: Numbers,
    /// The measurements so far.
    pub phases: BTreeMap<Phase, Measurement>,
    /// What `device_memory` returned after the large file was first written.
    pub memory_bytes: Option<u64>,
}

impl BenchSession<'_> {
    /// Starts a phase, after waiting for other processes if `-y` was given. `steps` is the number of timed
    /// operations that each worker makes in one pass.
    pub fn begin(&self, phase: Phase, steps: u64) -> Result<PhaseTimer> {
        stop::check()?;
        if let Some(rendezvous) = self.rendezvous {
            rendezvous.wait(phase)?;
        }
        let steps = steps * self.plan.concurrency;
        let bar = self.progress.begin(phase, steps, self.plan);
        Ok(PhaseTimer::new(phase, self.plan.min_time, bar))
    }

    pub fn finish(&mut self, meter: &PhaseTimer) {
        self.progress.finish(meter.phase, self.plan);
        self.record(meter);
    }

    pub fn record(&mut self, meter: &PhaseTimer) {
        self.phases.insert(meter.phase, meter.measurement());
    }

    /// The path of a worker's large file, and later of its directory of small files.
    pub fn scratch_path(&self, worker: u64) -> PathBuf {
        let pid = std::process::id();
        self.directory.join(match worker {
            0 => format!("Bonnie.{pid}"),
            _ => format!("Bonnie.{pid}-{worker}"),
        })
    }
}
