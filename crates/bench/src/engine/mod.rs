//! Runs the benchmark's phases on one directory.

mod data;
mod large_file;
mod meter;
mod numbers;
mod plan;
mod progress;
pub mod rendezvous;
mod seeks;
mod session;
mod small_files;
pub mod stop;
mod test_file;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
pub use data::Data;
pub use numbers::Numbers;
pub use plan::{BenchPlan, BonnieVersion, LargeFilePlan, MAX_WORKERS};
pub use progress::BenchProgress;
use rustix::process::{Resource, Rlimit};

use self::rendezvous::Rendezvous;
use self::session::BenchSession;
use super::machine::MachineInfo;
use super::results::Run;

/// One run of a plan on a directory.
pub struct Benchmark<'a> {
    pub plan: &'a BenchPlan,
    pub directory: &'a Path,
    pub progress: &'a BenchProgress,
    pub rendezvous: Option<&'a Rendezvous>,
    /// Returns the bytes of RAM that the device uses. It is called after the large file is first written.
    pub device_memory: Option<&'a dyn Fn() -> Result<u64>>,
}

impl Benchmark<'_> {
    /// Runs all phases, and removes the test files. After an error or a signal, the result holds the phases
    /// that finished, and `incomplete` gives the reason.
    pub fn run(&self, name: &str) -> Run {
        let started_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        allow_many_open_files();
        let mut session = BenchSession {
            plan: self.plan,
            directory: self.directory,
            progress: self.progress,
            rendezvous: self.rendezvous,
            device_memory: self.device_memory,
            numbers: self.plan.numbers.clone(),
            phases: BTreeMap::new(),
            memory_bytes: None,
        };
        let outcome = large_file::run(&mut session).and_then(|()| small_files::run(&mut session));
        self.progress.abandon();
        Run {
            name: name.into(),
            program: concat!("denseram ", env!("CARGO_PKG_VERSION")).into(),
            version: Some(self.plan.method.version().into()),
            data: Some(self.plan.data.kind().into()),
            data_file: self.plan.data.file_name(),
            data_lz4_ratio: Some(self.plan.data_lz4_ratio()),
            started_at: Some(started_at),
            settings: self.plan.settings(),
            phases: session.phases,
            memory_bytes: session.memory_bytes,
            device: None,
            machine: Some(MachineInfo::describe(self.directory)),
            incomplete: outcome.err().map(|error| format!("{error:#}")),
        }
    }
}

/// Raises the soft limit on open files. Every seeker thread opens the large file, which can exceed the usual
/// limit of 1024.
fn allow_many_open_files() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    // Ignore a failure. If the limit turns out too low, `open` reports that.
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
}
