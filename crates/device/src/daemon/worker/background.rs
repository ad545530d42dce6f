//! Runs the maintenance thread, and starts its assistants and the refill thread. All sleep until they are woken, so an idle
//! device uses no CPU.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use denseram_linux::machine::{self, RunQueue};
use denseram_store::pressure::tuning::MEASURE_EVERY;
use denseram_store::{Maintainer, Next, PageKind};
use rustix::time::{ClockId, clock_gettime};

use super::state::WorkerState;

/// The pages that one step of maintenance processes, which takes a few milliseconds.
const STEP_PAGES: usize = 64;
/// While programs want every CPU, work that is not urgent pauses for this many times as long as it has run. A
/// low scheduling priority would be no substitute: maintenance holds locks that requests need, so it would
/// stall them.
const PAUSE_PER_WORK: u32 = 100;
/// Even an idle machine now and then has a thread waiting for a CPU. So each step that ends beside such a thread
/// multiplies the pause by this, up to [`PAUSE_PER_WORK`], and each other step divides it.
const PAUSE_FACTOR: u32 = 4;
/// Urgent work in real time runs for this many times as long as it pauses. Programs and their swap-outs share the
/// pauses. Longer pauses do not shorten a program's worst stall, because the store then fills up and writes wait.
const REAL_TIME_WORK_PER_PAUSE: u32 = 3;
/// Dictionary training that is not urgent starts after this many samples in a row have found an idle CPU.
const IDLE_CPU_SAMPLES: u64 = 3;
/// Maintenance uses as many assistants as the most CPUs that were idle in this many samples. A single sample comes out
/// low, because it counts the assistants that are about to sleep, and the refill thread.
const RECENT_SAMPLES: usize = 4;
/// The longest pause after one step. A step can seem very long if the machine was suspended during it.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The maintenance and refill threads, which exist but wait until [`begin`](Self::begin) is called.
pub struct Background(Arc<Barrier>);

impl Background {
    pub fn begin(self) {
        self.0.wait();
    }
}

pub(super) fn start(device: &Arc<WorkerState>) -> anyhow::Result<Background> {
    let barrier = Arc::new(Barrier::new(3));
    let (mut maintainer, begun) = (
        Box::new(device.store.maintainer_with(None)?),
        barrier.clone(),
    );
    for _ in 0..device.plan.assistants {
        let assistant = maintainer.add_assistant()?;
        device.spawn("assistant", move |device| {
            device.scheduler.set_priority(0);
            assistant.run(|| device.role.before_assistant_task())
        })?;
    }
    let (run_queue, processors) = (RunQueue::open()?, machine::processors());
    device.spawn("maintenance", move |device| {
        begun.wait();
        maintain(device, maintainer, || {
            processors.checked_sub(run_queue.threads().unwrap_or(1))
        });
    })?;
    let (refill, begun) = (
        device.role.refill_thread(device.store.clone()),
        barrier.clone(),
    );
    device.spawn("refill", move |_| {
        begun.wait();
        refill();
    })?;
    Ok(Background(barrier))
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// `idle_cpus` counts the CPUs that have nothing to run, and gives `None` if threads are waiting for a CPU.
fn maintain(
    device: &WorkerState,
    mut maintainer: Box<Maintainer>,
    idle_cpus: impl Fn() -> Option<usize>,
) {
    let (frames, waker) = (device.store.frames(), &device.store.signals().maintenance);
    let (mut measured, mut pause_ends) = (Instant::now(), Instant::now());
    let (mut idle_cpu_samples, mut pause_per_work) = (0_u64, PAUSE_PER_WORK);
    let mut recent_idle_cpus = [0; RECENT_SAMPLES];
    device.scheduler.set_priority(0);
    loop {
        let began = Instant::now();
        if began - measured >= frames.room().measure_interval() {
            device.monitor.update();
            measured = began;
        }
        // The pause goes by CPU time, because requests interrupt the step, and must not lengthen the pause too.
        let real_time_since = device.role.before_maintenance_step().then(thread_cpu_time);
        device.jobs.deliver(&mut maintainer);
        maintainer.throttled = began < pause_ends;
        let cold_pages = || device.store.usage_of(PageKind::Cold).0;
        let cold_before = cold_pages();
        let next = maintainer.maintain(SystemTime::now(), STEP_PAGES);
        let took = began.elapsed().min(LONGEST_PAUSE);
        device
            .backlog
            .note_step(cold_pages().saturating_sub(cold_before), took);
        device.jobs.follow(&maintainer);
        let will_sleep = !matches!(next, Next::Now | Next::Soon);
        let has_worked = !will_sleep && (next == Next::Now || !maintainer.throttled);
        let idle = (has_worked || measured == began).then(&idle_cpus).flatten();
        // Spills come first, and must not wait for an assistant that has lost its CPU in the middle of a window.
        let must_spill = device.store.has_flash() && frames.room().is_low();
        match idle.filter(|_| !must_spill) {
            Some(count) => {
                recent_idle_cpus.rotate_right(1);
                recent_idle_cpus[0] = count;
            }
            None => recent_idle_cpus.fill(0),
        }
        maintainer.set_idle_cpus(recent_idle_cpus.into_iter().max().unwrap_or(0));
        if measured == began {
            // One sample may fall in a moment when every program is waiting, so require several.
            idle_cpu_samples = if idle.is_none() {
                0
            } else {
                idle_cpu_samples + 1
            };
            device.has_idle_cpu.store(
                idle_cpu_samples >= if will_sleep { 1 } else { IDLE_CPU_SAMPLES },
                SeqCst,
            );
            device.helper.wake();
        }
        let look_again = (will_sleep || measured == began)
            .then(|| device.role.update_free_space())
            .flatten();
        match next {
            Next::Now => {
                if let (Some(since), None) = (real_time_since, idle) {
                    sleep((thread_cpu_time() - since) / REAL_TIME_WORK_PER_PAUSE);
                }
            }
            Next::Soon if maintainer.throttled => {
                waker.wait(Some((pause_ends - began).min(MEASURE_EVERY)))
            }
            Next::Soon if idle.is_none() => {
                pause_ends = Instant::now() + (took * pause_per_work).min(LONGEST_PAUSE);
                pause_per_work = (pause_per_work * PAUSE_FACTOR).min(PAUSE_PER_WORK);
            }
            Next::Soon => pause_per_work = (pause_per_work / PAUSE_FACTOR).max(1),
            Next::After(pause) => waker.wait(Some(pause.min(look_again.unwrap_or(pause)))),
            // `Next::Idle`: nothing is left to do.
            _ => waker.wait(look_again),
        }
    }
}
