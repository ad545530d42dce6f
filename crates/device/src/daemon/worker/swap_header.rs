//! Notices when someone runs `mkswap` on a bare device, and gets the device ready to be swap.
//!
//! The kernel may swap out as soon as `swapon` returns, and by then there may be no memory to lock a
//! process in. But `swapon` needs a swap header, and the worker sees the write of that header. So the
//! worker holds back its reply until `denseram recover` has restarted the device's processes in swap mode.
//! Overwriting the header switches them back in the same way.
//!
//! No write is refused or changed. A disk image that merely starts with a swap header costs only the extra
//! memory of swap mode.

use std::thread::sleep;
use std::time::Duration;

use super::state::WorkerState;
use crate::daemon::shared_state::StateField;

/// The most pauses (60 s in all) to wait for `recover`. After that the write is answered anyway.
const MOST_PAUSES: u32 = 3000;
const PAUSE: Duration = Duration::from_millis(20);

impl WorkerState {
    /// Call this after a change to the device's first page, and before the reply. If `recover` switches
    /// modes, it kills this worker, and the next worker gets the request again.
    pub(super) fn follow_swap_header(&self, has_header: bool) {
        let (state, is_swap) = (&self.state, self.record.swap.is_expected);
        let had_header = state.replace(StateField::HasSwapHeader, has_header.into()) != 0;
        if has_header == is_swap {
            return;
        }
        if has_header != had_header {
            state.set(StateField::SwapHeaderIsNew, 1);
        }
        for pause in (0..MOST_PAUSES).take_while(|_| state.is_set(StateField::SwapHeaderIsNew)) {
            // Signal again every second, in case the keeper or its `recover` has died.
            if pause % 50 == 0 {
                state.alert_keeper();
            }
            sleep(PAUSE);
        }
    }
}
