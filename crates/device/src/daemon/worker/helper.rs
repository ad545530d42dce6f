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
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::process::Spawner;
use denseram_store::{TRAINING_BYTES, Trainer};
use denseram_swap::scheduling::SUPPORT_PRIORITY;

use super::state::WorkerState;
use crate::daemon::apart::PROGRAM;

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

/// Does the role's work that may block, such as logging a kill.
fn do_blocking_work(device: &WorkerState, spawner: &mut Spawner, program: &File) {
    device.role.do_blocking_work(&mut |arguments| {
        let standard = [
            rustix::stdio::stdin(),
            rustix::stdio::stderr(),
            rustix::stdio::stderr(),
        ];
        let _ = spawner.spawn(program.as_fd(), arguments, standard, &[]);
    });
}

impl HelperThread {
    fn run(&mut self, device: &WorkerState) {
        device.scheduler.set_priority(SUPPORT_PRIORITY);
        loop {
            device.helper.wait(None);
            do_blocking_work(device, &mut self.detached_spawner, &self.program);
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
                do_blocking_work(device, &mut self.detached_spawner, &self.program);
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
            self.trainer.is_due(device.has_idle_cpu.load(SeqCst))
        };
        // The training process's memory counts against the limit too.
        if wanted && device.store.frames().room().free_bytes() >= TRAINING_BYTES {
            device.monitor.set_aside(TRAINING_BYTES);
            // Start and feed the process at normal priority. At real-time priority, the process and its
            // socket would take the pages that refills need. With a better nice value, this thread would
            // spin in reclaim and keep maintenance from the CPU.
            device.scheduler.set_priority(0);
            self.train(device.role.serves_reclaim() && self.trainer.is_urgent());
            device.scheduler.set_priority(SUPPORT_PRIORITY);
            device.monitor.set_aside(0);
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
