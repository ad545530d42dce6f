//! Turns signals into a stop request, so that a run can clean up and report its results.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXCPU, SIGXFSZ};
use signal_hook::flag;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Installs the signal handlers. The first Ctrl-C requests a stop, and a second one kills the process. SIGHUP
/// is ignored, so that a long run survives the loss of its terminal.
pub fn catch_signals() -> Result<()> {
    let register = || {
        // Handlers run in registration order. This one is first, so it kills only if an earlier signal set
        // the flag.
        flag::register_conditional_default(SIGINT, REQUESTED.clone())?;
        for signal in [SIGINT, SIGTERM, SIGXCPU, SIGXFSZ] {
            flag::register(signal, REQUESTED.clone())?;
        }
        flag::register(SIGHUP, Arc::default())
    };
    register().map(drop).context("cannot catch signals")
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

pub fn check() -> Result<()> {
    ensure!(!requested(), "interrupted");
    Ok(())
}
