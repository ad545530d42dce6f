//! Times one phase, over any number of threads and passes. A pass does the phase's work once.

use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use denseram_size::KIB;
use hdrhistogram::Histogram;
use indicatif::ProgressBar;
use rustix::time::ClockId;

use super::stop;
use crate::phase::Phase;
use crate::results::{Measurement, rounded};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// Repeating stops after this many times the minimum time, counting untimed preparation. Preparing a pass can
/// take far longer than the pass itself.
const MAX_WALL_TIME_FACTOR: u32 = 20;

pub struct PhaseTimer {
    pub phase: Phase,
    min_time: Duration,
    bar: ProgressBar,
    first_pass_ended: Option<Instant>,
    passes: u64,
    cached_passes: u64,
    elapsed: Duration,
    total: Totals,
}

struct Totals {
    /// The work done, in bytes or operations depending on the phase.
    work: u64,
    cpu: Duration,
    slowest: Duration,
    latencies_ns: Histogram<u64>,
}

impl Totals {
    fn new() -> Self {
        let hour_ns = 3_600_000_000_000;
        Self {
            work: 0,
            cpu: Duration::ZERO,
            slowest: Duration::ZERO,
            latencies_ns: Histogram::new_with_max(hour_ns, 2).expect("the bounds are constants"),
        }
    }

    fn add(&mut self, other: &Self) {
        self.work += other.work;
        self.cpu += other.cpu;
        self.slowest = self.slowest.max(other.slowest);
        self.latencies_ns += &other.latencies_ns;
    }
}

/// Times the operations of one thread during one pass.
pub struct Stopwatch<'a> {
    totals: Totals,
    last_lap: Instant,
    bar: &'a ProgressBar,
    last_shown: Instant,
    unshown_laps: u64,
    abandoned: &'a AtomicBool,
}

/// The error that stops the remaining threads of a pass after one thread has failed.
#[derive(Debug)]
struct Abandoned;

impl std::fmt::Display for Abandoned {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("another worker failed")
    }
}

impl Stopwatch<'_> {
    /// Records the end of one operation, which did `work` bytes or operations, and starts timing the next.
    /// Fails if another thread has failed or a signal asked to stop.
    pub fn lap(&mut self, work: u64) -> Result<()> {
        let now = Instant::now();
        let latency = now - std::mem::replace(&mut self.last_lap, now);
        self.totals.work += work;
        self.totals.slowest = self.totals.slowest.max(latency);
        (self.totals.latencies_ns).saturating_record(latency.as_nanos() as u64);
        self.unshown_laps += 1;
        if now - self.last_shown >= PROGRESS_INTERVAL {
            self.bar.inc(std::mem::take(&mut self.unshown_laps));
            self.last_shown = now;
        }
        anyhow::ensure!(!self.abandoned.load(Ordering::Relaxed), Abandoned);
        stop::check()
    }
}

impl PhaseTimer {
    pub fn new(phase: Phase, min_time: Duration, bar: ProgressBar) -> Self {
        Self {
            phase,
            min_time,
            bar,
            first_pass_ended: None,
            passes: 0,
            cached_passes: 0,
            elapsed: Duration::ZERO,
            total: Totals::new(),
        }
    }

    pub fn wants_another_pass(&self) -> bool {
        self.first_pass_ended.is_none_or(|ended| {
            self.elapsed < self.min_time && ended.elapsed() < self.min_time * MAX_WALL_TIME_FACTOR
        })
    }

    /// Counts the next pass as cached if `share`, the fraction that caches will serve, is over half.
    pub fn expect_cached(&mut self, share: f64) {
        self.cached_passes += u64::from(share > 0.5);
    }

    /// Runs one pass: `work` for all `workers` in parallel, timed from the first start to the last finish.
    pub fn pass<W: Send>(
        &mut self,
        workers: Vec<W>,
        work: impl Fn(W, &mut Stopwatch) -> Result<()> + Sync,
    ) -> Result<()> {
        // In the first pass the bar shows the work done. In later passes it shows how much of `min_time` has
        // elapsed.
        let mut bar = &self.bar;
        let hidden = ProgressBar::hidden();
        if self.passes > 0 {
            let filled = self.elapsed.div_duration_f64(self.min_time).min(1.0);
            bar.set_position((bar.length().unwrap_or(0) as f64 * filled) as u64);
            bar = &hidden;
        }
        let spans = run_together(workers, bar, work)
            .with_context(|| format!("{} did not finish", self.phase.title().to_lowercase()))?;
        let first_start = spans.iter().map(|span| span.start).min();
        let last_end = spans.iter().map(|span| span.end).max();
        if let Some((start, end)) = first_start.zip(last_end) {
            self.elapsed += end - start;
        }
        spans.iter().for_each(|span| self.total.add(&span.totals));
        self.passes += 1;
        self.first_pass_ended.get_or_insert_with(Instant::now);
        Ok(())
    }

    pub fn measurement(&self) -> Measurement {
        let seconds = self.elapsed.as_secs_f64().max(1e-9);
        let unit = if self.phase.moves_bytes() { KIB } else { 1 };
        let slowest_ns = self.total.slowest.as_nanos() as u64;
        // The histogram rounds up, so cap each percentile at the exact maximum.
        let percentile = |percent| {
            let nanoseconds = self.total.latencies_ns.value_at_percentile(percent);
            Some(nanoseconds.min(slowest_ns) as f64 / 1000.0)
        };
        Measurement {
            rate: Some(rounded(self.total.work as f64 / unit as f64 / seconds)),
            cpu_percent: Some(rounded(100.0 * self.total.cpu.as_secs_f64() / seconds)),
            seconds: Some(seconds),
            passes: Some(self.passes),
            latency_p50_us: percentile(50.0),
            latency_p99_us: percentile(99.0),
            latency_max_us: Some(slowest_ns as f64 / 1000.0),
            cached: Some(2 * self.cached_passes > self.passes),
            ..Measurement::default()
        }
    }
}

/// The start, end and totals of one thread in one pass.
struct Span {
    start: Instant,
    end: Instant,
    totals: Totals,
}

fn run_together<W: Send>(
    workers: Vec<W>,
    bar: &ProgressBar,
    work: impl Fn(W, &mut Stopwatch) -> Result<()> + Sync,
) -> Result<Vec<Span>> {
    let abandoned = &AtomicBool::new(false);
    let abandon = |_: &anyhow::Error| abandoned.store(true, Ordering::Relaxed);
    // The threads wait on this lock so that they start together. A barrier would hang if one thread could not
    // be spawned.
    let starting_gate = RwLock::new(());
    let timed = |worker| {
        let totals = Totals::new();
        drop(starting_gate.read());
        let (start, cpu_before) = (Instant::now(), thread_cpu_time());
        let mut watch = Stopwatch {
            totals,
            last_lap: start,
            bar,
            last_shown: start,
            unshown_laps: 0,
            abandoned,
        };
        work(worker, &mut watch).inspect_err(abandon)?;
        let mut totals = watch.totals;
        totals.cpu = thread_cpu_time() - cpu_before;
        let end = Instant::now();
        Ok(Span { start, end, totals })
    };
    // Run a single worker on this thread. System calls are cheaper in a single-threaded process, which
    // bonnie++ also is until its seek phase.
    if workers.len() == 1 {
        return workers.into_iter().map(timed).collect();
    }
    let mut outcomes: Vec<Result<Span>> = thread::scope(|scope| {
        let closed_gate = starting_gate.write();
        let start = |worker| {
            let started = thread::Builder::new().spawn_scoped(scope, || timed(worker));
            started
                .context("cannot start a thread")
                .inspect_err(abandon)
        };
        let threads: Vec<_> = workers.into_iter().map(start).collect();
        drop(closed_gate);
        let joined = threads.into_iter().map(|thread| {
            (thread?.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        joined.collect()
    });
    // Sort `Abandoned` errors last, so that the original error is the one returned.
    outcomes.sort_by_key(|outcome| matches!(outcome, Err(error) if error.is::<Abandoned>()));
    outcomes.into_iter().collect()
}

fn thread_cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn meter() -> PhaseTimer {
        PhaseTimer::new(Phase::Seeks, Duration::ZERO, ProgressBar::hidden())
    }

    #[test]
    fn workers_run_at_once_and_their_work_adds_up() {
        let (mut meter, all_present) = (meter(), Barrier::new(3));
        let work = |work, watch: &mut Stopwatch| {
            all_present.wait();
            watch.lap(work)
        };
        meter.pass(vec![100, 200, 700], work).unwrap();
        let measured = meter.measurement();
        let work = measured.rate.unwrap() * measured.seconds.unwrap();
        assert_eq!(work.round(), 1000.0);
    }

    #[test]
    fn one_failure_ends_all_workers_and_is_the_one_reported() {
        let outcome = meter().pass(vec![false, true], |fails, watch| {
            anyhow::ensure!(!fails, "disk on fire");
            loop {
                watch.lap(1)?;
            }
        });
        let message = format!("{:#}", outcome.unwrap_err());
        assert_eq!(message, "seeks did not finish: disk on fire");
    }
}
