//! The seek phase: several threads read random blocks, and write a tenth of them back.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use denseram_size as size;

use super::meter::Stopwatch;
use super::plan::{BenchPlan, BonnieVersion, LargeFilePlan};
use super::session::BenchSession;
use super::test_file::{OpenFile, TestFile, cached_share};
use crate::phase::Phase;

/// The seeks for one file, as random numbers. All seeker threads of that file take seeks from this queue.
struct SeekQueue {
    jobs: Vec<u64>,
    taken: AtomicUsize,
}

impl SeekQueue {
    fn take(&self) -> Option<u64> {
        let next = self.taken.fetch_add(1, Ordering::Relaxed);
        self.jobs.get(next).copied()
    }

    /// The fraction of seeks that go to a block that an earlier seek has already read.
    fn revisited_share(&self, blocks: u64) -> f64 {
        let mut visited: Vec<_> = self.jobs.iter().map(|job| job % blocks).collect();
        visited.sort_unstable();
        visited.dedup();
        1.0 - visited.len() as f64 / self.jobs.len() as f64
    }
}

pub fn run(session: &mut BenchSession, files: &[TestFile], work: LargeFilePlan) -> Result<()> {
    let plan = session.plan;
    let blocks = work.bytes / work.chunk;
    let mut meter = session.begin(Phase::Seeks, work.seeks)?;
    while meter.wants_another_pass() {
        let draw_queue = |_| SeekQueue {
            jobs: (0..work.seeks).map(|_| session.numbers.draw()).collect(),
            taken: AtomicUsize::new(0),
        };
        let queues: Vec<_> = files.iter().map(draw_queue).collect();

        let cached = cached_share(plan, files, work)?;
        let stays_cached = !plan.direct && work.bytes * plan.concurrency < size::total_ram();
        let revisited = match stays_cached {
            true => queues[0].revisited_share(blocks),
            false => 0.0,
        };
        meter.expect_cached(cached + (1.0 - cached) * revisited);

        let mut seekers = Vec::new();
        for (file, queue) in files.iter().zip(&queues) {
            for _ in 0..work.seekers {
                seekers.push((file.open(plan.direct)?, queue));
            }
        }
        meter.pass(seekers, |(file, queue), watch| {
            seek(plan, file, queue, blocks, watch)
        })?;
    }
    session.finish(&meter);
    Ok(())
}

fn seek(
    plan: &BenchPlan,
    mut file: OpenFile,
    queue: &SeekQueue,
    blocks: u64,
    watch: &mut Stopwatch,
) -> Result<()> {
    for (done, job) in (0..).zip(std::iter::from_fn(|| queue.take())) {
        let block = job % blocks;
        file.seek(block)?;
        file.read(block)?;
        file.verify_unmarked(block)?;
        let lot = match plan.method {
            BonnieVersion::V1 => done,
            BonnieVersion::V2 => job,
        };
        if lot % 10 == 0 {
            file.update(block, -1)?;
            if plan.fsync_each {
                file.flush()?;
            }
        }
        watch.lap(1)?;
    }
    file.close(plan.flushes_blocks())
}
