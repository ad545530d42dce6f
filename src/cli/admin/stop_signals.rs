//! Lets a verb finish its current step when it is asked to stop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// Installs handlers so that SIGINT and SIGTERM set the returned flag instead of ending the process.
pub fn catch_stop_signals() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}
