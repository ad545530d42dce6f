//! The helper thread, which does the work that may block in the kernel's reclaim or on flash.
//!
//! It has dictionaries trained, runs `check`, logs kills, and starts the process that relieves a stuck
//! cgroup. No request ever waits for this thread to get memory.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::{SUPPORT_PRIORITY, WorkerState};
use crate::daemon::{PROGRAM, log};
use crate::pressure::KillScope;
use crate::store::{TRAINING_BYTES, Trainer};
use crate::sys::process::Spawner;
use crate::sys::waker::Waker;

/// The handle through which other threads give work to the helper thread.
#[derive(Default)]
pub struct HelperHandle {
    waker: Waker,
    killed_in_machine: AtomicBool,
    cgroup_is_stuck: AtomicBool,
    processor_is_free: AtomicBool,
}

impl HelperHandle {
    /// Makes the helper thread check for a job, and whether training is due.
    pub fn wake(&self) {
        self.waker.wake();
    }

    /// Wakes the helper thread, and tells it whether a CPU is idle for training. Maintenance calls this.
    pub fn offer_training(&self, processor_is_free: bool) {
        self.processor_is_free.store(processor_is_free, SeqCst);
        self.wake();
    }

    pub fn note_kill(&self, scope: KillScope) {
        match scope {
            KillScope::Machine => self.killed_in_machine.store(true, SeqCst),
            KillScope::Cgroup => self.cgroup_is_stuck.store(true, SeqCst),
        }
        self.wake();
    }
}

struct HelperThread {
    trainer: Trainer,
    /// `spawner` starts programs that end with the worker, and `detached_spawner` those that must outlive
    /// it.
    spawner: Spawner,
    detached_spawner: Spawner,
    program: File,
}

pub(super) fn start(device: &Arc<WorkerState>) -> anyhow::Result<()> {
    let mut thread = HelperThread {
        trainer: device.store.trainer()?,
        spawner: Spawner::for_dependent_programs()?,
        detached_spawner: Spawner::new()?,
        program: File::open("/proc/self/exe")?,
    };
    device.spawn("helper", move |device| thread.run(device))
}

/// Logs a kill, or starts the process that relieves a stuck cgroup. Both may block, so the thread that
/// decided on the kill must not do them.
fn follow_up_kills(device: &WorkerState, spawner: &mut Spawner, program: &File) {
    let (helper, name) = (&device.helper, &device.record.name);
    if helper.killed_in_machine.swap(false, SeqCst) {
        let why = "swap is full and nothing more can be compressed or spilled";
        log(name, format_args!("{why}; starting the OOM killer"));
    }
    if helper.cgroup_is_stuck.swap(false, SeqCst) {
        let standard = [
            rustix::stdio::stdin(),
            rustix::stdio::stderr(),
            rustix::stdio::stderr(),
        ];
        // If this fails, the next refused writes cause another attempt.
        let _ = spawner.spawn(
            program.as_fd(),
            &[PROGRAM, "relieve-cgroup", name],
            standard,
            &[],
        );
    }
}

impl HelperThread {
    fn run(&mut self, device: &WorkerState) {
        device.scheduler.set_priority(SUPPORT_PRIORITY);
        loop {
            device.helper.waker.wait(None);
            follow_up_kills(device, &mut self.detached_spawner, &self.program);
            if device.jobs.wants_check() {
                self.check(device);
            }
            self.train_if_wanted(device);
        }
    }

    fn check(&mut self, device: &WorkerState) {
        // Writes are paused while the invariants are checked, so do that at real-time priority. Reading all
        // pages takes long, so do that at normal priority, and let programs run.
        let violation = device.store.violation();
        device.scheduler.set_priority(0);
        // Read the pages only if the tables are sound. Following broken tables could crash the worker.
        let report = violation.is_none().then(|| {
            self.trainer.read_all(|done| {
                device.jobs.note_checking(done);
                follow_up_kills(device, &mut self.detached_spawner, &self.program);
            })
        });
        device.scheduler.set_priority(SUPPORT_PRIORITY);
        device
            .jobs
            .note_checked(violation, report.unwrap_or_default());
    }

    fn train_if_wanted(&mut self, device: &WorkerState) {
        let for_job = device.jobs.wants_training();
        let wanted = if for_job {
            self.trainer.is_worth_a_try()
        } else {
            self.trainer
                .is_due(device.helper.processor_is_free.load(SeqCst))
        };
        // The training process's memory counts against the limit too.
        if wanted && device.store.frames().room().free_bytes() >= TRAINING_BYTES {
            device.monitor.set_aside(device, TRAINING_BYTES);
            // Start and feed the process at normal priority. At real-time priority, the process and its
            // socket would take the pages that refills need. With a better nice value, this thread would
            // spin in reclaim and keep maintenance from the CPU.
            device.scheduler.set_priority(0);
            self.train(device.record.is_swap() && self.trainer.is_urgent());
            device.scheduler.set_priority(SUPPORT_PRIORITY);
            device.monitor.set_aside(device, 0);
        }
        if for_job {
            device.jobs.note_trained();
            device.store.signals().maintenance.wake();
        }
    }

    /// Trains a dictionary in a short-lived process, because training allocates and a swap worker must not.
    fn train(&mut self, is_urgent: bool) {
        let arguments = [PROGRAM, if is_urgent { "train-urgently" } else { "train" }];
        let Self {
            trainer,
            spawner,
            program,
            ..
        } = self;
        trainer.train(|sample| {
            let (mut ours, theirs) = UnixStream::pair()?;
            let standard = [theirs.as_fd(), theirs.as_fd(), rustix::stdio::stderr()];
            spawner.spawn(program.as_fd(), &arguments, standard, &[])?;
            drop(theirs);
            io::copy(sample, &mut ours)?;
            ours.shutdown(Shutdown::Write).map(|()| ours)
        });
    }
}
