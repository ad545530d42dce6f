//! A thread that does maintenance's I/O on the backing store, so that maintenance can give up if that I/O
//! hangs.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use denseram_linux::Unpoisoned;
use denseram_store::{Executor, Transfer};
use rustix::io::Errno;

/// The unit in which a wait for I/O is counted, so that a suspend uses up only one tick. Freed swap slots
/// are swept after each tick.
const TICK: Duration = Duration::from_millis(200);
/// The first timeout for a transfer, in ticks (5 s). The timeout doubles each time that an abandoned
/// transfer ends after all, so that a backing store that is merely slow still gets its batches written.
const FIRST_TIMEOUT_TICKS: u32 = 25;
/// The longest timeout for a transfer, in ticks (40 s).
const LONGEST_TIMEOUT_TICKS: u32 = 200;

enum TransferStage {
    Idle,
    Submitted(Transfer),
    Running,
    Done(io::Result<()>),
    /// The transfer has timed out. It is still running, but nobody waits for its result.
    Abandoned,
}

struct FlashIoState {
    stage: TransferStage,
    timeout_ticks: u32,
}

pub struct FlashIo {
    state: Mutex<FlashIoState>,
    changed: Condvar,
}

impl FlashIo {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(FlashIoState {
                stage: TransferStage::Idle,
                timeout_ticks: FIRST_TIMEOUT_TICKS,
            }),
            changed: Condvar::new(),
        })
    }

    /// The thread's main loop.
    pub fn serve(&self) -> ! {
        loop {
            let has_none =
                |state: &mut FlashIoState| !matches!(state.stage, TransferStage::Submitted(_));
            let mut state = self
                .changed
                .wait_while(self.state.lock().unpoisoned(), has_none)
                .unpoisoned();
            let TransferStage::Submitted(transfer) =
                std::mem::replace(&mut state.stage, TransferStage::Running)
            else {
                continue;
            };
            drop(state);
            let result = transfer.run();
            let mut state = self.state.lock().unpoisoned();
            state.stage = match state.stage {
                TransferStage::Abandoned => {
                    state.timeout_ticks = (2 * state.timeout_ticks).min(LONGEST_TIMEOUT_TICKS);
                    TransferStage::Idle
                }
                _ => TransferStage::Done(result),
            };
            self.changed.notify_all();
        }
    }
}

impl Executor for FlashIo {
    fn run(&self, transfer: Transfer, meanwhile: &dyn Fn()) -> io::Result<()> {
        let mut state = self.state.lock().unpoisoned();
        assert!(
            matches!(state.stage, TransferStage::Idle),
            "a transfer is under way"
        );
        state.stage = TransferStage::Submitted(transfer);
        self.changed.notify_all();
        for _ in 0..state.timeout_ticks {
            let is_pending =
                |state: &mut FlashIoState| !matches!(state.stage, TransferStage::Done(_));
            state = self
                .changed
                .wait_timeout_while(state, TICK, is_pending)
                .unpoisoned()
                .0;
            if !is_pending(&mut state) {
                break;
            }
            drop(state);
            meanwhile();
            state = self.state.lock().unpoisoned();
        }
        match std::mem::replace(&mut state.stage, TransferStage::Idle) {
            TransferStage::Done(result) => return result,
            TransferStage::Running => state.stage = TransferStage::Abandoned,
            _ => {}
        }
        Err(Errno::TIMEDOUT.into())
    }

    fn is_stalled(&self) -> bool {
        matches!(
            self.state.lock().unpoisoned().stage,
            TransferStage::Abandoned
        )
    }
}
