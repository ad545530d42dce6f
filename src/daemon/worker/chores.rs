//! The threads that look after the store: maintenance, the stock of frames, and training. Each
//! sleeps until it is rung, so an idle device does not run at all.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use super::{Device, SUPPORTING};
use crate::daemon::PROGRAM;
use crate::store::{Maintainer, Next, TRAINING_BYTES, Trainer};
use crate::sys::machine;
use crate::sys::process::Spawner;

/// Pages for one step of maintenance: a few milliseconds' worth.
const BUDGET: usize = 64;
/// At leisure, maintenance rests for this many times as long as it has worked. A low scheduling
/// priority would do harm instead, since it holds locks that requests need.
const REST_PER_WORK: u32 = 4;
/// A step can seem long because the machine was suspended.
const LONGEST_REST: Duration = Duration::from_secs(2);
const BETWEEN_MEASUREMENTS: Duration = Duration::from_millis(100);

/// Threads that wait for their start.
pub struct Chores(Arc<Barrier>);

impl Chores {
    pub fn begin(self) {
        self.0.wait();
    }
}

pub(super) fn start(device: &Arc<Device>) -> anyhow::Result<Chores> {
    let gate = Arc::new(Barrier::new(3));
    let (maintainer, opened) = (Box::new(device.store.maintainer_with(None)?), gate.clone());
    device.spawn("maintenance", move |device| {
        opened.wait();
        maintain(device, maintainer);
    })?;
    let least_free = machine::least_free_ram();
    let opened = gate.clone();
    device.spawn("stock", move |device| {
        opened.wait();
        keep_stock(device, least_free);
    })?;
    let mut school = School {
        trainer: device.store.trainer()?,
        spawner: Spawner::for_dependants()?,
        outliving_spawner: Spawner::new()?,
        program: File::open("/proc/self/exe")?,
    };
    device.spawn("training", move |device| school.run(device))?;
    Ok(Chores(gate))
}

fn maintain(device: &Device, mut maintainer: Box<Maintainer>) {
    let (frames, bell) = (device.store.frames(), &device.store.signals().maintenance);
    let spills_swap = device.record.is_swap() && device.store.has_flash();
    let (mut measured, mut rest_ends, mut real_time) = (Instant::now(), Instant::now(), false);
    device.scheduler.set_priority(0);
    loop {
        let began = Instant::now();
        // A refusal must not rest on a stale view of the machine.
        if began - measured >= BETWEEN_MEASUREMENTS / if frames.is_full() { 10 } else { 1 } {
            device.gauge.update(device);
            device.training.ring();
            measured = began;
        }
        // Swap-outs wait for the spill, so programs must not keep it from the processor.
        if spills_swap && real_time != frames.is_tight() {
            real_time = !real_time;
            device
                .scheduler
                .set_priority(if real_time { SUPPORTING } else { 0 });
        }
        device.orders.deliver(&mut maintainer);
        maintainer.resting = began < rest_ends;
        let next = maintainer.maintain(SystemTime::now(), BUDGET);
        device.orders.follow(&maintainer);
        match next {
            Next::Now => _ = device.pressure.efforts.fetch_add(1, SeqCst),
            Next::Soon if maintainer.resting => {
                bell.wait(Some((rest_ends - began).min(BETWEEN_MEASUREMENTS)));
            }
            Next::Soon => {
                rest_ends = Instant::now() + (began.elapsed() * REST_PER_WORK).min(LONGEST_REST);
            }
            Next::After(pause) => bell.wait(Some(pause)),
            Next::Idle => bell.wait(None),
        }
    }
}

/// Below `least_free` bytes of free RAM, only real-time threads get any.
fn keep_stock(device: &Device, least_free: u64) {
    let frames = device.store.frames();
    device.scheduler.set_priority(SUPPORTING);
    loop {
        while frames.wants_stock() {
            // The last of that is left to the threads that requests cannot do without.
            if machine::free_ram() < least_free * 3 / 4 || !frames.restock() {
                // In a full store, writers wait for maintenance, which needs the processor more.
                sleep(Duration::from_millis(if frames.is_full() { 20 } else { 1 }));
            }
        }
        device.pressure.hungry_rounds.store(0, SeqCst);
        frames.give_back();
        device.store.signals().stock.wait(None);
    }
}

/// Has dictionaries trained by short-lived processes.
struct School {
    trainer: Trainer,
    spawner: Spawner,
    outliving_spawner: Spawner,
    program: File,
}

impl School {
    fn run(&mut self, device: &Device) {
        device.scheduler.set_priority(SUPPORTING);
        loop {
            device.training.wait(None);
            if device.pressure.check_cgroups.swap(false, SeqCst) {
                let log = rustix::stdio::stderr();
                let arguments = [PROGRAM, "relieve-cgroup", &device.record.name];
                // The next refusals ask again.
                let _ = self.outliving_spawner.spawn(
                    self.program.as_fd(),
                    &arguments,
                    [rustix::stdio::stdin(), log, log],
                    &[],
                );
            }
            let ordered = device.orders.wants_training();
            let wanted = if ordered {
                self.trainer.is_worth_a_try()
            } else {
                self.trainer.is_due()
            };
            // The trainer's memory counts against the limit too.
            if wanted && device.store.frames().room_bytes() >= TRAINING_BYTES {
                device.gauge.lent.store(TRAINING_BYTES, SeqCst);
                device.gauge.update(device);
                self.train();
                device.gauge.lent.store(0, SeqCst);
                device.gauge.update(device);
            }
            if ordered {
                device.orders.note_trained();
                device.store.signals().maintenance.ring();
            }
        }
    }

    fn train(&mut self) {
        let Self {
            trainer,
            spawner,
            program,
            ..
        } = self;
        trainer.train(|lesson, result| {
            let (mut ours, theirs) = UnixStream::pair()?;
            spawner.spawn(
                program.as_fd(),
                &[PROGRAM, "train"],
                [theirs.as_fd(), theirs.as_fd(), rustix::stdio::stderr()],
                &[],
            )?;
            drop(theirs);
            io::copy(lesson, &mut ours)?;
            ours.shutdown(Shutdown::Write)?;
            // The length comes first, so that a trainer's death is not taken for its end.
            let mut length = [0; 4];
            ours.read_exact(&mut length)?;
            let result = result
                .get_mut(..u32::from_le_bytes(length) as usize)
                .ok_or(io::ErrorKind::InvalidData)?;
            ours.read_exact(result).map(|()| result.len())
        });
    }
}
