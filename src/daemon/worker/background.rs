//! The maintenance and refill threads. Each sleeps until it is woken, so an idle device does not
//! run at all.

use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use super::{Device, SUPPORTING};
use crate::pressure::tuning::MEASURE_EVERY;
use crate::pressure::{Machine, Room};
use crate::store::{Maintainer, Next};
use crate::sys::machine::{self, RunQueue};
use crate::sys::watermarks::{self, Free, MinWatermark};

/// Pages for one step of maintenance: a few milliseconds' worth.
const STEP_PAGES: usize = 64;
/// Work on idle pages pauses for this many times as long as it has run. A low scheduling priority
/// would do harm instead, since maintenance holds locks that requests need.
const PAUSE_PER_WORK: u32 = 4;
/// The same while programs want every processor. It is finite, so that the work ends some day.
const PAUSE_PER_WORK_WHEN_BUSY: u32 = 100;
/// Training that can wait starts after so many looks in a row have found a processor free.
const FREE_GLANCES: u64 = 3;
/// A step can seem long because the machine was suspended.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Threads that wait for their start.
pub struct Background(Arc<Barrier>);

impl Background {
    pub fn begin(self) {
        self.0.wait();
    }
}

pub(super) fn start(device: &Arc<Device>) -> anyhow::Result<Background> {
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
    let (gate, begun) = (RefillGate::new(), barrier.clone());
    device.spawn("refill", move |device| {
        begun.wait();
        refill(device, gate);
    })?;
    Ok(Background(barrier))
}

fn maintain(device: &Device, mut maintainer: Box<Maintainer>, is_busy: impl Fn() -> bool) {
    let (frames, waker) = (device.store.frames(), &device.store.signals().maintenance);
    let spills_swap = device.record.is_swap() && device.store.has_flash();
    let (mut measured, mut pause_ends, mut real_time) = (Instant::now(), Instant::now(), false);
    let mut free_glances = 0_u64;
    device.scheduler.set_priority(0);
    loop {
        let began = Instant::now();
        if began - measured >= frames.room().measure_interval() {
            device.monitor.update(device);
            measured = began;
        }
        // Swap-outs wait for the spill, so programs must not keep it from the processor.
        if spills_swap && real_time != frames.room().is_low() {
            real_time = !real_time;
            device
                .scheduler
                .set_priority(if real_time { SUPPORTING } else { 0 });
        }
        device.jobs.deliver(&mut maintainer);
        maintainer.throttled = began < pause_ends;
        let next = maintainer.maintain(SystemTime::now(), STEP_PAGES);
        device.jobs.follow(&maintainer);
        let will_sleep = !matches!(next, Next::Now | Next::Soon);
        if measured == began {
            // One glance can fall in a moment when every program waits, so it takes several.
            free_glances = if is_busy() { 0 } else { free_glances + 1 };
            device
                .helper
                .offer_training(free_glances >= if will_sleep { 1 } else { FREE_GLANCES });
        }
        let look_again = (will_sleep || measured == began)
            .then(|| device.refresh_free_space())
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
            Next::Idle => waker.wait(look_again),
        }
    }
}

/// Keeps refills out of the kernel's reclaim, which would put them to sleep for long.
struct RefillGate {
    min: MinWatermark,
    read_at: Instant,
}

impl RefillGate {
    fn new() -> Self {
        Self {
            min: MinWatermark::read(),
            read_at: Instant::now(),
        }
    }

    fn is_open(&mut self, room: Room) -> bool {
        // Programs can leave half of the last free pages in CMA. Once writes wait, those must count,
        // or nothing would be freed again.
        self.allows(match room.has_room() {
            true => Free::read().without_harm(),
            false => Free::read().total(),
        })
    }

    fn allows(&mut self, free: u64) -> bool {
        if self.read_at.elapsed() >= MEASURE_EVERY {
            (self.min, self.read_at) = (self.min.refreshed(), Instant::now());
        }
        free >= Machine::refill_floor(self.min.bytes(), self.min.real_time_margin())
    }
}

/// Keeps the reserve full, and gives the kernel what is beyond it.
fn refill(device: &Device, mut gate: RefillGate) {
    let frames = device.store.frames();
    device.scheduler.set_priority(SUPPORTING);
    loop {
        while frames.room().can_refill() {
            if !gate.is_open(frames.room()) || !frames.refill() {
                sleep(frames.room().refill_retry());
            }
        }
        frames.note_refilled();
        if let Some(pages) = &device.reply_pages {
            pages.take(|| gate.allows(watermarks::free_ram()));
        }
        if !frames.release_surplus() {
            device.store.signals().refill.wait(None);
        }
    }
}
