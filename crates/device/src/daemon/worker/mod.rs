//! The worker process, which opens the store, serves I/O and runs maintenance.
//!
//! The kernel calls on a swap device just when it has no memory to give. So on swap, the worker sets
//! everything up before the first request, and then keeps these rules:
//!
//! - It is locked in RAM, exempt from the OOM killer and marked `IO_FLUSHER`. The region is locked with
//!   `SHM_LOCK`, which outlasts the process. Otherwise the worker would wait for its own swapped-out pages.
//! - Requests never allocate. They write only to a reserve of mapped frames, which another thread refills.
//!   A page fault would enter reclaim, and reclaim waits for this device.
//! - No thread calls `mmap` or `munmap`, grows the heap, or forks to start a program. A thread that waits
//!   in reclaim holds the address space's lock, and a change to the address space would queue all other
//!   threads behind it.

mod background;
mod backlog;
mod control;
mod dirty_bound;
mod flash_io;
mod helper;
mod jobs;
mod limit;
mod monitor;
mod mounted;
mod quota;
mod report;
mod role;
mod runtime;
mod start;
mod state;
mod swap_header;
mod swap_role;

pub use self::control::Worker;
pub use self::start::{WorkerInputs, start};
