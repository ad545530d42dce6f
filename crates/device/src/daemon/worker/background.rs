//! Runs the maintenance thread, and starts the refill thread. Both sleep until they are woken, so an idle
//! device uses no CPU.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant, SystemTime};

use denseram_linux::machine::{self, RunQueue};
use denseram_store::pressure::tuning::MEASURE_EVERY;
use denseram_store::{Maintainer, Next};

use super::state::WorkerState;

/// The pages that one step of maintenance processes, which takes a few milliseconds.
const STEP_PAGES: usize = 64;
/// Work that is not urgent pauses for this many times as long as it has run. A low scheduling priority
/// would be no substitute: maintenance holds locks that requests need, so it would stall them.
const PAUSE_PER_WORK: u32 = 4;
/// The pause factor while programs want every CPU. It is finite, so that the work still ends eventually.
const PAUSE_PER_WORK_WHEN_BUSY: u32 = 100;
/// Dictionary training that is not urgent starts after this many samples in a row have found an idle CPU.
const IDLE_CPU_SAMPLES: u64 = 3;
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
    let (maintainer, begun) = (
        Box::new(device.store.maintainer_with(None)?),
        barrier.clone(),
    );
    let (run_queue, processors) = (RunQueue::open()?, machine::processors());
    device.spawn("maintenance", move |device| {
        begun.wait();
        maintain(device, maintainer, || {
            run_queue.threads() > Some(processors)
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

fn maintain(device: &WorkerState, mut maintainer: Box<Maintainer>, is_busy: impl Fn() -> bool) {
    let (frames, waker) = (device.store.frames(), &device.store.signals().maintenance);
    let (mut measured, mut pause_ends) = (Instant::now(), Instant::now());
    let mut idle_cpu_samples = 0_u64;
    device.scheduler.set_priority(0);
    loop {
        let began = Instant::now();
        if began - measured >= frames.room().measure_interval() {
            device.monitor.update();
            measured = began;
        }
        device.role.before_maintenance_step();
        device.jobs.deliver(&mut maintainer);
        maintainer.throttled = began < pause_ends;
        let next = maintainer.maintain(SystemTime::now(), STEP_PAGES);
        device.jobs.follow(&maintainer);
        let will_sleep = !matches!(next, Next::Now | Next::Soon);
        if measured == began {
            // One sample may fall in a moment when every program is waiting, so require several.
            idle_cpu_samples = if is_busy() { 0 } else { idle_cpu_samples + 1 };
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
            Next::Now => {}
            Next::Soon if maintainer.throttled => {
                waker.wait(Some((pause_ends - began).min(MEASURE_EVERY)))
            }
            Next::Soon => {
                let factor = if is_busy() {
                    PAUSE_PER_WORK_WHEN_BUSY
                } else {
                    PAUSE_PER_WORK
                };
                pause_ends = Instant::now() + (began.elapsed() * factor).min(LONGEST_PAUSE)
            }
            Next::After(pause) => waker.wait(Some(pause.min(look_again.unwrap_or(pause)))),
            // `Next::Idle`: nothing is left to do.
            _ => waker.wait(look_again),
        }
    }
}
