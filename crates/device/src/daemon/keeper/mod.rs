//! The keeper process: it holds the device's region and descriptors, and forks a new worker when one exits.
//!
//! On swap, a restart must work when the machine has no free memory and cannot swap. So the keeper is
//! locked in RAM, forks without an exec, opens no file for a restart, and holds the worker's scratch
//! memory. The supplier frees whatever other memory a new worker needs.
//!
//! The keeper never opens the ublk queues. They must close when the worker dies, or older kernels would
//! notice its death late, or never.

mod fork;
mod hand_over;
mod helpers;
mod hibernation;
mod main_loop;
mod own_memory;
mod signals;
mod standby;
mod start;
mod state;

pub use self::start::run;
