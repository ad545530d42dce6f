//! A simulated backing store. Its transfers can fail, tear, or hang and complete after the caller has stopped
//! waiting.

use std::io;
use std::sync::Mutex;

use fastrand::Rng;

use crate::flash::io::FlashOperation;
use crate::{Executor, Transfer};

pub struct FaultyDisk(Mutex<FaultyDiskState>);

struct FaultyDiskState {
    random: Rng,
    failure_odds: f64,
    hang_odds: f64,
    hanging: Option<Transfer>,
}

impl FaultyDisk {
    pub fn new(random: Rng) -> Self {
        Self(Mutex::new(FaultyDiskState {
            random,
            failure_odds: 0.0,
            hang_odds: 0.0,
            hanging: None,
        }))
    }

    /// Sets the probabilities that a later transfer fails or hangs. Also completes any transfer that is
    /// hanging.
    pub fn set_odds(&self, failure_odds: f64, hang_odds: f64) {
        let mut state = self.0.lock().unwrap();
        (state.failure_odds, state.hang_odds) = (failure_odds, hang_odds);
        drop(state);
        self.end_hang();
    }

    pub fn end_hang(&self) {
        if let Some(transfer) = self.0.lock().unwrap().hanging.take() {
            transfer.run().unwrap();
        }
    }
}

impl Executor for FaultyDisk {
    fn run(&self, mut transfer: Transfer, meanwhile: &dyn Fn()) -> io::Result<()> {
        super::race_point();
        meanwhile();
        let state = &mut *self.0.lock().unwrap();
        assert!(state.hanging.is_none(), "a transfer is under way");
        if state.random.f64() < state.hang_odds {
            state.hanging = Some(transfer);
            return Err(io::ErrorKind::TimedOut.into());
        }
        if state.random.f64() >= state.failure_odds {
            return transfer.run();
        }
        if matches!(transfer.operation, FlashOperation::Write(_)) {
            transfer.length = state.random.usize(..transfer.length);
            transfer.run()?;
        }
        Err(io::ErrorKind::Other.into())
    }

    fn is_stalled(&self) -> bool {
        self.0.lock().unwrap().hanging.is_some()
    }
}
