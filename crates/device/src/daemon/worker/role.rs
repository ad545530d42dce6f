//! What a worker does differently for swap, for a mounted disk, and for any other device.
//!
//! The role is chosen once, when the worker starts. The threads that serve requests and run maintenance call
//! these hooks, and never ask what kind of device they serve.

use std::time::Duration;

use denseram_block::BlockOperation;
use denseram_store::Store;
use denseram_store::pressure::Verdict;

/// The default methods are those of a bare device or an NBD export.
pub trait Role: Send + Sync {
    /// Opens what the refill thread needs, and returns that thread's main function. Without a reserve, the
    /// thread only returns freed frames to the kernel.
    fn refill_thread(&self, store: Store) -> Box<dyn FnOnce() + Send> {
        Box::new(move || {
            loop {
                if !store.frames().release_surplus() {
                    store.signals().refill.wait(None);
                }
            }
        })
    }

    /// Runs first on every thread that serves requests.
    fn prepare_serving_thread(&self) {}

    /// Runs once the serving threads have all their memory, and before the first request.
    fn before_serving(&self) {}

    /// Runs on the maintenance thread before each step. True if the step will run in real time, and so must be
    /// followed by a pause if programs want the CPU.
    fn before_maintenance_step(&self) -> bool {
        false
    }

    /// Runs on an assistant's thread before each task.
    fn before_assistant_task(&self) {}

    /// Runs each time that a write without room has asked the store what to do.
    fn note_verdict(&self, _: Verdict) {}

    /// Runs for a write that would be refused. True if the write may now go further, and should be retried.
    fn relax_bound(&self) -> bool {
        false
    }

    /// Runs after `bytes` were written or discarded, and before the reply.
    fn note_change(&self, _: BlockOperation, _bytes: u64) {}

    /// Tells a file system on the device how much room is left. Returns how soon to call again if no request
    /// arrives.
    fn update_free_space(&self) -> Option<Duration> {
        None
    }

    /// Runs on the helper thread each time it wakes. `start_process` starts this program with the given
    /// arguments, as a process that outlives the worker.
    fn do_blocking_work(&self, _start_process: &mut dyn FnMut(&[&str])) {}

    /// True if programs' memory depends on this device. Its writes then reveal a shortage of memory by
    /// themselves, and training must not fall behind the programs that fill the device.
    fn serves_reclaim(&self) -> bool {
        false
    }
}

/// The role of a bare device or an NBD export.
pub struct PlainRole;

impl Role for PlainRole {}
